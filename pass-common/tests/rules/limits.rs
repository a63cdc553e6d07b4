//! Value limits, thresholds and prices.

use pass_common::reason::Reason::{self, *};
use serde_json::{Value, json};

use crate::{node::policy, support::*};

fn limited(limits: Value) -> Node {
    Node::under(&json!({"actions": "pay", "assets": "*", "limits": limits, "maxPriceAge": "1m"}))
}

fn pay(node: &mut Node, value: f64) -> Reason {
    node.act(&json!({"action": "pay", "value": value}))
}

#[test]
fn totals_are_exact() {
    let node = &mut limited(json!({"daily": 0.3}));
    assert_eq!(
        [0.1, 0.2, 1e-20].map(|value| pay(node, value)),
        [Authorized, Authorized, DailyLimitExceeded]
    );
}

#[test]
fn a_day_ends_at_midnight_in_its_zone() {
    // The node starts at 08:00 UTC.
    for (zone, hours) in [(None, 16), (Some("Asia/Tokyo"), 7), (Some("America/New_York"), 21)] {
        let mut mandate = json!({"actions": "pay", "limits": {"daily": 1}});
        if let Some(zone) = zone {
            mandate["timezone"] = zone.into();
        }
        let node = &mut Node::under(&mandate);
        assert_eq!(pay(node, 1.0), Authorized);
        node.wait(hours * 3600 - 1);
        node.restart();
        assert_eq!(pay(node, 1.0), DailyLimitExceeded, "{zone:?}");
        node.wait(1);
        assert_eq!(pay(node, 1.0), Authorized, "{zone:?}");
    }
}

#[test]
fn daily_totals_and_expired_credentials_are_kept_for_400_days() {
    const DAY: u32 = 24 * 3600;
    let node = &mut limited(json!({"daily": 1}));
    let mut totals_after = |days| {
        for _ in 0..days {
            assert_eq!(pay(node, 1.0), Authorized);
            node.wait(DAY);
        }
        node.state.prune(node.now);
        let totals = node.state.daily.values().next().unwrap();
        (totals.len(), totals.keys().next().unwrap().to_string())
    };
    assert_eq!(totals_after(400), (400, "2027-01-15".into()));
    assert_eq!(totals_after(1), (400, "2027-01-16".into()));

    let mut node = Node::new();
    node.credential("agent", "audited", 0);
    let held_after = |seconds| {
        node.wait(seconds);
        node.state.prune(node.now);
        node.state.credentials["agent"].len()
    };
    assert_eq!([400 * DAY - 1, 1].map(held_after), [1, 0]);
}

#[test]
fn an_aggregate_key_is_one_total_across_mandates_and_sessions() {
    let mut node = Node::new();
    for (name, key, expected) in
        [("a", "team", Authorized), ("b", "team", DailyLimitExceeded), ("c", "own", Authorized)]
    {
        node.reboot();
        let mandate =
            json!({"name": name, "actions": "pay", "limits": {"daily": 10, "aggregate_key": key}});
        node.attach(policy(&mandate.to_string()).unwrap());
        assert_eq!(pay(&mut node, 6.0), expected, "{name}");
    }
}

#[test]
fn a_threshold_sends_to_review_and_a_limit_blocks() {
    let node = &mut limited(json!({"reviewAbove": 5, "perTransaction": 8, "dailyReviewAbove": 10}));
    let verdicts = [5.01, 8.0, 8.01, 5.0, 5.0, 0.01].map(|value| pay(node, value));
    assert_eq!(
        verdicts,
        [ReviewRequired, ReviewRequired, TxLimitExceeded, Authorized, Authorized, ReviewRequired]
    );
}

