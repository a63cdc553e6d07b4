//! The engine's part in a fleet: how long it may go on unheard, and what it must have from etcd
//! before it acts on a decision. It never waits for etcd itself.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use anyhow::Result;
use pass_common::{
    abi::Handle,
    canonical::Digest,
    reason::{Reason, Refusal},
    record::{Admission, Draw, FleetChange, Mode, News, Pot, Receipt, Record, Revoked, Slice},
    state::Membership,
    statement::PublicKey,
    verifier::VerifiedPass,
};
use rust_decimal::Decimal;
use tokio::sync::{Notify, mpsc, oneshot};

use super::{Effect, Engine, Notice, SECOND};
use crate::{
    fleet::{Claim, Report},
    protocol::{Contact, ListedSession, ReviewView},
    sys,
};

/// Ends once an errand's result is with the engine. Whoever waited then asks again.
pub type Pending = oneshot::Receiver<()>;

pub enum Errand {
    Claim(Claim),
    Slice(Draw),
}

/// What an errand is about.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Matter {
    Nonce(Digest),
    Pot(Pot),
}

/// The daemon's end of a [`Link`].
pub struct Dispatch {
    pub errands: mpsc::UnboundedReceiver<Errand>,
    /// Rung when sessions or review items may have changed.
    pub changes: Arc<Notify>,
}

pub(super) struct Link {
    errands: mpsc::UnboundedSender<Errand>,
    changes: Arc<Notify>,
    waiting: HashMap<Matter, Vec<oneshot::Sender<()>>>,
    /// What came of recent errands, each with when that is forgotten. A lease that was had is in the ledger.
    results: HashMap<Matter, (Result<(), Refusal>, u64)>,
    /// The grants that take their budget bit by bit.
    sharing: BTreeSet<Handle>,
    contact_until_boot_ns: u64,
    /// Whether the end of the contact is yet to be acted on.
    is_open: bool,
    has_heard: bool,
    problem: Option<String>,
}

impl Link {
    pub(super) fn lapse(&self) -> Option<u64> {
        self.is_open.then_some(self.contact_until_boot_ns)
    }
}

impl Engine {
    /// A node that starts has not heard from etcd. Its grants run on as far as they were allowed to.
    pub(super) fn link_up(&mut self) -> Result<Option<Dispatch>> {
        let Some(timeout) = self.config.fleet.as_ref().map(|fleet| fleet.timeout.0) else {
            if self.state.fleet.is_some() {
                self.note(News::Left);
                crate::installed::remove_shared(&self.paths)?;
            }
            return Ok(None);
        };
        let latest = sys::boot_ns() + timeout.as_nanos() as u64;
        let allowed = self.state.sessions.keys().map(|session| {
            let until = &self.kernel.session(*session).contact_until_boot_ns;
            until.replace(0, latest);
            until.get()
        });
        let ((errands, queue), changes) = (mpsc::unbounded_channel(), Arc::new(Notify::new()));
        let sharing = self.state.grants.iter().filter(|(_, grant)| grant.lease.share.is_some());
        self.link = Some(Link {
            errands,
            changes: changes.clone(),
            waiting: HashMap::new(),
            results: HashMap::new(),
            sharing: sharing.map(|(handle, _)| *handle).collect(),
            contact_until_boot_ns: allowed.min().unwrap_or(1),
            is_open: true,
            has_heard: false,
            problem: Some("the daemon has only just started".into()),
        });
        Ok(Some(Dispatch { errands: queue, changes }))
    }

    pub fn node(&self) -> &str {
        &self.node
    }

    pub fn membership(&self) -> Option<&Membership> {
        self.state.fleet.as_ref()
    }

    /// The head in it is on disk by the time that a job's caller has it.
    pub fn report(&self) -> Report {
        Report {
            key: PublicKey(self.key.verifying_key().to_bytes()),
            head: self.log.head(),
            applied: self.membership().map_or(0, |fleet| fleet.applied),
            sessions: self.state.sessions.values().filter(|session| session.open).count(),
        }
    }

    /// Members' stay on their node.
    pub fn listed_sessions(&self) -> Vec<ListedSession> {
        let open = self
            .state
            .sessions
            .values()
            .filter(|session| session.open && session.opening.member.is_none());
        open.map(|session| ListedSession {
            id: session.id.clone(),
            name: session.opening.name.clone(),
            mandate: session.policy.as_ref().and_then(|policy| policy.mandate.id()),
            is_fixed: session.opening.mode == Mode::Landlock,
        })
        .collect()
    }

    pub fn has_roots_session(&self, name: &str) -> bool {
        self.state.session(name).is_some_and(|(_, session)| session.opening.member.is_none())
    }

