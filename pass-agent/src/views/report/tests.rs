use pass_common::action::Action;
use proptest::{collection::vec, prelude::*};
use serde_json::{Value, json};

use super::*;
use crate::log::sample::{self, Sample};

fn summed(log: &Sample, session: Option<&str>) -> Value {
    let (directory, key) = (log.path().into(), sample::key().verifying_key());
    let report = gather(&[Evidence { directory, key, kept: Vec::new() }], session.map(Into::into));
    assert!(page(&report).ends_with("</html>"));
    json!(report)
}

#[test]
fn authority_is_summed_by_rule_and_a_pruned_log_starts_from_its_snapshot() {
    let mut log = Sample::new();
    log.mandate("build", "name = 'ci'\nallow = [{ write = '/srv/w', uses = 8 }, { net = 'idle.test:443', onRequest = true }]");
    let grant = Some(log.grant("build", Action::Write("/srv/w/out".parse().unwrap()), Some(8)));
    let write = |log: &mut Sample, path| {
        log.receipt(
            "build",
            Receipt { grant, ..sample::receipt("create", path, Reason::Authorized) },
        );
    };
    write(&mut log, "/srv/w/out/a/1");
    log.rotate();
    write(&mut log, "/srv/w/out/a/2");
    write(&mut log, "/srv/w/out/b -> /srv/w/out/c");
    log.receipt(
        "other",
        Receipt { count: 5, ..sample::receipt("connect", "x.test:443", Reason::NoPass) },
    );
    log.close();

    let report = summed(&log, None);
    let [used, idle] = [0, 1].map(|index| &report["exposure"]["authorities"][index]);
    assert_eq!(
        used["resources"],
        json!({"total": 3, "top": [["/srv/w/out/a", 2], ["/srv/w/out/b", 1]]})
    );
    assert_eq!(used["budgets"], json!([{"session": "build", "spent": 3, "limit": 8}, null]));
    assert_eq!(
        (&idle["scope"], &idle["resources"]["total"]),
        (&json!("net idle.test:443"), &json!(0))
    );
    assert_eq!(
        (&report["blocked"]["NO_PASS"]["total"], &report["fault"]),
        (&json!(5), &Value::Null)
    );
    assert_eq!(summed(&log, Some("build"))["blocked"], json!({}));

    log.prune_first();
    assert_eq!(summed(&log, None)["exposure"]["authorities"][0]["budgets"], used["budgets"]);
}

#[test]
fn past_10000_grants_and_200_sessions_the_rest_are_only_counted() {
    let mut log = Sample::new();
    for index in 0..10_001 {
        log.grant("wide", Action::Write(format!("/srv/{index}").parse().unwrap()), None);
    }
    for name in (0..201).map(|index| format!("job-{index}")) {
        log.receipt(&name, sample::receipt("connect", "x.test:443", Reason::NoPass));
        log.end(&name);
    }
    log.close();
    let (directory, key) = (log.path().into(), sample::key().verifying_key());
    let report = gather(&[Evidence { directory, key, kept: Vec::new() }], None);
    assert_eq!((report.exposure.authorities.len(), report.sessions.len()), (10_000, 200));
    assert_eq!(json!(report.blocked)["NO_PASS"]["total"], 201);
    assert!(page(&report).contains("no room for 9,961 more grants"));
}

#[test]
fn a_use_that_was_given_back_is_not_spent() {
    let mut log = Sample::new();
    let [first, meant] = ["first.test:443", "meant.test:443"]
        .map(|host| Some(log.grant("job", Action::Net(host.parse().unwrap()), Some(2))));
    let connect = |host| sample::receipt("connect", host, Reason::Authorized);
    log.receipt("job", Receipt { grant: first, ..connect("first.test:443") });
    log.receipt("job", Receipt { grant: meant, released: first, ..connect("meant.test:443") });
    let authorities = summed(&log, None)["exposure"]["authorities"].take();
    assert_eq!(authorities[0]["resources"], json!({"total": 0, "top": []}));
    assert_eq!([0, 1].map(|index| &authorities[index]["budgets"][0]["spent"]), [0, 1]);
}

#[test]
fn a_call_through_an_adapter_uses_its_tools_rule() {
    let mut log = Sample::new();
    log.mandate(
        "job",
        "allow = [{ adapter = 'files' }, { action = ['Search', 'delete'], venues = 'files' }]",
    );
    let grant = Some(log.grant("job", Action::Adapter("files".into()), None));
    let call = sample::receipt("call", "search at files", Reason::Authorized);
    log.receipt("job", Receipt { grant, derived_hash: Some(Default::default()), ..call });
    let authorities = summed(&log, None)["exposure"]["authorities"].take();
    let uses = [0, 1, 2].map(|index| {
        json!([authorities[index]["scope"], authorities[index]["resources"]["total"]])
    });
    assert_eq!(
        json!(uses),
        json!([["adapter files", 1], ["action search", 1], ["action delete", 0]])
    );
}

proptest! {
    #![proptest_config(sample::seeded(64))]

    #[test]
    fn the_timeline_stays_short_and_keeps_each_count_in_its_step(times in vec((-1000..1000_i64, 0..8_u32), 1..60)) {
        let times: Vec<_> = times.into_iter().map(|(second, power)| sample::at(second * 7_i64.pow(power))).collect();
        let mut timeline = Timeline::default();
        times.iter().for_each(|time| timeline.add(*time, ShownLane::Slow, 1));
        prop_assert_eq!(timeline.total(ShownLane::Slow), times.len() as u64);
        for (start, counts) in &timeline.steps {
            let step = *start..start + timeline.step_seconds;
            prop_assert_eq!(counts[1] as usize, times.iter().filter(|time| step.contains(&time.as_second())).count());
            prop_assert!(start - timeline.steps.keys().next().unwrap() <= Timeline::MAX_STEPS * timeline.step_seconds);
        }
    }

    #[test]
    fn a_frequent_name_outlasts_any_number_of_rare_ones(rare in vec(0..500_u32, 0..400)) {
        let mut tally = Tally::default();
        tally.add("frequent", 50);
        rare.iter().for_each(|name| tally.add(&name.to_string(), 1));
        prop_assert_eq!(tally.top(1), (vec![("frequent", 50)], rare.len() as u64));
    }
}
