//! Promise 8 across nodes: the fleet keeps each node's checkpoint, and reads several logs as one.

use pass_tests::{Node, Server, Test, guest, sh, test, wait_until};

use super::rig::{Fleet, LOCAL, wait_for_contact};

pub fn tests() -> Vec<Test> {
    vec![
        test(shortened_or_rewritten_log_is_detected_and_its_node_stays_closed),
        test(proof_and_report_take_several_nodes_logs),
    ]
}

fn shortened_or_rewritten_log_is_detected_and_its_node_stays_closed() {
    let (mut fleet, server) = (Fleet::start(), Server::tcp(LOCAL));
    let (log, older) = (fleet.nodes[1].path("lib/log"), guest::scratch("older"));
    fleet.nodes[1].stop();
    sh(&format!("cp -a {log} {older}"));
    fleet.nodes[1].start();
    let session = fleet.nodes[1].session(&format!("--net {server}"));
    session.probe().tcp(server.address, "to be hidden").unwrap();
    wait_until_published(&fleet, 1);
    fleet.nodes[0].cli(&format!("receipts verify {log}")).ok();

    // By itself the older log is whole, and signed.
    fleet.nodes[1].kill();
    sh(&format!("rm -r {log}; cp -a {older} {log}"));
    fleet.nodes[1].cli("receipts verify").ok();
    fleet.nodes[0].cli(&format!("receipts verify {log}")).exits(1).warns("cut off");

    // The node goes on from there, past the record that it once published.
    fleet.nodes[1].start();
    let status = || fleet.nodes[1].json("status");
    wait_until("it says why", || {
        status()["fleet"]["problem"].to_string().contains("rewritten or shortened")
    });
    let published = fleet.nodes[0].json("status")["nodes"][1]["head"]["seq"].as_u64().unwrap();
    while status()["log_sequence"].as_u64().unwrap() <= published {
        fleet.nodes[1].cli(&format!("present {}", guest::file("no pass"))).exits(3);
    }
    fleet.nodes[1].run("", "true").exits(125).warns("fleet forget");
    fleet.nodes[1].cli("receipts verify").exits(1).warns("rewritten");
    fleet.nodes[0].cli(&format!("receipts verify {log}")).exits(1).warns("rewritten");

    fleet.nodes[0].cli("fleet forget c").exits(1).warns("is alive");
    wait_until("it is forgotten", || fleet.nodes[0].cli("fleet forget b").code == 0);
    wait_for_contact(&fleet.nodes[1], true);
}

fn proof_and_report_take_several_nodes_logs() {
    let (fleet, server) = (Fleet::start(), Server::tcp(LOCAL));
    let sessions = fleet.sessions(&format!("--net {server}"));
    for (count, session) in (1..).zip(&sessions) {
        (0..count).for_each(|_| _ = session.probe().tcp(server.address, "x").unwrap());
        session.close();
    }
    let copies = [0, 1, 2].map(|node| {
        let copy = guest::scratch("copy");
        wait_until_published(&fleet, node);
        sh(&format!("cp -a {} {copy}", fleet.nodes[node].path("lib/log")));
        copy
    });
    let (here, logs) =
        (&fleet.nodes[0], copies.each_ref().map(|copy| format!("--log {copy}")).join(" "));
    // The copies fall behind, as they do while their nodes work.
    fleet.everywhere(0, "revoke --identity nobody-at-all");
    wait_until_published(&fleet, 2);

    let report = here.json(&format!("receipts report {logs}"));
    let fast = report["sessions"]
        .as_object()
        .unwrap()
        .values()
        .map(|row| row["lanes"][0].as_u64().unwrap());
    assert_eq!((fast.collect::<Vec<_>>(), &report["logs"]), (vec![1, 2, 3], &3.into()));
    let export = format!("receipts export {logs} --session {}", sessions[2].name);
    let proof =
        here.json(&format!("receipts verify {}", guest::file(here.cli(&export).ok().stdout)));
    assert_eq!(
        (&proof["name"], &proof["closed"]),
        (&sessions[2].name.clone().into(), &true.into())
    );

    // With their keys it takes no fleet.
    let keys = fleet
        .nodes
        .each_ref()
        .map(|node| format!("--key {}", node.path("lib/node.pub.pem")))
        .join(" ");
    assert_eq!(Node::stopped().json(&format!("receipts report {logs} {keys}"))["session_count"], 3);

    sh(&format!(
        "sed -i 's/\"operation\":\"connect\"/\"operation\":\"nothing\"/' {}/*.jsonl",
        copies[2]
    ));
    here.cli(&format!("receipts report {logs} --json"))
        .exits(1)
        .warns(&copies[2])
        .warns("was edited");
    here.cli(&export).exits(1).warns("was edited");
}

fn wait_until_published(fleet: &Fleet, node: usize) {
    let records = fleet.nodes[node].verify_log()["records"].as_u64().unwrap();
    let published =
        || fleet.nodes[0].json("status")["nodes"][node]["head"]["seq"].as_u64().unwrap();
    wait_until("the head is published", || published() >= records);
}
