//! What a fleet shares, and what stays on one node.

use std::{
    fs,
    io::Write as _,
    process::{Command, Stdio},
};

use pass_tests::{DENIED, Node, Run as _, Server, Test, guest, test, wait_until};
use serde_json::Value;

use super::rig::{Fleet, LOCAL, config, mandate, wait_for_contact};
use crate::suites::{gateway::lab::Lab, operations::runtime::Bundle};

pub fn tests() -> Vec<Test> {
    let tests = [
        test(shared_mandate_goes_before_a_nodes_own).needing("containers"),
        test(etcd_sees_no_secret_and_no_body),
        test(members_sessions_stay_on_their_node),
        test(root_is_one_approver_on_all_nodes),
    ];
    tests.map(Test::on_demand).into()
}

fn reviews(node: &Node) -> Vec<Value> {
    node.cli("review list --json").ok().json_lines()
}

/// The id of the one open item.
fn wait_for_review(node: &Node) -> String {
    wait_until("the review is listed", || !reviews(node).is_empty());
    node.json("review list")["item"]["id"].as_str().unwrap().into()
}

fn shared_mandate_goes_before_a_nodes_own() {
    let (fleet, [own, shared]) = (Fleet::start(), [LOCAL; 2].map(Server::http));
    let bundle = Bundle::new(&fleet.nodes[1], &format!("allow = {{ net = '{own}' }}"));
    let fetch = |path| bundle.run(&format!("curl -s {own}/{path} {shared}/{path}"));
    fetch("before");
    let file = format!("{}/agent.toml", fleet.etcd.directory);
    fs::write(&file, format!("allow = {{ net = '{shared}' }}")).unwrap();
    fleet.everywhere(0, &format!("fleet install {file}"));
    fetch("installed");
    fleet.everywhere(0, "fleet uninstall agent");
    fetch("after");
    assert_eq!(own.requests(), ["GET /before", "GET /after"]);
    assert_eq!(shared.requests(), ["GET /installed"]);
}

/// Promise 12.
fn etcd_sees_no_secret_and_no_body() {
    const SECRET: &str = "dummy-secret-0123456789";
    const BODY: &str = "confidential-body";
    let fleet = Fleet::start();
    let lab = Lab::new().with_node(&config(&fleet.etcd.directory, &fleet.wires[0], "d"));
    wait_for_contact(lab.node(), true);
    fs::create_dir(lab.node().path("etc/secrets")).unwrap();
    fs::write(lab.node().path("etc/secrets/TOKEN"), SECRET).unwrap();
    let agent = lab.under("secrets = 'TOKEN@HOST'\nreview = { http = 'POST https://HOST/*' }");
    let request = format!("https://HOST/reviewed -H \"X-Api-Key: $TOKEN\" -d note={BODY}");
    lab.curl(&agent, &request);

    let item = wait_for_review(&fleet.nodes[1]);
    assert!(lab.node().json("review list").to_string().contains(BODY));
    fleet.nodes[1].cli(&format!("review approve {item}")).ok();
    assert_eq!(lab.curl(&agent, &request), "ok");
    lab.assert_got(&[&format!("POST HOST/reviewed note={BODY}")]);
    assert_eq!(lab.origin.seen()[0].headers["x-api-key"], SECRET);
    // Nor in the answers that go from node to node.
    fleet.nodes[1].cli("session list --node d").ok();
    let seen = ["/reviewed", SECRET, BODY].map(|text| fleet.etcd.has_seen(text));
    assert_eq!(seen, [true, false, false]);
}

/// Promise 14.
fn members_sessions_stay_on_their_node() {
    let (mut fleet, server) = (Fleet::start(), Server::http(LOCAL));
    for (node, name) in [(0, "a"), (1, "b")] {
        let fleets = config(&fleet.etcd.directory, &fleet.wires[node], name);
        let node = &mut fleet.nodes[node];
        node.stop();
        node.configure(&format!("group = 'users'\n{fleets}"));
        fs::write(node.path("etc/ceiling.toml"), format!("allow = {{ net = '{server}' }}"))
            .unwrap();
        node.start();
        wait_for_contact(node, true);
    }
    let [away, home, _] = &fleet.nodes;
    let member = |node: &Node, args: &str| {
        let mut command = Command::new("setpriv");
        command.args(["--reuid=nobody", "--regid=nogroup", "--groups=users", guest::AGENT]);
        command.args(["--root", &node.root]).args(args.split_whitespace()).current_dir("/");
        command
    };
    let mode = if guest::is_sandbox() { "--landlock" } else { "" };
    let mut run = member(home, &format!("run {mode} --session private -- sh"));
    let mut shell = run.stdin(Stdio::piped()).spawn().unwrap();
    let mut fetch =
        |path| writeln!(shell.stdin.as_mut().unwrap(), "curl -s {server}/{path}").unwrap();
    fetch("asked");
    let item = wait_for_review(home);
    let id = home.json("session list")["id"].as_str().unwrap().to_owned();

    // A listing that has root's later session would have the member's too.
    let roots = home.session(&mandate(&format!("review = {{ net = '{server}' }}")));
    assert_eq!(roots.probe().connect(server.address), DENIED);
    assert_ne!(wait_for_review(away), item);
    assert!(!fleet.etcd.has_seen(&id) && fleet.etcd.has_seen(&roots.name));
    away.cli(&format!("review approve {item}")).exits(1);
    away.cli("session close private").exits(1).warns("there is no session");
    member(away, &format!("session close {id}")).reply().exits(1).warns("you have no session");

    member(home, &format!("review approve {item} --for-session")).reply().ok();
    fetch("approved");
    wait_until("it has come", || !server.requests().is_empty());
    away.cli(&format!("revoke --session {id}")).ok();
    fetch("revoked");
    shell.wait().unwrap();
    assert_eq!(server.requests(), ["GET /approved"]);
}

/// Promise 10.
fn root_is_one_approver_on_all_nodes() {
    let (fleet, server, approver) =
        (Fleet::start(), Server::tcp(LOCAL), guest::scratch("approver"));
    fleet.nodes[0].cli(&format!("keygen --out {approver}")).ok();
    fleet.everywhere(0, &format!("fleet trust {approver}.pub.pem --for approvals"));
    let session = fleet.nodes[1]
        .session(&mandate(&format!("approvals = 2\nreview = {{ net = '{server}' }}")));
    let mut probe = session.probe();
    assert_eq!(probe.tcp(server.address, "none"), DENIED);
    let approve = format!("review approve {}", wait_for_review(&fleet.nodes[0]));
    for node in &fleet.nodes {
        assert_eq!(node.json(&approve)["review"]["approvals"], 1);
        assert_eq!(probe.tcp(server.address, "root alone"), DENIED);
    }
    fleet.nodes[2].cli(&format!("{approve} --key {approver}")).ok();
    probe.tcp(server.address, "two").unwrap();
    server.assert_received(&["two"]);
}
