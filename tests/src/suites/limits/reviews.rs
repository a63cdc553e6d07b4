//! What is kept of the things that were refused.

use pass_tests::{Server, Test, test, wait_until};
use serde_json::{Value, json};

use super::rig::{api, assert_recovers, capped, dial, root, under};
use super::rows::{Outcome, assert_fills, assert_refused};
use super::wire::Wire;
use crate::suites::views::mcp::Mcp;

const ASKS: &str = "reviewTheRest = true";

pub fn tests() -> Vec<Test> {
    vec![
        test(a_session_has_100_items_and_100_distinct_denials),
        test(an_item_expires_and_makes_room),
        test(an_item_and_a_receipt_hold_only_so_much_of_a_request),
    ]
}

fn a_session_has_100_items_and_100_distinct_denials() {
    let mut node = capped("");
    let [session, other] = [(); 2].map(|()| under(&node, ASKS));
    let wire = api(&session);
    let items = assert_fills(100, "slow", |index| open(&wire, index));
    let Value::Object(summary) = wire.get("/v1/denials").unwrap() else { panic!("no summary") };
    assert_eq!(summary["denials"].as_array().unwrap().len(), 100);
    assert_eq!(summary["other_denials"], 1);
    assert_eq!(session.receipts().denied().count(), 101);
    let explained = Mcp::start(&session).answer("explain_denials", json!({}))["denials"].take();
    let explained = explained.as_array().unwrap();
    assert!(explained.len() == 10 && explained[0].to_string().contains("tool-99"), "{explained:?}");

    open(&api(&other), 0).unwrap();
    node.cli(&format!("review deny {}", items[0])).ok();
    assert_refused(open(&wire, 100), "slow");
    node.cli(&format!("review approve {}", items[1])).ok();
    open(&wire, 100).unwrap();
    assert_recovers(&mut node);
}

fn an_item_expires_and_makes_room() {
    let node = capped("review_ttl = '10s'");
    let wire = api(&under(&node, ASKS));
    let items = assert_fills(100, "slow", |index| open(&wire, index));
    wait_until("the first item expires", || open(&wire, 100).is_ok());
    node.cli(&format!("review approve {}", items[0])).fails();
}

fn an_item_and_a_receipt_hold_only_so_much_of_a_request() {
    let (mut node, server) = (capped(""), Server::http("127.0.0.1"));
    let session = under(&node, &format!("review = {{ http = 'POST http://{server}/*' }}"));
    let item = |path: &str, headers: &str, body: &str| {
        let head = format!("POST /{path} HTTP/1.1\r\nHost: {server}{headers}");
        assert_refused(dial(&session, server.address, 1)[0].send_with(&head, body).answer(), "403");
        root(&node).get("/v1/reviews").unwrap().as_array_mut().unwrap().pop().unwrap()
    };
    let pinned =
        |headers: String| item("", &headers, "")["item"]["action"]["http"]["headers"].take();
    for count in [32, 33] {
        let headers = (0..count).map(|index| format!("\r\nv{index}-version: {count}")).collect();
        assert_eq!(pinned(headers).as_object().unwrap().len(), 32);
    }
    let value = |len| pinned(format!("\r\napi-version: {}", "x".repeat(len)))["api-version"].take();
    assert_eq!(value(100), "x".repeat(100));
    assert!(value(101).as_str().unwrap().starts_with("sha256:"));

    let shown = "é".repeat(4000);
    assert_eq!(item("", "", &shown)["preview"], shown);
    assert_eq!(item("", "", &format!("{shown}x"))["preview"], shown + "… and 1 bytes more");

    // Each of these is three bytes in the item.
    let detail = item(&"*".repeat(16_000), "", "")["item"]["detail"].take();
    assert!(detail.as_str().unwrap().chars().count() <= 500);
    assert_refused(api(&session).ask(json!({"tool": {"action": "é".repeat(501)}})), "block");
    for receipt in session.receipts().denied().0.iter().rev().take(2) {
        let len = |key: &str| receipt[key].as_str().unwrap().chars().count();
        assert!(len("target") == 500 && len("detail") <= 500, "{receipt}");
    }
    assert_eq!(server.arrivals(), 0);
    assert_recovers(&mut node);
}

/// The id of the item that an action opens.
pub fn open(wire: &Wire, index: usize) -> Outcome<String> {
    let said = wire.ask(json!({"tool": {"action": format!("tool-{index}")}})).unwrap_err();
    let verdicts: Value = serde_json::from_str(&said).expect(&said);
    verdicts[0]["review_id"].as_str().map(String::from).ok_or(said)
}
