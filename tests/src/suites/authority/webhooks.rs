//! Webhooks and outside verifiers, whose side is played with OpenSSL. Also the metrics, which
//! need a node that nothing else uses.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use pass_tests::{DENIED, Node, Server, Test, guest, sh, test, wait_until};
use serde_json::{Value, json};

use super::rig::{LOCAL, inside, message, open_reviews, sign, trust, under};

pub fn tests() -> Vec<Test> {
    vec![test(only_a_verifiers_signed_answer_decides_and_status_counts_it).on_any_kernel()]
}

fn only_a_verifiers_signed_answer_decides_and_status_counts_it() {
    let (mut node, hook) = (Node::stopped(), TcpListener::bind((LOCAL, 0)).unwrap());
    hook.set_nonblocking(true).unwrap();
    let webhook = format!("[[webhook]]\nurl = 'http://{}/review'\n", hook.local_addr().unwrap());
    let issuers = trust(&node, "verifier", r#""verdicts""#) + &trust(&node, "other", r#""passes""#);
    node.configure(&(issuers + &webhook));
    node.start();

    let (free, servers) = (Server::tcp(LOCAL), [LOCAL; 5].map(Server::tcp));
    let [silent, unsigned, untrusted, denied, approved] = &servers;
    let names = servers.each_ref().map(Server::to_string);
    let mandate = format!("allow = [{{ net = '{free}' }}, {{ net = {names:?}, verifier = true }}]");
    let session = under(&node, &mandate);
    let ask = |server: &Server| {
        let verdict = inside(&session, &format!("ask --net {server}")).exits(4).json();
        let (stream, notice) = receive(&hook);
        assert_signed_by(&notice, &node.path("lib/node.pub.pem"));
        let item = &notice["content"];
        assert_eq!(item["id"], verdict["review_id"]);
        assert_eq!(item["reason"], "VERIFIER_REQUIRED");
        assert_eq!(item["action"], json!({"net": server.to_string()}));
        let (id, hash) = (&item["id"], &item["action_hash"]);
        (stream, json!({"action_hash": hash, "decision": "once", "review_id": id}))
    };

    let _held_open = ask(silent);
    let (stream, ruling) = ask(unsigned);
    answer(stream, &ruling);
    let (stream, ruling) = ask(untrusted);
    answer(stream, &sign(&node, "other", "approval", &ruling));
    let (stream, mut ruling) = ask(denied);
    ruling["decision"] = "deny".into();
    answer(stream, &sign(&node, "verifier", "approval", &ruling));
    let (stream, ruling) = ask(approved);
    answer(stream, &sign(&node, "verifier", "approval", &ruling));
    wait_until("the approval has minted a pass", || {
        session.describe()["grants"].as_array().unwrap().len() == 2
    });
    assert_eq!(open_reviews(&node, &session).len(), 3);

    let mut probe = session.probe();
    probe.tcp(approved.address, "verified").unwrap();
    probe.tcp(free.address, "free").unwrap();
    session.receipts();
    let status = node.json("status");
    assert_eq!(status["open_reviews"], 3, "{status}");
    assert_eq!(status["slow_lane_reasons"], json!({"VERIFIER_REQUIRED": 5}), "{status}");
    assert_eq!(status["receipt_emission"], 1.0, "{status}");
    for share in ["fast_path_coverage", "zero_wait_ratio"] {
        assert!(status[share].as_f64().is_some_and(|part| 0.0 < part && part < 1.0), "{status}");
    }

    for server in [silent, unsigned, untrusted, denied] {
        assert_eq!(probe.tcp(server.address, "undecided"), DENIED);
        assert_eq!(server.arrivals(), 0);
    }
    approved.assert_received(&["verified"]);
}

/// The next request's connection and body.
fn receive(hook: &TcpListener) -> (TcpStream, Value) {
    let mut accepted = None;
    wait_until("the webhook is called", || {
        accepted = hook.accept().ok();
        accepted.is_some()
    });
    let mut reader = BufReader::new(accepted.unwrap().0);
    let lines = reader.by_ref().lines().map(|line| line.unwrap().to_lowercase());
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    assert_eq!(head[0], "post /review http/1.1");
    let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")).unwrap();
    let body = serde_json::from_reader(reader.by_ref().take(length.parse().unwrap())).unwrap();
    (reader.into_inner(), body)
}

fn answer(mut stream: TcpStream, body: &Value) {
    let body = body.to_string();
    let head = format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}", body.len());
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).unwrap();
}

fn assert_signed_by(statement: &Value, key: &str) {
    let (message, raw) = (message("review", &statement["content"]), guest::scratch("signature"));
    sh(&format!(
        "echo {} | base64 -d > {raw}
         openssl pkeyutl -verify -rawin -pubin -inkey {key} -in {message} -sigfile {raw}",
        statement["signature"]
    ));
}
