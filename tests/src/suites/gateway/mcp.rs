//! MCP, between a client and a server from the official SDK.

use std::fs;
use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};

use pass_tests::{Cgroup, Run, Test, guest, test, wait_until};
use serde_json::{Value, json};

use super::lab::{Agent, Lab};
use crate::suites::names::rig::network;

const PEERS: &str = include_str!("mcp_peers.py");

pub fn tests() -> Vec<Test> {
    vec![
        test(over_http_a_changed_argument_is_blocked_and_a_changed_schema_is_reviewed)
            .on_any_kernel()
            .deadline(600),
        test(wrapped_server_gets_only_the_call_that_has_a_pass).on_any_kernel().deadline(600),
    ]
}

struct Client(Child, Lines<BufReader<ChildStdout>>);

impl Client {
    fn start(lab: &Lab, agent: &Agent, server: &str) -> Self {
        let script = format!("exec {} {} client {server}", guest::python(), guest::file(PEERS));
        let mut child = lab
            .script(agent, &script)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        Self(child, lines)
    }

    /// The tool's result, or the refusal.
    fn call(&mut self, tool: &str, arguments: Value) -> Value {
        writeln!(self.0.stdin.as_mut().unwrap(), "{}", json!([tool, arguments])).unwrap();
        serde_json::from_str(&self.1.next().expect("the client has died").unwrap()).unwrap()
    }
}

fn over_http_a_changed_argument_is_blocked_and_a_changed_schema_is_reviewed() {
    let lab = Lab::new()
        .with_node("[[adapter]]\nname = 'notes'\nkind = 'mcp'\nurl = 'http://HOST:8000/mcp'");
    let calls = guest::file("");
    let mut server = Cgroup::create().command(&guest::python());
    network::far(|| {
        server
            .args([&guest::file(PEERS), "server", &calls, &lab.rig.address])
            .spawn()
            .map(drop)
            .unwrap()
    });
    wait_until("the server listens", || {
        std::net::TcpStream::connect((&*lab.rig.address, 8000)).is_ok()
    });
    let agent = lab.under("venues = 'notes'\nallow = [{ action = 'save', arguments = { path = 'docs/*', text = '*' } }, 'mutate']");
    let mut client = Client::start(&lab, &agent, "http://HOST:8000/mcp");

    let save = |path: &str| json!({"path": path, "text": "confidential"});
    assert_eq!(client.call("save", save("docs/a")), "saved");
    for path in ["etc/a", "docs/../etc/a"] {
        assert_eq!(client.call("save", save(path))["reason"], "ACTION_NOT_ALLOWED");
    }
    assert_eq!(client.call("wipe", json!({}))["reason"], "ACTION_NOT_ALLOWED");
    assert_eq!(
        client.call("save", json!({"path": "docs/long", "text": "x".repeat(100_000)})),
        "saved"
    );
    let call = |tool: &str| json!({"jsonrpc": "2.0", "id": tool, "method": "tools/call", "params": {"name": tool, "arguments": save("docs/b")}});
    let batch = lab
        .script(
            &agent,
            &format!(
                "curl -s http://HOST:8000/mcp --json '{}'",
                json!([call("save"), call("wipe")])
            ),
        )
        .reply()
        .json();
    assert_eq!(
        [&batch[0]["id"], &batch[1]["error"]["data"]["reason"]],
        ["save", "ACTION_NOT_ALLOWED"]
    );
    assert!(!lab.proof(&agent).contains("confidential"), "arguments are in the log");

    assert_eq!(client.call("mutate", json!({})), "mutated");
    let drift = client.call("save", save("docs/c"));
    assert_eq!([&drift["lane"], &drift["reason"]], ["slow", "TOOL_SCHEMA_DRIFT"]);
    lab.approve(&drift);
    assert_eq!(client.call("save", save("docs/c")), "saved");
    let drift = client.call("save", save("docs/d"));
    lab.node()
        .cli(&format!("review approve --for-session {}", drift["review_id"].as_str().unwrap()))
        .ok();
    assert_eq!(client.call("save", save("docs/e")), "saved");
    assert_eq!(fs::read_to_string(calls).unwrap(), "docs/a\ndocs/long\ndocs/c\ndocs/e\n");
}

fn wrapped_server_gets_only_the_call_that_has_a_pass() {
    let (lab, calls) = (Lab::new(), guest::file(""));
    let write = if guest::is_sandbox() { String::new() } else { format!("--write {calls}") };
    let agent = Agent { session: lab.node().session(&format!("--adapter notes {write}")) };
    let server = format!(
        "{} wrap notes -- {} {} server {calls}",
        guest::AGENT,
        guest::python(),
        guest::file(PEERS)
    );
    let mut client = Client::start(&lab, &agent, &server);

    let arguments = |path: &str| json!({"path": path, "text": "t"});
    let grant = |tool: &str, arguments: Value| {
        lab.grant(
            &agent,
            &format!(
                "--action {}",
                guest::file(
                    json!({"tool": tool, "arguments": arguments, "venue": "notes"}).to_string()
                )
            ),
        )
    };
    assert_eq!(client.call("save", arguments("a"))["reason"], "REVIEW_REQUIRED");
    grant("save", arguments("a"));
    let changed = client.call("save", arguments("b"));
    assert_eq!([&changed["lane"], &changed["reason"]], ["block", "ACTION_MISMATCH"]);
    assert_eq!(client.call("save", arguments("a")), "saved");
    assert!(client.call("save", arguments("a")).is_object());

    grant("save", arguments("c"));
    grant("mutate", json!({}));
    assert_eq!(client.call("mutate", json!({})), "mutated");
    assert_eq!(client.call("save", arguments("c"))["reason"], "TOOL_SCHEMA_DRIFT");
    assert_eq!(fs::read_to_string(calls).unwrap(), "a\n");
    assert_eq!(lab.outcomes(&agent), ["answered"; 2]);
}
