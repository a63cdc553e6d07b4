//! The admin socket, a session's API and the metrics.

use std::fs;
use std::net::TcpStream;
use std::os::unix::net::UnixListener;
use std::time::Instant;

use pass_tests::{Node, Test, sh, test, wait_until};
use serde_json::{Value, json};

use super::rig::{self, REFUNDS, admin, api, capped, dial, member, refund, root, under};
use super::rows::{assert_fills, assert_refused, assert_sizes, assert_waits, padded, stretched};
use super::wire::Wire;
use crate::suites::authority::rig::{sign, trust};

const STRANGER: u32 = 20_000;

pub fn tests() -> Vec<Test> {
    vec![
        test(silent_peers_are_given_up_in_time),
        test(each_caller_has_its_size_of_request),
        test(a_list_of_reviews_takes_a_fresh_signature),
        test(connections_are_counted_and_leave_room_for_others),
    ]
}

fn silent_peers_are_given_up_in_time() {
    const METRICS: &str = "127.0.11.1:9100";
    let node = capped(&format!("metrics = '{METRICS}'"));
    let (session, start) = (under(&node, REFUNDS), Instant::now());
    let [head, body] = [(); 2].map(|()| api(&session));
    let resolver = dial(&session, "127.0.0.1:53", 1).remove(0);
    let (stranger, scraper) =
        (admin(&node, STRANGER, STRANGER), Wire::new(TcpStream::connect(METRICS).unwrap()));
    head.send("GET /v1/session HTTP/1.1\r\n");
    body.send("POST /v1/check HTTP/1.1\r\nContent-Length: 9\r\n\r\n{");

    let mute = Node::stopped();
    fs::create_dir(mute.path("run")).unwrap();
    let listener = UnixListener::bind(mute.path("run/admin.sock")).unwrap();
    let keep_busy =
        || while stranger.get("/v1/status") != Err("closed".into()) && stranger.is_silent() {};
    assert_waits(
        start,
        &[
            ("a head", 60, &|| head.wait_until_closed()),
            ("a body", 60, &|| body.wait_until_closed()),
            ("a busy connection that is not root's", 60, &keep_busy),
            ("a connection for metrics", 10, &|| scraper.wait_until_closed()),
            ("a connection to the resolver", 30, &|| resolver.wait_until_closed()),
            ("a command", 60, &|| _ = mute.cli("status").exits(1).warns("within a minute")),
        ],
    );
    drop(listener);
    api(&session).get("/v1/session").unwrap();
}

fn each_caller_has_its_size_of_request() {
    let node = rig::capped_for_members("");
    trust_approver(&node);
    let (session, list) = (under(&node, REFUNDS), listing(&node, 0));
    let mandate = json!({"actions": "refund"});
    let own = json!({"name": "own", "mode": "landlock", "mandate": mandate});
    member(&node).post("/v1/sessions", own).unwrap();
    let check = |wire: Wire, name: &str, len| {
        let body = padded(json!({"grant": {"tool": refund()}}), len);
        wire.post(&format!("/v1/check?session={name}"), body).map(drop)
    };
    let by_stranger =
        |len| admin(&node, STRANGER, STRANGER).post("/v1/reviews", padded(&list, len)).map(drop);
    let head = |text: String| api(&session).send(text).answer().map(drop);
    let line = "GET /v1/session HTTP/1.1\r\n";
    let too_large = r#"400 {"error":"a request may not be larger"#;
    assert_sizes(&[
        ("root", 16 << 20, too_large, &|len| check(root(&node), &session.name, len)),
        ("a member", 1 << 20, too_large, &|len| check(member(&node), "own", len)),
        ("a session", 256 << 10, too_large, &|len| check(api(&session), "", len)),
        ("anyone else", 64 << 10, too_large, &by_stranger),
        ("a head", 64 << 10, "431", &|len| head(stretched(format!("{line}A: ~\r\n\r\n"), len))),
        ("headers", 100, "431", &|count| head(format!("{line}{}\r\n", "A: b\r\n".repeat(count)))),
    ]);

    // Twice the cap on memory.
    let endless = api(&session);
    endless.send(format!("POST /v1/check HTTP/1.1\r\nContent-Length: {}\r\n\r\n", 512 << 20));
    let mebibyte = vec![b' '; 1 << 20];
    (0..512).for_each(|_| _ = endless.send(&mebibyte));
    endless.answer().unwrap_err();
    check(api(&session), "", 100).unwrap();
}

fn a_list_of_reviews_takes_a_fresh_signature() {
    let node = capped("");
    trust_approver(&node);
    let list = |ahead| admin(&node, STRANGER, STRANGER).post("/v1/reviews", listing(&node, ahead));
    for sign in [-1, 1] {
        list(sign * 55).unwrap();
        assert_refused(list(sign * 65), "sign a new one");
    }
}

fn connections_are_counted_and_leave_room_for_others() {
    const METRICS: &str = "127.0.11.2:9100";
    let node = capped(&format!("metrics = '{METRICS}'"));
    let [session, other] = [(); 2].map(|()| under(&node, REFUNDS));
    let mut wires = dial(&session, "pass.internal:80", 256);
    for more in [256, 1] {
        // Before more come, so that the kernel's queue has room.
        wires.iter().for_each(|wire| _ = wire.get("/v1/session").unwrap());
        wires.extend(dial(&session, "pass.internal:80", more));
    }
    assert!(wires[512].send("GET /v1/session HTTP/1.1\r\n\r\n").is_silent());
    api(&other).get("/v1/session").unwrap();
    wires.remove(0);
    wires[511].answer().unwrap();

    let seat = |user: usize| {
        let wire = admin(&node, STRANGER + user as u32, STRANGER);
        let refusal = wire.get("/v1/status").unwrap_err();
        if refusal.starts_with("403") { Ok(wire) } else { Err(refusal) }
    };
    let first = assert_fills(8, "closed", |_| seat(0));
    let _others = assert_fills(120, "closed", |index| seat(1 + index / 8));
    root(&node).get("/v1/status").unwrap();
    drop(first);
    wait_until("a seat is free", || seat(99).is_ok());

    let scrapers = [(); 33].map(|()| Wire::new(TcpStream::connect(METRICS).unwrap()));
    let scrape = |index: usize| scrapers[index].send("GET /healthz HTTP/1.1\r\n\r\n").answer();
    assert_eq!([scrape(32), scrape(31)], [Err("closed".into()), Ok("ok\n".into())]);
}

fn trust_approver(node: &Node) {
    let config = fs::read_to_string(node.path("etc/config.toml")).unwrap();
    node.configure(&(config + &trust(node, "approver", "'approvals'")));
}

/// Signed by a clock that is this many seconds ahead.
fn listing(node: &Node, ahead: i32) -> Value {
    let time = sh(&format!("date -u -d '{ahead} seconds' +%FT%TZ"));
    sign(node, "approver", "review-list", &json!({"time": time.trim()}))
}
