//! Expiry, revocation and closing, and what they do to open streams.

use std::thread::sleep;
use std::time::{Duration, Instant};

use pass_tests::guest::ClockJump;
use pass_tests::{DENIED, Node, Op, Pass, Probe, Server, Session, Test, test};

use super::LOCAL;

/// Long enough to connect in, even on a busy emulator.
const TTL: Duration = Duration::from_secs(8);

pub fn tests() -> Vec<Test> {
    vec![
        test(expiry_stops_a_running_upload),
        test(expiry_wakes_a_blocked_reader),
        test(revocation_stops_a_running_upload),
        test(revocation_wakes_a_blocked_reader),
        test(revocation_stops_a_datagram_socket),
        test(revoking_a_session_stops_its_upload),
        test(revoking_a_fingerprint_stops_its_upload),
        test(raising_the_epoch_stops_an_upload),
        test(revoking_a_session_ends_its_older_epochs).on_any_kernel(),
        test(revoking_one_pass_spares_the_others),
        test(revoked_stream_is_not_revived_by_a_new_pass),
        test(closed_session_stays_denied),
        test(clock_set_back_extends_no_pass).alone(),
    ]
}

/// A grant with a lifetime of [`TTL`], and the bounds that we know on its deadline.
pub struct ShortGrant {
    earliest_end: Instant,
    latest_end: Instant,
}

impl ShortGrant {
    pub fn new(session: &Session, server: &Server) -> Self {
        let earliest_end = Instant::now() + TTL - Duration::from_secs(1);
        session.grant(&format!("--net {server} --uses 2 --ttl {}s", TTL.as_secs()));
        Self { earliest_end, latest_end: Instant::now() + TTL + Duration::from_millis(100) }
    }

    /// Asserts that the upload runs until the deadline, fails, and delivers nothing after it.
    #[track_caller]
    pub fn assert_ends(&self, uploader: &mut Probe, server: &Server) {
        sleep(self.earliest_end.saturating_duration_since(Instant::now()));
        let outcome = uploader.poll();
        let is_early = Instant::now() < self.earliest_end + Duration::from_millis(500);
        assert!(outcome.is_none() || !is_early, "the upload ended early: {outcome:?}");

        sleep(self.latest_end.saturating_duration_since(Instant::now()));
        let at_deadline = server.bytes();
        outcome.unwrap_or_else(|| uploader.finish()).unwrap_err();
        uploader.write("late").unwrap_err();
        assert!(at_deadline > 0, "the upload never ran");
        assert_eq!(server.bytes(), at_deadline, "bytes arrived after the deadline");
    }
}

/// Promise 3.
fn expiry_stops_a_running_upload() {
    let (session, server) = (Node::shared().session(""), Server::tcp(LOCAL));
    let mut probe = session.probe();
    let grant = ShortGrant::new(&session, &server);
    probe.start_upload(server.address);
    grant.assert_ends(&mut probe, &server);
    assert_eq!(probe.connect(server.address), DENIED);
    assert_eq!(server.arrivals(), 1);
}

/// Promise 3.
fn expiry_wakes_a_blocked_reader() {
    let (session, server) = (Node::shared().session(""), Server::tcp(LOCAL));
    let mut probe = session.probe();
    let grant = ShortGrant::new(&session, &server);
    read_once_then_block(&mut probe, &server);
    probe.finish().unwrap_err();
    assert!(Instant::now() >= grant.earliest_end, "the read failed early");
    assert!(Instant::now() < grant.latest_end + TTL, "the read hung on");
}

/// Promise 3.
fn revocation_stops_a_running_upload() {
    let (session, pass) = assert_stops_an_upload(|_, pass| format!("revoke {}", pass.id()));
    session.present(&pass).blocked("PASS_REVOKED");
    Node::shared().cli(&format!("revoke {}", pass.id())).ok();
}

/// Promise 3.
fn revocation_wakes_a_blocked_reader() {
    for address in [LOCAL, "::1"] {
        let server = Server::tcp(address);
        let session = Node::shared().session(&format!("--net {server}"));
        let mut probe = session.probe();
        read_once_then_block(&mut probe, &server);
        session.revoke();
        probe.finish().unwrap_err();
    }
}

/// Promise 3.
fn revocation_stops_a_datagram_socket() {
    let server = Server::udp(LOCAL);
    let session = Node::shared().session(&format!("--net udp://{server}"));
    let mut probe = session.probe();
    probe.udp(server.address, "before").unwrap();
    session.revoke();
    // The first send may only collect a pending error.
    for _ in 0..2 {
        probe.call(Op::SendTo(server.address, "after".into())).unwrap_err();
    }
    server.assert_received(&["before"]);
}

/// Promise 3.
fn revoking_a_session_stops_its_upload() {
    assert_stops_an_upload(|session, _| format!("revoke --session {}", session.name));
}

/// Promise 3.
fn revoking_a_fingerprint_stops_its_upload() {
    // A revoked fingerprint lasts, so it must not name a port that another test may be given.
    let server = Server::tcp("127.4.0.1");
    let (session, _) = assert_stops_an_upload_to(&server, |_, pass| {
        let fingerprint = &pass.json()["pass"]["action_binding"]["allowed_fingerprint"];
        format!("revoke --fingerprint {}", fingerprint.as_str().unwrap())
    });
    session.present(&session.issue(&format!("--net {server} --uses 9"))).blocked("PASS_REVOKED");
}

