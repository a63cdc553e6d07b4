//! Uses and bytes.

use pass_tests::{DENIED, Node, Op, Server, Test, guest, test};

use super::LOCAL;

pub fn tests() -> Vec<Test> {
    vec![
        test(racing_threads_spend_exactly_the_budget),
        test(spending_the_last_use_closes_nothing),
        test(failed_connection_is_not_refunded),
        test(passes_for_one_destination_add_up),
        test(byte_budget_delivers_nearly_all_and_no_more),
        test(byte_budget_spans_connections),
        test(byte_budget_counts_datagram_payload),
        test(aggregate_key_is_one_budget_across_sessions),
        test(renewal_refunds_nothing_and_keeps_streams_open),
    ]
}

/// Promises 2 and 4.
fn racing_threads_spend_exactly_the_budget() {
    let session = Node::shared().session("");
    let mut probe = session.probe();
    for _ in 0..10 {
        let server = Server::tcp(LOCAL);
        session.grant(&format!("--net {server} --uses 3"));
        let race = Op::Race { to: server.address, threads: 32, tries: 1, pause_ms: 0 };
        assert_eq!(probe.call(race), Ok(3));
        assert_eq!(server.arrivals(), 3);
    }
    let receipts = session.receipts();
    assert_eq!((receipts.committed().count(), receipts.denied().count()), (10 * 3, 10 * 29));
}

fn spending_the_last_use_closes_nothing() {
    let server = Server::tcp(LOCAL);
    let session = Node::shared().session(&format!("--net {server} --uses 1"));
    let mut holder = session.probe();
    holder.connect(server.address).unwrap();
    assert_eq!(session.probe().connect(server.address), DENIED);
    assert_eq!(session.receipts().committed().count(), 1);
    holder.write("still open").unwrap();
    server.assert_received(&["still open"]);
}

/// Promise 2.
fn failed_connection_is_not_refunded() {
    let address = "127.3.0.1:7001";
    let session = Node::shared().session(&format!("--net {address} --uses 1"));
    let mut probe = session.probe();
    assert_eq!(probe.connect(address.parse().unwrap()).unwrap_err().0, libc::ECONNREFUSED);
    let server = Server::tcp(address);
    assert_eq!(probe.connect(server.address), DENIED);
    assert_eq!(server.arrivals(), 0);
}

/// Promise 2.
fn passes_for_one_destination_add_up() {
    let (session, server) = (Node::shared().session(""), Server::tcp(LOCAL));
    let passes = [2, 3].map(|uses| session.grant(&format!("--net {server} --uses {uses}")));
    let race = Op::Race { to: server.address, threads: 1, tries: 10, pause_ms: 0 };
    assert_eq!(session.probe().call(race), Ok(5));
    assert_eq!(server.arrivals(), 5);
    let committed = session.receipts().committed();
    assert_eq!(passes.map(|pass| committed.with("pass_id", pass.id()).count()), [2, 3]);
}

/// Promise 2.
fn byte_budget_delivers_nearly_all_and_no_more() {
    for address in [LOCAL, "::1"] {
        let server = Server::tcp(address);
        let session = Node::shared().session(&format!("--net {server} --bytes 1MB"));
        let mut probe = session.probe();
        probe.connect(server.address).unwrap();
        eprintln!("the upload ended with {:?}", probe.call(Op::Upload(50_000_000)).unwrap_err());
        server.wait_for_bytes(900_001);
        assert!(server.bytes() <= 1_000_000, "{} bytes arrived", server.bytes());
    }
}

/// Promise 2.
fn byte_budget_spans_connections() {
    let server = Server::tcp(LOCAL);
    let session = Node::shared().session(&format!("--net {server} --bytes 1MB"));
    let mut probes = [(); 4].map(|()| session.probe());
    for probe in &mut probes {
        probe.connect(server.address).unwrap();
    }
    for probe in &mut probes {
        probe.start(Op::Upload(50_000_000));
    }
    for probe in &mut probes {
        probe.finish().unwrap_err();
    }
    server.wait_for_bytes(700_000);
    assert!(server.bytes() <= 1_000_000, "{} bytes arrived", server.bytes());
}

/// Promise 2.
fn byte_budget_counts_datagram_payload() {
    let server = Server::udp(LOCAL);
    let session = Node::shared().session(&format!("--net udp://{server} --bytes 3KB"));
    let (mut probe, payload) = (session.probe(), "x".repeat(1000));
    probe.udp(server.address, &payload).unwrap();
    for _ in 0..2 {
        probe.call(Op::SendTo(server.address, payload.clone())).unwrap();
    }
    probe.call(Op::SendTo(server.address, "y".into())).unwrap_err();
    server.assert_received(&[payload.as_str(); 3]);
}

/// Promise 2.
fn aggregate_key_is_one_budget_across_sessions() {
    let (node, server) = (Node::shared(), Server::tcp(LOCAL));
    let (first, second) = (node.session(""), node.session(""));
    let grant = format!("--net {server} --uses 1 --aggregate-key {}", guest::unique("budget"));
    first.grant(&grant);
    first.probe().tcp(server.address, "first").unwrap();
    second.present(&second.issue(&grant)).blocked("BUDGET_EXHAUSTED");
    assert_eq!(second.probe().tcp(server.address, "second"), DENIED);
    server.assert_received(&["first"]);
}

/// Promises 2 and 5.
fn renewal_refunds_nothing_and_keeps_streams_open() {
    let mut node = Node::with_config(r#"renewal = "4s""#);
    let (counted, streamed) = (Server::tcp(LOCAL), Server::tcp(LOCAL));
    let session = node.session(&format!("--net {counted} --net {streamed} --uses 800"));
    let mut uploader = session.probe();
    uploader.start_upload(streamed.address);

    // The budget lasts ten seconds or more, and the race goes on through further renewals.
    let race = Op::Race { to: counted.address, threads: 8, tries: 160, pause_ms: 100 };
    assert_eq!(session.probe().call(race), Ok(800));
    assert_eq!(counted.arrivals(), 800);
    assert_eq!(session.receipts().committed().with("target", &counted).count(), 800);
    assert_eq!(uploader.poll(), None, "a renewal cut the stream");
    streamed.wait_for_bytes(streamed.bytes() + 1);

    // Shows that renewal is what kept the stream open.
    node.kill();
    uploader.finish().unwrap_err();
}
