//! Approvers, verifiers and credentials.

use pass_common::{reason::Reason::*, record::Revoked, review::Decision};
use serde_json::json;

use crate::support::*;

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
        node.open_review("r", &pay, VerifierRequired);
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