#[test]
fn a_missing_or_stale_price_never_allows() {
    let mut node = limited(json!({"perTransaction": 100, "unit": "USD"}));
    let order = |quantity| json!({"action": "pay", "asset": "AAPL", "quantity": quantity});
    assert_eq!(node.act(&json!({"action": "pay"})), EvidenceMissing);
    assert_eq!(node.act(&json!({"action": "pay", "value": 1, "currency": "EUR"})), EvidenceMissing);
    node.price("AAPL", "EUR", "1");
    assert_eq!(node.act(&order(1)), EvidenceMissing);
    node.price("aapl", "usd", "50");
    node.wait(60);
    assert_eq!([2, 3].map(|quantity| node.act(&order(quantity))), [Authorized, TxLimitExceeded]);
    let understated = json!({"action": "pay", "asset": "AAPL", "quantity": 3, "value": 1});
    assert_eq!(node.act(&understated), TxLimitExceeded);
    let mixed = json!({"action": "pay", "asset": ["AAPL", "MSFT"], "quantity": 1});
    assert_eq!(node.act(&mixed), EvidenceMissing);
    node.price("MSFT", "USD", "101");
    assert_eq!(node.act(&mixed), TxLimitExceeded);
    node.wait(1);
    assert_eq!(node.act(&order(1)), EvidenceMissing);
    assert_eq!(node.act(&understated), EvidenceMissing);
}

#[test]
fn a_review_rule_keeps_its_limits_beside_a_rule_that_allows() {
    let review = json!({"action": "pay", "limits": {"perTransaction": 5}});
    let node = &mut Node::under(&json!({"actions": "pay", "review": review}));
    assert_eq!([5.0, 6.0].map(|value| pay(node, value)), [ReviewRequired, TxLimitExceeded]);
}

#[test]
fn a_prohibited_asset_stays_so_in_another_case_or_wrapping() {
    let prohibit = json!({"action": "pay", "assets": ["AAPL", "keys/*"]});
    let mut node = Node::under(&json!({"actions": "pay", "assets": "*", "prohibited": prohibit}));
    let mut act = |asset: Value| node.act(&json!({"action": "pay", "asset": asset}));
    for asset in [json!("aapl"), json!(["MSFT", "AAPL"]), json!({"id": "AAPL"}), json!("Keys/a")] {
        assert_eq!(act(asset.clone()), ActionNotAllowed, "{asset}");
    }
    for asset in
        ["AAPL ", "\tAAPL", "AAPL\u{a0}", "AA\u{200b}PL", "ＡＡＰＬ", " keys/a", "\u{212a}eys/a"]
    {
        assert_eq!(act(json!(asset)), ActionNotAllowed, "{asset:?}");
    }
    assert_eq!(act(json!("MSFT")), Authorized);
    let mut node = Node::under(&json!({"actions": "*", "prohibited": "BRIDGE"}));
    for name in ["bridge ", "BR\u{131}DGE", "bri\u{ad}dge"] {
        assert_eq!(node.act(&json!({"action": name})), ActionNotAllowed, "{name:?}");
    }
}

#[test]
fn a_resource_is_free_again_after_its_outcome_or_its_hold() {
    let mut node = Node::under(&json!({"actions": "edit", "assets": "*", "hold": "5s"}));
    let edit = json!({"action": "edit", "resource": "page"});
    assert_eq!([node.act(&edit), node.act(&edit)], [Authorized, ResourceConflict]);
    node.outcome();
    assert_eq!(node.act(&edit), Authorized);
    node.wait(5);
    assert_eq!(node.act(&edit), Authorized);
}

#[test]
fn a_quantity_of_nothing_named_is_not_worth_just_its_value() {
    let mut node = limited(json!({"perTransaction": 100}));
    assert_eq!(node.act(&json!({"action": "pay", "quantity": 1000, "value": 1})), EvidenceMissing);
}

#[test]
fn an_argument_that_is_no_amount_matters_only_to_limits() {
    let set = json!({"tool": "pay", "arguments": {"value": "blue"}});
    assert_eq!(Node::under(&json!({"actions": "pay"})).act(&set), Authorized);
    assert_eq!(limited(json!({"daily": 1})).act(&set), InvalidExecutionContext);
}
