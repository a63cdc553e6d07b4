//! Full tables, a full disk, a stalled daemon and a noisy neighbour.

use pass_tests::guest::SmallDisk;
use pass_tests::{Cgroup, DENIED, Node, Op, Server, Test, test, wait_until};

use super::LOCAL;

pub fn tests() -> Vec<Test> {
    vec![
        test(full_node_refuses_the_new_pass_and_keeps_the_old).on_one_kernel(),
        test(full_session_leaves_room_for_others).on_any_kernel(),
        test(session_beyond_the_limit_is_refused).on_any_kernel(),
        test(full_disk_admits_nothing_but_still_revokes_and_recovers).on_any_kernel(),
        test(stalled_daemon_allows_only_what_it_can_record).on_one_kernel().deadline(300).alone(),
        test(flood_of_denials_costs_another_session_nothing).on_one_kernel().alone(),
    ]
}

fn full_node_refuses_the_new_pass_and_keeps_the_old() {
    let node = Node::with_config("max_passes = 4");
    let sessions = [node.session(""), node.session("")];
    let servers = [(); 4].map(|()| Server::tcp(LOCAL));
    let holders = || sessions.iter().cycle().zip(&servers);
    let passes: Vec<_> =
        holders().map(|(session, server)| session.grant(&format!("--net {server}"))).collect();

    let (late, late_server) = (node.session(""), Server::tcp(LOCAL));
    let newcomer = late.issue(&format!("--net {late_server}"));
    let refusal = late.present(&newcomer).blocked("CAPACITY_EXCEEDED");
    assert!(refusal.stdout.contains("max_passes"), "the limit is not named: {refusal:#?}");
    assert_eq!(late.probe().tcp(late_server.address, "refused"), DENIED);
    for (session, server) in holders() {
        session.probe().tcp(server.address, "kept").unwrap();
        server.assert_received(&["kept"]);
    }

    // The refusal did not spend the nonce.
    node.cli(&format!("revoke {}", passes[0].id())).ok();
    wait_until("the freed room is used", || late.present(&newcomer).code == 0);
    late.probe().tcp(late_server.address, "admitted").unwrap();
    late_server.assert_received(&["admitted"]);
}

/// Promise 6.
fn full_session_leaves_room_for_others() {
    let node = Node::with_config("max_passes_per_session = 2");
    let [first, second, third] = [(); 3].map(|()| Server::tcp(LOCAL));
    let (greedy, modest) =
        (node.session(&format!("--net {first} --net {second}")), node.session(""));
    greedy.present(&greedy.issue(&format!("--net {third}"))).blocked("CAPACITY_EXCEEDED");
    assert_eq!(greedy.probe().tcp(third.address, "greedy"), DENIED);
    modest.grant(&format!("--net {third}"));
    modest.probe().tcp(third.address, "modest").unwrap();
    third.assert_received(&["modest"]);
}

fn session_beyond_the_limit_is_refused() {
    let (node, server) = (Node::with_config("max_sessions = 2"), Server::tcp(LOCAL));
    let sessions = [(); 2].map(|()| node.session(&format!("--net {server}")));
    let open = format!("session open extra --cgroup {}", Cgroup::create().path);
    node.cli(&open).fails().warns("max_sessions");
    assert_eq!(node.run("", "echo ran").exits(125).stdout, "");
    for session in sessions {
        session.probe().tcp(server.address, "kept").unwrap();
    }
    server.assert_received(&["kept", "kept"]);
}

