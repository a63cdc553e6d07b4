//! Draws operations. They follow from the seed alone, and never from what the product answered.

use std::collections::VecDeque;

use fastrand::Rng;

use super::expectation::Model;
use super::operation::*;

pub struct Generator {
    random: Rng,
    kinds: &'static [Kind],
    /// Steps that belong together, and come before any other.
    planned: VecDeque<Step>,
    /// The session and scope of the latest pass. Most acts aim there, or nearly all would be denied.
    focus: (usize, Scope),
    draws: u32,
}

#[derive(Clone, Copy)]
enum Step {
    Issue { is_brief: bool },
    PresentLatest,
    PresentAny,
    Act,
    ActOnFocus,
    Revoke,
    Amend,
    Expiry,
    Expire,
    Outage,
    GoDown,
    Restart,
}

/// An amendment costs as much time as twenty acts, an expiry as fifty, and an outage as hundreds.
const WEIGHTS: [(u32, Step); 8] = [
    (4000, Step::Act),
    (5000, Step::ActOnFocus),
    (550, Step::Issue { is_brief: false }),
    (150, Step::PresentAny),
    (220, Step::Revoke),
    (50, Step::Amend),
    (29, Step::Expiry),
    (1, Step::Outage),
];
/// Draws that are not left to chance, so that a short run has the rare steps too.
const FIXED: [(u32, Step); 3] = [(60, Step::Amend), (120, Step::Expiry), (180, Step::Outage)];

impl Generator {
    pub fn new(seed: u64, kinds: &'static [Kind]) -> Self {
        let (random, focus) = (Rng::with_seed(seed), (0, Scope::All(kinds[0])));
        Self { random, kinds, planned: VecDeque::new(), focus, draws: 0 }
    }

    /// Whether the daemon runs and no pass is about to expire.
    pub fn is_at_rest(&self) -> bool {
        self.planned.is_empty()
    }

    pub fn mandate(&mut self) -> Mandate {
        let mut mandate = Mandate::new();
        for &kind in self.kinds {
            let narrow = (0..PAIR).map(|index| (Scope::One(Target(kind, index)), 25));
            for (scope, percent) in narrow.chain([(Scope::All(kind), 85)]) {
                if self.chance(percent) {
                    let uses = self.chance(30).then(|| self.random.u64(1..40));
                    mandate.insert(scope, Rule { uses, on_request: self.chance(80) });
                }
            }
        }
        mandate
    }

    pub fn next(&mut self, model: &Model) -> Operation {
        loop {
            let step = self.planned.pop_front().unwrap_or_else(|| self.draw());
            if let Some(operation) = self.take(step, model) {
                return operation;
            }
        }
    }

    fn draw(&mut self) -> Step {
        self.draws += 1;
        if let Some((_, step)) = FIXED.into_iter().find(|(draw, _)| *draw == self.draws) {
            return step;
        }
        let mut lot = self.random.u32(..WEIGHTS.iter().map(|(weight, _)| weight).sum::<u32>());
        let is_drawn =
            |(weight, _): &(u32, Step)| lot.checked_sub(*weight).map(|rest| lot = rest).is_none();
        WEIGHTS.into_iter().find(is_drawn).expect("the lot is below the sum").1
    }

    /// `None` if the step only planned others, or is not possible now.
    fn take(&mut self, step: Step, model: &Model) -> Option<Operation> {
        let (session, issued) = (self.random.usize(..PAIR), model.passes.len());
        let recent = issued.checked_sub(1 + self.random.usize(..12));
        Some(match step {
            Step::Issue { is_brief } => {
                // Passes pile up on one scope, as they do when an agent repeats itself.
                if self.chance(60) {
                    self.focus = (session, self.scope());
                }
                if is_brief || self.chance(85) {
                    self.planned.push_front(Step::PresentLatest);
                }
                let (session, scope) = self.focus;
                let is_metered = matches!(scope.kind(), Kind::Tcp | Kind::Udp) && self.chance(30);
                let bytes = is_metered.then(|| self.random.u64(1..50));
                let uses = self.random.u64(1..8);
                Operation::Issue { session, terms: Terms { scope, uses, bytes, is_brief } }
            }
            Step::PresentLatest => Operation::Present { session: self.focus.0, pass: issued - 1 },
            Step::PresentAny => {
                let pass = recent?;
                let session = if self.chance(85) { model.passes[pass].session } else { session };
                Operation::Present { session, pass }
            }
            Step::Act => {
                let scope = self.scope();
                self.act(session, scope, model)?
            }
            Step::ActOnFocus => self.act(self.focus.0, self.focus.1, model)?,
            Step::Revoke => match self.random.u32(..10) {
                0 => Operation::RevokeSession { session },
                1 => Operation::RaiseEpoch { session },
                _ => Operation::RevokePass { pass: recent? },
            },
            Step::Amend => {
                Operation::Amend { session, mandate: self.mandate(), reinstate: self.chance(50) }
            }
            Step::Expiry => {
                self.planned.extend([Step::Issue { is_brief: true }]);
                self.plan(Step::ActOnFocus, 4);
                self.planned.extend([Step::Expire]);
                self.plan(Step::ActOnFocus, 4);
                self.planned.extend([Step::PresentLatest]);
                return None;
            }
            Step::Expire => Operation::Expire,
            Step::Outage => {
                // In some, a deadline passes with nobody there to act on it.
                let is_brief = self.chance(30);
                self.planned.extend([Step::Issue { is_brief }, Step::ActOnFocus, Step::GoDown]);
                self.planned.extend(is_brief.then_some(Step::Expire));
                self.plan(Step::ActOnFocus, 8);
                self.plan(Step::Act, 30);
                self.planned.extend([Step::Restart, Step::ActOnFocus, Step::PresentLatest]);
                return None;
            }
            Step::GoDown if self.chance(85) => Operation::Crash,
            Step::GoDown => Operation::Stop,
            Step::Restart => Operation::Restart,
        })
    }

    fn act(&mut self, session: usize, scope: Scope, model: &Model) -> Option<Operation> {
        let target = match scope {
            Scope::One(target) => target,
            Scope::All(kind) => Target(kind, self.random.usize(..PAIR)),
        };
        let (held, goes_on) = (&model.sessions[session], self.chance(65));
        let text = (0..self.random.usize(1..8)).map(|_| self.random.alphanumeric()).collect();
        let act = match target.0 {
            Kind::Tcp if goes_on && held.connection.is_some() => Act::Send(text),
            Kind::Tcp => Act::Connect(target),
            Kind::Udp => Act::Datagram { to: target, text, from_new_socket: !goes_on },
            Kind::File if goes_on && held.file.is_some() => Act::Write,
            Kind::File => Act::Open(target),
            // Starting a process is several times slower than the rest.
            Kind::Program if self.chance(75) => return None,
            Kind::Program => Act::Execute(target),
        };
        Some(Operation::Act { session, act })
    }

    fn scope(&mut self) -> Scope {
        let kind = self.kinds[self.random.usize(..self.kinds.len())];
        let index = self.random.usize(..PAIR);
        if self.chance(25) { Scope::All(kind) } else { Scope::One(Target(kind, index)) }
    }

    fn plan(&mut self, step: Step, most: usize) {
        self.planned.extend(vec![step; self.random.usize(1..=most)]);
    }

    fn chance(&mut self, percent: u32) -> bool {
        self.random.u32(..100) < percent
    }
}
