//! Promise 2 as the ledger keeps it: a nonce is admitted once, and no budget is overdrawn.

use pass_common::{
    nonces::Nonces,
    pass::Pass,
    reason::Reason::*,
    record::{Record, Revoked},
    state::State,
};
use proptest::{collection::vec, prelude::*, sample::Index};

use crate::support::*;

#[derive(Clone, Debug)]
enum Upset {
    WallClockAt(i64),
    BootClockAhead(u64),
    Prune,
    Restart,
    Reboot,
}

fn upset() -> impl Strategy<Value = Upset> {
    prop_oneof![
        2 => (0..LIFETIME).prop_map(Upset::WallClockAt),
        2 => (-9000..9000i64).prop_map(Upset::WallClockAt),
        2 => (0..5000u64).prop_map(Upset::BootClockAhead),
        3 => Just(Upset::Prune),
        1 => Just(Upset::Restart),
        1 => Just(Upset::Reboot),
    ]
}

#[derive(Clone, Debug)]
enum Step {
    /// With this much of the limit marked as consumed, so that grants take shares of it.
    Admit(u64),
    Spend(Index),
    Settle(Index),
    Revoke,
    Deny,
    Restart,
    Reboot,
}

const LIMIT: u64 = 6;

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        4 => (0..LIMIT).prop_map(Step::Admit),
        6 => any::<Index>().prop_map(Step::Spend),
        3 => any::<Index>().prop_map(Step::Settle),
        1 => Just(Step::Revoke),
        1 => Just(Step::Deny),
        1 => Just(Step::Restart),
        1 => Just(Step::Reboot),
    ]
}

fn sharing(node: &Node, id: &str, consumed: u64) -> Pass {
    let mut pass = node.pass(id);
    (pass.budget.limit, pass.budget.consumed) = (LIMIT, consumed);
    pass.budget.aggregate_key = Some("team".into());
    pass
}

/// Plays the kernel, which spends from leases, and checks the ledger against its own count.
fn play(steps: &[Step]) -> Node {
    let (mut node, mut live) = (Node::new(), Vec::new());
    let (mut spent, mut lost) = (0, 0);
    for (number, step) in steps.iter().enumerate() {
        match step {
            Step::Admit(consumed) => {
                let leased: u64 = live.iter().map(|(_, _, left)| left).sum();
                let free = (LIMIT - spent - lost - leased).saturating_sub(*consumed);
                match node.present(&sharing(&node, &number.to_string(), *consumed)) {
                    Ok(grant) => {
                        assert_eq!(node.state.grants[&grant].lease.uses, free);
                        live.push((grant, free, free));
                    }
                    Err(reason) => assert_eq!((reason, free), (BudgetExhausted, 0)),
                }
            }
            Step::Spend(_) | Step::Settle(_) if live.is_empty() => {}
            Step::Spend(which) => {
                if let (_, _, left @ 1..) = which.get_mut(&mut live) {
                    *left -= 1;
                    spent += 1;
                }
            }
            Step::Settle(which) => {
                let (grant, uses, left) = live.remove(which.index(live.len()));
                node.settle(grant, uses - left);
            }
            Step::Revoke => node.revoke(Revoked::Session(node.session.clone())),
            Step::Deny => node.deny("other.test:443"),
            Step::Restart => node.restart(),
            Step::Reboot => {
                lost += live.drain(..).map(|(_, _, left)| left).sum::<u64>();
                node.reboot();
            }
        }
        assert!(spent <= LIMIT);
    }
    node
}

proptest! {
    #![proptest_config(crate::seeded(48))]

    #[test]
    fn a_nonce_is_admitted_once_whatever_the_clocks_do(upsets in vec(upset(), 1..16)) {
        let mut node = Node::new();
        let pass = node.unbound_pass("p");
        node.present(&pass).unwrap();
        for upset in upsets.into_iter().chain([Upset::WallClockAt(0)]) {
            match upset {
                Upset::WallClockAt(seconds) => node.now.wall = at(seconds),
                Upset::BootClockAhead(seconds) => node.now.boot_ns += seconds * SECOND_NS,
                Upset::Prune => node.prune(),
                Upset::Restart => node.restart(),
                Upset::Reboot => node.reboot(),
            }
            let verdict = node.present(&pass);
            let is_refused = matches!(verdict, Err(NonceReplayed | PassExpired | PassNotYetValid));
            prop_assert!(is_refused, "{verdict:?}");
        }
    }

    #[test]
    fn a_shared_budget_is_never_overdrawn(steps in vec(step(), 1..40)) {
        prop_assert!(play(&steps).state.shared_budgets.values().all(|drawn| *drawn <= LIMIT));
    }

    #[test]
    fn any_snapshot_and_the_records_after_it_give_the_same_state(
        steps in vec(step(), 1..20),
        cut in any::<Index>(),
    ) {
        let (node, mut state) = (play(&steps), State::default());
        for (index, (time, kind, line)) in node.log.iter().enumerate() {
            state.apply(*time, &Record::parse(kind, line).unwrap().unwrap());
            if index == cut.index(node.log.len()) {
                state = serde_json::from_str(&serde_json::to_string(&state).unwrap()).unwrap();
            }
        }
        prop_assert_eq!(state, node.state);
    }
}

#[test]
fn a_nonce_is_pruned_only_once_both_clocks_have_passed_it() {
    let after = LIFETIME + 1;
    for (wall, boot, expected) in
        [(after, 0, NonceReplayed), (0, after, NonceReplayed), (after, after, PassExpired)]
    {
        let mut node = Node::new();
        let pass = node.pass("p");
        node.present(&pass).unwrap();
        node.now.wall = at(wall);
        node.now.boot_ns += boot as u64 * SECOND_NS;
        node.prune();
        let is_kept = node.state.nonces.is_spent(&Nonces::key(&pass.issuer.id, &pass.nonce));
        assert_eq!(is_kept, expected == NonceReplayed);

        node.now.wall = at(1);
        assert_eq!(node.present(&pass), Err(expected));
        assert!(node.present(&node.pass("fresh")).is_ok(), "a later expiry is still admitted");
    }
}

#[test]
fn issuers_do_not_share_nonces() {
    let mut node = Node::new();
    for (issuer, nonce) in [("a", "bc"), ("ab", "c"), ("b", "bc")] {
        let mut pass = node.pass(nonce);
        pass.issuer.id = issuer.into();
        assert!(node.present(&pass).is_ok(), "{issuer} {nonce}");
    }
}

#[test]
fn a_settlement_refunds_once() {
    let mut node = Node::new();
    let grant = node.present(&sharing(&node, "first", 0)).unwrap();
    node.settle(grant, 4);
    node.settle(grant, 4);
    let rest = node.present(&sharing(&node, "second", 0)).unwrap();
    assert_eq!(node.state.grants[&rest].lease.uses, LIMIT - 4);
}
