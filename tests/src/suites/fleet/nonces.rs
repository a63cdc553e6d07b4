//! Promise 2 across nodes: a nonce is admitted once.

use std::thread;

use pass_tests::{DENIED, Node, Server, Test, guest, test, wait_until};

use super::rig::{Fleet, LOCAL, commit, mandate, post};

pub fn tests() -> Vec<Test> {
    vec![
        test(three_nodes_race_a_thousand_passes_and_each_is_admitted_once),
        test(etcd_holds_no_bound_pass_and_drops_expired_nonces),
        test(restored_etcd_admits_no_pass_twice),
    ]
}

/// Half are for the kernel and half for the API gate.
fn three_nodes_race_a_thousand_passes_and_each_is_admitted_once() {
    const PASSES: usize = 1000;
    const ACTION: &str = r#"{"action":"refund"}"#;
    let (fleet, server) = (Fleet::start(), Server::tcp(LOCAL));
    let rules = format!("actions = 'refund'\nallow = {{ net = '{server}', onRequest = true }}");
    let sessions = fleet.sessions(&mandate(&rules));
    let grants = [format!("--net {server}"), format!("--action {}", guest::file(ACTION))];
    let passes: Vec<_> = (0..PASSES)
        .map(|index| fleet.unbound(&format!("{} --ttl 30m", grants[index % 2])))
        .collect();

    let start = std::sync::Barrier::new(3);
    let race = |root: &str, session: &str| {
        let admit = |(index, pass): (usize, &pass_tests::Pass)| {
            start.wait();
            let verdict = match index % 2 {
                0 => post(root, "/v1/passes/present", session, &pass.text()),
                _ => commit(root, session, pass, ACTION),
            };
            verdict.map_or(String::new(), |verdict| {
                verdict["reason"].as_str().unwrap_or_default().into()
            })
        };
        passes.iter().enumerate().map(admit).collect::<Vec<String>>()
    };
    let reasons = thread::scope(|scope| {
        let racers = [0, 1, 2].map(|index| {
            let (root, session) = (&fleet.nodes[index].root, &sessions[index].name);
            scope.spawn(|| race(root, session))
        });
        racers.map(|racer| racer.join().unwrap())
    });
    for index in 0..PASSES {
        let mut of_pass = reasons.each_ref().map(|reasons| &*reasons[index]);
        of_pass.sort_unstable();
        assert_eq!(of_pass, ["AUTHORIZED", "NONCE_REPLAYED", "NONCE_REPLAYED"], "pass {index}");
    }

    let mut commits = 0;
    for (session, reasons) in sessions.iter().zip(&reasons) {
        let (mut probe, won) = (
            session.probe(),
            reasons.iter().step_by(2).filter(|reason| *reason == "AUTHORIZED").count(),
        );
        assert!(won > 0, "a node won no pass, so there was no race");
        (0..won).for_each(|_| _ = probe.tcp(server.address, "x").unwrap());
        assert_eq!(probe.tcp(server.address, "x"), DENIED);
        commits += session.receipts().committed().with("gate", "api").count();
    }
    server.wait_for_bytes(PASSES / 2);
    assert_eq!((server.arrivals(), commits), (PASSES / 2, PASSES as u64 / 2));
}

fn etcd_holds_no_bound_pass_and_drops_expired_nonces() {
    let (fleet, server) = (Fleet::start(), Server::tcp(LOCAL));
    let [first, second, _] =
        fleet.sessions(&mandate(&format!("allow = {{ net = '{server}', onRequest = true }}")));
    wait_until("the sessions are listed", || fleet.etcd.keys("sessions/").len() == 3);
    let before = fleet.etcd.keys("");
    first.grant(&format!("--net {server} --key {}", fleet.key));
    first.probe().tcp(server.address, "bound").unwrap();
    assert_eq!((first.receipts().committed().count(), fleet.etcd.keys("")), (1, before));

    let [brief, lasting] =
        ["5s", "30m"].map(|ttl| fleet.unbound(&format!("--net {server} --ttl {ttl}")));
    first.present(&brief).ok();
    first.present(&lasting).ok();
    assert_eq!(fleet.etcd.keys("nonces/").len(), 2);
    wait_until("the expired nonce is gone", || fleet.etcd.keys("nonces/").len() == 1);
    assert_eq!(fleet.etcd.keys("expiries/").len(), 1);
    second.present(&lasting).blocked("NONCE_REPLAYED");

    // As it is for a node whose clock is behind the fleet's.
    let late = fleet.unbound(&format!("--net {server} --ttl 10m"));
    fleet.etcd.control("put /pass-agent/swept 099999999999999").ok();
    second.present(&late).blocked("PASS_EXPIRED");
}

fn restored_etcd_admits_no_pass_twice() {
    let (mut fleet, server) = (Fleet::start(), Server::tcp(LOCAL));
    let [first, second, _] =
        fleet.sessions(&mandate(&format!("allow = {{ net = '{server}', onRequest = true }}")));
    // The daemons run on through one restore, and are stopped for the other.
    for is_stopped in [false, true] {
        fleet.etcd.save_snapshot();
        let heard =
            || fleet.etcd.control("get /pass-agent/nodes/ --prefix --print-value-only").stdout;
        let before = heard();
        wait_until("each node has reported since", || {
            heard().lines().zip(before.lines()).all(|(now, then)| now != then)
        });
        let (pass, claims) =
            (fleet.unbound(&format!("--net {server} --ttl 30m")), fleet.etcd.keys("nonces/"));
        first.present(&pass).ok();
        fleet.nodes.iter_mut().filter(|_| is_stopped).for_each(Node::stop);
        fleet.etcd.restore_snapshot();
        assert_eq!(fleet.etcd.keys("nonces/"), claims);
        fleet.nodes.iter_mut().filter(|_| is_stopped).for_each(Node::start);

        second.present(&pass).exits(3);
        wait_until("all have joined anew", || {
            fleet.nodes[1].json("revoke --identity nobody-at-all")["nodes"]["confirmed"][2] == "c"
        });
        wait_until("a new pass is admitted", || {
            second.present(&fleet.unbound(&format!("--net {server}"))).code == 0
        });
        second.present(&pass).blocked("NONCE_REPLAYED");
    }
}