    /// The open items of root's sessions. A request's body is never written down.
    pub fn listed_reviews(&mut self) -> Result<Vec<ReviewView>> {
        let mut reviews = self.list_reviews(None)?;
        reviews.retain(|review| self.has_roots_session(&review.item.session));
        Ok(reviews.into_iter().map(|review| ReviewView { preview: None, ..review }).collect())
    }

    pub fn has_review(&self, id: &str) -> bool {
        self.state.review(id).is_some()
    }

    pub fn note(&mut self, news: News) {
        let changes_trust = matches!(
            news,
            News::Joined { .. } | News::Left | News::Issuer(_) | News::Distrusted(_)
        );
        self.record(Record::Fleet(FleetChange { fleet: news }));
        if changes_trust {
            self.trust_anew();
        }
    }

    /// Takes in a revocation that a node has published. That may have been this one.
    pub fn follow_revocation(&mut self, revoked: Revoked, is_own: bool) {
        let is_elsewhere = match &revoked {
            Revoked::Session(id) | Revoked::Epoch(Some(id)) => self.state.session(id).is_none(),
            Revoked::Epoch(None) | Revoked::Approver(_) => is_own,
            _ => false,
        };
        if !is_elsewhere
            && !self.state.has_revoked(&revoked)
            && let Err(error) = self.revoke(revoked)
        {
            tracing::error!("cannot follow a revocation: {error:#}");
        }
    }

    /// The node has all that the fleet had published when it asked. That lasts until this moment.
    pub fn hear(&mut self, until_boot_ns: u64) {
        let Some(link) = &mut self.link else { return };
        if link.problem.take().is_some() {
            tracing::info!("in contact with the fleet");
        }
        (link.contact_until_boot_ns, link.is_open, link.has_heard) = (until_boot_ns, true, true);
        for (handle, session) in &self.state.sessions {
            self.limit_to_contact(*handle);
            let is_fixed = session.opening.mode == Mode::Landlock;
            self.moved_deadlines.extend(is_fixed.then_some(*handle));
        }
    }

    pub fn note_problem(&mut self, problem: String) {
        if let Some(link) =
            self.link.as_mut().filter(|link| link.problem.as_ref() != Some(&problem))
        {
            tracing::warn!("out of contact with the fleet: {problem}");
            link.problem = Some(problem);
        }
    }

    /// Without a result, the ledger has what was wanted.
    pub fn finish_errand(&mut self, matter: Matter, result: Option<Result<(), Refusal>>) {
        if let Some(link) = &mut self.link {
            link.waiting.remove(&matter);
            link.results.extend(result.map(|result| (matter, (result, sys::boot_ns() + SECOND))));
        }
    }

    /// What the node has drawn and holds, unless that is enough for `draw` by now.
    pub fn shortfall(&self, draw: &Draw) -> Option<(Decimal, Decimal)> {
        self.state
            .lacks(draw)
            .then(|| (self.state.drawn(draw.pot), self.state.slice(draw.pot).held.0))
    }

    /// The pots that the fleet may count more of as this node's than it has drawn.
    pub fn open_pots(&self) -> HashMap<Pot, Decimal> {
        let pots = self.membership().into_iter().flat_map(|fleet| fleet.slices.keys());
        pots.map(|pot| (*pot, self.state.drawn(*pot))).collect()
    }

    /// Draws no more on a pot until it is leased anew, and says how much it has drawn.
    pub fn give_up(&mut self, pot: Pot) -> Decimal {
        self.note(News::Slice { pot, slice: Some(Slice::default()) });
        self.state.drawn(pot)
    }

    /// The fleet now knows that the node has `drawn` so much.
    pub fn close_pot(&mut self, pot: Pot, drawn: Decimal) {
        if self.state.drawn(pot) == drawn {
            self.note(News::Slice { pot, slice: None });
        }
    }

    pub fn is_in_contact(&self) -> bool {
        self.require_contact().is_ok()
    }

    pub(super) fn contact(&self) -> Option<Contact> {
        let problem = self.link.as_ref()?.problem.clone();
        Some(Contact { in_contact: self.is_in_contact(), problem })
    }

    /// When all grants but base ones pause, unless etcd is heard from.
    pub(super) fn contact_until(&self) -> u64 {
        self.link.as_ref().map_or(u64::MAX, |link| link.contact_until_boot_ns)
    }

    pub(super) fn require_contact(&self) -> Result<(), Refusal> {
        let Some(link) = &self.link else { return Ok(()) };
        let has_lapsed = !link.has_heard || sys::boot_ns() >= link.contact_until_boot_ns;
        Reason::InvalidExecutionContext.when(has_lapsed, || {
            let why = link.problem.as_deref().unwrap_or("etcd does not answer");
            format!(
                "this node is cut off from its fleet, and admits nothing until it is back: {why}"
            )
        })
    }

