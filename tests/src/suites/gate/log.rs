//! Receipts, and the log that holds them.

use std::fs;

use pass_tests::{DENIED, Node, Op, Server, Test, guest, sh, test, wait_until};

use super::LOCAL;

pub fn tests() -> Vec<Test> {
    vec![
        test(receipts_name_the_pass_the_process_and_the_target),
        test(verify_catches_edits_removals_reordering_and_cuts).on_any_kernel(),
        test(verify_tells_a_killed_log_from_a_closed_one).on_any_kernel(),
        test(kept_checkpoint_detects_a_rollback).on_any_kernel(),
        test(rotation_loses_no_receipt_nonce_or_budget).on_any_kernel(),
    ]
}

/// Promise 4.
fn receipts_name_the_pass_the_process_and_the_target() {
    let (session, server) = (Node::shared().session(""), Server::tcp(LOCAL));
    let pass = session.grant(&format!("--net {server}")).json()["pass"].take();
    let mut probe = session.probe();
    probe.tcp(server.address, "private payload").unwrap();
    assert_eq!(probe.tcp(server.address, "spent"), DENIED);

    let (receipts, id) =
        (session.receipts().with("operation", "connect"), session.describe()["id"].take());
    let [allowed, denied] = receipts.0.as_slice() else { panic!("not two: {receipts:#?}") };
    for (receipt, result, reason) in
        [(allowed, "committed", "AUTHORIZED"), (denied, "denied", "NO_PASS")]
    {
        assert_eq!(receipt["commit_result"], result);
        assert_eq!(receipt["reason"], reason);
        assert_eq!(receipt["gate"], "kernel");
        assert_eq!(receipt["operation"], "connect");
        assert_eq!(receipt["target"], server.to_string());
        assert_eq!(receipt["session"], id);
        assert_eq!(receipt["pid"], probe.pid());
        assert_eq!(receipt["process"], "pass-tests");
        assert!(!receipt.to_string().contains("private payload"));
    }
    assert_eq!(allowed["pass_id"], pass["pass_id"]);
    assert_eq!(allowed["nonce"], pass["nonce"]);
    assert_eq!(allowed["action_hash"], pass["action_binding"]["allowed_fingerprint"]);
    assert_eq!(allowed["policy_digest"], pass["policy_binding"]["policy_digest"]);
    assert_eq!(allowed["state_digest"], pass["state_binding"]["state_digest"]);
    assert_eq!(allowed["bound_by"], "address");
    assert!(allowed["receipt_sequence"].as_u64() < denied["receipt_sequence"].as_u64());
}

/// Promise 8.
fn verify_catches_edits_removals_reordering_and_cuts() {
    let mut node = Node::running();
    connect(&node, 5);
    node.stop();
    let segment = segments(&node.path("lib/log")).pop().unwrap();
    let text = fs::read_to_string(node.path(&format!("lib/log/{segment}"))).unwrap();
    let lines: Vec<String> = text.split_inclusive('\n').map(String::from).collect();
    let at = lines
        .iter()
        .position(|line| line.contains(r#""committed""#) && line.contains(LOCAL))
        .unwrap();

    let verify_after = |change: &dyn Fn(&mut Vec<String>)| {
        let (copy, mut lines) = (copy_log(&node), lines.clone());
        change(&mut lines);
        fs::write(format!("{copy}/{segment}"), lines.concat()).unwrap();
        node.cli(&format!("receipts verify {copy}"))
    };
    verify_after(&|_| {}).ok();
    verify_after(&|lines| lines[at] = lines[at].replace(LOCAL, "127.0.0.2")).exits(1);
    verify_after(&|lines| drop(lines.remove(at))).exits(1);
    verify_after(&|lines| drop(lines.remove(0))).exits(1);
    verify_after(&|lines| lines.swap(at, at + 1)).exits(1);
    verify_after(&|lines| lines.insert(at, lines[at].clone())).exits(1);
    verify_after(&|lines| lines.truncate(at + 1)).exits(1);
    verify_after(&|lines| drop(lines.pop())).exits(1);
    verify_after(&|lines| lines.last_mut().unwrap().truncate(20)).exits(1);

    let other_key = guest::scratch("key");
    node.cli(&format!("keygen --out {other_key}")).ok();
    node.cli(&format!("receipts verify --key {other_key}.pub.pem")).exits(1);
}

/// Promise 8.
fn verify_tells_a_killed_log_from_a_closed_one() {
    let mut node = Node::running();
    connect(&node, 3);
    node.kill();
    assert_eq!(node.json("receipts verify")["closed"], false);
    node.start();
    node.stop();
    let report = node.json("receipts verify");
    assert!(report["closed"] == true && report["gaps"] == 0, "{report}");
    assert_eq!(node.receipts().committed().count(), 3);
}

/// Promise 8.
fn kept_checkpoint_detects_a_rollback() {
    let mut node = Node::running();
    connect(&node, 1);
    node.stop();
    let earlier = copy_log(&node);
    node.start();
    connect(&node, 1);
    node.stop();
    let later = copy_log(&node);
    let verify =
        |log, kept| node.cli(&format!("receipts verify {log} --checkpoint {kept}/head.json"));
    verify(&earlier, &earlier).ok();
    verify(&later, &earlier).ok();
    verify(&earlier, &later).exits(1);
}

/// Promises 2 and 8.
fn rotation_loses_no_receipt_nonce_or_budget() {
    let (mut node, server) = (Node::with_config(r#"segment_size = "64KB""#), Server::tcp(LOCAL));
    let (session, log) = (node.session(""), node.path("lib/log"));
    let pass = session.grant(&format!("--net {server} --uses 610"));
    let mut probe = session.probe();
    let batch = || Op::Race { to: server.address, threads: 1, tries: 100, pause_ms: 0 };
    for _ in 0..6 {
        assert_eq!(probe.call(batch()), Ok(100));
        session.receipts();
    }
    let compressed = || segments(&log).iter().filter(|name| name.ends_with(".gz")).count();
    wait_until("two segments are closed and compressed", || compressed() >= 2);

    node.kill();
    node.start();
    session.present(&pass).blocked("NONCE_REPLAYED");
    assert_eq!(probe.call(batch()), Ok(10));
    assert_eq!(server.arrivals(), 610);
    assert_eq!(session.receipts().committed().count(), 610);
    node.stop();
    node.verify_log();

    for missing in &segments(&log)[..2] {
        let copy = copy_log(&node);
        fs::remove_file(format!("{copy}/{missing}")).unwrap();
        node.cli(&format!("receipts verify {copy}")).exits(1);
    }
}

/// Leaves `times` committed receipts on disk.
fn connect(node: &Node, times: usize) {
    let server = Server::tcp(LOCAL);
    let session = node.session(&format!("--net {server}"));
    let race = Op::Race { to: server.address, threads: 1, tries: times, pause_ms: 0 };
    session.probe().call(race).unwrap();
    assert_eq!(session.receipts().committed().count(), times as u64);
}

fn copy_log(node: &Node) -> String {
    let copy = guest::scratch("log");
    sh(&format!("cp -R {} {copy}", node.path("lib/log")));
    copy
}

/// The names of a log's segments, oldest first.
fn segments(log: &str) -> Vec<String> {
    let names = fs::read_dir(log).unwrap().map(|e| e.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<_> =
        names.filter(|name| name.trim_end_matches(".gz").ends_with(".jsonl")).collect();
    names.sort();
    names
}
