//! One approved request, and no other.

use std::io::Write;
use std::process::Stdio;
use std::{fs, thread};

use pass_tests::guest::SmallDisk;
use pass_tests::{Node, Pass, Run, Test, guest, test, wait_until};

use super::lab::{Agent, CURL, Lab};
use crate::suites::names::rig::{Rig, dns, network};

const PAY: &str = "https://HOST/pay?to=7 -H 'content-type: application/json' -d '{\"sum\":5}'";
const PAID: &str = "POST HOST/pay?to=7 {\"sum\":5}";

pub fn tests() -> Vec<Test> {
    vec![
        test(only_the_exact_request_is_delivered),
        test(inspected_host_is_unreachable_without_the_daemon).on_any_kernel(),
        test(nothing_unjudged_rides_along).on_any_kernel(),
        test(request_is_delivered_once_however_it_is_repeated).on_any_kernel(),
        test(every_one_of_many_exact_passes_is_delivered).on_any_kernel(),
        test(restart_keeps_an_unused_pass_and_a_spent_one).on_any_kernel(),
        test(large_answer_is_truncated_and_comes_over_tcp_for_the_same_use).on_any_kernel(),
        test(only_the_granted_query_reaches_the_resolver).on_any_kernel(),
        test(only_an_approval_delivers_and_just_once).on_any_kernel(),
        test(pass_that_has_ended_delivers_nothing).on_any_kernel(),
        test(request_without_its_records_is_not_delivered).on_any_kernel(),
        test(crash_at_each_stage_delivers_at_most_once_and_the_log_says_how_far).on_any_kernel(),
    ]
}

fn pay_flags() -> String {
    format!("--http 'POST https://HOST/pay?to=7' --body {}", guest::file("{\"sum\":5}"))
}

/// Promise 11.
fn only_the_exact_request_is_delivered() {
    let lab = Lab::new();
    let (agent, _) = lab.with_pass(&pay_flags());
    for (from, to) in [
        ("-d", "-X PUT -d"),
        ("/pay", "/pay/"),
        ("to=7", "to=8"),
        ("to=7", "'to=7&x'"),
        ("5}", "6}"),
    ] {
        lab.refused(&agent, &PAY.replace(from, to), "ACTION_MISMATCH");
    }
    lab.refused(&agent, &format!("{PAY} -H 'Host: OTHER'"), "INVALID_EXECUTION_CONTEXT");
    lab.script(&agent, &format!("{CURL} {}", PAY.replace("HOST", "OTHER"))).reply().fails();
    assert_eq!(lab.origin.connections(), 0);
    assert!(!dns::saw(&lab.rig.label), "a name was looked up before any request was allowed");

    assert_eq!(lab.curl(&agent, PAY), "ok");
    lab.refused(&agent, PAY, "BUDGET_EXHAUSTED");
    lab.assert_got(&[PAID]);
    assert_eq!(agent.session.receipts().committed().with("gate", "gateway").count(), 1);
    assert_eq!(lab.outcomes(&agent), ["sent", "answered"]);
    let proof = lab.proof(&agent);
    for part in ["to=8", r#""sum""#, r#"\"sum\""#] {
        assert!(!proof.contains(part), "{part} is in the log: {proof}");
    }
}

/// Promise 5.
fn inspected_host_is_unreachable_without_the_daemon() {
    let mut lab = Lab::new().with_node("");
    let agent = lab.under("allow = [{ net = 'ADDRESS:443' }, { net = 'HOST:443' }]\nprohibited = { http = ['DELETE https://HOST/*', 'DELETE https://ADDRESS/*'] }");
    let stand_in = lab.script(&agent, "getent hosts HOST").reply().ok().stdout;
    let by_name =
        format!("--resolve HOST:443:{} https://HOST/", stand_in.split(' ').next().unwrap());
    let targets = [&*by_name, "https://ADDRESS/"];
    targets.iter().for_each(|target| assert_eq!(lab.curl(&agent, target), "ok"));
    let mut attempts = targets.map(|target| lab.script(&agent, &format!("{CURL} -k {target}")));
    lab.own_node().kill();
    attempts.iter_mut().for_each(|attempt| drop(attempt.reply().exits(7)));
    assert_eq!((lab.origin.seen().len(), lab.origin.connections()), (2, 2));
}

