//! The report: one pass over the log that verifies it and sums it up, in bounded memory.

mod charts;
mod exposure;
mod page;
mod tally;

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    sync::mpsc,
    thread,
};

use jiff::Timestamp;
use pass_common::{
    chain::Summary,
    reason::Reason,
    record::{Change, Mode, Opening, Receipt, Record, Text},
    review::Decision,
    state::State,
};
use serde::Serialize;

pub use self::page::page;
use self::{
    exposure::{Exposure, Holdings},
    tally::{Tally, Timeline},
};
use super::{
    stream::Fold,
    verification::{self, Evidence},
    words,
};
use crate::log::ShownLane;

/// Of the sessions that have ended, the newest are listed.
const MAX_SESSIONS: usize = 200;
/// Lines go from the verifying thread to the summing one in batches of this many bytes.
const BATCH: usize = 256 << 10;

#[derive(Default, Serialize)]
pub struct Report {
    /// Only the sessions of this name or id are summed up.
    session: Option<String>,
    /// How many nodes' logs there are. What was verified is their sum.
    logs: usize,
    verified: Option<Summary>,
    /// Why the log does not verify.
    pub fault: Option<String>,
    unreadable_records: u64,
    /// Commits under base passes, which count in no lane.
    base: u64,
    timeline: Timeline,
    slow: BTreeMap<Reason, Tally>,
    blocked: BTreeMap<Reason, Tally>,
    observed: Tally,
    approved: u64,
    denied: u64,
    exposure: Exposure,
    session_count: u64,
    observing_count: u64,
    /// By the order of their opening.
    sessions: BTreeMap<u64, SessionRow>,
    #[serde(skip)]
    live: HashMap<Text, Live>,
    #[serde(skip)]
    has_begun: bool,
    #[serde(skip)]
    instance: String,
}

#[derive(Serialize)]
struct SessionRow {
    name: String,
    agent: String,
    mandate: Option<String>,
    mode: Mode,
    observing: bool,
    opened: Timestamp,
    lanes: [u64; 4],
}

struct Live {
    number: u64,
    row: SessionRow,
    holdings: Holdings,
    reviews: HashMap<String, (Reason, Timestamp)>,
}

/// A log that does not verify is still summed up, as far as it can be read.
pub fn gather(logs: &[Evidence], session: Option<String>) -> Report {
    let mut report = Report { session, ..Report::default() };
    let (mut verified, mut faults) = (Vec::new(), Vec::new());
    for evidence in logs {
        match (report.read(evidence), logs.len()) {
            (Ok(summary), _) => verified.push(summary),
            (Err(error), 1) => faults.push(format!("{error:#}")),
            (Err(error), _) => faults.push(format!("{}: {error:#}", evidence.directory.display())),
        }
    }
    let together = |one: Summary, other: Summary| Summary {
        records: one.records + other.records,
        pruned: one.pruned + other.pruned,
        receipts: one.receipts + other.receipts,
        gaps: one.gaps + other.gaps,
        signed_through: one.signed_through + other.signed_through,
        closed: one.closed && other.closed,
    };
    let fault = (!faults.is_empty()).then(|| faults.join("; "));
    let verified = verified.into_iter().reduce(together).filter(|_| fault.is_none());
    Report { logs: logs.len(), verified, fault, ..report }
}

impl Report {
    fn read(&mut self, evidence: &Evidence) -> anyhow::Result<Summary> {
        let (sender, batches) = mpsc::sync_channel::<String>(8);
        self.has_begun = false;
        let verified = thread::scope(|scope| {
            let verifying = scope.spawn(move || {
                let mut batch = String::new();
                let verified = verification::verify(evidence, |line| {
                    batch.extend([line, "\n"]);
                    if batch.len() >= BATCH {
                        sender.send(std::mem::replace(
                            &mut batch,
                            String::with_capacity(BATCH + 4096),
                        ))?;
                    }
                    Ok(())
                });
                sender.send(batch).map(|()| verified)?
            });
            for batch in batches {
                for line in batch.split_terminator('\n') {
                    self.unreadable_records += u64::from(self.feed(line).is_err());
                }
            }
            verifying.join().expect("verifying does not panic")
        });
        self.end_all();
        verified
    }

    fn open(&mut self, id: Text, opening: &Opening, opened: Timestamp) {
        if self.session.as_deref().is_some_and(|wanted| wanted != opening.name && wanted != &*id) {
            return;
        }
        let Opening { name, mode, observing, .. } = opening.clone();
        let agent =
            words::clip(opening.binding.holder.agent_id.as_deref().unwrap_or(&name), 200).into();
        let row = SessionRow { name, agent, mandate: None, mode, observing, opened, lanes: [0; 4] };
        self.session_count += 1;
        self.observing_count += u64::from(observing);
        let holdings = Holdings::new(row.agent.clone());
        self.live.insert(
            id,
            Live { number: self.session_count, row, holdings, reviews: HashMap::new() },
        );
    }

