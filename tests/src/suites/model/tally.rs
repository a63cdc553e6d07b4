//! Counts what was judged, so that a run cannot pass by trying too little.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use super::operation::{Answer, Kind, Operation};

pub struct Tally {
    wanted: usize,
    kinds: &'static [Kind],
    pub operations: usize,
    /// By the operation's name.
    seen: BTreeMap<&'static str, Seen>,
}

#[derive(Default)]
struct Seen {
    answers: BTreeMap<String, usize>,
    time: Duration,
}

impl Tally {
    pub fn new(wanted: usize, kinds: &'static [Kind]) -> Self {
        Self { wanted, kinds, operations: 0, seen: BTreeMap::new() }
    }

    pub fn add(&mut self, operation: &Operation, answer: &Answer, time: Duration) {
        let answer = match answer {
            Answer::Refused(reason) => reason.clone(),
            other => format!("{other:?}").to_lowercase(),
        };
        let seen = self.seen.entry(operation.name()).or_default();
        *seen.answers.entry(answer).or_default() += 1;
        seen.time += time;
        self.operations += 1;
    }

    pub fn is_enough(&self) -> bool {
        self.operations >= self.wanted && self.is_complete()
    }

    /// Whether every operation has come up, and each that can be refused has gone both ways.
    fn is_complete(&self) -> bool {
        let acts = self.kinds.iter().flat_map(|kind| match kind {
            Kind::Tcp => &["connect", "send"][..],
            Kind::Udp => &["datagram"],
            Kind::File => &["open", "write"],
            Kind::Program => &["execute"],
        });
        let went_both_ways =
            |seen: &Seen| seen.answers.contains_key("done") && seen.answers.len() > 1;
        acts.chain(&["present"]).all(|name| self.seen.get(name).is_some_and(went_both_ways))
            && ["revoke", "amend", "expire", "crash", "restart"]
                .iter()
                .all(|name| self.seen.contains_key(name))
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (name, Seen { answers, time }) in &self.seen {
            let answers: Vec<_> =
                answers.iter().map(|(answer, count)| format!("{count} {answer}")).collect();
            write!(f, "\n{name:>10} {:6.1} s  {}", time.as_secs_f32(), answers.join(", "))?;
        }
        Ok(())
    }
}
