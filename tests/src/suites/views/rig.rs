//! Shorthands for this suite, and a session whose agent chooses awkward names.

use std::fs::{self, File};
use std::process::{Child, Command};

use pass_tests::{Node, Reply, Run, Server, Session, guest, wait_until};
use serde_json::json;

pub const LOCAL: &str = "127.0.0.1";
pub const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples");

/// A command that runs on, with its output in a file.
pub struct Background {
    child: Child,
    output: String,
}

impl Background {
    pub fn start(command: &mut Command) -> Self {
        let output = guest::scratch("output");
        let child = command.stdout(File::create(&output).unwrap()).spawn().unwrap();
        Self { child, output }
    }

    pub fn output(&self) -> String {
        fs::read_to_string(&self.output).unwrap()
    }

    #[track_caller]
    pub fn wait_for(&mut self, text: &str) {
        wait_until(&format!("{text:?} is printed"), || {
            let (status, output) = (self.child.try_wait().unwrap(), self.output());
            assert!(
                status.is_none() || output.contains(text),
                "it ended without {text:?}: {output}"
            );
            output.contains(text)
        });
    }

    /// Waits for this exit status, and returns the output.
    #[track_caller]
    pub fn exits(mut self, code: i32) -> String {
        assert_eq!(self.child.wait().unwrap().code(), Some(code), "{}", self.output());
        self.output()
    }
}

/// `pass-agent run FLAGS -- WORDS`, with `pass-agent` on the command's `PATH`.
pub fn run(node: &Node, flags: &str, words: &[&str]) -> Command {
    let directory = guest::AGENT.rsplit_once('/').unwrap().0;
    let mut command = node.command(&format!("run {flags} --"));
    command
        .args(words)
        .env("PATH", format!("{directory}:/usr/bin:/bin"))
        .env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

/// Waits for the session's one open review, and rules on it.
#[track_caller]
pub fn rule(node: &Node, session: &str, verb: &str) {
    let mut open = Vec::new();
    wait_until("a review opens", || {
        open = node.cli("review list --json").ok().json_lines();
        open.retain(|review| review["session_name"] == session);
        !open.is_empty()
    });
    assert_eq!(open.len(), 1, "{open:#?}");
    node.cli(&format!("review {verb} {}", open[0]["item"]["id"].as_str().unwrap())).ok();
}

/// Asks for a tool's action in the session's name, and commits it if that is granted.
pub fn commit(node: &Node, session: &Session, action: &str) -> Reply {
    let (name, action, pass) = (&session.name, guest::file(action), guest::scratch("pass"));
    let asked = node.cli(&format!("ask --session {name} --action {action} --out {pass} --json"));
    if asked.code == 0 {
        node.cli(&format!("commit {pass} {action} --session {name} --json"))
    } else {
        asked
    }
}

/// Has an agent put `text` into a host name, a path and a tool's argument, each after its own
/// word: `host`, `path` and `note`. Two are blocked, and the tool's action waits for review.
pub fn awkward_session(node: &Node, text: &str) -> Session {
    let server = Server::tcp(LOCAL);
    let name = format!("localhost:{}", server.port());
    let mandate = format!("allow = {{ net = 'tls://{name}' }}\nreview = 'send'");
    let session = node.session(&format!("--mandate {}", guest::file(mandate)));
    let mut hello = session.cgroup.command("timeout");
    hello.args([
        "2",
        "openssl",
        "s_client",
        "-connect",
        &name,
        "-servername",
        &format!("host{text}"),
    ]);
    hello.reply().fails();
    let mut ask = session.cgroup.command(guest::AGENT);
    ask.args(["ask", "--write", &format!("/path{text}")]).reply().exits(3);
    commit(node, &session, &json!({"action": "send", "text": format!("note{text}")}).to_string())
        .exits(4);
    session
}
