//! What is done on one node holds on all, and reaches the sessions of any.

use std::{fs, os::unix::process::CommandExt as _};

use pass_tests::{DENIED, Pass, Run as _, Server, Test, guest, test, wait_until};
use serde_json::json;

use super::rig::{Fleet, LOCAL, NAMES, mandate};

pub fn tests() -> Vec<Test> {
    vec![
        test(revocations_and_mandates_from_any_node_reach_every_kernel),
        test(credentials_prices_and_issuers_hold_on_every_node),
        test(sessions_and_reviews_are_reached_from_any_node),
    ]
}

/// Promise 3.
fn revocations_and_mandates_from_any_node_reach_every_kernel() {
    let (fleet, [old, new]) = (Fleet::start(), [(); 2].map(|()| Server::tcp(LOCAL)));
    let rules = |server: &Server| {
        format!(
            "name = 'support'\ninclude = '{}'",
            guest::file(format!("allow = {{ net = '{server}' }}"))
        )
    };
    let sessions = [1, 2].map(|node| fleet.nodes[node].session(&mandate(&rules(&old))));
    let mut probes = sessions.each_ref().map(|session| session.probe());
    let mut reach =
        |server: &Server| probes.each_mut().map(|probe| probe.tcp(server.address, "x").is_ok());
    wait_until("the sessions are listed", || {
        fleet.nodes[0].json("fleet show")["sessions"][1]["mandate"] == "support"
    });
    assert_eq!((reach(&old), reach(&new)), ([true; 2], [false; 2]));

    fleet.everywhere(0, "mandate suspend support");
    assert_eq!(reach(&old), [false; 2]);
    fleet.everywhere(0, "mandate resume support");
    assert_eq!(reach(&old), [true; 2]);
    let amended = fleet.nodes[0].json(&format!("mandate amend {}", guest::file(rules(&new))));
    assert_eq!(amended["nodes"]["confirmed"], json!(NAMES));
    assert_eq!([&amended["count"], &amended["revoked"]], [2, 0]);
    assert_eq!((reach(&old), reach(&new)), ([false; 2], [true; 2]));
    fleet.everywhere(0, &format!("revoke --session {}", sessions[0].name));
    assert_eq!(reach(&new), [false, true]);
    fleet.everywhere(1, "revoke --epoch");
    assert_eq!(reach(&new), [false; 2]);
    assert_eq!((old.arrivals(), new.arrivals()), (4, 3));

    let unpresented = fleet.unbound(&format!("--net {new}"));
    let said = fleet.nodes[1].cli(&format!("revoke {}", unpresented.id())).ok().stdout;
    assert!(said.contains("Confirmed by a, b, c."), "{said}");
    sessions[1].present(&unpresented).blocked("PASS_REVOKED");
    fleet.nodes[0].cli("revoke --session nobody").exits(1).warns("there is no session");

    let file = format!("{}/support.toml", fleet.etcd.directory);
    fs::write(&file, rules(&old)).unwrap();
    fleet.everywhere(0, &format!("fleet install {file}"));
    let installed = fleet.nodes[2].path("lib/mandates/support");
    assert!(fs::read_to_string(&installed).unwrap().contains(&old.to_string()));
    fs::write(&file, rules(&old) + &"\n# padding".repeat(120_000)).unwrap();
    fleet.nodes[0].cli(&format!("fleet install {file}")).exits(1).warns("1 MiB");
    fleet.everywhere(1, "fleet uninstall support");
    assert!(!fs::exists(installed).unwrap());
}

