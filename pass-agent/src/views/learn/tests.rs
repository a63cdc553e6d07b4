use pass_common::{
    mandate::Mandate,
    reason::Reason,
    record::{CommitResult, Receipt},
    tool::ToolAction,
};
use proptest::{collection::vec, prelude::*, sample::select};

use super::*;
use crate::log::sample::{self, HOME, Sample, WORKSPACE};

/// Each deed is an operation and its target, as a receipt has them. `~` is the home, `.` the workspace.
fn observe(log: &mut Sample, deeds: &[(&'static str, &str)]) {
    for (operation, target) in deeds {
        let target = expand(target);
        let first = target.split(" -> ").next().unwrap();
        let needs = match *operation {
            "connect" => target.parse().ok().map(Action::Net),
            "unix_connect" => target.parse().ok().map(Action::Unix),
            "read" => target.parse().ok().map(Action::Read),
            "open" => first.parse().ok().filter(|_| !first.ends_with('*')).map(Action::Write),
            _ => format!("{first}*").parse().ok().map(Action::Write),
        };
        let receipt = sample::receipt(operation, &target, Reason::NoPass);
        let (commit_result, process) = (CommitResult::Committed, Some("${x}\n\"]\x1b".into()));
        log.receipt("job", Receipt { observed: true, commit_result, needs, process, ..receipt });
    }
}

/// Commits a tool action under a pass for it.
fn call(log: &mut Sample, action: &str) {
    let grant = Some(log.grant("job", Action::Tool(ToolAction::parse(action).unwrap()), Some(1)));
    log.receipt("job", Receipt { grant, ..sample::receipt("commit", "", Reason::Authorized) });
}

fn expand(target: &str) -> String {
    target.replace("~/", &format!("{HOME}/")).replace("./", &format!("{WORKSPACE}/"))
}

/// As `run --mandate` reads it.
fn load(text: &str) -> Policy {
    let text = text.replace("${HOME}", HOME).replace("${WORKSPACE}", WORKSPACE);
    assert!(
        !text.contains("${") && !text.contains(|c: char| c.is_control() && c != '\n'),
        "{text}"
    );
    Mandate::parse(&text).unwrap_or_else(|why| panic!("{why}\n{text}")).try_into().unwrap()
}

fn learn(log: &Sample, existing: Option<&str>) -> (Proposal, Policy) {
    let list = |directory: &str| if directory == HOME { vec!["photos".into()] } else { Vec::new() };
    let proposal =
        propose(&Run::read(log.path(), "job").unwrap(), existing.map(load).as_ref(), &list);
    let policy = load(&proposal.lines().join("\n"));
    (proposal, policy)
}

fn short(actions: impl Iterator<Item = Action>) -> Vec<String> {
    actions.map(|action| action.to_string().replace(WORKSPACE, ".").replace(HOME, "~")).collect()
}

/// What is allowed, and what is set apart.
fn outcome(deeds: &[(&'static str, &str)]) -> (Vec<String>, Vec<String>) {
    let mut log = Sample::new();
    observe(&mut log, deeds);
    let (proposal, policy) = learn(&log, None);
    let apart = proposal.set_apart.iter().flat_map(|entry| entry.rule.kernel_actions());
    (short(policy.standing().map(|(_, action)| action)), short(apart))
}

#[test]
fn many_files_become_a_few_trees_that_need_not_exist_yet() {
    let (allowed, apart) = outcome(&[
        ("connect", "packages.example.com:443"),
        ("create", "./target"),
        ("create", "./target/debug"),
        ("create", "./target/debug/app"),
        ("open", "./Cargo.lock"),
        ("create", "~/.cache/tool/x/tmp8f3a"),
        ("rename", "~/.cache/tool/x/tmp8f3a -> ~/.cache/tool/x/index"),
        ("create", "~/.tool.json.4711"),
        ("rename", "~/.tool.json.4711 -> ~/.tool.json"),
        ("unix_connect", "/run/nscd/socket"),
    ]);
    let expected = [
        "net packages.example.com:443",
        "write ~/.cache/tool/x",
        "write ~/.tool.json*",
        "write ./Cargo.lock",
        "write ./target*",
    ];
    assert_eq!((allowed, apart), (expected.map(String::from).into(), vec![]));
    assert_eq!(
        outcome(&[("open", "./a"), ("open", "./b"), ("open", "./c/d"), ("open", "./e")]).0,
        ["write ."]
    );
    assert_eq!(outcome(&[("create", "./.git/index.lock")]).0, ["write ."]);
}

#[test]
fn what_is_risky_is_set_apart() {
    let risky = [
        ("unix_connect", "/run/docker.sock"),
        ("unix_connect", "/tmp/ssh-x/agent.7"),
        ("connect", "169.254.7.7:80"),
        ("connect", "192.0.2.1:2375"),
        ("read", "~/.ssh/id_ed25519"),
        ("open", "~/.bashrc"),
        ("create", "./.mcp.json"),
        ("create", "./.git/hooks/pre-commit"),
        ("create", "~/.local/bin/git"),
        ("create", "/usr/lib/x"),
        ("create", "/e"),
        ("create", "/home/u"),
        ("create", "~/.c"),
        ("create", "~/ph"),
        ("create", "~/code/a"),
        ("open", "/tmp"),
    ];
    for deed in risky {
        let (allowed, apart) = outcome(&[deed]);
        assert!(allowed.is_empty() && apart.len() == 1, "{deed:?}: {allowed:?}, {apart:?}");
    }
    let (allowed, apart) = outcome(&[("rename", "~/notes -> ~/.profile")]);
    assert_eq!([allowed, apart], [["write ~/notes*"], ["write ~/.profile*"]]);
    let names = ["/tmp/cc1.o", "/tmp/cc2.o", "/tmp/ccA.s", "/tmp/ccB.s"];
    let deeds: Vec<_> =
        names.iter().flat_map(|name| [("create", *name), ("remove", *name)]).collect();
    assert_eq!(outcome(&deeds), (vec![], vec!["write /tmp/cc*".into()]));
}

#[test]
fn past_2000_grants_or_tools_the_mandate_says_that_it_is_incomplete() {
    let deeds: [fn(&mut Sample, usize); 2] = [
        |log, index| observe(log, &[("connect", &format!("192.0.2.1:{}", 10_000 + index))]),
        |log, index| call(log, &format!(r#"{{"action": "tool-{index}"}}"#)),
    ];
    for deed in deeds {
        let mut log = Sample::new();
        let says_so = |log: &Sample| learn(log, None).0.lines().concat().contains("incomplete");
        (0..2000).for_each(|index| deed(&mut log, index));
        assert!(!says_so(&log));
        deed(&mut log, 2000);
        assert!(says_so(&log));
    }
}

#[test]
fn a_tool_keeps_50_assets() {
    let mut log = Sample::new();
    (0..51)
        .for_each(|index| call(&mut log, &format!(r#"{{"action": "buy", "asset": "{index}"}}"#)));
    assert_eq!(Run::read(log.path(), "job").unwrap().tools["buy"].assets.len(), 50);
}

#[test]
fn the_toml_shows_15_entries_set_apart_and_15_notes() {
    let mut log = Sample::new();
    (0..20).for_each(|index| observe(&mut log, &[("connect", &format!("192.0.2.{index}:2375"))]));
    let mut proposal = learn(&log, None).0;
    proposal.notes = vec!["a note".into(); 20];
    let shown = |text| proposal.lines().iter().filter(|line| line.contains(text)).count();
    assert_eq!([shown(":2375"), shown("a note"), proposal.set_apart.len()], [15, 15, 20]);
}

#[test]
fn a_change_holds_only_what_the_mandate_lacks() {
    let existing = "name = 'job'\nprohibited = { write = '${WORKSPACE}/deploy' }\nallow = [
        { net = 'a.test:443', uses = 1 }, { net = 'idle.test:443' }, { write = '${WORKSPACE}/out' }]";
    let mut log = Sample::new();
    let a = ("connect", "a.test:443");
    observe(
        &mut log,
        &[a, a, ("connect", "b.test:443"), ("create", "./out/x"), ("create", "./deploy")],
    );
    let (proposal, change) = learn(&log, Some(existing));
    assert_eq!(short(change.standing().map(|(_, action)| action)), ["net b.test:443"]);
    load(existing).mandate.absorb(change.mandate).unwrap();
    let notes = proposal.notes.join("\n");
    for note in [
        "Stays prohibited: write",
        "Raise the uses of net a.test:443 to 20",
        "Not used in this run: net idle.test:443",
    ] {
        assert!(notes.contains(note), "{notes}");
    }
}

#[test]
fn used_passes_and_prohibitions_carry_over_and_value_gets_no_headroom() {
    let mut log = Sample::new();
    log.mandate("job", "prohibited = ['wire', { net = 'bad.test:443' }]\ndenyRead = '/srv/secret'");
    let refund = |value| {
        Action::Tool(
            ToolAction::parse(&format!(r#"{{"action":"refund","value":{value},"unit":"usd"}}"#))
                .unwrap(),
        )
    };
    log.grant("job", Action::Net("idle.test:443".parse().unwrap()), None);
    log.rotate();
    log.prune_first();
    for action in [Action::Net("used.test:443".parse().unwrap()), refund(20), refund(35)] {
        let grant = Some(log.grant("job", action, None));
        log.receipt("job", Receipt { grant, ..sample::receipt("commit", "", Reason::Authorized) });
    }
    observe(&mut log, &[("connect", "bad.test:443")]);
    let expected = "name = 'job'\nprohibited = ['wire', { net = 'bad.test:443' }]\ndenyRead = '/srv/secret'
        allow = [{ net = 'used.test:443', uses = 20 },
        { action = 'refund', uses = 20, limits = { reviewAbove = 35, dailyReviewAbove = 55, unit = 'USD' } }]";
    let (proposal, policy) = learn(&log, None);
    assert_eq!(policy.mandate, load(expected).mandate);
    assert!(proposal.notes.iter().any(|note| note.contains("incomplete")));
}

#[test]
fn a_call_whose_arguments_are_not_in_the_log_is_set_apart() {
    let mut log = Sample::new();
    let grant = Some(log.grant("job", Action::Adapter("bank".into()), None));
    let call = sample::receipt("call", "Pay at bank", Reason::Authorized);
    log.receipt("job", Receipt { grant, derived_hash: Some(Default::default()), ..call });
    let (proposal, policy) = learn(&log, None);
    assert_eq!(policy.mandate.allow, load("allow = { adapter = 'bank', uses = 20 }").mandate.allow);
    assert!(
        proposal
            .lines()
            .iter()
            .any(|line| line.starts_with(r#"# { action = "pay", uses = 20, venues = "bank" }"#))
    );
}

fn deeds(
    starts: &'static [&str],
    names: &'static [&str],
) -> impl Strategy<Value = Vec<(&'static str, String)>> {
    let path = (select(starts), vec(select(names), 1..4))
        .prop_map(|(start, names)| format!("{start}{}", names.join("/")));
    vec((select(&["create", "open", "remove"][..]), path), 1..25)
}

fn learn_from(deeds: &[(&'static str, String)]) -> Policy {
    let mut log = Sample::new();
    observe(
        &mut log,
        &deeds.iter().map(|(operation, path)| (*operation, &**path)).collect::<Vec<_>>(),
    );
    learn(&log, None).1
}

proptest! {
    #![proptest_config(sample::seeded(64))]

    #[test]
    fn every_change_in_a_project_is_covered_whatever_its_name(
        deeds in deeds(&["./", "/srv/data/"], &["a", "ab", "b c", "\"]", "${HOME}", "x*", r"\xff", "\n\x1b\u{202e}", "é"]),
    ) {
        let policy = learn_from(&deeds);
        for (_, path) in deeds {
            let path = expand(&path);
            prop_assert!(policy.standing().any(|(_, action)| action.path().unwrap().covers(&path)), "{path:?}");
        }
    }

    #[test]
    fn no_rule_reaches_a_home_or_the_system_or_names_what_is_protected(
        deeds in deeds(
            &["/", "~/", "./", "/home/", "/var/"],
            &["e", "etc", "home", "u", "user", "other", ".", ".ssh", ".c", ".config", ".bashrc", ".git", "hooks", "lib", "*", "code"],
        ),
    ) {
        for (_, action) in learn_from(&deeds).standing() {
            let scope = action.path().unwrap();
            for place in [HOME, "/home/other", "/home/user/.config", "/home/user/code", "/etc", "/usr", "/var/lib", "/root"] {
                prop_assert!(!scope.covers(place), "{scope} covers {place}");
            }
            for start in ["/etc/", "/lib/", "/home/user/.ssh/", "/home/user/.bashrc/", "/home/other/.ssh/"] {
                prop_assert!(!format!("{}/", scope.as_str().trim_end_matches('*')).starts_with(start), "{scope}");
            }
            prop_assert!(!scope.as_str().contains("/.git/hooks"), "{scope}");
        }
    }
}
