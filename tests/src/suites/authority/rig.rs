//! A node with approvers, and shorthands for the calls that these tests make.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::process::Command;

use pass_tests::{Node, Reply, Run, Server, Session, guest, sh, wait_until};
use serde_json::{Value, json};

pub const LOCAL: &str = "127.0.0.1";
pub const CURL: &str = "curl -q -sS --noproxy '*' --max-time 40";
const NOBODY: u32 = 65534;

/// The suite's node. It trusts two approvers, an issuer of credentials and one of passes.
pub fn node() -> Node {
    Node::shared_with("authority", |node| {
        trust(node, "first", r#""approvals""#)
            + &trust(node, "second", r#""approvals""#)
            + &trust(node, "broker", r#""credentials""#)
            + &trust(node, "issuer", r#""passes""#)
    })
}

/// Makes a key that an ordinary user owns, and returns the configuration that trusts it.
pub fn trust(node: &Node, name: &str, purposes: &str) -> String {
    let key = key(node, name);
    node.cli(&format!("keygen --out {key}")).ok();
    chown(&key, Some(NOBODY), Some(NOBODY)).unwrap();
    format!("[[issuer]]\nid = \"{name}\"\nkey = \"{key}.pub.pem\"\ntrust = [{purposes}]\n")
}

pub fn key(node: &Node, name: &str) -> String {
    node.path(&format!("{name}.key"))
}

/// A file with what a statement's signature is over.
pub fn message(kind: &str, content: &Value) -> String {
    let mut content = content.clone();
    content.sort_all_objects();
    let hash = sh(&format!("sha256sum {}", guest::file(content.to_string())));
    guest::file(format!("pass-agent.{kind}.v1\n{}", &hash[..64]))
}

/// A statement, signed by OpenSSL with a key from [`trust`].
pub fn sign(node: &Node, signer: &str, kind: &str, content: &Value) -> Value {
    let (key, message) = (key(node, signer), message(kind, content));
    let signature =
        sh(&format!("openssl pkeyutl -sign -rawin -inkey {key} -in {message} | base64 -w0"));
    let key_id = &node.json(&format!("keygen --out {key}"))["key_id"];
    json!({"kind": kind, "content": content, "key_id": key_id, "signature": signature})
}

/// Opens a session under a mandate with this text.
#[track_caller]
pub fn under(node: &Node, mandate: &str) -> Session {
    node.session(&format!("--mandate {}", guest::file(mandate)))
}

/// Runs `pass-agent ARGS --json` in the session.
pub fn inside(session: &Session, args: &str) -> Reply {
    command_inside(session, args).reply()
}

pub fn command_inside(session: &Session, args: &str) -> Command {
    let mut command = session.cgroup.command(guest::AGENT);
    command.args(args.split_whitespace()).arg("--json");
    command
}

/// Runs `pass-agent ARGS --json` as a user who is not root.
pub fn as_user(node: &Node, args: &str) -> Reply {
    node.command(args).arg("--json").uid(NOBODY).gid(NOBODY).current_dir("/").reply()
}

/// Runs `review VERB` on an item, as the ordinary user who holds the approver's key.
pub fn rule(node: &Node, approver: &str, verb: &str, item: &Value) -> Reply {
    let id = item["id"].as_str().unwrap();
    as_user(node, &format!("review {verb} {id} --key {}", key(node, approver)))
}

pub fn open_reviews(node: &Node, session: &Session) -> Vec<Value> {
    let all = node.cli("review list --json").ok().json_lines().into_iter();
    all.filter(|view| view["session_name"] == session.name)
        .map(|view| view["item"].clone())
        .collect()
}

/// Waits for the session's one open review item.
#[track_caller]
pub fn review_of(node: &Node, session: &Session) -> Value {
    let mut items = Vec::new();
    wait_until("a review opens", || {
        items = open_reviews(node, session);
        !items.is_empty()
    });
    assert_eq!(items.len(), 1, "{items:#?}");
    items.remove(0)
}

pub fn get(session: &Session, server: &Server, path: &str) -> Reply {
    session.sh(&format!("{CURL} http://{server}{path}"))
}

/// A new directory with these below it.
pub fn tree(directories: &[&str]) -> String {
    let top = guest::scratch("tree");
    for directory in directories {
        fs::create_dir_all(format!("{top}/{directory}")).unwrap();
    }
    top
}