fn nothing_unjudged_rides_along() {
    for (protocol, version) in [("h2", "--http1.1"), ("http/1.1", "--http2")] {
        let lab = Lab::speaking(&[protocol]);
        let (agent, _) = lab.with_pass(&format!("{} --header 'X-Env: test'", pay_flags()));
        lab.refused(&agent, &format!("{PAY} -H 'X-Env: live'"), "ACTION_MISMATCH");
        let riders = "-H 'X-Env: test' -H 'X-Note: leak' -A leak -b c=leak -u leak:leak -H 'Accept: leak/leak' -H 'X-HTTP-Method-Override: DELETE'";
        assert!(
            lab.curl(&agent, &format!("-i {version} {PAY} {riders}"))
                .contains("pass-agent-dropped: ")
        );
        lab.assert_got(&[PAID]);
        let headers = &lab.origin.seen()[0].headers;
        let mut got: Vec<_> = headers
            .iter()
            .filter(|(name, _)| *name != "host")
            .map(|(name, value)| format!("{name}: {}", value.to_str().unwrap()))
            .collect();
        got.sort();
        assert_eq!(
            got,
            [
                "content-length: 9",
                "content-type: application/json",
                "user-agent: pass-agent",
                "x-env: test"
            ]
        );
    }
}

/// Promise 2.
fn request_is_delivered_once_however_it_is_repeated() {
    let lab = Lab::new();
    let (agent, _) = lab.with_pass(&pay_flags());
    let replies = lab
        .script(&agent, &format!("for _ in $(seq 8); do {CURL} {PAY} & done; wait"))
        .reply()
        .ok()
        .stdout;
    assert_eq!(replies.matches("\"reason\":\"BUDGET_EXHAUSTED\"").count(), 7, "{replies}");

    lab.grant(&agent, "--http 'POST https://HOST/hang'");
    lab.script(&agent, &format!("{CURL} --max-time 3 -X POST https://HOST/hang")).reply().exits(28);
    lab.refused(&agent, "-X POST https://HOST/hang", "BUDGET_EXHAUSTED");
    lab.assert_got(&[PAID, "POST HOST/hang"]);
    assert_eq!(lab.outcomes(&agent), ["sent", "answered", "sent", "unanswered"]);
}