fn credentials_prices_and_issuers_hold_on_every_node() {
    let (fleet, server) = (Fleet::start(), Server::tcp(LOCAL));
    let issue = |key: &str| {
        guest::file(
            fleet.nodes[0]
                .cli(&format!("credential issue --subject acme --claim KYC {key}"))
                .ok()
                .stdout,
        )
    };
    fleet.nodes[0].cli(&format!("credential add {}", issue(""))).exits(1).warns("--key");
    let credential =
        fleet.nodes[0].json(&format!("credential add {}", issue(&format!("--key {}", fleet.key))));
    let session = fleet.nodes[1].session(&mandate(&format!(
        "subject = 'acme'\nrequiredCredentials = 'KYC'\nassets = 'GOLD'\nactions = 'buy'\n\
         limits = {{ perTransaction = 100, unit = 'USD' }}\nallow = {{ net = '{server}' }}"
    )));
    let mut probe = session.probe();
    probe.tcp(server.address, "credential").unwrap();

    let action = guest::file(json!({"action": "buy", "asset": "GOLD", "quantity": 2}).to_string());
    let check = || {
        fleet.nodes[2].cli(&format!("check --session {} --action {action} --json", session.name))
    };
    wait_until("the session is listed", || check().code == 4);
    fleet.nodes[0].cli("price gold 40 usd").ok();
    check().ok();
    fleet.nodes[2].cli("price GOLD 60 USD").ok();
    check().blocked("TX_LIMIT_EXCEEDED");
    fleet.everywhere(2, &format!("credential revoke {}", credential["id"].as_str().unwrap()));
    assert_eq!(probe.tcp(server.address, "revoked"), DENIED);

    let other = fleet.nodes[2]
        .session(&mandate(&format!("allow = {{ net = '{server}', onRequest = true }}")));
    other.present(&fleet.unbound(&format!("--net {server} --uses 5"))).ok();
    let mut probe = other.probe();
    probe.tcp(server.address, "issuer").unwrap();
    // Its node learns of the distrust only once the key is trusted again.
    fleet.wires[2].cut();
    fleet.nodes[1].cli(&format!("fleet distrust {}.pub.pem", fleet.key)).ok();
    session.present(&fleet.unbound(&format!("--net {server}"))).blocked("UNTRUSTED_ISSUER");
    fleet.nodes[1].cli(&format!("fleet trust {}.pub.pem --unbound", fleet.key)).ok();
    fleet.etcd.compact();
    fleet.wires[2].mend();
    wait_until("it has caught up", || {
        fleet.nodes[0].json("status")["nodes"][2]["behind"] == 0
            && fleet.nodes[2].cli("health").code == 0
    });
    assert_eq!(probe.tcp(server.address, "distrusted"), DENIED);
    server.assert_received(&["credential", "issuer"]);
}

fn sessions_and_reviews_are_reached_from_any_node() {
    let (fleet, server) = (Fleet::start(), Server::tcp(LOCAL));
    let (here, session) = (&fleet.nodes[0], fleet.nodes[1].session_called("build", ""));
    let mut probe = session.probe();
    let status = here.json("status");
    let names: Vec<_> =
        status["nodes"].as_array().unwrap().iter().map(|node| node["name"].clone()).collect();
    assert_eq!((json!(names), &status["nodes"][2]["behind"]), (json!(NAMES), &json!(0)));
    assert_eq!(here.json("status --node b")["sessions"], 1);
    assert_eq!(here.json("session list --node b")["name"], "build");

    wait_until("the session is listed", || {
        here.json("fleet show")["sessions"][0]["name"] == "build"
    });
    let pass = Pass::new(here.cli(&format!("issue --session build --net {server}")).ok().stdout);
    fleet.nodes[2].cli(&format!("present {}", pass.path)).ok();
    here.cli(&format!("present {} --json", pass.path)).blocked("NONCE_REPLAYED");
    probe.tcp(server.address, "issued").unwrap();

    // Root approves the first, and an approver with no root the second.
    let approver = guest::scratch("approver");
    here.cli(&format!("keygen --out {approver}")).ok();
    std::os::unix::fs::chown(&approver, Some(65534), None).unwrap();
    fleet.everywhere(2, &format!("fleet trust {approver}.pub.pem --for approvals"));
    for key in [String::new(), format!("--key {approver}")] {
        let (asked, uid) = (Server::tcp(LOCAL), if key.is_empty() { 0 } else { 65534 });
        let run = |args: &str| {
            here.command(&format!("{args} {key} --json")).uid(uid).reply().ok().json_lines()
        };
        assert_eq!(probe.tcp(asked.address, "asked"), DENIED);
        wait_until("the review is listed", || !run("review list").is_empty());
        let item = run("review list").remove(0)["item"]["id"].as_str().unwrap().to_owned();
        assert_eq!(run(&format!("review approve {item}"))[0]["minted"]["lane"], "fast");
        probe.tcp(asked.address, "approved").unwrap();
        asked.assert_received(&["approved"]);
        wait_until("the review is gone", || run("review list").is_empty());
    }

    let twin = fleet.nodes[2].session_called("build", "");
    wait_until("both are listed", || here.json("fleet show")["sessions"][1].is_object());
    here.cli("session close build").exits(1).warns("2 nodes have a session named");
    here.cli(&format!("session close {}", twin.describe()["id"].as_str().unwrap())).ok();
    assert_eq!(
        (&twin.describe()["open"], &session.describe()["open"]),
        (&json!(false), &json!(true))
    );
    assert!(fleet.etcd.keys("calls/").is_empty() && fleet.etcd.keys("replies/").is_empty());
}
