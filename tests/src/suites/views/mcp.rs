//! `mcp`, under a client from the official SDK and under bare JSON-RPC.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use pass_tests::{DENIED, Node, Server, Session, Test, guest, test, wait_until};
use serde_json::{Value, json};

use super::rig::{Background, EXAMPLES, LOCAL, rule, run};

pub fn tests() -> Vec<Test> {
    vec![
        test(sdk_client_is_denied_learns_why_asks_is_approved_and_succeeds)
            .on_any_kernel()
            .deadline(300),
        test(mcp_cannot_approve_and_tells_the_agent_when_to_stop).on_any_kernel(),
    ]
}

fn sdk_client_is_denied_learns_why_asks_is_approved_and_succeeds() {
    let (node, server, name) = (Node::shared(), Server::http(LOCAL), guest::unique("mcp"));
    let words =
        [&*guest::python(), &format!("{EXAMPLES}/mcp_agent.py"), &format!("http://{server}/page")];
    let mut agent = Background::start(&mut run(&node, &format!("--session {name}"), &words));
    agent.wait_for("next:");
    wait_until("it asks", || {
        node.cli(&format!("receipts list --session {name} --reason REVIEW_REQUIRED"))
            .ok()
            .stdout
            .contains("ask")
    });
    assert_eq!(server.arrivals(), 0);
    rule(&node, &name, "approve");

    let output = agent.exits(0);
    let expected = format!(
        "tools: ask_for_pass check_action list_passes explain_denials
why: NO_PASS The session held no live pass for this.
next: Call ask_for_pass with this grant and wait_seconds. A person must approve.
asked: fast approved
holding: {{'net': '{server}'}} 1
fetched: hello
"
    );
    assert!(output.starts_with("failed:") && output.ends_with(&expected), "{output}");
    assert_eq!(server.requests(), ["GET /page"]);
}

pub struct Mcp(Child, BufReader<ChildStdout>);

impl Mcp {
    pub fn start(session: &Session) -> Self {
        let mut command = session.cgroup.command(guest::AGENT);
        let mut child =
            command.arg("mcp").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut mcp = Self(child, output);
        let client = json!({"name": "test", "version": "1"});
        mcp.request(
            "initialize",
            json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}),
        );
        mcp.send(json!({"jsonrpc": "2.0", "method": "notifications/initialized"}));
        mcp
    }

    fn send(&mut self, message: Value) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{message}").unwrap();
    }

    fn request(&mut self, method: &str, params: Value) -> Value {
        self.send(json!({"jsonrpc": "2.0", "id": guest::unique("call"), "method": method, "params": params}));
        serde_json::from_str(&(&mut self.1).lines().next().expect("the server ended").unwrap())
            .unwrap()
    }

    fn call(&mut self, tool: &str, arguments: Value) -> Value {
        self.request("tools/call", json!({"name": tool, "arguments": arguments}))
    }

    pub fn answer(&mut self, tool: &str, arguments: Value) -> Value {
        self.call(tool, arguments)["result"]["structuredContent"].take()
    }
}

fn mcp_cannot_approve_and_tells_the_agent_when_to_stop() {
    let (node, [offered, reviewed, unnamed]) = (Node::shared(), [LOCAL; 3].map(Server::tcp));
    node.cli("mcp").exits(1).warns("pass-agent run");
    let mandate = format!(
        "allow = [{{ net = '{offered}', onRequest = true }}, 'refund']\nreview = {{ net = '{reviewed}' }}"
    );
    let session = node.session(&format!("--mandate {}", guest::file(mandate)));
    let (mut mcp, mut probe) = (Mcp::start(&session), session.probe());
    let net = |server: &Server| json!({"grant": {"net": server.to_string()}});

    let lanes = [&offered, &reviewed, &unnamed]
        .map(|server| mcp.answer("check_action", net(server))["lane"].take());
    assert_eq!(lanes, ["fast", "slow", "block"]);
    assert_eq!(probe.tcp(offered.address, "only checked"), DENIED);
    assert_eq!(mcp.answer("ask_for_pass", net(&offered))["lane"], "fast");
    probe.tcp(offered.address, "asked").unwrap();

    let review = mcp.answer("ask_for_pass", net(&reviewed));
    assert_eq!((&review["lane"], &review["review_status"]), (&json!("slow"), &json!("open")));
    assert!(
        mcp.call("approve", json!({"id": review["review_id"]}))["error"]["message"]
            .as_str()
            .unwrap()
            .contains("no such tool")
    );
    let mistakes = [
        (json!({"grant": net(&reviewed)["grant"], "approve": true}), "unknown field `approve`"),
        (json!({"grant": {"net": "example.com"}}), "the port is missing"),
        (json!({"grant": "example.com:443"}), "an object with one member"),
        (json!({"grant": net(&offered)["grant"], "ttl": "soon"}), "not a duration"),
    ];
    for (arguments, advice) in mistakes {
        let result = mcp.call("ask_for_pass", arguments)["result"].take();
        assert!(
            result["isError"] == true
                && result["content"][0]["text"].as_str().unwrap().contains(advice),
            "{result}"
        );
    }
    rule(&node, &session.name, "deny");
    assert_eq!(mcp.answer("ask_for_pass", net(&reviewed))["review_status"], "denied");
    assert_eq!([reviewed.address, unnamed.address].map(|to| probe.tcp(to, "refused")), [DENIED; 2]);
    for (server, next) in [(&reviewed, "A person refused"), (&unnamed, "Asking cannot get this")] {
        let denial =
            mcp.answer("explain_denials", json!({"target": server.to_string()}))["denials"][0]
                .take();
        assert!(denial["next"].as_str().unwrap().starts_with(next), "{denial}");
        assert_eq!(server.arrivals(), 0);
    }

    let action = json!({"action": "refund", "value": 5});
    let pass = mcp.answer("ask_for_pass", json!({"grant": {"tool": action}}))["pass"].take();
    let [pass, action] = [pass.as_str().unwrap(), &action.to_string()].map(guest::file);
    node.cli(&format!("commit {pass} {action} --session {}", session.name)).ok();

    assert_eq!(mcp.answer("list_passes", json!({}))["enforcing"], true);
    assert_eq!(
        Mcp::start(&node.session("--observe")).answer("list_passes", json!({}))["enforcing"],
        false
    );
    assert!(mcp.0.wait().unwrap().success());
}
