//! The API gate, and what else a session finds at `pass.internal`.

use std::thread;

use pass_tests::{DENIED, Node, Pass, Run, Server, Session, Test, guest, test, wait_until};
use serde_json::{Value, json};

use super::rig::{CURL, LOCAL, inside, node, under};

const REFUNDS: &str = "actions = 'refund'\nlimits = { perTransaction = 100 }";

pub fn tests() -> Vec<Test> {
    vec![
        test(commit_by_command_spends_the_pass_once_and_takes_an_outcome).on_any_kernel(),
        test(commit_over_http_knows_the_calling_session),
        test(session_cannot_reach_admin_routes),
        test(eight_sessions_never_exceed_one_daily_limit_across_a_kill).on_any_kernel().alone(),
    ]
}

/// Promises 2 and 4.
fn commit_by_command_spends_the_pass_once_and_takes_an_outcome() {
    let node = node();
    let session = under(&node, REFUNDS);
    let [action, other, large] = [20, 21, 101].map(|value| guest::file(refund(value).to_string()));
    inside(&session, &format!("ask --action {large}")).blocked("TX_LIMIT_EXCEEDED");
    let asked = inside(&session, &format!("ask --action {action}")).ok().json();
    let pass = Pass::new(asked["pass"].to_string());
    let commit = |action| inside(&session, &format!("commit {} {action}", pass.path));
    commit(&other).blocked("ACTION_MISMATCH");
    let receipt = commit(&action).ok().json()["receipt_sequence"].clone();
    commit(&action).blocked("NONCE_REPLAYED");
    let commits = session.receipts().committed().with("gate", "api");
    assert_eq!((commits.count(), commits.with("receipt_sequence", &receipt).count()), (1, 1));

    inside(&session, &format!("outcome {receipt} succeeded --result {action}")).ok();
    inside(&session, &format!("outcome {receipt} failed")).fails();
    let proof = node.cli(&format!("receipts export --session {}", session.name)).ok().stdout;
    assert_eq!(node.json(&format!("receipts verify {}", guest::file(proof)))["outcomes"], 1);
}

/// Promise 2.
fn commit_over_http_knows_the_calling_session() {
    let node = node();
    let (session, other) = (under(&node, REFUNDS), under(&node, REFUNDS));
    let asked = post(&session, "/v1/ask", &json!({"grant": {"tool": refund(20)}}));
    let commit = json!({"pass": asked[0]["pass"], "action": refund(20)});
    let as_holder = format!("/v1/commit?session={}", session.name);
    assert_eq!(post(&other, &as_holder, &commit)["reason"], "ACTOR_NOT_AUTHORIZED", "{asked}");
    let verdict = post(&session, "/v1/commit", &commit);
    assert_eq!(verdict["reason"], "AUTHORIZED", "{verdict}");
    assert_eq!(post(&session, "/v1/commit", &commit)["reason"], "NONCE_REPLAYED");

    let outcome = json!({"receipt_sequence": verdict["receipt_sequence"], "status": "succeeded"});
    assert!(post(&other, "/v1/outcomes", &outcome)["error"].is_string());
    assert_eq!(post(&session, "/v1/outcomes", &outcome), Value::Null);
    assert_eq!(session.receipts().committed().with("gate", "api").count(), 1);
}

fn session_cannot_reach_admin_routes() {
    let (node, server) = (node(), Server::tcp(LOCAL));
    let session = node.session("");
    let grant = json!({"net": server.to_string()});
    let review = post(&session, "/v1/ask", &json!({"grant": grant}))[0]["review_id"].clone();
    let review = review.as_str().expect("the session's own route answers");

    let issue = json!({"session": session.name, "grant": grant});
    for path in ["/v1/passes/issue", "/v1/rulings/root", "/v1/sessions/update", "/v1/prices"] {
        let error = &post(&session, path, &issue)["error"];
        assert_eq!(error, "the API has no such method and path", "{path}");
    }
    inside(&session, &format!("--root {} review approve {review}", node.root)).exits(1);
    let mut probe = session.probe();
    assert_eq!(probe.tcp(server.address, "by itself"), DENIED);
    node.cli(&format!("review approve {review}")).ok();
    probe.tcp(server.address, "by root").unwrap();
    server.assert_received(&["by root"]);
}

/// Promise 2. Each racer pays the server after each commit, until it is blocked.
fn eight_sessions_never_exceed_one_daily_limit_across_a_kill() {
    const RACERS: usize = 8;
    const PAYMENTS: usize = 40;
    let (mut node, server) = (Node::running(), Server::tcp(LOCAL));
    // A zone where it is about noon, so that the day cannot end during the race.
    let hour: i32 = pass_tests::sh("date -u +%H").trim().parse().unwrap();
    let mandate = format!(
        "actions = 'refund'\nallow = {{ net = '{server}' }}\ntimezone = 'Etc/GMT{:+}'\n\
         limits = {{ daily = {}, aggregateKey = 'desk' }}",
        hour - 12,
        PAYMENTS * 25
    );
    let action = guest::file(refund(25).to_string());
    let racers = [(); RACERS].map(|()| {
        let session = under(&node, &mandate);
        let script = format!(
            "while :; do verdict=$({} commit {} {action} --json); case $? in
               0) echo paid > /dev/tcp/{LOCAL}/{} ;;
               1) sleep 1 ;;
               *) echo \"$verdict\"; exit ;;
             esac; done",
            guest::AGENT,
            session.issue(&format!("--action {action} --uses 1000")).path,
            server.port()
        );
        let mut racer = session.cgroup.command("bash");
        racer.args(["-c", &script]);
        racer
    });
    let racers = racers.map(|mut racer| thread::spawn(move || racer.reply()));
    wait_until("the race is on", || server.arrivals() >= RACERS);
    node.kill();
    assert!(server.arrivals() < PAYMENTS - RACERS, "the race was over before the kill");
    node.start();
    for racer in racers {
        assert_eq!(racer.join().unwrap().json()["reason"], "DAILY_LIMIT_EXCEEDED");
    }
    // The kill can cost each racer the answer to one commit.
    let paid = server.arrivals();
    assert!((PAYMENTS - RACERS..=PAYMENTS).contains(&paid), "{paid} payments arrived");
    assert_eq!(node.receipts().committed().with("gate", "api").count(), PAYMENTS as u64);
}

fn refund(value: u32) -> Value {
    json!({"action": "refund", "value": value})
}

#[track_caller]
fn post(session: &Session, path: &str, body: &Value) -> Value {
    let body = guest::file(body.to_string());
    session.sh(&format!("{CURL} --data-binary @{body} 'http://pass.internal{path}'")).ok().json()
}
