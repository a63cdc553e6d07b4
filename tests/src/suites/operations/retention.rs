//! The log's bounds, each session's share of it, and the collector.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead as _, BufReader, Read as _, Write as _},
    net::TcpListener,
    sync::mpsc,
    thread,
};

use pass_tests::{
    DENIED, Node, Op, Receipts, Reply, Server, Session, Test, guest, sh, test, wait_until,
};
use serde_json::Value;

use super::LOCAL;

pub fn tests() -> Vec<Test> {
    let tests = [
        test(log_keeps_to_its_size_and_what_remains_verifies),
        test(old_records_go_and_what_they_spent_stays_spent),
        test(session_over_its_quota_is_denied_and_others_are_not),
        test(collector_gets_every_record_through_an_outage_and_a_crash),
    ];
    tests.map(Test::on_any_kernel).into()
}

const SMALL: &str = "segment_size = '20kB'\nmax_log_size = '200kB'\nsession_quota = '100kB'\n";

/// Tries a hundred connections, and gives how many were made.
fn hundred(session: &Session, server: &Server) -> u64 {
    let race = Op::Race { to: server.address, threads: 1, tries: 100, pause_ms: 0 };
    let made = session.probe().call(race).unwrap();
    session.describe();
    made
}

/// A session that leaves a hundred receipts and ends.
fn other_work(node: &Node, server: &Server) {
    let session = node.session(&format!("--net {server}"));
    assert_eq!(hundred(&session, server), 100);
    session.close();
}

fn read_log(node: &Node, args: &str) -> Reply {
    node.cli(&format!("receipts {args}")).ok()
}

fn pruned(node: &Node) -> u64 {
    read_log(node, "verify --json").json()["pruned"].as_u64().unwrap()
}

/// Promise 4.
fn log_keeps_to_its_size_and_what_remains_verifies() {
    let (mut node, server) = (Node::with_config(SMALL), Server::tcp(LOCAL));
    let (session, log) = (node.session(""), node.path("lib/log"));
    let pass = session.grant(&format!("--net {server} --uses 110"));
    assert_eq!(hundred(&session, &server), 100);
    wait_until("its receipts have gone", || {
        other_work(&node, &server);
        pruned(&node) > 300
    });
    let size: u64 = sh(&format!("cat {log}/*.jsonl* | wc -c")).trim().parse().unwrap();
    assert!(size < 300_000, "{size}");

    node.kill();
    node.start();
    session.present(&pass).blocked("NONCE_REPLAYED");
    assert_eq!(hundred(&session, &server), 10);
    assert!(read_log(&node, "verify").stdout.contains("were pruned"));
    node.stop();
    sh(&format!("cd {log}; rm $(ls 0* | head -1 | cut -d. -f1).*"));
    node.cli("receipts verify").fails();
}

fn old_records_go_and_what_they_spent_stays_spent() {
    let (mut node, server) = (Node::with_config("max_log_age = '2s'"), Server::tcp(LOCAL));
    let session = node.session("");
    let pass = session.grant(&format!("--net {server} --uses 100"));
    assert_eq!(hundred(&session, &server), 100);
    wait_until("the receipts have gone", || {
        // Each start looks at the log's age.
        node.stop();
        node.start();
        pruned(&node) > 100
    });
    assert_eq!(Receipts(read_log(&node, "list --json").json_lines()).committed().count(), 0);
    session.present(&pass).blocked("NONCE_REPLAYED");
    assert_eq!((hundred(&session, &server), server.arrivals()), (0, 100));
}

/// Promise 6.
fn session_over_its_quota_is_denied_and_others_are_not() {
    let (mut node, server) = (Node::with_config("session_quota = '100kB'"), Server::tcp(LOCAL));
    let [greedy, modest] = [(); 2].map(|()| node.session(&format!("--net {server}")));
    let mut made = 0;
    wait_until("the quota is reached", || {
        let more = hundred(&greedy, &server);
        made += more;
        more == 0
    });
    assert!((100..1000).contains(&made), "{made}");
    assert_eq!(greedy.receipts().committed().count(), made);
    node.kill();
    node.start();
    assert_eq!(greedy.probe().connect(server.address), DENIED);
    assert_eq!(hundred(&modest, &server), 100);
    assert_eq!(node.json("status")["over_quota"], 1);

    node.configure("session_quota = '10MB'");
    node.signal(libc::SIGHUP);
    wait_until("the larger quota holds", || greedy.probe().connect(server.address).is_ok());
}

/// Promise 4.
fn collector_gets_every_record_through_an_outage_and_a_crash() {
    let (listener, server) = (TcpListener::bind((LOCAL, 0)).unwrap(), Server::tcp(LOCAL));
    let (url, is_up) = (listener.local_addr().unwrap(), guest::scratch("up"));
    let mut node = Node::with_config(&format!("{SMALL}collector = 'http://{url}/'"));
    let batches = collect(listener, is_up.clone());
    (0..30).for_each(|_| other_work(&node, &server));
    assert_eq!(pruned(&node), 0, "records went before the collector had them");

    fs::write(is_up, "").unwrap();
    node.kill();
    node.start();
    other_work(&node, &server);
    let written = read_log(&node, "verify --json").json()["records"].as_u64().unwrap();
    let (mut lines, mut head) = (BTreeMap::new(), None);
    wait_until("the collector has all, and a signed head", || {
        for batch in batches.try_iter() {
            let seq =
                |line: &str| serde_json::from_str::<Value>(line).unwrap()["seq"].as_u64().unwrap();
            lines.extend(batch.lines.lines().map(|line| (seq(line), format!("{line}\n"))));
            head = batch.head;
        }
        lines.contains_key(&written) && head.is_some()
    });
    let head = guest::file(head.unwrap());
    let copy = guest::scratch("copy");
    fs::create_dir(&copy).unwrap();
    fs::write(format!("{copy}/{:020}.jsonl", 1), lines.into_values().collect::<String>()).unwrap();
    let report = node.json(&format!("receipts verify {copy} --checkpoint {head}"));
    assert!(report["pruned"] == 0 && report["receipts"].as_u64() >= Some(3100), "{report}");
    wait_until("what was shipped goes", || {
        other_work(&node, &server);
        pruned(&node) > 0
    });
}

struct Batch {
    lines: String,
    head: Option<String>,
}

/// Takes batches while the file `is_up` exists, and answers with an error before.
fn collect(listener: TcpListener, is_up: String) -> mpsc::Receiver<Batch> {
    let (sender, batches) = mpsc::channel();
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten().map(BufReader::new) {
            let lines = stream.by_ref().lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let header = |name: &str| head.iter().find_map(|line| line.strip_prefix(name));
            let mut batch =
                vec![0; header("content-length: ").map_or(0, |len| len.parse().unwrap())];
            let head = header("pass-agent-head: ").map(String::from);
            let is_taken = stream.read_exact(&mut batch).is_ok()
                && fs::exists(&is_up).unwrap()
                && sender.send(Batch { lines: String::from_utf8(batch).unwrap(), head }).is_ok();
            let status = if is_taken { 204 } else { 503 };
            let _ = write!(stream.get_mut(), "HTTP/1.1 {status} -\r\nConnection: close\r\n\r\n");
        }
    });
    batches
}