fn every_one_of_many_exact_passes_is_delivered() {
    let lab = Lab::new();
    let flags: String =
        (0..210).map(|number| format!(" --http 'GET https://HOST/item/{number}?v=1'")).collect();
    lab.run(
        &format!("--uses 1 {flags}"),
        &format!("{CURL} 'https://HOST/item/[0-299]?v=[1-2]' 'https://HOST/item/[0-9]?v=1'"),
    )
    .ok();
    let expected: Vec<_> = (0..210).map(|number| format!("GET HOST/item/{number}?v=1")).collect();
    lab.assert_got(&expected.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(lab.origin.connections(), 1, "the connection is pooled");
}

fn restart_keeps_an_unused_pass_and_a_spent_one() {
    let mut lab = Lab::new().with_node("");
    let (agent, _) = lab.with_pass(&pay_flags());
    // As a client that read the CA as it started has it.
    let ca = guest::file(
        fs::read(agent.session.describe()["environment"]["SSL_CERT_FILE"].as_str().unwrap())
            .unwrap(),
    );
    restart(&mut lab);
    assert_eq!(lab.curl(&agent, &format!("--cacert {ca} {PAY}")), "ok");
    restart(&mut lab);
    lab.refused(&agent, PAY, "BUDGET_EXHAUSTED");
    lab.assert_got(&[PAID]);
}

fn only_the_granted_query_reaches_the_resolver() {
    let lab = Lab::new();
    let (agent, _) = lab.with_pass("--dns 'A HOST'");
    let ask = |name: &str, kind| {
        let query = guest::file(dns::query(&lab.spell(name), kind));
        let script = format!(
            "exec 3<>/dev/udp/{}/53; cat {query} >&3; dd bs=512 count=1 status=none <&3 >{query}",
            dns::UPSTREAM
        );
        lab.script(&agent, &script).reply().ok();
        dns::address_in(&fs::read(query).unwrap()).map(|address| address.to_string())
    };
    for (name, kind) in
        [("HOST", dns::TXT), ("HOST", dns::AAAA), ("OTHER", dns::A), ("leak.HOST", dns::A)]
    {
        assert_ne!(ask(name, kind).as_ref(), Some(&lab.rig.address));
    }
    assert!(!dns::saw(&lab.rig.label));
    assert_eq!(ask("HOST", dns::A).as_ref(), Some(&lab.rig.address));
    assert_eq!(ask("HOST", dns::A), None);
    assert_eq!(dns::count(&lab.rig.label), 1);
    assert_eq!(agent.session.receipts().committed().with("operation", "query").count(), 1);
}

fn large_answer_is_truncated_and_comes_over_tcp_for_the_same_use() {
    let lab = Lab::new();
    let (agent, _) = lab.with_pass("--dns 'A HOST'");
    let addresses: Vec<_> = (1..=50).map(|last| [192, 0, 2, last].into()).collect();
    dns::publish(&lab.spell("HOST"), &addresses);
    let query = dns::query(&lab.spell("HOST"), dns::A);
    let ask = |transport: &str, message: &[u8]| {
        let (file, server) = (guest::file(message), dns::UPSTREAM);
        let script = format!(
            "exec 3<>/dev/{transport}/{server}/53; cat {file} >&3; dd bs=4096 count=1 status=none <&3 >{file}"
        );
        lab.script(&agent, &script).reply().ok();
        fs::read(file).unwrap()
    };
    let short = ask("udp", &query);
    assert_eq!((short[2] & 2, short[7], short.len()), (2, 0, query.len()));
    let whole = ask("tcp", &[&[0, query.len() as u8], &query[..]].concat());
    assert_eq!((whole[4] & 2, whole[9]), (0, 50));
    assert_eq!(agent.session.receipts().committed().with("operation", "query").count(), 1);
}

/// Promise 10.
fn only_an_approval_delivers_and_just_once() {
    let lab = Lab::new();
    let agent = lab.under(
        "allow = { http = '* https://HOST/*' }\nreview = { http = 'POST https://HOST/pay' }",
    );
    let (mine, other) = (format!("{PAY} -H 'Authorization: Bearer own'"), PAY.replace("5}", "6}"));
    let denied = lab.refused(&agent, &other, "REVIEW_REQUIRED");
    lab.node().cli(&format!("review deny {}", denied["review_id"].as_str().unwrap())).ok();
    lab.refused(&agent, &other, "REVIEW_REQUIRED");

    let waiting = lab.refused(&agent, &mine, "REVIEW_REQUIRED");
    assert_eq!(lab.refused(&agent, &mine, "REVIEW_REQUIRED")["review_id"], waiting["review_id"]);
    assert!(
        lab.node().cli("review list").ok().stdout.contains("?to=7 {\"sum\":5}"),
        "the reviewer sees it"
    );
    lab.assert_got(&[]);
    lab.approve(&waiting);
    for changed in [&other, &mine.replace("own", "another")] {
        lab.refused(&agent, changed, "REVIEW_REQUIRED");
    }
    assert_eq!(lab.curl(&agent, &mine), "ok");
    lab.refused(&agent, &mine, "REVIEW_REQUIRED");
    lab.assert_got(&[PAID]);
    assert_eq!(lab.origin.seen()[0].headers["authorization"], "Bearer own");
    assert!(!lab.proof(&agent).contains("Bearer own"));
}

/// Promise 3.
fn pass_that_has_ended_delivers_nothing() {
    let lab = Lab::new();
    let amended = guest::file("allow = []");
    type Ending<'a> = &'a dyn Fn(&Agent, &Pass);
    let endings: [Ending; 5] = [
        &|agent, _| agent.session.close(),
        &|_, pass| drop(lab.node().cli(&format!("revoke {}", pass.id())).ok()),
        &|agent, _| {
            wait_until("the pass expires", || {
                agent.session.describe()["grants"].as_array().unwrap().is_empty()
            })
        },
        &|agent, _| {
            drop(
                lab.node()
                    .cli(&format!("session update {} --mandate {amended}", agent.session.name))
                    .ok(),
            )
        },
        &|agent, _| {
            drop(
                lab.node()
                    .cli(&format!("session update {} --state-digest other", agent.session.name))
                    .ok(),
            )
        },
    ];
    for (index, end) in endings.into_iter().enumerate() {
        let (agent, pass) = lab.with_pass(&format!(
            "{} --uses 2 --ttl {}",
            pay_flags(),
            if index == 2 { "5s" } else { "5m" }
        ));
        let mut pay = lab.script(&agent, &format!("{CURL} -f {PAY}"));
        pay.reply().ok();
        end(&agent, &pass);
        pay.reply().fails();
        assert_eq!(lab.origin.seen().len(), index + 1);
    }
}

/// Promise 4.
fn request_without_its_records_is_not_delivered() {
    let (lab, disk) = (Lab::new(), SmallDisk::new(8));
    let mut node = Node::at(&disk.path);
    node.configure(&Rig::config());
    node.start();
    let mut lab = lab.on(node);
    let agent = lab.under(
        "review = { http = 'POST https://HOST/pay' }\nallow = { http = 'GET https://HOST/*' }",
    );

    // An approval that no trusted key has signed.
    let (refusal, key) = (lab.refused(&agent, PAY, "REVIEW_REQUIRED"), guest::scratch("key"));
    lab.node().cli(&format!("keygen --out {key}")).ok();
    lab.node()
        .cli(&format!("review approve {} --key {key}", refusal["review_id"].as_str().unwrap()))
        .fails();
    lab.refused(&agent, PAY, "REVIEW_REQUIRED");

    // No room for the receipt.
    lab.approve(&refusal);
    disk.fill();
    let mut pay = lab.script(&agent, &format!("{CURL} -f {PAY}"));
    wait_until("the log is full", || {
        lab.curl(&agent, "'https://HOST/[1-200]'").contains("RECEIPT_UNAVAILABLE")
    });
    pay.reply().exits(22);
    disk.free();

    // An approval that was altered in the log.
    lab.own_node().kill();
    let segment = lab.node().path("lib/log/00000000000000000001.jsonl");
    fs::write(&segment, fs::read_to_string(&segment).unwrap().replace("\"once\"", "\"session\""))
        .unwrap();
    lab.node().cli("daemon").fails().warns("was edited");
    pay.reply().fails();
    assert!(lab.origin.seen().iter().all(|seen| seen.line.starts_with("GET")));
}

/// Promises 2 and 4.
fn crash_at_each_stage_delivers_at_most_once_and_the_log_says_how_far() {
    let mut lab = Lab::new().with_node("");

    let (agent, _) =
        lab.with_pass(&format!("--http 'PUT https://HOST/doc' --body {}", guest::file("whole")));
    let mut client = lab
        .script(&agent, &format!("{CURL} -f -T - https://HOST/doc"))
        .stdin(Stdio::piped())
        .spawn()
        .unwrap();
    client.stdin.as_mut().unwrap().write_all(b"who").unwrap();
    thread::sleep(std::time::Duration::from_secs(1));
    restart(&mut lab);
    assert!(!client.wait().unwrap().success());
    assert_eq!(lab.curl(&agent, "-X PUT -d whole https://HOST/doc"), "ok", "nothing was spent");

    // This server takes the connection, and never answers the hello.
    let silent = network::far_server(&lab.rig.address, 8443);
    let (agent, _) = lab.with_pass("--http 'POST https://HOST:8443/'");
    let mut client =
        lab.script(&agent, &format!("{CURL} -f -X POST https://HOST:8443/")).spawn().unwrap();
    wait_until("the gateway dials", || silent.arrivals() == 1);
    restart(&mut lab);
    assert!(!client.wait().unwrap().success());
    lab.refused(&agent, "-X POST https://HOST:8443/", "BUDGET_EXHAUSTED");
    assert_eq!((agent.session.receipts().committed().count(), lab.outcomes(&agent).len()), (1, 0));

    let (agent, _) = lab.with_pass("--http 'POST https://HOST/hang'");
    let mut client =
        lab.script(&agent, &format!("{CURL} -f -X POST https://HOST/hang")).spawn().unwrap();
    wait_until("the request arrives", || lab.origin.seen().len() == 2);
    restart(&mut lab);
    assert!(!client.wait().unwrap().success());
    lab.refused(&agent, "-X POST https://HOST/hang", "BUDGET_EXHAUSTED");
    assert_eq!(lab.outcomes(&agent), ["sent"]);
    lab.assert_got(&["PUT HOST/doc whole", "POST HOST/hang"]);
}

fn restart(lab: &mut Lab) {
    lab.own_node().kill();
    lab.own_node().start();
}