    pub(super) fn limit_to_contact(&self, session: Handle) {
        let until = self.link.as_ref().map_or(0, |link| link.contact_until_boot_ns);
        self.kernel.session(session).contact_until_boot_ns.set(until);
    }

    /// What must come from etcd before these are recorded. The budget is first, so that a pass
    /// which finds it spent keeps its nonce.
    pub(super) fn await_fleet(
        &mut self,
        admitted: Option<(&VerifiedPass, &Admission)>,
        receipts: &[Receipt],
    ) -> Result<Option<Pending>, Refusal> {
        if self.link.is_none() {
            return Ok(None);
        }
        if let Some(draw) = self.state.lacking(admitted.map(|(_, admission)| admission), receipts) {
            return self.send_for(Matter::Pot(draw.pot), Errand::Slice(draw));
        }
        let unbound = admitted.filter(|(pass, _)| pass.holder.runtime_session_id.is_none());
        let Some((pass, &Admission { nonce_key: nonce, .. })) = unbound else { return Ok(None) };
        let (issued_at, expires_at) = (pass.validity.issued_at, pass.validity.expires_at);
        self.send_for(Matter::Nonce(nonce), Errand::Claim(Claim { nonce, issued_at, expires_at }))
    }

    /// Sees each record, once it is in the ledger.
    pub(super) fn tell_link(&mut self, record: &Record) {
        let Some(link) = &mut self.link else { return };
        match record {
            Record::Pass(admission)
                if admission.lease.as_ref().is_some_and(|lease| lease.share.is_some()) =>
            {
                link.sharing.insert(admission.grant);
            }
            Record::Session(_)
            | Record::Mandate(_)
            | Record::Review(_)
            | Record::Approval(_)
            | Record::Revocation(_) => link.changes.notify_one(),
            _ => {}
        }
    }

    /// Acts on the end of the contact, and tops up the grants that run low.
    pub(super) fn tend_link(&mut self, now_boot_ns: u64) {
        let Some(link) = &mut self.link else { return };
        link.results.retain(|_, (_, until)| now_boot_ns < *until);
        link.sharing.retain(|grant| {
            self.state.grants.contains_key(grant) && !self.is_ending.contains(grant)
        });
        let sharing: Vec<_> =
            link.sharing.iter().copied().filter(|grant| self.slots.holds(*grant)).collect();
        if link.is_open && now_boot_ns >= link.contact_until_boot_ns {
            link.is_open = false;
            self.pause_sessions();
        }
        for grant in sharing {
            let left = (self.kernel.grant(grant).uses.get() as i64).max(0) as u64;
            let wanted = self.state.top_up(&self.state.grants[&grant], left);
            match wanted.filter(|_| self.is_in_contact() && self.log.has_room()) {
                Some(draw) if self.state.lacks(&draw) => {
                    drop(self.send_for(Matter::Pot(draw.pot), Errand::Slice(draw)))
                }
                Some(draw) => {
                    let uses = draw.amount.try_into().unwrap_or(0);
                    self.note(News::Share { grant, uses });
                    self.effects.push(Effect::TopUp(grant, uses));
                }
                None => {}
            }
        }
    }

    /// The kernel has stopped their grants by itself. What is left is what a deadline leaves too.
    fn pause_sessions(&mut self) {
        for (handle, session) in &self.state.sessions {
            self.notify(Notice::Cut { session: *handle });
            if self.kernel.session(*handle).has_mapped.get() != 0 {
                let grants = session.grants.iter().map(|grant| &self.state.grants[grant]);
                let paths =
                    grants.filter(|grant| !grant.lease.base).filter_map(super::grants::written);
                self.unmapped.entry(*handle).or_default().extend(paths);
            }
        }
    }

    /// One errand serves all who wait on the same matter.
    fn send_for(&mut self, matter: Matter, errand: Errand) -> Result<Option<Pending>, Refusal> {
        let Some(link) = &mut self.link else { return Ok(None) };
        let known = match matter {
            Matter::Nonce(_) => link.results.remove(&matter),
            Matter::Pot(_) => link.results.get(&matter).cloned(),
        };
        if let Some((result, _)) = known {
            return result.map(|()| None);
        }
        let (waiting, (done, pending)) =
            (link.waiting.entry(matter).or_default(), oneshot::channel());
        if waiting.is_empty() {
            let _ = link.errands.send(errand);
        }
        waiting.truncate(
            waiting.iter().rposition(|done| !done.is_closed()).map_or(0, |last| last + 1),
        );
        waiting.push(done);
        Ok(Some(pending))
    }
}
