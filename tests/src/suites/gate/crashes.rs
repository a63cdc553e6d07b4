//! The daemon dies, or the whole machine does.

use std::collections::BTreeSet;
use std::fs;

use pass_tests::guest::{self, DISK};
use pass_tests::{DENIED, Node, Op, Pass, Server, Session, Test, sh, test, wait_until};

use super::LOCAL;
use super::endings::ShortGrant;
use super::issuers::Issuer;

/// The same in both boots, because a pass names it.
const LASTING_SERVER: &str = "127.0.0.1:7001";

pub fn tests() -> Vec<Test> {
    vec![
        test(killed_daemon_opens_nothing_and_a_stream_runs_to_its_deadline),
        test(stopped_daemon_keeps_enforcing),
        test(restart_remembers_nonces_budgets_and_revocations),
        test(restarted_daemon_revokes_a_stream_from_before).on_one_kernel(),
        test(kills_under_load_lose_and_double_no_receipt),
        test(power_cut_readmits_no_unbound_pass)
            .on_one_kernel()
            .after_power_cut(unbound_pass_stays_spent),
        test(power_cut_refills_no_aggregate_budget)
            .on_one_kernel()
            .after_power_cut(aggregate_budget_stays_spent),
    ]
}

/// Promises 3 and 5.
fn killed_daemon_opens_nothing_and_a_stream_runs_to_its_deadline() {
    let (mut node, server, other) = (Node::running(), Server::tcp(LOCAL), Server::tcp(LOCAL));
    let session = node.session("");
    let (mut uploader, mut prober) = (session.probe(), session.probe());
    let grant = ShortGrant::new(&session, &server);
    uploader.start_upload(server.address);
    node.kill();

    server.wait_for_bytes(server.bytes() + 10_000);
    assert_eq!(prober.connect(other.address), DENIED);
    grant.assert_ends(&mut uploader, &server);
    assert_eq!(prober.connect(server.address), DENIED);
    assert_eq!((server.arrivals(), other.arrivals()), (1, 0));
}

/// Promise 5.
fn stopped_daemon_keeps_enforcing() {
    let (mut node, server) = (Node::running(), Server::tcp(LOCAL));
    let session = node.session(&format!("--net {server} --uses 1"));
    node.stop();
    let mut probe = session.probe();
    probe.tcp(server.address, "granted").unwrap();
    assert_eq!(probe.tcp(server.address, "spent"), DENIED);
    server.assert_received(&["granted"]);
}

/// Promises 2 and 4.
fn restart_remembers_nonces_budgets_and_revocations() {
    let (mut node, server, other) = (Node::running(), Server::tcp(LOCAL), Server::tcp(LOCAL));
    let session = node.session("");
    let mut probe = session.probe();
    let pass = session.grant(&format!("--net {server} --uses 3"));
    let [revoked, unused] = [(); 2].map(|()| session.issue(&format!("--net {other}")));
    session.present(&revoked).ok();
    node.cli(&format!("revoke {}", revoked.id())).ok();

    probe.tcp(server.address, "before").unwrap();
    node.kill();
    probe.tcp(server.address, "while down").unwrap();
    assert_eq!(probe.tcp(other.address, "revoked"), DENIED);
    node.start();
    probe.tcp(server.address, "after").unwrap();

    session.present(&pass).blocked("NONCE_REPLAYED");
    session.present(&revoked).blocked("PASS_REVOKED");
    assert_eq!(probe.tcp(server.address, "spent"), DENIED);
    assert_eq!(probe.tcp(other.address, "revoked"), DENIED);
    session.present(&unused).ok();
    probe.tcp(other.address, "unused").unwrap();
    server.assert_received(&["before", "while down", "after"]);
    other.assert_received(&["unused"]);

    let receipts = session.receipts().with("gate", "kernel");
    assert_eq!(receipts.committed().with("pass_id", pass.id()).count(), 3, "{receipts:#?}");
    assert_eq!(receipts.denied().count(), 3, "{receipts:#?}");
    assert_eq!(node.verify_log()["gaps"], 0);
}

/// Promises 3 and 5.
fn restarted_daemon_revokes_a_stream_from_before() {
    let (mut node, server) = (Node::running(), Server::tcp(LOCAL));
    let session = node.session(&format!("--net {server}"));
    let mut probe = session.probe();
    probe.connect(server.address).unwrap();
    node.kill();
    node.start();
    probe.write("survived").unwrap();
    server.assert_received(&["survived"]);
    probe.start_blocked_read();
    session.revoke();
    probe.finish().unwrap_err();
}

