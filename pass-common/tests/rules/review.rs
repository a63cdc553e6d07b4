//! Approvers, verifiers and credentials.

use pass_common::{action::Action, reason::Reason::*, record::Revoked, review::Decision};
use serde_json::json;

use crate::{
    node::{policy, public, tool},
    support::*,
};

#[test]
fn two_distinct_keys_approve_one_action() {
    let mut node = Node::under(&json!({"review": "wipe", "approvals": 2}));
    let wipe = json!({"action": "wipe", "disk": 1});
    node.open_review("r", &wipe, ReviewRequired);
    for (seed, expected) in [(3, ReviewRequired), (3, ReviewRequired), (4, Authorized)] {
        node.rule("r", seed, Decision::Once, false);
        assert_eq!(node.act_citing("r", &wipe), expected);
    }
    assert!(!node.state.review("r").unwrap().1.can_mint(START), "once is once");
    assert_eq!(node.act_citing("r", &json!({"action": "wipe", "disk": 2})), ReviewRequired);
    assert_eq!(node.act(&wipe), ReviewRequired);
    node.rule("r", 5, Decision::Deny, false);
    assert_eq!(node.act_citing("r", &wipe), ReviewRequired);
}

#[test]
fn only_a_verifier_answers_for_a_verifier() {
    let (pay, rule) = (json!({"action": "pay"}), json!({"action": "pay", "verifier": true}));
    for mandate in
        [json!({"allow": rule}), json!({"review": rule}), json!({"actions": "pay", "review": rule})]
    {
        let mut node = Node::under(&mandate);
        assert_eq!(node.act(&pay), VerifierRequired, "{mandate}");
        node.refer("r", &pay);
        node.rule("r", 3, Decision::Once, false);
        assert_eq!(node.act_citing("r", &pay), VerifierRequired);
        node.rule("r", 4, Decision::Once, true);
        assert_eq!(node.act_citing("r", &pay), Authorized);
    }
}

#[test]
fn approval_lifts_no_limit() {
    let mut node = Node::under(&json!({"review": "pay", "limits": {"perTransaction": 5}}));
    let pay = json!({"action": "pay", "value": 6});
    node.open_review("r", &pay, ReviewRequired);
    node.rule("r", 3, Decision::Session, false);
    assert_eq!(node.act_citing("r", &pay), TxLimitExceeded);
}

#[test]
fn a_grant_ends_with_the_credential_that_it_rests_on() {
    let allow = json!({"net": "api.example.com:443"});
    let mut node =
        Node::under(&json!({"subject": "fund", "requiredCredentials": "KYC", "allow": allow}));
    node.credential("other", "KYC", 900);
    assert_eq!(node.present(&node.pass("p")), Err(MissingCredential));
    node.credential("fund", "KYC", 20);
    let grant = node.present(&node.pass("p")).unwrap();
    assert_eq!(node.state.grants[&grant].deadline_boot_ns, node.now.boot_ns + 20 * SECOND_NS);
    node.revoke(Revoked::Credential("KYC".into()));
    assert!(!node.state.stands(&node.state.grants[&grant]));
    assert_eq!(node.present(&node.pass("q")), Err(CredentialRevoked));
}

#[test]
fn a_verifier_alone_clears_no_other_doubt() {
    let rule = json!({"action": "pay", "verifier": true, "requires": "order", "limits": {"reviewAbove": 5}});
    for pay in
        [json!({"action": "pay", "value": 6, "order": 1}), json!({"action": "pay", "value": 1})]
    {
        let mut node = Node::under(&json!({"allow": rule}));
        node.refer("r", &pay);
        node.rule("r", 4, Decision::Once, true);
        assert_ne!(node.act_citing("r", &pay), Authorized, "{pay}");
        node.rule("r", 3, Decision::Once, false);
        assert_eq!(node.act_citing("r", &pay), Authorized, "{pay}");
    }
    let (mut node, small) =
        (Node::under(&json!({"allow": rule})), json!({"action": "pay", "value": 1, "order": 1}));
    node.refer("r", &small);
    node.rule("r", 4, Decision::Once, true);
    assert_eq!(node.act_citing("r", &small), Authorized);
}

#[test]
fn approvals_go_with_their_key() {
    let (mut node, wipe) = (Node::under(&json!({"review": "wipe"})), json!({"action": "wipe"}));
    node.refer("r", &wipe);
    node.rule("r", 3, Decision::Session, false);
    assert_eq!(node.act_citing("r", &wipe), Authorized);
    node.revoke(Revoked::Approver(public(3).to_string()));
    assert!(node.state.grants.values().all(|grant| !node.state.stands(grant)));
    assert_eq!(node.act_citing("r", &wipe), ReviewRequired);
}

#[test]
fn an_amendment_undoes_no_revocation_and_restarts_no_ttl() {
    let mandate = |other| json!({"allow": [{"action": "pay", "ttl": "1m"}, "read", other]});
    let ask =
        |node: &Node, name| node.preflight(&Action::Tool(tool(&json!({"action": name})))).err();
    let mut node = Node::under(&mandate("a"));
    node.present(
        &node.pass_on("p", &terms(Action::Tool(tool(&json!({"action": "read"}))), None, None)),
    )
    .unwrap();
    node.revoke(Revoked::Pass("p".into()));
    node.wait(59);
    node.attach(policy(&mandate("b").to_string()).unwrap());
    assert_eq!([ask(&node, "pay"), ask(&node, "read")], [None, Some(ReviewRequired)]);
    node.wait(1);
    assert_eq!(ask(&node, "pay"), Some(BudgetExhausted));
    node.revoke(Revoked::Session(node.session.clone()));
    node.attach(policy(&mandate("c").to_string()).unwrap());
    assert_eq!(ask(&node, "c"), Some(ReviewRequired));
}
