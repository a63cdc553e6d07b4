//! Promise 2 in a fleet: nodes that lease slices together allow what one node would, and no more.

use pass_common::{
    abi::Handle,
    decision::{self, Commit, Presentation},
    record::{Draw, FleetChange, News, Pot, Record, Slice},
    spelling::Amount,
};
use proptest::{collection::vec, prelude::*};
use rust_decimal::Decimal;
use serde_json::{Value, json};

use crate::{node::tool, support::*};

const NODES: usize = 3;
const LIMIT: i64 = 100;

#[derive(Clone, Debug)]
enum Step {
    /// In cents.
    Pay(usize, i64),
    /// The lease reaches etcd, and the node never learns of it.
    LoseLease(usize, i64),
    GiveBack(usize),
    Restart(usize),
}

struct Fleet {
    nodes: [Node; NODES],
    /// What etcd counts as each node's.
    held: [Decimal; NODES],
    pot: Option<Pot>,
    paid: i64,
}

fn note(node: &mut Node, fleet: News) {
    node.record(Record::Fleet(FleetChange { fleet }));
}

fn payment(cents: i64) -> Value {
    json!({"action": "pay", "value": Decimal::new(cents, 2).to_string()})
}

impl Fleet {
    fn new() -> Self {
        let nodes = [(); NODES].map(|()| {
            let mut node = Node::under(&json!({"actions": "pay", "limits": {"daily": LIMIT}}));
            note(&mut node, News::Joined { id: "fleet".into(), afresh: false, since: 0 });
            node
        });
        Self { nodes, held: Default::default(), pot: None, paid: 0 }
    }

    /// What the node lacks for a payment that its decision allows.
    fn lacking(&self, index: usize, cents: i64) -> Option<Option<Draw>> {
        let (node, action) = (&self.nodes[index], payment(cents));
        let pass = node.verifier.verify(signed(&node.tool_pass(&action)).as_bytes(), node.now.wall);
        let (session, role, now) = (Some(&*node.session), node.role, node.now);
        let presentation =
            Presentation { pass: &pass.unwrap(), session, role, is_indirect: false, now };
        let decided = decision::commit(&node.state, &presentation, &tool(&action), &node.capacity);
        let Commit { admission, receipt, .. } = decided.ok()?;
        Some(node.state.lacking(admission.as_ref(), &[receipt]))
    }

    fn lease(&mut self, index: usize, draw: Draw) -> News {
        let (state, pot) = (&self.nodes[index].state, *self.pot.insert(draw.pot));
        let (drawn, elsewhere) =
            (state.drawn(pot), self.held.iter().sum::<Decimal>() - self.held[index]);
        self.held[index] =
            draw.slice(drawn, elsewhere).unwrap_or(drawn).max(state.slice(pot).held.0);
        News::Slice {
            pot,
            slice: Some(Slice { held: Amount(self.held[index]), elsewhere: Amount(elsewhere) }),
        }
    }

    fn pay(&mut self, index: usize, cents: i64) -> bool {
        if let Some(Some(draw)) = self.lacking(index, cents) {
            let leased = self.lease(index, draw);
            note(&mut self.nodes[index], leased);
        }
        let Some(lacking) = self.lacking(index, cents) else { return false };
        assert_eq!(lacking, None, "one lease must settle it, or the node would ask for ever");
        assert!(self.nodes[index].act(&payment(cents)) == pass_common::reason::Reason::Authorized);
        self.paid += cents;
        true
    }

    fn give_back(&mut self, index: usize) {
        if let Some(pot) = self.pot {
            note(&mut self.nodes[index], News::Slice { pot, slice: None });
            self.held[index] = self.nodes[index].state.drawn(pot);
        }
    }
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (0..NODES, 1..1500_i64).prop_map(|(node, cents)| Step::Pay(node, cents)),
        1 => (0..NODES, 1..1500_i64).prop_map(|(node, cents)| Step::LoseLease(node, cents)),
        2 => (0..NODES).prop_map(Step::GiveBack),
        1 => (0..NODES).prop_map(Step::Restart),
    ]
}

proptest! {
    #![proptest_config(crate::seeded(16))]

    #[test]
    fn a_daily_total_is_never_passed_and_all_of_it_can_be_had(steps in vec(step(), 1..40)) {
        let mut fleet = Fleet::new();
        for step in steps {
            match step {
                Step::Pay(node, cents) => _ = fleet.pay(node, cents),
                Step::LoseLease(node, cents) => {
                    fleet.lacking(node, cents).flatten().map(|draw| fleet.lease(node, draw));
                }
                Step::GiveBack(node) => fleet.give_back(node),
                Step::Restart(node) => fleet.nodes[node].restart(),
            }
            prop_assert!(fleet.paid <= 100 * LIMIT && fleet.held.iter().sum::<Decimal>() <= LIMIT.into());
        }
        (0..NODES).for_each(|node| fleet.give_back(node));
        let rest = 100 * LIMIT - fleet.paid;
        prop_assert!(!fleet.pay(0, rest + 1));
        prop_assert!(rest == 0 || fleet.pay(1, rest));
        prop_assert!(!fleet.pay(2, 1));
    }
}

#[test]
fn a_kernel_grant_takes_a_shared_budget_bit_by_bit_and_gives_back_the_rest() {
    let mut node = Node::new();
    note(&mut node, News::Joined { id: "fleet".into(), afresh: false, since: 0 });
    let mut pass = node.pass("p");
    (pass.budget.limit, pass.budget.aggregate_key) = (80, Some("team".into()));
    let grant: Handle = node.present(&pass).unwrap();
    let top_up = |node: &Node, left| node.state.top_up(&node.state.grants[&grant], left);
    assert_eq!((node.state.grants[&grant].lease.allotted(), top_up(&node, 10)), (10, None));

    let pot = top_up(&node, 0).unwrap().pot;
    note(
        &mut node,
        News::Slice {
            pot,
            slice: Some(Slice { held: Amount(10.into()), elsewhere: Amount(30.into()) }),
        },
    );
    while let Some(draw) = top_up(&node, 0) {
        note(&mut node, News::Share { grant, uses: draw.amount.try_into().unwrap() });
    }
    assert_eq!(node.state.grants[&grant].lease.allotted(), 50);
    node.settle(grant, 7);
    assert_eq!(node.state.drawn(pot), 7.into());
}
