//! Presenting passes, good and bad. A bad one gets one reason code and changes nothing.

use std::fs::File;
use std::thread;

use pass_tests::guest::ClockJump;
use pass_tests::{DENIED, Node, Pass, Run, Server, Session, Test, test, wait_until};

use super::LOCAL;

const SIZE_LIMIT: usize = 64 * 1024;

pub fn tests() -> Vec<Test> {
    vec![
        test(malformed_passes_change_nothing).on_any_kernel(),
        test(oversized_pass_changes_nothing).on_any_kernel(),
        test(deeply_nested_passes_change_nothing).on_any_kernel(),
        test(forged_passes_change_nothing).on_any_kernel(),
        test(expired_pass_is_blocked).on_any_kernel(),
        test(replayed_pass_refills_nothing),
        test(racing_presentations_admit_a_nonce_once).on_any_kernel(),
        test(pass_of_another_session_is_blocked).on_any_kernel(),
        test(pass_revoked_before_admission_is_blocked).on_any_kernel(),
        test(base64_pass_is_read_from_standard_input).on_any_kernel(),
        test(clock_jumps_admit_no_nonce_twice).on_one_kernel().alone(),
    ]
}

/// A session, and a good pass for a server that has not been presented.
struct Rig {
    session: Session,
    server: Server,
    good: Pass,
}

impl Rig {
    fn new() -> Self {
        let (session, server) = (Node::shared().session(""), Server::tcp(LOCAL));
        Self { good: session.issue(&format!("--net {server}")), session, server }
    }

    /// The good pass with `text` put just inside its outermost brace.
    fn with_prefix(&self, text: &str) -> Pass {
        Pass::new(self.good.text().trim().replacen('{', &format!("{{{text}"), 1))
    }

    /// Asserts that nothing was granted so far, and that the good pass's nonce is unspent.
    #[track_caller]
    fn assert_unchanged(&self) {
        let mut probe = self.session.probe();
        assert_eq!(probe.tcp(self.server.address, "bad"), DENIED);
        self.session.present(&self.good).ok();
        probe.tcp(self.server.address, "good").unwrap();
        self.server.assert_received(&["good"]);
    }
}

