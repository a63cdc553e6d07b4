//! Whose signatures a node accepts.

use pass_tests::{DENIED, Node, Pass, Server, Test, guest, test, wait_until};

use super::LOCAL;

const PAST: &str = "2001-01-01T00:00:00Z";
const FUTURE: &str = "2999-01-01T00:00:00Z";

pub fn tests() -> Vec<Test> {
    vec![
        test(only_listed_keys_within_their_windows_are_trusted).on_any_kernel(),
        test(keys_rotate_without_a_restart).on_any_kernel(),
        test(unbound_pass_needs_an_issuer_trusted_for_that).on_any_kernel(),
        test(lifetime_over_the_maximum_is_blocked).on_any_kernel(),
    ]
}

/// A key pair that no node knows yet.
pub struct Issuer {
    key: String,
}

impl Issuer {
    pub fn new() -> Self {
        let key = guest::scratch("key");
        Node::stopped().cli(&format!("keygen --out {key}")).ok();
        Self { key }
    }

    pub fn public_key(&self) -> String {
        format!("{}.pub.pem", self.key)
    }

    /// The configuration that trusts this key, with further `settings`.
    fn trust(&self, settings: &str) -> String {
        format!(
            "[[issuer]]\nkey = \"{}\"\ntrust = [\"passes\", \"approvals\"]\n{settings}\n",
            self.public_key()
        )
    }

    /// A pass that names no session, made away from any daemon.
    pub fn unbound(&self, grant: &str) -> Pass {
        let issue = format!("issue --unbound --key {} {grant}", self.key);
        Pass::new(Node::stopped().cli(&issue).ok().stdout)
    }

    fn flags(&self, server: &Server) -> String {
        format!("--net {server} --key {}", self.key)
    }
}

fn only_listed_keys_within_their_windows_are_trusted() {
    let [current, retired, upcoming, stranger] = [(); 4].map(|()| Issuer::new());
    let config = current.trust(&format!("not_before = \"{PAST}\"\nnot_after = \"{FUTURE}\""))
        + &retired.trust(&format!("not_after = \"{PAST}\""))
        + &upcoming.trust(&format!("not_before = \"{FUTURE}\""));
    let (node, server) = (Node::with_config(&config), Server::tcp(LOCAL));
    let session = node.session("");
    let mut probe = session.probe();
    session.grant(&current.flags(&server));
    probe.tcp(server.address, "trusted").unwrap();
    for issuer in [retired, upcoming, stranger] {
        session.present(&session.issue(&issuer.flags(&server))).blocked("UNTRUSTED_ISSUER");
        assert_eq!(probe.tcp(server.address, "untrusted"), DENIED);
    }
    server.assert_received(&["trusted"]);
}

fn keys_rotate_without_a_restart() {
    let (old, new) = (Issuer::new(), Issuer::new());
    let (node, server) = (Node::with_config(&old.trust("")), Server::tcp(LOCAL));
    let session = node.session("");
    let mut probe = session.probe();
    let [by_old, by_new] = [&old, &new].map(|issuer| session.issue(&issuer.flags(&server)));
    session.present(&by_new).blocked("UNTRUSTED_ISSUER");
    session.grant(&old.flags(&server));
    probe.tcp(server.address, "old key").unwrap();

    node.configure(&(old.trust(&format!("not_after = \"{PAST}\"")) + &new.trust("")));
    wait_until("the new key is trusted", || session.present(&by_new).code == 0);
    probe.tcp(server.address, "new key").unwrap();
    session.present(&by_old).blocked("UNTRUSTED_ISSUER");
    assert_eq!(probe.tcp(server.address, "retired key"), DENIED);
    server.assert_received(&["old key", "new key"]);
}

/// Promise 2.
fn unbound_pass_needs_an_issuer_trusted_for_that() {
    let (free, bound, server) = (Issuer::new(), Issuer::new(), Server::tcp(LOCAL));
    let node = Node::with_config(&(free.trust("unbound = true") + &bound.trust("")));
    let (first, second) = (node.session(""), node.session(""));
    let pass = free.unbound(&format!("--net {server}"));
    first.present(&pass).ok();
    first.probe().tcp(server.address, "first").unwrap();

    second.present(&pass).blocked("NONCE_REPLAYED");
    second.present(&bound.unbound(&format!("--net {server}"))).exits(3);
    assert_eq!(second.probe().tcp(server.address, "second"), DENIED);
    server.assert_received(&["first"]);
}

fn lifetime_over_the_maximum_is_blocked() {
    let (issuer, server) = (Issuer::new(), Server::tcp(LOCAL));
    let config = format!("max_lifetime = \"10m\"\n{}", issuer.trust("unbound = true"));
    let node = Node::with_config(&config);
    let session = node.session("");
    let mut probe = session.probe();
    session.present(&issuer.unbound(&format!("--net {server} --ttl 10m"))).ok();
    probe.tcp(server.address, "at the limit").unwrap();
    session.present(&issuer.unbound(&format!("--net {server} --ttl 11m"))).exits(3);
    assert_eq!(probe.tcp(server.address, "over it"), DENIED);
    server.assert_received(&["at the limit"]);
}
