//! A node that does not hear from etcd closes in time, and comes back by itself.

use std::{fs, thread};

use pass_tests::{DENIED, Node, Server, Test, guest, test, wait_until};
use serde_json::json;

use super::{
    etcd,
    rig::{Fleet, LOCAL, config, timeout, wait_for_contact},
};

pub fn tests() -> Vec<Test> {
    vec![
        test(partitioned_node_closes_in_time_and_recovers_through_a_compaction),
        test(grants_end_in_time_when_the_daemon_is_dead_and_return_with_it),
        test(node_without_a_certificate_of_the_ca_stays_closed),
    ]
}

fn partitioned_node_closes_in_time_and_recovers_through_a_compaction() {
    let (fleet, [kept, revoked]) = (Fleet::start(), [(); 2].map(|()| Server::tcp(LOCAL)));
    let [near, far, _] = fleet.sessions(&format!("--net {kept}"));
    let (pass, spare) =
        (far.grant(&format!("--net {revoked} --uses 9")), far.issue(&format!("--net {kept}")));
    let (mut probe, mut open) = (far.probe(), far.probe());
    open.connect(kept.address).unwrap();
    open.write("before").unwrap();

    fleet.wires[1].cut();
    let closing = thread::spawn(|| thread::sleep(timeout()));
    probe.tcp(revoked.address, "cut, and not closed yet").unwrap();
    let nodes = fleet.nodes[0].json(&format!("revoke {}", pass.id()))["nodes"].clone();
    assert_eq!(nodes, json!({"confirmed": ["a", "c"], "unconfirmed": ["b"]}));
    closing.join().unwrap();
    assert_eq!(probe.tcp(revoked.address, "closed"), DENIED);
    assert_eq!(probe.tcp(kept.address, "closed"), DENIED);
    open.write("closed").unwrap_err();
    far.present(&spare).blocked("INVALID_EXECUTION_CONTEXT");
    fleet.nodes[1].run("", "true").exits(125).warns("cut off from its fleet");
    near.probe().tcp(kept.address, "near").unwrap();
    wait_until("status shows it", || {
        let node = &fleet.nodes[0].json("status")["nodes"][1];
        node["name"] == "b" && node["is_silent"] == true && node["behind"] == 1
    });
    assert!(fleet.nodes[1].cli("status").ok().stdout.contains("CUT OFF"));

    fleet.etcd.compact();
    fleet.wires[1].mend();
    wait_until("its grant is back", || {
        assert_eq!(probe.tcp(revoked.address, "revoked"), DENIED);
        probe.tcp(kept.address, "back").is_ok()
    });
    assert_eq!(probe.tcp(revoked.address, "revoked"), DENIED);
    far.present(&spare).ok();
    kept.assert_received(&["before", "near", "back"]);
    revoked.assert_received(&["cut, and not closed yet"]);
}

/// Promise 5.
fn grants_end_in_time_when_the_daemon_is_dead_and_return_with_it() {
    let (mut fleet, server) = (Fleet::start(), Server::tcp(LOCAL));
    let [_, session, other] = fleet.sessions(&format!("--net {server}"));
    let (mut probe, mut others) = (session.probe(), other.probe());
    wait_until("the sessions are listed", || fleet.etcd.keys("sessions/").len() == 3);
    fleet.nodes[1].kill();
    fleet.nodes[2].kill();
    probe.tcp(server.address, "dead").unwrap();
    thread::sleep(timeout());
    assert_eq!(probe.tcp(server.address, "closed"), DENIED);

    let nodes = fleet.nodes[0].json(&format!("revoke --session {}", other.name))["nodes"].clone();
    assert_eq!(nodes["unconfirmed"], json!(["b", "c"]));
    fleet.etcd.compact();
    fleet.wires[1].cut();
    for node in &mut fleet.nodes[1..] {
        node.start();
    }
    assert_eq!(probe.tcp(server.address, "started, and unheard"), DENIED);
    fleet.wires[1].mend();
    fleet.nodes.iter().for_each(|node| wait_for_contact(node, true));
    probe.tcp(server.address, "back").unwrap();
    assert_eq!(others.tcp(server.address, "revoked"), DENIED);

    // A node that leaves the fleet needs etcd no more.
    fleet.nodes[1].stop();
    fleet.nodes[1].configure("");
    fleet.nodes[1].start();
    thread::sleep(timeout());
    probe.tcp(server.address, "alone").unwrap();
    session.present(&fleet.unbound(&format!("--net {server}"))).blocked("UNTRUSTED_ISSUER");
    server.assert_received(&["dead", "back", "alone"]);
}

fn node_without_a_certificate_of_the_ca_stays_closed() {
    let (fleet, foreign) = (Fleet::start(), guest::scratch("foreign"));
    fs::create_dir(&foreign).unwrap();
    etcd::certify(&foreign);
    let copy = |name: &str| {
        fs::copy(format!("{}/{name}", fleet.etcd.directory), format!("{foreign}/{name}")).unwrap()
    };
    let node = Node::with_config(&config(&foreign, &fleet.wires[0], "d"));
    let problem = || node.json("status")["fleet"]["problem"].to_string();
    wait_until("it distrusts etcd", || problem().contains("invalid peer certificate"));

    copy("ca.pem");
    wait_until("etcd distrusts it", || !problem().contains("invalid peer certificate"));
    node.run("", "true").exits(125).warns("cut off from its fleet");
    assert_eq!(fleet.etcd.keys("nodes/").len(), 3);

    copy("cert.pem");
    copy("key.pem");
    wait_for_contact(&node, true);
    node.run("", "true").ok();
}