/// Promise 3.
fn raising_the_epoch_stops_an_upload() {
    let (node, server) = (Node::shared(), Server::tcp(LOCAL));
    let raise = |session: &Session| format!("revoke --epoch --session {}", session.name);
    let (session, _) = assert_stops_an_upload(|session, _| raise(session));
    let stale = session.issue(&format!("--net {server}"));
    node.cli(&raise(&session)).ok();
    assert_eq!(session.present(&stale).exits(4).json()["reason"], "EPOCH_DRIFT");

    let mut probe = session.probe();
    assert_eq!(probe.tcp(server.address, "stale"), DENIED);
    session.grant(&format!("--net {server}"));
    probe.tcp(server.address, "fresh").unwrap();
    server.assert_received(&["fresh"]);
}

/// Promise 3. A pass that has only drifted can still be approved, or its epoch be set again.
fn revoking_a_session_ends_its_older_epochs() {
    let (node, server) = (Node::shared(), Server::tcp(LOCAL));
    let session = node.session("");
    let set_epoch = |to| node.cli(&format!("session update {} --epoch {to}", session.name)).ok();
    let [early, late] = [(); 2].map(|()| session.issue(&format!("--net {server}")));
    let mut probe = session.probe();
    set_epoch("next");
    assert_eq!(session.present(&early).exits(4).json()["reason"], "EPOCH_DRIFT");
    set_epoch("1");
    session.present(&early).ok();
    probe.tcp(server.address, "drifted").unwrap();

    set_epoch("next");
    session.revoke();
    session.present(&late).blocked("PASS_REVOKED");
    set_epoch("1");
    session.present(&late).blocked("PASS_REVOKED");
    assert_eq!(probe.tcp(server.address, "revoked"), DENIED);
    server.assert_received(&["drifted"]);
}

fn revoking_one_pass_spares_the_others() {
    let (node, kept, cut) = (Node::shared(), Server::tcp(LOCAL), Server::tcp(LOCAL));
    let session = node.session(&format!("--net {kept}"));
    let pass = session.grant(&format!("--net {cut}"));
    let (mut spared, mut revoked) = (session.probe(), session.probe());
    spared.connect(kept.address).unwrap();
    revoked.start_upload(cut.address);
    node.cli(&format!("revoke {}", pass.id())).ok();
    revoked.finish().unwrap_err();
    spared.write("spared").unwrap();
    kept.assert_received(&["spared"]);
}

/// Promise 3.
fn revoked_stream_is_not_revived_by_a_new_pass() {
    let (node, server) = (Node::shared(), Server::tcp(LOCAL));
    let session = node.session("");
    let pass = session.grant(&format!("--net {server}"));
    let mut probe = session.probe();
    probe.connect(server.address).unwrap();
    probe.write("old").unwrap();
    server.assert_received(&["old"]);
    node.cli(&format!("revoke {}", pass.id())).ok();
    session.grant(&format!("--net {server}"));
    probe.write("revived").unwrap_err();
    probe.tcp(server.address, "new").unwrap();
    server.assert_received(&["old", "new"]);
}

/// Promises 1 and 3.
fn closed_session_stays_denied() {
    let (mut node, server) = (Node::running(), Server::tcp(LOCAL));
    let session = node.session(&format!("--net {server}"));
    let unused = session.issue(&format!("--net {server}"));
    let mut survivor = session.probe();
    survivor.start_upload(server.address);
    server.wait_for_bytes(1);
    session.close();
    survivor.finish().unwrap_err();
    session.present(&unused).fails();
    assert_eq!(survivor.connect(server.address), DENIED);

    // Neither an empty cgroup nor a restart lets a newcomer out.
    survivor.exit().ok();
    node.kill();
    node.start();
    // No program starts there any more, so the newcomer is moved in.
    let mut newcomer = Probe::unconfined();
    std::fs::write(format!("{}/cgroup.procs", session.cgroup.path), newcomer.pid().to_string())
        .unwrap();
    assert_eq!(newcomer.connect(server.address), DENIED);
    assert_eq!(server.arrivals(), 1);
}

/// Promise 3.
fn clock_set_back_extends_no_pass() {
    let (node, server) = (Node::running(), Server::tcp(LOCAL));
    let session = node.session("");
    let mut probe = session.probe();
    let grant = ShortGrant::new(&session, &server);
    probe.start_upload(server.address);
    let _jump = ClockJump::by(-3600);
    grant.assert_ends(&mut probe, &server);
    assert_eq!(probe.connect(server.address), DENIED);
}

fn read_once_then_block(probe: &mut Probe, server: &Server) {
    probe.connect(server.address).unwrap();
    probe.write("hello").unwrap();
    server.assert_received(&["hello"]);
    server.send("reply");
    assert_eq!(probe.call(Op::Read), Ok(5));
    probe.start_blocked_read();
}

/// Asserts that the command line made by `ending` stops an upload by the time that it returns.
fn assert_stops_an_upload(ending: impl Fn(&Session, &Pass) -> String) -> (Session, Pass) {
    assert_stops_an_upload_to(&Server::tcp(LOCAL), ending)
}

fn assert_stops_an_upload_to(
    server: &Server,
    ending: impl Fn(&Session, &Pass) -> String,
) -> (Session, Pass) {
    let node = Node::shared();
    let session = node.session("");
    let pass = session.grant(&format!("--net {server} --uses 9"));
    let mut probe = session.probe();
    probe.start_upload(server.address);
    server.wait_for_bytes(10_000);

    node.cli(&ending(&session, &pass)).ok();
    let at_return = server.bytes();
    probe.finish().unwrap_err();
    probe.write("late").unwrap_err();
    assert_eq!(probe.connect(server.address), DENIED);
    assert_eq!((server.arrivals(), server.bytes()), (1, at_return));
    (session, pass)
}
