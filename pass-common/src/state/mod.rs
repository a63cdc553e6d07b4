//! The ledger: all that the node knows, as a fold over the log's records.
//!
//! The running daemon and its recovery go through the same [`State::apply`].

mod fleet;
mod grants;
mod session;

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp, civil::Date};
use serde::{Deserialize, Serialize};

use self::session::handle_of;
pub use self::{
    fleet::{Membership, portion},
    grants::Grant,
    session::{Denial, Session, is_members, node_of, session_id},
};
use crate::{
    abi::{Handle, Ring},
    canonical::Digest,
    clock::Now,
    nonces::Nonces,
    reason::{Lane, Reason},
    record::*,
    review::{Review, Status},
    spelling::Amount,
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct State {
    pub instance: String,
    /// The last serial number that went into a handle.
    pub serial: u64,
    pub receipts: u64,
    /// How far each [`Ring`] is in the log.
    pub ring_positions: [u64; 2],
    pub sessions: BTreeMap<Handle, Session>,
    pub grants: BTreeMap<Handle, Grant>,
    /// How many of them are base passes, which count against no limit.
    pub base_grants: usize,
    /// Those for tools, by their nonces.
    pub tool_grants: BTreeMap<Digest, Handle>,
    pub nonces: Nonces,

    pub revoked_passes: BTreeSet<String>,
    pub revoked_fingerprints: BTreeSet<Digest>,
    pub revoked_identities: BTreeSet<String>,
    pub revoked_credentials: BTreeSet<String>,
    /// Mandates that are not in force, by their ids.
    pub mandates: BTreeMap<String, Standing>,
    /// By subject and id.
    pub credentials: BTreeMap<String, BTreeMap<String, HeldCredential>>,

    /// Uses drawn from each shared budget: spent, or leased to a grant that is not settled.
    pub shared_budgets: BTreeMap<Digest, u64>,
    /// The value committed under each daily limit.
    pub daily: BTreeMap<Digest, BTreeMap<Date, Amount>>,
    /// By asset and unit, with when each was stated.
    pub prices: BTreeMap<String, BTreeMap<String, (Amount, Timestamp)>>,
    /// The receipt that holds each resource, and until when on the boot clock.
    pub holds: BTreeMap<Digest, (u64, u64)>,
    pub metrics: Metrics,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fleet: Option<Membership>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Standing {
    Suspended,
    Withdrawn,
}

/// Counts of actions since the log began. Base passes are left out.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Metrics {
    pub committed: u64,
    /// Of those, how many first had to wait for an approval.
    pub waited: u64,
    pub slow: BTreeMap<Reason, u64>,
    pub blocked: u64,
    /// Denials that have no receipt of their own.
    pub unrecorded: u64,
}

impl State {
    /// Finds a session by its id, or else the newest one of that name. Root's go before members'.
    pub fn session(&self, name_or_id: &str) -> Option<(Handle, &Session)> {
        let by_id = handle_of(name_or_id).and_then(|handle| self.sessions.get_key_value(&handle));
        let by_name = || {
            let named =
                self.sessions.iter().filter(|(_, session)| session.opening.name == name_or_id);
            named.max_by_key(|(_, session)| session.opening.member.is_none())
        };
        let found = by_id.filter(|(_, session)| &*session.id == name_or_id).or_else(by_name);
        found.map(|(handle, session)| (*handle, session))
    }

    pub fn review(&self, id: &str) -> Option<(Handle, &Review)> {
        self.sessions.iter().find_map(|(handle, session)| Some((*handle, session.reviews.get(id)?)))
    }

    /// Gives a receipt its sequence, and what it says of its session and of the pass of `grant`.
    pub fn complete(&self, receipt: &mut Receipt, session: Handle, grant: Handle, nonce: u64) {
        receipt.receipt_sequence = self.receipts + 1;
        if let Some(session) = self.sessions.get(&session) {
            let binding = &session.opening.binding;
            (receipt.session, receipt.mode) = (Some(session.id.clone()), session.opening.mode);
            receipt.workload =
                session.opening.container.as_ref().and_then(|container| container.workload.clone());
            receipt.policy_digest = binding.policy_digest.as_deref().map(Into::into);
            receipt.state_digest = binding.state_digest.as_deref().map(Into::into);
        }
        if let Some(grant) = self.grants.get(&grant) {
            let pass = grant.pass_with(nonce);
            (receipt.pass_id, receipt.nonce) =
                (Some(pass.pass_id.clone()), Some(pass.nonce.clone()));
            (receipt.action_hash, receipt.base) =
                (Some(grant.lease.action_hash), grant.lease.base && !receipt.observed);
        }
    }

    pub fn apply(&mut self, time: Timestamp, record: &Record) {
        if let Some((session, len)) = record.weight() {
            self.change(session, |session| {
                *session.logged.entry(hour(time)).or_default() += len as u64;
                session.logged_in_all += len as u64;
            });
        }
        match record {
            Record::Pruning(Pruning { until, .. }) => {
                for session in self.sessions.values_mut() {
                    session.logged = session.logged.split_off(&hour(*until));
                    session.logged_in_all = session.logged.values().sum();
                }
            }
            Record::Start(start) => self.start(start),
            Record::Session(change) => self.change_session(change),
            Record::Mandate(attached) => {
                self.change(&attached.session, |session| session.attach(attached))
            }
            Record::Resumption(Resumption { mandate }) => self
                .mandates
                .retain(|id, standing| id != mandate || *standing == Standing::Withdrawn),
            Record::Credential(held) => {
                self.credentials
                    .entry(held.credential.subject.clone())
                    .or_default()
                    .insert(held.credential.id.clone(), HeldCredential::clone(held));
            }
            Record::Fleet(FleetChange { fleet }) => self.take_news(fleet),
            Record::Price(Price { asset, unit, price, as_of }) => {
                self.prices.entry(asset.to_uppercase()).or_default().insert(
                    unit.to_uppercase(),
                    (*price, as_of.map_or(time, |stated| stated.min(time))),
                );
            }
            Record::Pass(admission) => self.admit(admission),
            Record::Review(item) => self.change(&item.session, |session| {
                session.reviews.retain(|_, review| {
                    time < review.item.expires_at || review.status(time) == Status::Approved
                });
                session.reviews.insert(item.id.clone(), Review::new((**item).clone()));
            }),
            Record::Approval(approval) => {
                self.change(&approval.session, |session| session.rule_on(time, approval))
            }
            Record::Revocation(Revocation { revoked }) => self.revoke(time, revoked),
            Record::Settlement(settlement) => self.settle(settlement),
            Record::Receipt(receipt) => self.count(receipt),
            Record::Outcome(outcome) if outcome.interim => {}
            Record::Outcome(outcome) => self.release(outcome),
            Record::Gap(gap) => self.metrics.unrecorded += gap.count.unwrap_or(0),
        }
    }

    /// Drops what can no longer matter. A snapshot must follow, since no record says this.
    pub fn prune(&mut self, now: Now) {
        const KEPT_DAYS: usize = 400;
        self.nonces.prune(now.wall, now.boot_ns);
        self.holds.retain(|_, (_, until)| now.boot_ns < *until);
        // By count, so that a jump of the clock drops no total.
        for days in self.daily.values_mut() {
            while days.len() > KEPT_DAYS && days.pop_first().is_some() {}
        }
        let long_ago = now
            .wall
            .saturating_sub(SignedDuration::from_hours(24 * KEPT_DAYS as i64))
            .unwrap_or(Timestamp::MIN);
        self.credentials
            .values_mut()
            .for_each(|held| held.retain(|_, held| held.credential.expires_at > long_ago));
    }

    fn change(&mut self, session_id: &str, change: impl FnOnce(&mut Session)) {
        handle_of(session_id).and_then(|handle| self.sessions.get_mut(&handle)).map(change);
    }

    /// Grants that die with the kernel are never settled, so a power cut refills no budget.
    fn start(&mut self, start: &Start) {
        if self.instance != start.instance {
            self.instance.clone_from(&start.instance);
            self.sessions.clear();
            self.grants.clear();
            self.tool_grants.clear();
            self.holds.clear();
            (self.base_grants, self.ring_positions) = (0, [0; 2]);
            self.nonces.restart_clock(start.horizon_boot_ns);
        }
    }

    fn change_session(&mut self, SessionChange { session: id, handle, change }: &SessionChange) {
        match change {
            Change::Opened(opening) => {
                self.serial = handle.serial();
                self.sessions.insert(*handle, Session::new(id.clone(), Opening::clone(opening)));
            }
            Change::Updated(update) => self.change(id, |session| session.update(update)),
            Change::Closed => self.change(id, |session| {
                session.open = false;
                session.next_generation(None);
            }),
            Change::Ended => {
                for grant in
                    self.sessions.remove(handle).into_iter().flat_map(|session| session.grants)
                {
                    self.forget_grant(grant);
                }
            }
        }
    }

    fn count(&mut self, receipt: &Receipt) {
        let committed = receipt.commit_result == CommitResult::Committed;
        self.receipts = receipt.receipt_sequence;
        if let Some(position) = receipt.ring_position {
            self.ring_positions[if committed { Ring::Receipts } else { Ring::Denials } as usize] =
                position;
        }
        for (handle, change) in [(receipt.grant, 1), (receipt.released, -1)] {
            if let Some(grant) = handle.and_then(|handle| self.grants.get_mut(&handle)) {
                grant.uses_spent = grant.uses_spent.saturating_add_signed(change);
                self.metrics.waited +=
                    u64::from(grant.lease.review.is_some() && grant.uses_spent == 1);
            }
        }
        let session = receipt.session.as_deref().unwrap_or_default();
        if committed {
            self.metrics.committed += u64::from(!receipt.base && !receipt.observed);
            if receipt.observed {
                self.change(session, |session| session.note_denial(receipt));
            }
            return receipt
                .charges
                .iter()
                .for_each(|charges| self.charge(session, receipt, charges));
        }
        self.change(session, |session| session.note_denial(receipt));
        // A kernel denial that opened a review counts under the review's reason.
        let review = || self.session(session)?.1.reviews.get(receipt.review_id.as_ref()?);
        match review().map_or(receipt.reason, |review| review.item.reason) {
            reason if reason.lane() == Lane::Slow => {
                *self.metrics.slow.entry(reason).or_default() += receipt.count
            }
            _ => self.metrics.blocked += receipt.count,
        }
    }

    fn charge(
        &mut self,
        session: &str,
        receipt: &Receipt,
        Charges { shared, rule, ceiling_rule, daily, hold }: &Charges,
    ) {
        shared.iter().for_each(|key| *self.shared_budgets.entry(*key).or_default() += 1);
        for Daily { key, day, amount, .. } in daily {
            let total = self.daily.entry(*key).or_default().entry(*day).or_default();
            total.0 = total.0.saturating_add(amount.0);
        }
        self.holds
            .extend(hold.map(|hold| (hold.key, (receipt.receipt_sequence, hold.until_boot_ns))));
        self.change(session, |session| {
            rule.iter()
                .chain(ceiling_rule)
                .for_each(|rule| session.drawn.entry(*rule).or_default()[0] += 1);
            session.awaited.insert(
                receipt.receipt_sequence,
                (
                    (receipt.gate == Gate::Api).then(|| receipt.minimum_digest()),
                    hold.map(|hold| hold.key),
                ),
            );
            if session.awaited.len() > Session::AWAITED {
                session.awaited.pop_first();
            }
        });
    }

    fn release(&mut self, outcome: &Outcome) {
        let mut held = None;
        self.change(&outcome.session, |session| {
            held = session.awaited.remove(&outcome.receipt_sequence).and_then(|(_, held)| held)
        });
        if let Some(key) = held.filter(|key| {
            self.holds.get(key).is_some_and(|(receipt, _)| *receipt == outcome.receipt_sequence)
        }) {
            self.holds.remove(&key);
        }
    }
}

fn hour(time: Timestamp) -> i64 {
    time.as_second().div_euclid(3600)
}
