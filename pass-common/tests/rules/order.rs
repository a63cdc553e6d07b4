//! Every reason code of a commit under a mandate, and their order over all stages.

use pass_common::{
    pass::Pass,
    reason::Reason::{self, *},
    record::Revoked,
};
use proptest::{prelude::*, sample::subsequence};
use serde_json::{Value, json};

use crate::{node::policy, support::*};

struct Scene {
    node: Node,
    mandate: Value,
    action: Value,
    edits: Vec<fn(&mut Pass)>,
    signer: u8,
    is_swapped: bool,
}

/// One list gives the order and an exhaustive match, so a new code needs its place and its fault.
macro_rules! faults {
    ($scene:ident; $($reason:ident => $fault:expr,)*) => {
        const ORDER: &[Reason] = &[$($reason),*];

        fn inject($scene: &mut Scene, reason: Reason) {
            match reason {
                $($reason => $fault,)*
                NoPass => unreachable!("only the kernel is ever shown no pass"),
                Authorized => {}
            }
        }
    };
}

faults! { s;
    MalformedPass => s.edits.push(|pass| pass.schema_version.push('0')),
    UntrustedIssuer => s.node.verifier.issuers.clear(),
    BadSignature => s.signer = 2,
    InvalidExecutionContext => s.edits.push(|pass| pass.revocation_binding.digest = other()),
    ActorNotAuthorized => s.mandate["actor"] = json!("other"),
    MandateExpired => s.mandate["expires"] = json!(START),
    MandateSuspended => s.node.revoke(Revoked::Suspension("shop".into())),
    MissingCredential => s.mandate["requiredCredentials"][2] = json!("ABSENT"),
    CredentialExpired => s.node.credential("subject", "B", 0),
    CredentialRevoked => s.node.revoke(Revoked::Credential("A".into())),
    PassRevoked => s.node.revoke(Revoked::Identity("principal".into())),
    PassNotYetValid => s.edits.push(|pass| pass.validity.not_before = at(1)),
    PassExpired => s.edits.push(|pass| (pass.validity.not_before, pass.validity.expires_at) = (at(-1), START)),
    NonceReplayed => s.edits.push(|pass| pass.nonce = "spent".into()),
    ActionMismatch => s.is_swapped = true,
    ActionNotAllowed => s.mandate["prohibited"] = json!("refund"),
    AssetNotAllowed => s.mandate["assets"] = json!("other"),
    AdapterNotAllowed => s.mandate["venues"] = json!("other"),
    TxLimitExceeded => s.mandate["limits"]["perTransaction"] = json!(9),
    DailyLimitExceeded => s.mandate["limits"]["daily"] = json!(19),
    BudgetExhausted => s.edits.push(|pass| pass.budget.consumed = 1),
    PolicyDrift => s.edits.push(|pass| pass.policy_binding.policy_digest = other()),
    StateDrift => s.edits.push(|pass| pass.state_binding.state_digest = other()),
    PredicateDrift => s.edits.push(|pass| pass.state_binding.predicates = [("branch".into(), json!(0))].into()),
    EpochDrift => s.edits.push(|pass| pass.revocation_binding.epoch = other()),
    ToolSchemaDrift => s.edits.push(|pass| pass.authority.granted.constraints.tool_schema_digest = other()),
    EvidenceMissing => s.mandate["allow"]["requires"] = json!("ticket"),
    PrivacyExposed => s.mandate["allow"]["hashed"] = json!("email"),
    VerifierRequired => s.mandate["allow"]["verifier"] = json!(true),
    ResourceConflict => s.action["resource"] = json!("order/1"),
    ReviewRequired => s.mandate["limits"]["reviewAbove"] = json!(5),
    CapacityExceeded => s.node.capacity.free_slot = None,
    ReceiptUnavailable => s.node.capacity.log_has_room = false,
}

fn other() -> Option<String> {
    Some("other".into())
}

/// The verdict on a node that has made one commit already.
fn verdict(faults: &[Reason]) -> Reason {
    let mandate = json!({
        "name": "shop", "actor": "agent", "subject": "subject", "requiredCredentials": ["A", "B", "C"],
        "assets": "order/*", "venues": "till", "limits": {"daily": 20}, "allow": {"action": "refund"},
    });
    let mut action = json!({
        "action": "refund", "resource": "order/1", "venue": "till", "value": 10, "email": "user@example.com",
    });
    let mut node = Node::under(&mandate);
    ["A", "B", "C"].into_iter().for_each(|claim| node.credential("subject", claim, 900));
    let spent = Pass { nonce: "spent".into(), ..node.tool_pass(&action) };
    assert_eq!(node.commit(&signed(&spent), &action), Authorized);
    action["resource"] = json!("order/2");

    let mut scene =
        Scene { node, mandate, action, edits: Vec::new(), signer: 1, is_swapped: false };
    faults.iter().for_each(|reason| inject(&mut scene, *reason));
    let Scene { mut node, mandate, mut action, edits, signer, is_swapped } = scene;
    node.attach(policy(&mandate.to_string()).unwrap());
    let mut pass = node.tool_pass(&action);
    edits.iter().for_each(|edit| edit(&mut pass));
    if is_swapped {
        action["value"] = json!(1);
    }
    node.commit(pass.sign(&key(signer)).unwrap().as_str(), &action)
}

#[test]
fn each_code_is_yielded() {
    for &reason in ORDER.iter().chain(&[Authorized]) {
        assert_eq!(verdict(&[reason]), reason);
    }
}

#[test]
fn of_two_neighbouring_rules_the_earlier_wins() {
    for pair in ORDER.windows(2).filter(|pair| can_all_hold(pair)) {
        assert_eq!(verdict(pair), pair[0], "beside {}", pair[1]);
    }
}

/// No window is both ahead and behind.
fn can_all_hold(faults: &[Reason]) -> bool {
    !(faults.contains(&PassNotYetValid) && faults.contains(&PassExpired))
}

proptest! {
    #![proptest_config(crate::seeded(400))]

    #[test]
    fn of_any_refusing_rules_the_earliest_wins(faults in subsequence(ORDER, 2..=3)) {
        prop_assume!(can_all_hold(&faults));
        prop_assert_eq!(verdict(&faults), faults[0]);
    }
}
