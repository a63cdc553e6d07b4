//! A fleet of three nodes, and an issuer whose passes any of them may admit.

use std::{
    io::{Read as _, Write as _},
    os::unix::net::UnixStream,
    time::Duration,
};

use pass_tests::{Node, Pass, Session, guest, wait_until};
use serde_json::Value;

use super::{etcd::Etcd, wire::Wire};

pub const LOCAL: &str = "127.0.0.1";
pub const NAMES: [&str; 3] = ["a", "b", "c"];

pub struct Fleet {
    pub nodes: [Node; 3],
    pub wires: [Wire; 3],
    pub etcd: Etcd,
    /// The issuer's private key.
    pub key: String,
}

/// Emulated guests are too slow for a short one.
pub fn timeout() -> Duration {
    Duration::from_secs(if guest::is_sandbox() { 4 } else { 20 })
}

impl Fleet {
    pub fn start() -> Self {
        let etcd = Etcd::start();
        let wires = [(); 3].map(|()| Wire::to(etcd.clients));
        let nodes = [0, 1, 2]
            .map(|index| Node::with_config(&config(&etcd.directory, &wires[index], NAMES[index])));
        nodes.iter().for_each(|node| wait_for_contact(node, true));
        let fleet = Self { nodes, wires, etcd, key: guest::scratch("issuer") };
        fleet.nodes[0].cli(&format!("keygen --out {}", fleet.key)).ok();
        let trust = format!("fleet trust {}.pub.pem --unbound --for passes,credentials", fleet.key);
        fleet.everywhere(0, &trust);
        fleet
    }

    /// Runs a command on one node, which all must confirm.
    #[track_caller]
    pub fn everywhere(&self, node: usize, args: &str) {
        assert_eq!(
            self.nodes[node].json(args)["nodes"]["confirmed"],
            serde_json::json!(NAMES),
            "{args}"
        );
    }

    /// One session on each node.
    pub fn sessions(&self, flags: &str) -> [Session; 3] {
        self.nodes.each_ref().map(|node| node.session(flags))
    }

    pub fn unbound(&self, flags: &str) -> Pass {
        Pass::new(
            self.nodes[0].cli(&format!("issue --unbound --key {} {flags}", self.key)).ok().stdout,
        )
    }
}

pub fn config(certificates: &str, wire: &Wire, name: &str) -> String {
    format!(
        "[fleet]\nendpoints = {:?}\nname = '{name}'\ntimeout = '{}s'\n\
         ca = '{certificates}/ca.pem'\ncert = '{certificates}/cert.pem'\nkey = '{certificates}/key.pem'\n",
        wire.ends.map(|end| format!("https://{end}")),
        timeout().as_secs()
    )
}

#[track_caller]
pub fn wait_for_contact(node: &Node, wanted: bool) {
    wait_until(&format!("in_contact is {wanted}"), || (node.cli("health").code == 0) == wanted);
}

/// A mandate's flag.
pub fn mandate(text: &str) -> String {
    format!("--mandate {}", guest::file(text))
}

/// Posts to a node's admin socket for a session. `None` if no answer came.
pub fn post(root: &str, path: &str, session: &str, body: &str) -> Option<Value> {
    let mut stream = UnixStream::connect(format!("{root}/run/admin.sock")).ok()?;
    let head = format!(
        "POST {path}?session={session} HTTP/1.1\r\nconnection: close\r\ncontent-length: {}",
        body.len()
    );
    stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes()).ok()?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply).ok()?;
    serde_json::from_str(reply.split_once("\r\n\r\n")?.1).ok()
}

pub fn commit(root: &str, session: &str, pass: &Pass, action: &str) -> Option<Value> {
    post(root, "/v1/commit", session, &format!(r#"{{"pass":{},"action":{action}}}"#, pass.text()))
}