fn malformed_passes_change_nothing() {
    let rig = Rig::new();
    let text = rig.good.text();
    let malformed = [
        Pass::new(""),
        Pass::new("not a pass"),
        Pass::new([0xff, 0xfe, 0, 1]),
        Pass::new("{}"),
        Pass::new("[]"),
        Pass::new(&text[..text.len() / 2]),
        Pass::new(text.repeat(2)),
        rig.with_prefix(&format!(r#""envelope":{},"#, rig.good.json()["envelope"])),
        rig.good.edited(|file| file["pass"]["nonce"] = ().into()),
        rig.good.edited(|file| file["pass"]["budget"]["limit"] = "1".into()),
        rig.good.edited(|file| file["pass"]["budget"]["limit"] = (1_u64 << 60).into()),
        rig.good.edited(|file| file["pass"]["validity"]["expires_at"] = "soon".into()),
    ];
    for pass in malformed {
        rig.session.present(&pass).blocked("MALFORMED_PASS");
    }
    rig.assert_unchanged();
}

fn oversized_pass_changes_nothing() {
    let mut rig = Rig::new();
    let padded_to = |size: usize| rig.with_prefix(&" ".repeat(size - rig.good.text().trim().len()));
    for size in [SIZE_LIMIT + 1, 100 * SIZE_LIMIT] {
        rig.session.present(&padded_to(size)).blocked("MALFORMED_PASS");
    }
    rig.good = padded_to(SIZE_LIMIT);
    rig.assert_unchanged();
}

fn deeply_nested_passes_change_nothing() {
    let rig = Rig::new();
    let deep = format!("{}{}", "[".repeat(20_000), "]".repeat(20_000));
    let marked = rig.good.edited(|file| {
        file["pass"]["action_binding"]["canonical_action"]["metadata"]["deep"] = "MARK".into();
    });
    for text in [marked.text().replace(r#""MARK""#, &deep), deep] {
        rig.session.present(&Pass::new(text)).blocked("MALFORMED_PASS");
    }
    rig.assert_unchanged();
}

fn forged_passes_change_nothing() {
    let rig = Rig::new();
    let donor = rig.session.issue(&format!("--net {}", rig.server)).json();
    let resigned = rig.good.edited(|file| {
        file["envelope"]["signature_b64"] = donor["envelope"]["signature_b64"].clone();
    });
    rig.session.present(&resigned).blocked("BAD_SIGNATURE");
    let widened = rig.good.edited(|file| file["pass"]["budget"]["limit"] = 1000.into());
    rig.session.present(&widened).blocked("BAD_SIGNATURE");
    rig.assert_unchanged();
}

fn expired_pass_is_blocked() {
    let (node, rig) = (Node::shared(), Rig::new());
    let brief = rig.session.issue(&format!("--net {} --ttl 1s", rig.server));
    let verify = format!("verify {} --key {} --json", brief.path, node.path("lib/node.pub.pem"));
    wait_until("the pass expires", || node.cli(&verify).json()["reason"] == "PASS_EXPIRED");
    rig.session.present(&brief).blocked("PASS_EXPIRED");
    rig.assert_unchanged();
}

/// Promise 2.
fn replayed_pass_refills_nothing() {
    let rig = Rig::new();
    rig.assert_unchanged();
    for replay in [&rig.good, &rig.with_prefix("\n")] {
        rig.session.present(replay).blocked("NONCE_REPLAYED");
    }
    assert_eq!(rig.session.probe().tcp(rig.server.address, "replayed"), DENIED);
    assert_eq!(rig.server.arrivals(), 1);
    let refusals = rig.session.receipts().denied().with("gate", "api");
    assert_eq!(refusals.with("reason", "NONCE_REPLAYED").count(), 2, "{refusals:#?}");
}

/// Promise 2.
fn racing_presentations_admit_a_nonce_once() {
    let Rig { session, server, good } = Rig::new();
    let mut statuses = thread::scope(|scope| {
        [(); 8].map(|()| scope.spawn(|| session.present(&good).code)).map(|t| t.join().unwrap())
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [0, 3, 3, 3, 3, 3, 3, 3]);
    let mut probe = session.probe();
    probe.tcp(server.address, "once").unwrap();
    assert_eq!(probe.tcp(server.address, "twice"), DENIED);
    server.assert_received(&["once"]);
}

fn pass_of_another_session_is_blocked() {
    let (rig, thief) = (Rig::new(), Node::shared().session(""));
    thief.present(&rig.good).blocked("ACTOR_NOT_AUTHORIZED");
    assert_eq!(thief.probe().tcp(rig.server.address, "stolen"), DENIED);
    rig.assert_unchanged();
}

fn pass_revoked_before_admission_is_blocked() {
    let rig = Rig::new();
    let pass = rig.session.issue(&format!("--net {}", rig.server));
    Node::shared().cli(&format!("revoke {}", pass.id())).ok();
    rig.session.present(&pass).blocked("PASS_REVOKED");
    rig.assert_unchanged();
}

fn base64_pass_is_read_from_standard_input() {
    let (node, Rig { session, server, .. }) = (Node::shared(), Rig::new());
    let pass = session.issue(&format!("--net {server} --base64"));
    assert!(!pass.text().contains('{'));
    let reply = node.command("present - --json").stdin(File::open(pass.path).unwrap()).reply();
    assert_eq!(reply.ok().json()["reason"], "AUTHORIZED");
    session.probe().tcp(server.address, "granted").unwrap();
    server.assert_received(&["granted"]);
}

/// Promise 2. A jump far forward is when a ledger would forget nonces that seem expired.
fn clock_jumps_admit_no_nonce_twice() {
    let (mut node, server, other) = (Node::running(), Server::tcp(LOCAL), Server::tcp(LOCAL));
    let session = node.session("");
    let mut probe = session.probe();
    let spent = session.grant(&format!("--net {server}"));
    probe.tcp(server.address, "once").unwrap();

    let jump = ClockJump::by(30 * 86_400);
    session.grant(&format!("--net {other}"));
    probe.tcp(other.address, "in the future").unwrap();
    session.present(&spent).exits(3);
    node.stop();
    node.start();
    drop(jump);

    session.present(&spent).exits(3);
    assert_eq!(probe.tcp(server.address, "twice"), DENIED);
    session.grant(&format!("--net {other}"));
    probe.tcp(other.address, "recovered").unwrap();
    server.assert_received(&["once"]);
    other.assert_received(&["in the future", "recovered"]);
    node.verify_log();
}
