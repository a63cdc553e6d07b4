//! The ledger: all that the node knows, as a fold over the log's records.
//!
//! The running daemon and its recovery go through the same [`State::apply`].

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    abi::{Handle, Ring},
    action::Action,
    canonical::Digest,
    nonces::Nonces,
    reason::Reason,
    record::*,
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
    pub nonces: Nonces,
    pub revoked_passes: BTreeSet<String>,
    pub revoked_fingerprints: BTreeSet<Digest>,
    /// Uses drawn from each shared budget: spent, or leased to a grant that is not settled.
    pub shared_budgets: BTreeMap<Digest, u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub id: Text,
    pub opening: Opening,
    pub open: bool,
    /// Raised whenever all of the session's grants end at once.
    pub generation: u64,
    pub revoked_epochs: BTreeSet<String>,
    /// When all of its passes were last revoked.
    pub revoked_at: Option<Timestamp>,
    pub grants: BTreeSet<Handle>,
    pub base_grants: usize,
    /// The first [`Session::DENIALS`] distinct denials, in order.
    pub denials: Vec<Denial>,
    /// How many more there were.
    pub other_denials: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Denial {
    pub operation: String,
    pub target: String,
    pub reason: Reason,
    pub detail: Option<String>,
    pub needs: Option<Action>,
    pub count: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub lease: Lease,
    pub generation: u64,
    /// Zero once revoked.
    pub deadline_boot_ns: u64,
    /// The pass that opened the grant. Its successors' ids start with its id.
    pub first_pass_id: Text,
    pub pass: PassRef,
    /// Receipts that were in the ring during a renewal still belong to this one.
    pub previous_pass: Option<PassRef>,
    pub uses_spent: u64,
}

impl State {
    /// Finds a session by its id, or else the newest one of that name.
    pub fn session(&self, name_or_id: &str) -> Option<(Handle, &Session)> {
        let by_id = handle_of(name_or_id).and_then(|handle| self.sessions.get_key_value(&handle));
        let by_name =
            || self.sessions.iter().rfind(|(_, session)| session.opening.name == name_or_id);
        let found = by_id.filter(|(_, session)| &*session.id == name_or_id).or_else(by_name);
        found.map(|(handle, session)| (*handle, session))
    }

    /// Whether a grant has been neither revoked nor outlived by its session's generation.
    pub fn stands(&self, grant: &Grant) -> bool {
        let session = self.sessions.get(&grant.lease.session);
        grant.deadline_boot_ns != 0
            && session.is_some_and(|session| {
                session.generation == grant.generation || grant.lease.base && session.open
            })
    }

    /// The sessions that a revocation ends all grants of.
    pub fn sessions_under(&self, revoked: &Revoked) -> Vec<Handle> {
        match revoked {
            Revoked::Session(id) | Revoked::Epoch(Some(id)) => {
                self.session(id).map(|(handle, _)| handle).into_iter().collect()
            }
            Revoked::Epoch(None) => self.sessions.keys().copied().collect(),
            Revoked::Pass(_) | Revoked::Fingerprint(_) => Vec::new(),
        }
    }

    /// The grants that a revocation ends.
    pub fn grants_under(&self, revoked: &Revoked) -> Vec<Handle> {
        let matching = |matches: &dyn Fn(&Grant) -> bool| {
            self.grants
                .iter()
                .filter(|(_, grant)| matches(grant))
                .map(|(handle, _)| *handle)
                .collect()
        };
        match revoked {
            Revoked::Pass(id) => matching(&|grant| grant.has_pass(id)),
            Revoked::Fingerprint(hash) => matching(&|grant| grant.lease.action_hash == *hash),
            Revoked::Session(_) | Revoked::Epoch(_) => {
                let sessions = self.sessions_under(revoked);
                let grants = sessions.iter().flat_map(|handle| &self.sessions[handle].grants);
                grants.filter(|grant| !self.grants[grant].lease.base).copied().collect()
            }
        }
    }

    pub fn apply(&mut self, time: Timestamp, record: &Record) {
        match record {
            Record::Start(start) => self.start(start),
            Record::Session(change) => self.change_session(change),
            Record::Pass(admission) => self.admit(admission),
            Record::Revocation(Revocation { revoked }) => self.revoke(time, revoked),
            Record::Lease(settlement) => self.settle(settlement),
            Record::Receipt(receipt) => self.count(receipt),
            Record::Gap(_) => {}
        }
    }

    /// Grants that die with the kernel are never settled, so a power cut refills no budget.
    fn start(&mut self, start: &Start) {
        if self.instance != start.instance {
            self.instance.clone_from(&start.instance);
            self.sessions.clear();
            self.grants.clear();
            self.base_grants = 0;
            self.ring_positions = [0; 2];
            self.nonces.restart_clock(start.horizon_boot_ns);
        }
    }

    fn change_session(&mut self, SessionChange { session: id, handle, change }: &SessionChange) {
        match change {
            Change::Opened(opening) => {
                self.serial = handle.serial();
                let session = Session {
                    id: id.clone(),
                    opening: Opening::clone(opening),
                    open: true,
                    generation: 1,
                    revoked_epochs: BTreeSet::new(),
                    revoked_at: None,
                    grants: BTreeSet::new(),
                    base_grants: 0,
                    denials: Vec::new(),
                    other_denials: 0,
                };
                self.sessions.insert(*handle, session);
            }
            Change::Closed => {
                if let Some(session) = self.sessions.get_mut(handle) {
                    session.open = false;
                    session.generation += 1;
                }
            }
            Change::Ended => {
                for grant in
                    self.sessions.remove(handle).into_iter().flat_map(|session| session.grants)
                {
                    self.base_grants -=
                        self.grants.remove(&grant).map_or(0, |grant| grant.lease.base.into());
                }
            }
        }
    }

