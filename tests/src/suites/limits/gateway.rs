//! What a session's clients can send to the gateway.

use std::net::TcpStream;
use std::{fs, thread};

use http_body_util::Empty;
use hyper::{Request, body::Bytes, client::conn::http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use pass_tests::{Node, Session, Test, guest, sh, test, wait_until};
use serde_json::json;

use super::rig::{api, assert_recovers, capped, dial, inside, start, under};
use super::rows::{MOMENT, assert_fills, assert_refused, assert_sizes, stretched};
use crate::suites::gateway::lab::Lab;
use crate::suites::names::rig::Rig;

const GETS: &str = "allow = { http = 'GET http://HOST/*', upgrade = 'websocket' }";

pub fn tests() -> Vec<Test> {
    vec![
        test(a_session_has_256_inspected_hosts),
        test(a_request_past_a_limit_never_arrives),
        test(http2_has_100_streams_and_a_smaller_head),
        test(a_session_has_512_upgraded_connections),
        test(a_held_body_leaves_the_disk_to_the_log),
    ]
}

fn lab(mandate: &str) -> (Lab, Session) {
    let lab = Lab::new().on(capped(&Rig::config()));
    let session = under(lab.node(), &lab.spell(mandate));
    (lab, session)
}

fn a_session_has_256_inspected_hosts() {
    let mut node = capped("");
    let wire = api(&under(&node, "allow = { net = '*.many.test:443', onRequest = true }"));
    let ask =
        |host| wire.ask(json!({"http": {"request": format!("GET https://h{host}.many.test/")}}));
    assert_fills(256, "CAPACITY_EXCEEDED", ask);
    ask(0).unwrap();
    assert_recovers(&mut node);
}

fn a_request_past_a_limit_never_arrives() {
    let longest = "X".repeat(32);
    let (mut lab, session) =
        lab(&format!("allow = {{ http = ['GET http://HOST/*', '{longest} http://HOST/*'] }}"));
    let send = |text: String| dial(&session, (&*lab.host, 80), 1)[0].send(text).answer().map(drop);
    let head =
        |line: &str, more: &str| format!("{line} HTTP/1.1\r\nHost: {}\r\n{more}\r\n", lab.host);
    assert_sizes(&[
        ("a method", 32, "400", &|len| send(head(&format!("{} /", "X".repeat(len)), ""))),
        ("a path", 16 << 10, "400", &|len| {
            send(head(&format!("GET {}", stretched("/~", len)), ""))
        }),
        ("headers", 100, "431", &|count| send(head("GET /", &"A: b\r\n".repeat(count - 1)))),
    ]);
    // The limit is that of a buffer, which one read can overshoot.
    let of_length = |len| send(stretched(head("GET /", "A: ~\r\n"), len));
    of_length(256 << 10).unwrap();
    of_length(1 << 20).unwrap_err();
    assert_eq!((lab.origin.seen().len(), session.receipts().committed().count()), (4, 4));
    assert_recovers(lab.own_node());
}

fn http2_has_100_streams_and_a_smaller_head() {
    let (lab, session) = lab(GETS);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let connect = || {
        let stream = inside(&session.cgroup, || TcpStream::connect((&*lab.host, 80)).unwrap());
        stream.set_nonblocking(true).unwrap();
        runtime.block_on(async {
            let stream = TokioIo::new(tokio::net::TcpStream::from_std(stream).unwrap());
            let mut client = http2::Builder::new(TokioExecutor::new());
            let (sender, driver) =
                client.initial_max_send_streams(1).handshake(stream).await.unwrap();
            tokio::spawn(driver);
            sender
        })
    };
    let get = |path: &str, len| {
        let request = Request::get(format!("http://{}{path}", lab.host));
        request.header("a", "x".repeat(len)).body(Empty::<Bytes>::new()).unwrap()
    };
    // HTTP/2 counts the other fields, and 32 bytes more for each.
    let is_served = |len| {
        let reply = runtime.block_on(connect().send_request(get("/", len)));
        reply.is_ok_and(|reply| reply.status() == 200)
    };
    assert!(is_served(15 << 10) && !is_served(64 << 10));
    let receipts = || session.receipts().committed().count();
    // The mock takes less than the gateway does, so here the receipt tells.
    is_served(63 << 10);
    assert_eq!(receipts(), 2);

    let (mut sender, before) = (connect(), lab.origin.seen().len());
    let replies: Vec<_> = (0..101).map(|_| sender.send_request(get("/hang", 1))).collect();
    thread::scope(|scope| {
        scope.spawn(|| {
            for reply in replies {
                assert_eq!(runtime.block_on(reply).unwrap().status(), 200);
            }
        });
        wait_until("the streams are open", || lab.origin.seen().len() >= before + 100);
        thread::sleep(MOMENT);
        let at_once = lab.origin.seen().len() - before;
        lab.origin.release();
        assert_eq!(at_once, 100);
    });
}

fn a_session_has_512_upgraded_connections() {
    let (lab, session) = lab(GETS);
    let request = lab.spell(
        "GET /socket HTTP/1.1\r\nHost: HOST\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
    );
    let mut waiting = Vec::new();
    let mut upgrade = |_| {
        if waiting.is_empty() {
            waiting = dial(&session, (&*lab.host, 80), 64);
        }
        let wire = waiting.pop().unwrap();
        wire.send(&request).answer().map(|_| wire)
    };
    let mut held = assert_fills(512, "502", &mut upgrade);
    assert_eq!(lab.origin.seen().len(), 512);
    // The mock echoes, so each has had its buffers.
    held.iter().for_each(|wire| _ = wire.send_with("HTTP/1.1 200 OK", "echo").answer().unwrap());
    held.pop();
    wait_until("a place is free", || upgrade(0).is_ok());
}

fn a_held_body_leaves_the_disk_to_the_log() {
    let (disk, body) = (guest::SmallDisk::new(280), "x".repeat(5 << 20));
    let lab = Lab::new().on(start(Node::at(&disk.path), &Rig::config(), "--network-only"));
    let digest = &sh(&format!("sha256sum {}", guest::file(&body)))[..64];
    let rule =
        format!("allow = {{ http = 'PUT http://HOST/', body = 'sha256:{digest}:{}' }}", body.len());
    let session = under(lab.node(), &lab.spell(&rule));
    let head = lab.spell("PUT / HTTP/1.1\r\nHost: HOST");
    let put = || dial(&session, (&*lab.host, 80), 1)[0].send_with(&head, &body).answer();
    put().unwrap();
    fs::write(format!("{}/filler", disk.path), vec![1; 24 << 20]).unwrap();
    assert_refused(put(), "INVALID_EXECUTION_CONTEXT");
    lab.assert_got(&["PUT HOST/ (5242880 bytes)"]);
}