/// Promises 3 and 4.
fn full_disk_admits_nothing_but_still_revokes_and_recovers() {
    let disk = SmallDisk::new(64);
    let mut node = Node::at(&disk.path);
    node.start();
    let sink = Server::tcp(LOCAL);
    let (revoked, closed) = (node.session(""), node.session(&format!("--net {sink}")));
    let pass = revoked.grant(&format!("--net {sink} --uses 9"));
    let mut uploaders = [revoked.probe(), closed.probe()];
    for uploader in &mut uploaders {
        uploader.start_upload(sink.address);
    }
    let (waiting, filling) = (node.session(""), node.session(""));
    disk.fill();

    // The log has claimed some room ahead, which receipts use up first.
    let filler = Server::tcp(LOCAL);
    let mut probe = filling.probe();
    filling.grant(&format!("--net {filler} --uses 100000"));
    wait_until("the log has no room", || {
        probe.call(Op::Race { to: filler.address, threads: 1, tries: 1000, pause_ms: 0 }).unwrap();
        node.json("status")["log_has_room"] == false
    });
    let mut candidates = (0..50).map(|_| {
        let server = Server::tcp(LOCAL);
        (waiting.issue(&format!("--net {server}")), server)
    });
    let (refused, server) =
        candidates.find(|(pass, _)| waiting.present(pass).code != 0).expect("nothing was refused");
    waiting.present(&refused).blocked("RECEIPT_UNAVAILABLE");
    assert_eq!(waiting.probe().tcp(server.address, "unrecorded"), DENIED);

    node.cli(&format!("revoke {}", pass.id())).ok();
    closed.close();
    for uploader in &mut uploaders {
        uploader.finish().unwrap_err();
    }

    disk.free();
    wait_until("passes are admitted again", || waiting.present(&refused).code == 0);
    waiting.probe().tcp(server.address, "recovered").unwrap();
    server.assert_received(&["recovered"]);

    node.kill();
    node.start();
    revoked.present(&pass).blocked("PASS_REVOKED");
    for uploader in &mut uploaders {
        assert_eq!(uploader.connect(sink.address), DENIED);
    }
    assert_eq!(node.receipts().committed().with("target", &sink).count(), 2);
    node.verify_log();
}

/// Promises 4, 5 and 6.
fn stalled_daemon_allows_only_what_it_can_record() {
    const BATCH: usize = 1000;
    let (node, busy_server, calm_server) =
        (Node::with_config("receipt_room = \"200kB\""), Server::tcp(LOCAL), Server::tcp(LOCAL));
    let busy = node.session(&format!("--net {busy_server}"));
    let calm = node.session(&format!("--net {calm_server}"));
    let mut probe = busy.probe();
    node.signal(libc::SIGSTOP);

    let batch = || Op::Race { to: busy_server.address, threads: 1, tries: BATCH, pause_ms: 0 };
    let ran_out = (0..200).any(|_| probe.call(batch()) != Ok(BATCH as u64));
    assert!(ran_out, "the room for receipts never ended");
    assert_eq!(probe.connect(busy_server.address), DENIED);
    assert!(busy_server.arrivals() > 0);
    calm.probe().tcp(calm_server.address, "own room").unwrap();
    calm_server.assert_received(&["own room"]);

    node.signal(libc::SIGCONT);
    wait_until("the session recovers", || probe.connect(busy_server.address).is_ok());
    let receipts = busy.receipts();
    assert_eq!(receipts.committed().count(), busy_server.arrivals() as u64);
    assert!(receipts.denied().with("reason", "RECEIPT_UNAVAILABLE").count() > 0);
    assert_eq!(calm.receipts().committed().count(), 1);
    node.verify_log();
}

/// Promise 6.
fn flood_of_denials_costs_another_session_nothing() {
    let (node, server, forbidden) = (Node::running(), Server::tcp(LOCAL), Server::tcp(LOCAL));
    let (noisy, quiet) = (node.session(""), node.session(""));
    let (mut flooder, mut worker) = (noisy.probe(), quiet.probe());
    flooder.start(Op::Race { to: forbidden.address, threads: 2, tries: 20_000, pause_ms: 0 });

    quiet.grant(&format!("--net {server} --uses 200"));
    let work = Op::Race { to: server.address, threads: 1, tries: 205, pause_ms: 5 };
    assert_eq!(worker.call(work), Ok(200));
    assert_eq!(flooder.finish(), Ok(0));
    assert_eq!((server.arrivals(), forbidden.arrivals()), (200, 0));

    let receipts = quiet.receipts();
    assert_eq!((receipts.committed().count(), receipts.denied().count()), (200, 5));
    let flood = noisy.receipts().denied();
    assert_eq!(flood.count(), 40_000);
    assert!(flood.0.len() < 4000, "repeats were not merged: {} lines", flood.0.len());
}