    fn admit(&mut self, admission: &Admission) {
        let Admission { grant: handle, pass, deadline_boot_ns, .. } = admission;
        self.nonces.spend(admission.nonce_key, pass.expires_at, admission.expires_boot_ns);
        let Some(lease) = &admission.lease else {
            if let Some(grant) = self.grants.get_mut(handle) {
                grant.previous_pass = Some(std::mem::replace(&mut grant.pass, pass.clone()));
                grant.deadline_boot_ns = *deadline_boot_ns;
            }
            return;
        };
        let Some(session) = self.sessions.get_mut(&lease.session) else { return };
        self.serial = handle.serial();
        session.grants.insert(*handle);
        session.base_grants += usize::from(lease.base);
        self.base_grants += usize::from(lease.base);
        if let Some(key) = lease.shared {
            *self.shared_budgets.entry(key).or_default() += lease.uses;
        }
        let grant = Grant {
            lease: lease.clone(),
            generation: session.generation,
            deadline_boot_ns: *deadline_boot_ns,
            first_pass_id: pass.pass_id.clone(),
            pass: pass.clone(),
            previous_pass: None,
            uses_spent: 0,
        };
        self.grants.insert(*handle, grant);
    }

    fn revoke(&mut self, time: Timestamp, revoked: &Revoked) {
        for handle in self.grants_under(revoked) {
            self.grants.entry(handle).and_modify(|grant| grant.deadline_boot_ns = 0);
        }
        for handle in self.sessions_under(revoked) {
            let Some(session) = self.sessions.get_mut(&handle) else { continue };
            session.generation += 1;
            let epoch = session.opening.binding.epoch.replace(session.generation.to_string());
            if matches!(revoked, Revoked::Session(_)) {
                session.revoked_epochs.extend(epoch);
                session.revoked_at = Some(time);
            }
        }
        match revoked {
            Revoked::Pass(id) => drop(self.revoked_passes.insert(id.clone())),
            Revoked::Fingerprint(hash) => drop(self.revoked_fingerprints.insert(*hash)),
            Revoked::Session(_) | Revoked::Epoch(_) => {}
        }
    }

    fn settle(&mut self, settlement: &Settlement) {
        let Some(Grant { lease, .. }) = self.grants.remove(&settlement.grant) else { return };
        self.base_grants -= usize::from(lease.base);
        if let Some(session) = self.sessions.get_mut(&lease.session) {
            session.grants.remove(&settlement.grant);
            session.base_grants -= usize::from(lease.base);
        }
        if let Some(drawn) = lease.shared.and_then(|key| self.shared_budgets.get_mut(&key)) {
            *drawn -= lease.uses.saturating_sub(settlement.uses_spent);
        }
    }

    fn count(&mut self, receipt: &Receipt) {
        self.receipts = receipt.receipt_sequence;
        if let Some(position) = receipt.ring_position {
            let ring = match receipt.commit_result {
                CommitResult::Committed => Ring::Receipts,
                CommitResult::Denied => Ring::Denials,
            };
            self.ring_positions[ring as usize] = position;
        }
        if receipt.commit_result == CommitResult::Denied
            && let Some(session) =
                receipt.session.as_deref().and_then(|id| self.sessions.get_mut(&handle_of(id)?))
        {
            session.note_denial(receipt);
        }
        for (handle, change) in [(receipt.grant, 1), (receipt.released, -1)] {
            if let Some(grant) = handle.and_then(|handle| self.grants.get_mut(&handle)) {
                grant.uses_spent = grant.uses_spent.saturating_add_signed(change);
            }
        }
    }
}

/// A session's id: its node, a random part and its handle. No name of a session holds a colon.
pub fn session_id(node: &str, random: u128, handle: Handle) -> Text {
    format!("{node}:{:024x}:{:x}", random >> 32, handle.0).into()
}

fn handle_of(session_id: &str) -> Option<Handle> {
    u64::from_str_radix(session_id.rsplit_once(':')?.1, 16).ok().map(Handle)
}

impl Session {
    pub const DENIALS: usize = 100;

    fn note_denial(&mut self, receipt: &Receipt) {
        let Receipt { operation, target, reason, detail, needs, count, .. } = receipt;
        let same = |denial: &&mut Denial| {
            (&denial.target, &*denial.operation, &denial.detail) == (target, operation, detail)
        };
        if let Some(denial) = self.denials.iter_mut().find(same) {
            denial.count += count;
        } else if self.denials.len() < Self::DENIALS {
            let (operation, target) = (operation.to_string(), target.clone());
            let (detail, needs) = (detail.clone(), needs.clone());
            self.denials.push(Denial {
                operation,
                target,
                reason: *reason,
                detail,
                needs,
                count: *count,
            });
        } else {
            self.other_denials += count;
        }
    }
}

impl Grant {
    /// Whether `id` names this grant's pass, or any pass of its chain of renewals.
    pub fn has_pass(&self, id: &str) -> bool {
        let renewed = self.lease.renew_until_boot_ns.is_some();
        (id.strip_prefix(&*self.first_pass_id))
            .is_some_and(|rest| rest.is_empty() || renewed && rest.starts_with('.'))
    }

    /// The pass that was in force when the kernel noted `nonce`.
    pub fn pass_with(&self, nonce: u64) -> &PassRef {
        self.previous_pass.as_ref().filter(|pass| pass.short_nonce() == nonce).unwrap_or(&self.pass)
    }
}

impl PassRef {
    /// The nonce as a kernel grant holds it.
    pub fn short_nonce(&self) -> u64 {
        Digest::of(self.nonce.as_bytes()).short()
    }
}
