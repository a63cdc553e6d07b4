//! Webhooks that are slow, fail, or say too much, and the collector.

use std::sync::mpsc;
use std::time::Instant;

use pass_tests::{Node, PATIENCE, Test, test, wait_until};
use serde_json::{Value, json};

use super::reviews::open;
use super::rig::{api, capped, start, under};
use super::rows::{MOMENT, assert_waits, padded};
use super::wire::Wire;
use crate::suites::authority::rig::{sign, trust};

pub fn tests() -> Vec<Test> {
    vec![
        test(a_call_has_30_seconds_and_4_attempts).deadline(300),
        test(calls_queue_beyond_16_and_a_long_reply_is_ignored),
        test(the_collector_gets_a_backlog_a_mebibyte_at_a_time),
    ]
}

/// A node, a session's API, and each call to its webhook with the item that it is about.
fn hooked() -> (Node, Wire, mpsc::Receiver<(Wire, Value)>) {
    let (sender, calls) = mpsc::channel();
    let port = Wire::serve(move |call| {
        let mut notice: Value = call.receive().unwrap().body.parse().unwrap();
        let _ = sender.send((call, notice["content"].take()));
    });
    let node = Node::stopped();
    let verifier = trust(&node, "verifier", "'verdicts'");
    let config = format!("{verifier}[[webhook]]\nurl = 'http://127.0.0.1:{port}/'");
    let node = start(node, &config, "--network-only");
    let wire = api(&under(&node, "allow = { action = '*', verifier = true }"));
    (node, wire, calls)
}

fn a_call_has_30_seconds_and_4_attempts() {
    let ((_node, wire, calls), start) = (hooked(), Instant::now());
    open(&wire, 0).unwrap();
    let (first, _) = calls.recv_timeout(PATIENCE).unwrap();
    assert_waits(start, &[("a call", 30, &|| first.wait_until_closed())]);
    for _ in 1..4 {
        let (call, _) = calls.recv_timeout(2 * PATIENCE).unwrap();
        call.send_with("HTTP/1.1 500 Failed", "");
    }
    assert!(calls.recv_timeout(PATIENCE + 5 * MOMENT).is_err(), "there was a fifth attempt");
}

fn calls_queue_beyond_16_and_a_long_reply_is_ignored() {
    let (node, wire, calls) = hooked();
    (0..18).for_each(|index| _ = open(&wire, index).unwrap());
    let held: Vec<_> = (0..16).map(|_| calls.recv_timeout(PATIENCE).unwrap()).collect();
    let mut later = Vec::new();
    for ((call, item), len) in held.iter().zip([(64 << 10) + 1, 64 << 10]) {
        assert!(calls.recv_timeout(MOMENT).is_err(), "there was a 17th call");
        let (id, hash) = (&item["id"], &item["action_hash"]);
        let ruling = json!({"review_id": id, "action_hash": hash, "decision": "once"});
        call.send_with(
            "HTTP/1.1 200 OK",
            &padded(sign(&node, "verifier", "approval", &ruling), len),
        );
        later.push(calls.recv_timeout(PATIENCE).unwrap());
    }
    let status = |index: usize| {
        let id = held[index].1["id"].as_str().unwrap();
        wire.get(&format!("/v1/review?id={id}")).unwrap()["status"].take()
    };
    wait_until("the shorter reply counts", || status(1) == "approved");
    assert_eq!(status(0), "open");
}

fn the_collector_gets_a_backlog_a_mebibyte_at_a_time() {
    let (sender, batches) = mpsc::channel();
    let port = Wire::serve(move |call| {
        while let Some(batch) = call.receive() {
            let _ = sender.send(batch.body.len());
            call.send_with("HTTP/1.1 200 OK", "");
        }
    });
    let mut node = capped("");
    let wire = api(&under(&node, "reviewTheRest = true"));
    for index in 0..100 {
        let action = json!({"action": index.to_string(), "note": "x".repeat(30_000)});
        wire.ask(json!({"tool": action})).unwrap_err();
    }
    node.stop();
    node.configure(&format!("collector = 'http://127.0.0.1:{port}/'"));
    node.start_with("--network-only");
    wait_until("all is shipped", || node.json("status")["unshipped"] == 0);
    let sizes: Vec<_> = batches.try_iter().collect();
    // A batch ends with the record that takes it past the limit.
    let is_full = |len: &&usize| (1 << 20..(1 << 20) + 32_000).contains(*len);
    assert!(sizes.iter().filter(is_full).count() == 2 && sizes[2] < 1 << 20, "{sizes:?}");
}
