//! The decision on a request at the gateway, and on the calls that an adapter derives from it.

use std::sync::Arc;

use pass_common::{
    abi::{Handle, Outcome},
    action::Action,
    adapter::Adapter,
    decision::{self, Attempt, Passage},
    http::{MAX_PARSED, Request},
    reason::Reason::{self, *},
};
use serde_json::{Value, json};

use crate::{
    adapters::call,
    http::{JSON, request, scope, unread},
    support::*,
};

/// A node, and the grants that its gateway would try.
struct Gateway {
    node: Node,
    candidates: Vec<(Handle, Outcome)>,
}

impl Gateway {
    fn new(mut node: Node, grants: impl IntoIterator<Item = Action>) -> Self {
        let present = |grant| {
            let pass = node.pass_on(&format!("p{}", node.log.len()), &terms(grant, Some(9), None));
            (node.present(&pass).unwrap(), Outcome::Committed)
        };
        let candidates = grants.into_iter().map(present).collect();
        Self { node, candidates }
    }

    /// With a grant for the MCP server, under a mandate with this rule for its tool `pay`.
    fn with_tool(mut rule: Value) -> Self {
        (rule["action"], rule["venues"]) = ("pay".into(), "bank".into());
        Self::new(Node::under(&json!({"allow": [rule, {"adapter": "bank"}]})), [bank()])
    }

    fn decide(&self, request: &Request) -> Result<Passage, Reason> {
        let bank = json!({"name": "bank", "kind": "mcp", "url": "https://a.test/mcp"});
        let adapters = &[Arc::new(serde_json::from_value::<Adapter>(bank).unwrap())];
        let Self { node: Node { state, handle, now, .. }, candidates } = self;
        let attempt = Attempt { request, adapters, candidates, now: *now };
        decision::request(state, &state.sessions[handle], &attempt)
            .map_err(|denied| denied.refusal.reason)
    }

    /// The grant that pays for each receipt.
    fn payers(&self, line: &str, body: &str) -> Result<Vec<Handle>, Reason> {
        match self.decide(&request(line, &[JSON], body))? {
            Passage::Open(_, receipts) => Ok(receipts.iter().flat_map(|r| r.grant).collect()),
            Passage::NeedsBody(_) => panic!("the body was read"),
        }
    }

    fn reason(&self, line: &str, body: &str) -> Reason {
        self.payers(line, body).err().unwrap_or(Authorized)
    }

    fn pay(&self, amounts: &[u32]) -> Result<Vec<Handle>, Reason> {
        let pay =
            |amount| call("tools/call", json!({"name": "pay", "arguments": {"amount": amount}}));
        self.payers(
            "POST https://a.test/mcp",
            &amounts.iter().map(pay).collect::<Value>().to_string(),
        )
    }
}

fn http(line: &str) -> Action {
    Action::Http(scope(json!({"request": line})).into())
}

fn bank() -> Action {
    Action::Adapter("bank".into())
}

#[test]
fn the_first_grant_that_fits_and_can_pay_does() {
    let lines = ["GET https://a.test/other", "GET https://a.test/v1/*", "* https://a.test/v1/*"];
    let mut gateway = Gateway::new(Node::new(), lines.map(http));
    for index in [1, 2] {
        let expected = vec![gateway.candidates[index].0];
        assert_eq!(gateway.payers("GET https://a.test/v1/x", ""), Ok(expected));
        gateway.candidates[index].1 = Outcome::UsesSpent;
    }
    assert_eq!(gateway.reason("GET https://a.test/v1/x", ""), BudgetExhausted);
    assert_eq!(gateway.reason("GET https://a.test/v2/x", ""), ActionMismatch);
    assert_eq!(gateway.reason("GET http://a.test/other", ""), NoPass);
}

#[test]
fn rules_that_narrow_hold_under_a_wide_pass() {
    let mandate = json!({
        "allow": {"http": "* https://a.test/*"},
        "review": {"http": "POST https://a.test/push", "fields": {"force": true}},
        "prohibited": {"http": "GET https://a.test/admin/*"},
    });
    let gateway = Gateway::new(Node::under(&mandate), [http("* https://a.test/*")]);
    for (line, body, expected) in [
        ("GET https://a.test/administer", "", Authorized),
        ("HEAD https://a.test//Admin;x/keys", "", ActionNotAllowed),
        ("POST https://a.test/push", r#"{"force":false}"#, Authorized),
        ("POST https://a.test/push", r#"{"Force":1}"#, ReviewRequired),
        ("POST https://a.test/push", "unreadable", ReviewRequired),
    ] {
        assert_eq!(gateway.reason(line, body), expected, "{line} {body}");
    }
    let early = |line| gateway.decide(&unread(line, &[JSON], 9));
    assert!(matches!(early("POST https://a.test/upload"), Ok(Passage::Open(..))));
    let wanted = early("POST https://a.test/push");
    assert!(matches!(wanted, Ok(Passage::NeedsBody(len)) if len == MAX_PARSED as u64));
}

#[test]
fn a_wide_pass_is_no_way_round_an_adapter() {
    for wide in [http("* https://a.test/*"), Action::Net("a.test:443".parse().unwrap())] {
        let alone = Gateway::new(Node::new(), [wide.clone()]);
        assert_eq!(alone.reason("POST https://a.test/mcp", "unreadable"), Authorized);
        let beside = Gateway::new(Node::new(), [wide, bank()]);
        assert_eq!(beside.reason("GET https://a.test/docs", ""), Authorized);
        for line in ["POST https://a.test/mcp", "POST https://a.test/MCP/"] {
            assert_eq!(beside.reason(line, "unreadable"), InvalidExecutionContext, "{line}");
        }
    }
}

#[test]
fn the_calls_of_a_batch_count_together() {
    let gateway = Gateway::with_tool(json!({"limits": {"perTransaction": 6, "daily": 10}}));
    assert_eq!(gateway.pay(&[6, 4]), Ok(vec![gateway.candidates[0].0; 2]));
    assert_eq!(gateway.pay(&[6, 4, 1]), Err(DailyLimitExceeded));
    assert_eq!(gateway.pay(&[1, 7]), Err(TxLimitExceeded));
}

#[test]
fn a_pass_for_one_call_pays_for_that_call_once() {
    let mut gateway = Gateway::with_tool(json!({"onRequest": true}));
    assert_eq!(gateway.pay(&[5]), Err(NoPass));
    let action = json!({"tool": "pay", "arguments": {"amount": 5}, "venue": "bank"});
    let pass = gateway.node.tool_pass(&action);
    let grant = gateway.node.present(&pass).unwrap();
    assert_eq!(gateway.pay(&[5]), Ok(vec![grant]));
    assert_eq!(gateway.pay(&[5, 5]), Err(NoPass));
    assert_eq!(gateway.pay(&[6]), Err(ActionMismatch));
    gateway.node.wait(LIFETIME as u32);
    assert_eq!(gateway.pay(&[5]), Err(NoPass));
}

#[test]
fn a_pinned_schema_must_have_been_listed() {
    let gateway = Gateway::with_tool(json!({"schema": "0".repeat(64)}));
    assert_eq!(gateway.pay(&[1]), Err(EvidenceMissing));
}
