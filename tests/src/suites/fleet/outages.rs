//! An etcd that is away, full, empty or newer than the node, and what a node does without an answer.

use std::{process::Stdio, thread};

use pass_tests::{DENIED, Server, Test, guest, test, wait_until};

use super::rig::{Fleet, LOCAL, mandate, post, timeout, wait_for_contact};
use crate::suites::landlock::fixed::{WRITER, assert_stopped, command, start, workspace};

pub fn tests() -> Vec<Test> {
    let tests = [
        test(every_node_closes_while_etcd_is_down_or_full),
        test(unanswered_claim_can_be_repeated_on_its_node_alone),
        test(revocation_on_a_partitioned_node_acts_there_alone),
        test(empty_etcd_distrusts_the_shared_issuers),
        test(unreadable_change_cuts_a_node_off),
        test(amendment_or_cut_off_stops_a_landlock_session),
    ];
    tests.map(Test::on_demand).into()
}

fn on_request(server: &Server) -> String {
    mandate(&format!("allow = {{ net = '{server}', onRequest = true }}"))
}

fn wait_for_problem(fleet: &Fleet, problem: &str) {
    for node in &fleet.nodes {
        wait_for_contact(node, false);
        wait_until(&format!("status says {problem:?}"), || {
            node.cli("status").stdout.contains(problem)
        });
    }
}

/// Promise 17.
fn every_node_closes_while_etcd_is_down_or_full() {
    let (mut fleet, server) = (Fleet::start(), Server::tcp(LOCAL));
    let sessions = fleet.sessions(&format!("--net {server}"));
    let mut probes = sessions.each_ref().map(|session| session.probe());
    let mut reach = |text| probes.each_mut().map(|probe| probe.tcp(server.address, text).is_ok());
    assert_eq!(reach("before"), [true; 3]);

    // First it has no quorum, and then no member.
    (0..2).for_each(|member| fleet.etcd.kill_member(member));
    thread::sleep(timeout());
    assert_eq!(reach("no quorum"), [false; 3]);
    fleet.etcd.kill_member(2);
    wait_for_problem(&fleet, "cannot reach etcd");
    assert_eq!(reach("down"), [false; 3]);
    (0..3).for_each(|member| fleet.etcd.start_member(member));
    fleet.nodes.iter().for_each(|node| wait_for_contact(node, true));
    assert_eq!(reach("up"), [true; 3]);

    fleet.etcd.set_quota(1);
    wait_for_problem(&fleet, "space exceeded");
    assert_eq!(reach("full"), [false; 3]);
    fleet.etcd.set_quota(0);
    wait_until("etcd takes writes", || {
        fleet.etcd.control("alarm disarm");
        fleet.etcd.control("put /other x").code == 0
    });
    fleet.nodes.iter().for_each(|node| wait_for_contact(node, true));
    assert_eq!(reach("room"), [true; 3]);
    server.assert_received(&[["before"; 3], ["up"; 3], ["room"; 3]].concat());
}

/// Promise 16.
fn unanswered_claim_can_be_repeated_on_its_node_alone() {
    let (fleet, server) = (Fleet::start(), Server::tcp(LOCAL));
    let [other, own, _] = fleet.sessions(&on_request(&server));
    let (pass, mut probe) = (fleet.unbound(&format!("--net {server} --ttl 30m")), own.probe());
    fleet.wires[1].cut_replies();
    let verdict = post(&fleet.nodes[1].root, "/v1/passes/present", &own.name, &pass.text());
    assert_eq!(verdict.unwrap()["reason"], "INVALID_EXECUTION_CONTEXT");
    assert_eq!(fleet.etcd.keys("nonces/").len(), 1, "the claim did not arrive");
    other.present(&pass).blocked("NONCE_REPLAYED");

    fleet.wires[1].mend();
    wait_for_contact(&fleet.nodes[1], true);
    assert_eq!(probe.tcp(server.address, "unanswered"), DENIED);
    // For a second, the first try's failure is the answer.
    wait_until("it is admitted", || {
        let verdict = own.present(&pass);
        verdict.code == 0 || verdict.blocked("INVALID_EXECUTION_CONTEXT").code == 0
    });
    own.present(&pass).blocked("NONCE_REPLAYED");
    probe.tcp(server.address, "again").unwrap();
    assert_eq!(probe.tcp(server.address, "spent"), DENIED);
    server.assert_received(&["again"]);
}

