//! Each reason code of the decision, and their order.

use pass_common::{
    action::Action,
    decision::Role,
    pass::Pass,
    reason::{
        Lane,
        Reason::{self, *},
    },
    record::Revoked,
};

use crate::support::*;

/// Turns a good pass, or its node, into one that a rule refuses.
type Fault = fn(&mut Node, &mut Pass);

/// In the order of the contract, which is written out here so as not to trust `Reason`'s own.
const FAULTS: &[(Reason, Lane, Fault)] = &[
    (InvalidExecutionContext, Lane::Block, |_, pass| pass.revocation_binding.digest = other()),
    (ActorNotAuthorized, Lane::Block, |node, _| node.close_session()),
    (ActorNotAuthorized, Lane::Block, |node, _| node.session = "absent".into()),
    (ActorNotAuthorized, Lane::Block, |_, pass| pass.holder.runtime_session_id = None),
    (ActorNotAuthorized, Lane::Block, |_, pass| pass.holder.runtime_session_id = other()),
    (ActorNotAuthorized, Lane::Block, |_, pass| pass.holder.agent_id = other()),
    (ActorNotAuthorized, Lane::Block, |_, pass| pass.holder.principal_id = other()),
    (ActorNotAuthorized, Lane::Block, |_, pass| pass.holder.workspace_id = other()),
    (PassRevoked, Lane::Block, |node, pass| node.revoke(Revoked::Pass(pass.pass_id.clone()))),
    (PassRevoked, Lane::Block, |node, pass| {
        node.revoke(Revoked::Fingerprint(pass.action_binding.allowed_fingerprint));
    }),
    (PassNotYetValid, Lane::Block, |_, pass| pass.validity.not_before = at(1)),
    (PassExpired, Lane::Block, |_, pass| {
        (pass.validity.not_before, pass.validity.expires_at) = (at(-1), START);
    }),
    (NonceReplayed, Lane::Block, |_, pass| pass.nonce = "spent".into()),
    (ActionMismatch, Lane::Block, |_, pass| pass.authority.granted.operations.clear()),
    (ActionMismatch, Lane::Block, |_, pass| pass.authority.granted.destinations[0].push('1')),
    (ActionMismatch, Lane::Block, |_, pass| pass.authority.granted.constraints.renews = other()),
    (BudgetExhausted, Lane::Block, |_, pass| pass.budget.consumed = 1),
    (PolicyDrift, Lane::Slow, |_, pass| pass.policy_binding.policy_digest = other()),
    (StateDrift, Lane::Slow, |_, pass| pass.state_binding.state_digest = other()),
    (PredicateDrift, Lane::Slow, |_, pass| {
        pass.state_binding.predicates.insert("branch".into(), "other".into());
    }),
    (EpochDrift, Lane::Slow, |_, pass| pass.revocation_binding.epoch = other()),
    (EpochDrift, Lane::Slow, |node, _| node.revoke(Revoked::Epoch(None))),
    (PrivacyExposed, Lane::Slow, |_, pass| pass.privacy_profile.disclosure = "full".into()),
    (VerifierRequired, Lane::Slow, |_, pass| pass.commit_profile.remote_verifier_required = true),
    (ReviewRequired, Lane::Slow, |_, pass| pass.commit_profile.lane = Lane::Slow),
    (ReviewRequired, Lane::Slow, |_, pass| pass.risk.class = "high".into()),
    (CapacityExceeded, Lane::Block, |node, _| node.capacity.max_passes = 1),
    (CapacityExceeded, Lane::Block, |node, _| node.capacity.max_passes_per_session = 1),
    (CapacityExceeded, Lane::Block, |node, _| node.capacity.free_slot = None),
    (ReceiptUnavailable, Lane::Block, |node, _| node.capacity.log_has_room = false),
];

fn other() -> Option<String> {
    Some("other".into())
}

/// The verdict on a node that holds one grant already.
fn verdict(faults: &[Fault]) -> Reason {
    let mut node = Node::new();
    node.present(&node.pass("spent")).unwrap();
    let mut pass = node.pass("p");
    pass.state_binding.predicates.insert("branch".into(), "main".into());
    faults.iter().for_each(|fault| fault(&mut node, &mut pass));
    node.present(&pass).err().unwrap_or(Authorized)
}

#[test]
fn each_rule_gives_its_code_and_lane() {
    assert_eq!((verdict(&[]), Authorized.lane()), (Authorized, Lane::Fast));
    for (index, &(reason, lane, fault)) in FAULTS.iter().enumerate() {
        assert_eq!((verdict(&[fault]), reason.lane()), (reason, lane), "fault {index}");
    }
}

#[test]
fn of_two_refusing_rules_the_earlier_wins() {
    let mut one_each = FAULTS.to_vec();
    one_each.dedup_by_key(|(reason, ..)| *reason);
    for (index, &(earlier, _, first)) in one_each.iter().enumerate() {
        for &(later, _, second) in &one_each[index + 1..] {
            // No window is both ahead and behind.
            if (earlier, later) != (PassNotYetValid, PassExpired) {
                assert_eq!(verdict(&[first, second]), earlier, "beside {later}");
            }
        }
    }
}

#[test]
fn a_byte_budget_on_an_unmetered_action_is_refused() {
    let mut node = Node::new();
    let socket = Action::Unix("/run/app.sock".parse().unwrap());
    let [metered, plain] =
        [Some(1), None].map(|bytes| node.pass_on("p", &terms(socket.clone(), None, bytes)));
    assert_eq!(node.present(&metered), Err(InvalidExecutionContext));
    assert!(node.present(&plain).is_ok());
}

#[test]
fn revoking_a_session_ends_its_earlier_passes_alone() {
    let mut node = Node::new();
    let grant = node.present(&node.pass("admitted")).unwrap();
    let earlier = [node.pass("bound"), node.unbound_pass("unbound")];
    node.revoke(Revoked::Session(node.session.clone()));
    node.wait(1);
    assert!(!node.state.stands(&node.state.grants[&grant]));
    assert_eq!(earlier.map(|pass| node.present(&pass)), [Err(PassRevoked); 2]);
    for later in [node.pass("later"), node.unbound_pass("later, unbound")] {
        assert!(node.present(&later).is_ok());
    }
}

#[test]
fn a_successor_moves_the_deadline_and_nothing_else_until_revoked() {
    let mut node = Node::new();
    node.role = Role::Renewable { until_boot_ns: u64::MAX };
    let grant = node.present(&node.pass("p")).unwrap();
    let before = node.state.grants[&grant].clone();
    node.wait(100);
    node.role = Role::Successor(grant);
    let [second, third] = ["p.1", "p.2"].map(|id| {
        let mut pass = node.pass(id);
        (pass.authority.granted.constraints.renews, pass.budget.limit) = (Some("p".into()), 9);
        pass
    });

    assert_eq!(node.present(&second), Ok(grant));
    let after = &node.state.grants[&grant];
    assert_eq!(after.deadline_boot_ns, before.deadline_boot_ns + 100 * SECOND_NS);
    assert_eq!(after.lease, before.lease);
    node.revoke(Revoked::Pass("p".into()));
    assert_eq!(node.present(&third), Err(PassRevoked));
}