/// Promises 2, 4 and 5.
fn kills_under_load_lose_and_double_no_receipt() {
    let (mut node, server) = (Node::running(), Server::tcp(LOCAL));
    let session = node.session(&format!("--net {server} --uses 1000"));
    let mut probe = session.probe();
    let mut made = 0;
    for round in 1..=6 {
        probe.start(Op::Race { to: server.address, threads: 4, tries: 50, pause_ms: 10 });
        // A different point of the burst each time. The last round finds the budget spent.
        let kill_at = (made + 25 * round).min(1000) as usize;
        wait_until("the burst is under way", || server.arrivals() >= kill_at);
        node.kill();
        node.start();
        made += probe.finish().unwrap();
    }
    assert_eq!((made, server.arrivals()), (1000, 1000));
    let receipts = session.receipts();
    assert_eq!(receipts.committed().count(), 1000);
    let numbers: BTreeSet<_> = receipts.0.iter().map(|r| r["receipt_sequence"].as_u64()).collect();
    assert_eq!(numbers.len(), receipts.0.len(), "a receipt number repeats");
    assert_eq!(node.verify_log()["gaps"], 0);
}

/// Promises 2 and 4.
fn power_cut_readmits_no_unbound_pass() {
    let issuer = Issuer::new();
    let public_key = format!("{DISK}/issuer.pub.pem");
    fs::copy(issuer.public_key(), &public_key).unwrap();
    for name in ["spent", "unused"] {
        let pass = issuer.unbound(&format!("--net {LASTING_SERVER} --uses 3 --ttl 30m"));
        fs::copy(pass.path, pass_on_disk(name).path).unwrap();
    }
    let mut node = node_on_disk();
    node.configure(&format!(
        "[[issuer]]\nkey = \"{public_key}\"\nunbound = true\ntrust = [\"passes\", \"approvals\"]\n"
    ));
    // From here on, only the daemon's own syncs keep anything.
    sh("sync");
    node.start();
    let session = node.session("");
    session.present(&pass_on_disk("spent")).ok();
    spend_three_unrecorded_then_cut(&node, &session);
}

fn unbound_pass_stays_spent() {
    let [spent, unused] = ["spent", "unused"].map(pass_on_disk);
    let (node, server) = recovered_node();
    let session = node.session("");
    let mut probe = session.probe();
    session.present(&spent).blocked("NONCE_REPLAYED");
    assert_eq!(probe.tcp(server.address, "refilled"), DENIED);
    session.present(&unused).ok();
    probe.tcp(server.address, "unused").unwrap();
    server.assert_received(&["unused"]);
}

/// Promises 2 and 4.
fn power_cut_refills_no_aggregate_budget() {
    let mut node = node_on_disk();
    node.start();
    let session = node.session("");
    session.grant(&from_budget("trips"));
    spend_three_unrecorded_then_cut(&node, &session);
}

fn aggregate_budget_stays_spent() {
    let (node, server) = recovered_node();
    let session = node.session("");
    let mut probe = session.probe();
    session.present(&session.issue(&from_budget("trips"))).blocked("BUDGET_EXHAUSTED");
    assert_eq!(probe.tcp(server.address, "refilled"), DENIED);
    session.grant(&from_budget("other"));
    probe.tcp(server.address, "other budget").unwrap();
    server.assert_received(&["other budget"]);
}

fn from_budget(key: &str) -> String {
    format!("--net {LASTING_SERVER} --uses 3 --ttl 30m --aggregate-key {key}")
}

fn pass_on_disk(name: &str) -> Pass {
    Pass { path: format!("{DISK}/{name}") }
}

fn node_on_disk() -> Node {
    Node::at(&format!("{DISK}/node"))
}

/// The worst case: the uses took effect, and not one of their receipts reached the disk.
fn spend_three_unrecorded_then_cut(node: &Node, session: &Session) -> ! {
    let server = Server::tcp(LASTING_SERVER);
    node.signal(libc::SIGSTOP);
    let race = Op::Race { to: server.address, threads: 1, tries: 5, pause_ms: 0 };
    assert_eq!(session.probe().call(race), Ok(3));
    assert_eq!(server.arrivals(), 3);
    guest::power_cut()
}

/// Starts the node again, and asserts that it owns up to the cut.
fn recovered_node() -> (Node, Server) {
    let mut node = node_on_disk();
    node.start();
    assert_eq!(node.verify_log()["gaps"], 1);
    let sessions = node.cli("session list --json").ok().json_lines();
    assert!(sessions.iter().all(|session| session["open"] == false), "{sessions:#?}");
    (node, Server::tcp(LASTING_SERVER))
}