    fn end(&mut self, Live { number, mut row, holdings, .. }: Live) {
        row.mandate = holdings.mandate_name();
        self.exposure.close(&row.name, holdings);
        self.sessions.insert(number, row);
        if self.sessions.len() > MAX_SESSIONS {
            self.sessions.pop_first();
        }
    }

    fn end_all(&mut self) {
        let mut live: Vec<_> = std::mem::take(&mut self.live).into_values().collect();
        live.sort_by_key(|live| live.number);
        live.into_iter().for_each(|live| self.end(live));
    }

    fn receipt(&mut self, time: Timestamp, receipt: &Receipt) {
        let mut live = receipt.session.as_ref().and_then(|id| self.live.get_mut(id));
        if live.is_none() && self.session.is_some() {
            return;
        }
        let lane = ShownLane::of(receipt);
        if lane == ShownLane::Fast && receipt.base {
            return self.base += 1;
        }
        self.timeline.add(time, lane, receipt.count);
        live.iter_mut().for_each(|live| live.row.lanes[lane as usize] += receipt.count);
        let tally = match lane {
            ShownLane::Fast => {
                return live
                    .into_iter()
                    .for_each(|live| self.exposure.spend(&mut live.holdings, receipt));
            }
            ShownLane::Slow => {
                // A kernel denial counts under its review's reason.
                let review = live
                    .zip(receipt.review_id.as_ref())
                    .and_then(|(live, id)| live.reviews.get(id));
                self.slow.entry(review.map_or(receipt.reason, |(reason, _)| *reason)).or_default()
            }
            ShownLane::Block => self.blocked.entry(receipt.reason).or_default(),
            ShownLane::Observed => &mut self.observed,
        };
        tally.add(&words::deed(receipt), receipt.count);
    }
}

impl Fold for Report {
    fn wants_snapshot(&self) -> bool {
        !self.has_begun
    }

    fn snapshot(&mut self, time: Timestamp, state: State) {
        (self.has_begun, self.instance) = (true, state.instance);
        for session in state.sessions.into_values() {
            self.open(session.id.clone(), &session.opening, time);
            let Some(Live { holdings, reviews, .. }) = self.live.get_mut(&session.id) else {
                continue;
            };
            session.policy.into_iter().for_each(|policy| self.exposure.attach(holdings, policy));
            for (handle, grant) in
                session.grants.iter().filter_map(|handle| state.grants.get_key_value(handle))
            {
                self.exposure.admit(holdings, *handle, grant.lease.clone(), grant.uses_spent);
            }
            let items = session.reviews.into_values().map(|review| review.item);
            reviews.extend(items.map(|item| (item.id, (item.reason, item.expires_at))));
        }
    }

    fn record(&mut self, time: Timestamp, record: Record) {
        match record {
            Record::Receipt(receipt) => self.receipt(time, &receipt),
            Record::Start(start) if start.instance != self.instance => {
                self.instance = start.instance;
                self.end_all();
            }
            Record::Session(change) => match change.change {
                Change::Opened(opening) => self.open(change.session, &opening, time),
                Change::Ended => {
                    self.live.remove(&change.session).into_iter().for_each(|live| self.end(live))
                }
                _ => {}
            },
            Record::Mandate(attached) => {
                if let Some(live) = self.live.get_mut(&attached.session) {
                    self.exposure.attach(&mut live.holdings, attached.mandate);
                }
            }
            Record::Pass(admission) => {
                if let Some((live, lease)) =
                    self.live.get_mut(&admission.session).zip(admission.lease)
                {
                    self.exposure.admit(&mut live.holdings, admission.grant, lease, 0);
                }
            }
            Record::Settlement(settled) => self
                .live
                .get_mut(&settled.session)
                .into_iter()
                .for_each(|live| live.holdings.settle(&settled)),
            Record::Review(item) => {
                if let Some(live) = self.live.get_mut(&item.session) {
                    live.reviews.retain(|_, (_, expires_at)| time < *expires_at);
                    live.reviews.insert(item.id, (item.reason, item.expires_at));
                }
            }
            Record::Approval(approval) if self.live.contains_key(&approval.session) => {
                match approval.ruling.decision {
                    Decision::Deny => self.denied += 1,
                    _ => self.approved += 1,
                }
            }
            _ => {}
        }
    }
}