fn revocation_on_a_partitioned_node_acts_there_alone() {
    let (fleet, [kept, revoked]) = (Fleet::start(), [(); 2].map(|()| Server::tcp(LOCAL)));
    let [near, far, _] = fleet.sessions(&format!("--net {kept}"));
    let [_, pass] =
        [&near, &far].map(|session| session.grant(&format!("--net {revoked} --uses 9")));
    let fingerprint = pass.json()["pass"]["action_binding"]["allowed_fingerprint"].take();
    let revoke = format!("revoke --fingerprint {}", fingerprint.as_str().unwrap());
    let (mut nears, mut fars) = (near.probe(), far.probe());
    fars.tcp(revoked.address, "before").unwrap();

    fleet.wires[1].cut();
    let waiting = fleet.nodes[1].command(&revoke).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("the grant has ended", || !far.describe().to_string().contains(&pass.id()));
    assert_eq!(fars.tcp(revoked.address, "revoked"), DENIED);
    fars.tcp(kept.address, "not closed yet").unwrap();
    let ended = waiting.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&ended.stderr);
    assert!(ended.status.code() == Some(1) && said.contains("this node ALONE"), "{ended:?}");
    nears.tcp(revoked.address, "elsewhere").unwrap();

    fleet.nodes[2].cli(&revoke).ok();
    assert_eq!(nears.tcp(revoked.address, "repeated"), DENIED);
    revoked.assert_received(&["before", "elsewhere"]);
    kept.assert_received(&["not closed yet"]);
}

/// Promise 16.
fn empty_etcd_distrusts_the_shared_issuers() {
    let (mut fleet, server) = (Fleet::start(), Server::tcp(LOCAL));
    let [first, second, _] = fleet.sessions(&on_request(&server));
    let flags = format!("--net {server} --uses 9 --ttl 30m");
    let (old, mut probe) = (fleet.unbound(&flags), first.probe());
    first.present(&old).ok();
    probe.tcp(server.address, "before").unwrap();

    fleet.etcd.replace();
    wait_until("all have joined anew", || fleet.etcd.keys("nodes/").len() == 3);
    fleet.nodes.iter().for_each(|node| wait_for_contact(node, true));
    assert_eq!(probe.tcp(server.address, "distrusted"), DENIED);
    second.present(&fleet.unbound(&flags)).blocked("UNTRUSTED_ISSUER");

    fleet.everywhere(2, &format!("fleet trust {}.pub.pem --unbound", fleet.key));
    second.present(&old).blocked("NONCE_REPLAYED");
    second.present(&fleet.unbound(&flags)).ok();
    second.probe().tcp(server.address, "trusted").unwrap();
    server.assert_received(&["before", "trusted"]);
}

/// Promise 17. The change could be a new kind of revocation.
fn unreadable_change_cuts_a_node_off() {
    let (fleet, server) = (Fleet::start(), Server::tcp(LOCAL));
    let session = fleet.nodes[1].session(&format!("--net {server}"));
    let publish = |kind: &str| {
        fleet.etcd.control("put /pass-agent/latest x").ok();
        let fact = format!(r#"{{"node":"newer","fact":{{"{kind}":"support"}}}}"#);
        fleet.etcd.control(&format!("put /pass-agent/facts/newer/1 {fact}")).ok();
    };
    let mut probe = session.probe();
    probe.tcp(server.address, "before").unwrap();
    publish("quarantine");
    wait_for_problem(&fleet, "upgrade this node");
    assert_eq!(probe.tcp(server.address, "unread"), DENIED);

    // As it is for a version that can read it.
    publish("resumption");
    wait_for_contact(&fleet.nodes[1], true);
    probe.tcp(server.address, "read").unwrap();
    server.assert_received(&["before", "read"]);
}

/// Promise 17.
fn amendment_or_cut_off_stops_a_landlock_session() {
    let (fleet, [amended, cut]) = (Fleet::start(), [(); 2].map(|()| workspace()));
    let rules = guest::file(format!("name = 'support'\nallow = {{ write = '{amended}' }}"));
    let flag = format!("--mandate {rules}");
    let first = start(&mut command(&fleet.nodes[1], &amended, &flag, WRITER));
    let mut second = start(&mut command(&fleet.nodes[1], &cut, "", WRITER));
    wait_until("both are listed", || fleet.etcd.keys("sessions/").len() == 2);
    let amend = format!("mandate amend {}", guest::file("name = 'support'\nallow = []"));
    let said = fleet.nodes[0].cli(&amend).ok().stdout;
    let at_amendment = amended.text("file");
    assert!(said.contains("REVOKED instead: 1.") && !said.contains("get the"), "{said}");
    assert_stopped(first, &amended);
    assert_eq!(amended.text("file"), at_amendment);

    thread::sleep(timeout());
    assert_eq!(second.try_wait().unwrap(), None);
    fleet.wires[1].cut();
    assert_stopped(second, &cut);
}
