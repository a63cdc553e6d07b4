//! The node's ledger, and what each session did last.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    rc::Rc,
};

use jiff::Timestamp;
use pass_common::{
    reason::Reason,
    record::{Change, Gap, Opening, Receipt, Record, Settlement, Text},
    state::{Grant, State},
};

use crate::{log::ShownLane, views::stream::Fold};

/// Of each list, for each session, so that a busy session does not push a quiet one out.
const RECENT: usize = 50;
/// Sessions that are over, and still shown.
const ENDED: usize = 100;
pub const RATE_SECONDS: usize = 240;

#[derive(Default)]
pub struct Traffic {
    pub state: State,
    /// What names no session is under the empty id.
    pub sessions: HashMap<Text, Activity>,
}

#[derive(Default)]
pub struct Activity {
    pub name: String,
    pub agent: String,
    /// For each lane, newest first. Repeats are merged.
    pub recent: [VecDeque<Seen>; 4],
    pub consumed: VecDeque<(Timestamp, Grant, Settlement)>,
    /// The latest commits that have no outcome, by their receipts' sequence.
    pub awaiting: BTreeMap<u64, Seen>,
    pub gaps: VecDeque<(Timestamp, Gap)>,
    /// Receipts that no checkpoint has signed yet.
    pub unsigned: u64,
    /// For each lane, by the second.
    pub rates: BTreeMap<i64, [u64; 4]>,
    last_seen: Timestamp,
}

#[derive(Clone)]
pub struct Seen {
    pub time: Timestamp,
    pub receipt: Rc<Receipt>,
    pub count: u64,
    /// For a kernel denial that opened a review, the review's.
    pub reason: Reason,
}

impl Traffic {
    fn activity(&mut self, session: Option<&Text>, time: Timestamp) -> &mut Activity {
        let activity = self.sessions.entry(session.cloned().unwrap_or_default()).or_default();
        activity.last_seen = time;
        activity
    }

    fn introduce(&mut self, session: &Text, opening: &Opening, time: Timestamp) {
        let activity = self.activity(Some(session), time);
        activity.name.clone_from(&opening.name);
        activity.agent = opening.binding.holder.agent_id.clone().unwrap_or_default();
    }

    fn receipt(&mut self, time: Timestamp, receipt: Receipt) {
        let session = receipt
            .session
            .as_deref()
            .and_then(|id| self.state.session(id))
            .map(|(_, session)| session);
        let review = session
            .zip(receipt.review_id.as_ref())
            .and_then(|(session, id)| session.reviews.get(id));
        let reason = review.map_or(receipt.reason, |review| review.item.reason);
        let is_awaited = self.awaits(receipt.session.as_ref(), receipt.receipt_sequence);
        let (lane, activity) =
            (ShownLane::of(&receipt), self.activity(receipt.session.as_ref(), time));
        activity.unsigned += 1;
        if lane == ShownLane::Fast && receipt.base {
            return;
        }
        let mut seen = Seen { time, count: receipt.count, receipt: Rc::new(receipt), reason };
        activity.rates.entry(time.as_second()).or_default()[lane as usize] += seen.count;
        keep_last(&mut activity.rates, RATE_SECONDS);
        activity.awaiting.extend(is_awaited.then(|| (seen.receipt.receipt_sequence, seen.clone())));
        keep_last(&mut activity.awaiting, RECENT);

        let recent = &mut activity.recent[lane as usize];
        let same = recent.iter().position(|other| other.identity() == seen.identity());
        seen.count += same.and_then(|same| recent.remove(same)).map_or(0, |earlier| earlier.count);
        remember(recent, seen);
    }

    fn awaits(&self, session: Option<&Text>, receipt: u64) -> bool {
        let session = session.and_then(|id| self.state.session(id));
        session.is_some_and(|(_, session)| session.awaited.contains_key(&receipt))
    }

    fn forget_ended(&mut self) {
        let ended = self.sessions.iter().filter(|(id, _)| self.state.session(id).is_none());
        let mut ended: Vec<_> =
            ended.map(|(id, activity)| (activity.last_seen, id.clone())).collect();
        ended.sort();
        ended.iter().rev().skip(ENDED).for_each(|(_, id)| _ = self.sessions.remove(id));
    }
}

impl Seen {
    /// What its repeats have in common.
    pub fn identity(&self) -> (&str, &str, Reason) {
        (&self.receipt.target, &self.receipt.operation, self.reason)
    }
}

impl Fold for Traffic {
    /// The daemon drops what no longer matters without a record, and only the snapshot shows it.
    fn wants_snapshot(&self) -> bool {
        true
    }

    fn snapshot(&mut self, time: Timestamp, state: State) {
        for session in state.sessions.values() {
            self.introduce(&session.id, &session.opening, time);
        }
        self.state = state;
    }

    fn record(&mut self, time: Timestamp, record: Record) {
        if let Record::Settlement(settled) = &record
            && let Some(grant) =
                self.state.grants.get(&settled.grant).filter(|grant| !grant.lease.base)
        {
            let ended = (time, grant.clone(), settled.clone());
            remember(&mut self.activity(Some(&settled.session), time).consumed, ended);
        }
        self.state.apply(time, &record);
        match record {
            Record::Receipt(receipt) => self.receipt(time, receipt),
            Record::Session(change) => match change.change {
                Change::Opened(opening) => self.introduce(&change.session, &opening, time),
                Change::Ended if self.sessions.len() > self.state.sessions.len() + 2 * ENDED => {
                    self.forget_ended()
                }
                _ => {}
            },
            Record::Outcome(outcome)
                if !self.awaits(Some(&outcome.session), outcome.receipt_sequence) =>
            {
                self.activity(Some(&outcome.session), time)
                    .awaiting
                    .remove(&outcome.receipt_sequence);
            }
            Record::Gap(gap) => {
                remember(&mut self.activity(gap.session.as_ref(), time).gaps, (time, gap.clone()))
            }
            _ => {}
        }
    }

    fn checkpoint(&mut self) {
        self.sessions.values_mut().for_each(|activity| activity.unsigned = 0);
    }
}

fn remember<T>(list: &mut VecDeque<T>, item: T) {
    list.push_front(item);
    list.truncate(RECENT);
}

fn keep_last<K: Ord, V>(map: &mut BTreeMap<K, V>, len: usize) {
    while map.len() > len && map.pop_first().is_some() {}
}
