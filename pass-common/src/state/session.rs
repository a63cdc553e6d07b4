//! A session in the ledger.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    abi::Handle,
    action::Action,
    canonical::Digest,
    mandate::Policy,
    reason::Reason,
    record::{Opening, Receipt, Text, Update},
    review::{Approval, Decision, Review},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub id: Text,
    pub opening: Opening,
    pub open: bool,
    /// Raised whenever all of the session's grants end at once.
    pub generation: u64,
    /// What took its grants off the fast lane, until it is given new ones.
    pub drift: Option<Reason>,
    pub revoked_epochs: BTreeSet<String>,
    /// When all of its passes were last revoked.
    pub revoked_at: Option<Timestamp>,
    pub grants: BTreeSet<Handle>,
    pub base_grants: usize,

    pub policy: Option<Arc<Policy>>,
    pub mandate_boot_ns: u64,
    /// Uses and bytes that are spent or leased under each rule.
    pub drawn: BTreeMap<Digest, [u64; 2]>,
    /// Its passes were revoked, so whatever it asks for goes to review, until it is amended.
    pub is_distrusted: bool,
    /// The same for single rules.
    pub revoked_rules: BTreeSet<Digest>,
    pub tool_schemas: BTreeMap<String, String>,
    pub reviews: BTreeMap<String, Review>,
    /// The latest [`Session::AWAITED`] API commits that have no outcome, each with the digest of
    /// its minimum receipt and any resource that it holds.
    pub awaited: BTreeMap<u64, (Digest, Option<Digest>)>,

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
    pub review_id: Option<String>,
    pub count: u64,
}

/// A session's id: its node, a random part and its handle. No name of a session holds a colon.
pub fn session_id(node: &str, random: u128, handle: Handle) -> Text {
    format!("{node}:{:024x}:{:x}", random >> 32, handle.0).into()
}

pub(super) fn handle_of(session_id: &str) -> Option<Handle> {
    u64::from_str_radix(session_id.rsplit_once(':')?.1, 16).ok().map(Handle)
}

impl Session {
    pub const DENIALS: usize = 100;
    pub const AWAITED: usize = 10_000;

    pub(super) fn new(id: Text, opening: Opening) -> Self {
        Self {
            id,
            opening,
            open: true,
            generation: 1,
            drift: None,
            revoked_epochs: BTreeSet::new(),
            revoked_at: None,
            grants: BTreeSet::new(),
            base_grants: 0,
            policy: None,
            mandate_boot_ns: 0,
            drawn: BTreeMap::new(),
            is_distrusted: false,
            revoked_rules: BTreeSet::new(),
            tool_schemas: BTreeMap::new(),
            reviews: BTreeMap::new(),
            awaited: BTreeMap::new(),
            denials: Vec::new(),
            other_denials: 0,
        }
    }

    pub fn approvals_needed(&self) -> usize {
        self.policy.as_ref().map_or(1, |policy| policy.approvals_needed())
    }

    /// The reason with which an update would take the session's grants off the fast lane.
    pub fn drift_from(&self, update: &Update) -> Option<Reason> {
        let (binding, predicates) = (&self.opening.binding, &self.opening.predicates);
        let changes = |new: &Option<String>, old| new.is_some() && new != old;
        let changed = [
            (Reason::StateDrift, changes(&update.state_digest, &binding.state_digest)),
            (
                Reason::PredicateDrift,
                update.predicates.iter().any(|(name, value)| predicates.get(name) != Some(value)),
            ),
            (Reason::EpochDrift, changes(&update.epoch, &binding.epoch)),
        ];
        changed.into_iter().find(|(_, changed)| *changed).map(|(reason, _)| reason)
    }

    /// Ends its kernel grants. What was approved before was approved for other circumstances.
    pub(super) fn next_generation(&mut self, drift: Option<Reason>) {
        (self.generation, self.drift) = (self.generation + 1, drift);
        self.reviews.clear();
    }

    pub(super) fn update(&mut self, update: &Update) {
        if let Some(reason) = self.drift_from(update) {
            self.next_generation(Some(reason));
        }
        let binding = &mut self.opening.binding;
        binding.state_digest = update.state_digest.clone().or(binding.state_digest.take());
        binding.epoch = update.epoch.clone().or(binding.epoch.take());
        self.opening.predicates.extend(update.predicates.clone());
        self.tool_schemas.extend(
            update.tool_schemas.iter().map(|(tool, digest)| (tool.to_lowercase(), digest.clone())),
        );
    }

    pub(super) fn attach(&mut self, policy: Arc<Policy>, boot_ns: u64) {
        self.opening.binding.policy_digest = Some(policy.digest.to_string());
        (self.mandate_boot_ns, self.is_distrusted) = (boot_ns, false);
        self.revoked_rules.clear();
        if self.policy.replace(policy).is_some() {
            self.next_generation(None);
        }
    }

    pub(super) fn rule_on(&mut self, approval: &Approval) {
        if let Some(review) = self.reviews.get_mut(&approval.ruling.review_id) {
            let decision = approval.ruling.decision;
            review.decision = Some(review.decision.map_or(decision, |so_far| so_far.min(decision)));
            review.approvers.extend((decision != Decision::Deny).then(|| approval.key.to_string()));
            review.has_verifier |= approval.is_verifier;
        }
    }

    pub(super) fn note_denial(&mut self, receipt: &Receipt) {
        let Receipt { operation, target, reason, detail, needs, review_id, count, .. } = receipt;
        let same = |denial: &&mut Denial| {
            (&denial.target, &*denial.operation, &denial.detail) == (target, operation, detail)
        };
        if let Some(denial) = self.denials.iter_mut().find(same) {
            denial.count += count;
            denial.review_id.clone_from(review_id);
        } else if self.denials.len() < Self::DENIALS {
            let (operation, target) = (operation.to_string(), target.clone());
            let (detail, needs, review_id) = (detail.clone(), needs.clone(), review_id.clone());
            self.denials.push(Denial {
                operation,
                target,
                reason: *reason,
                detail,
                needs,
                review_id,
                count: *count,
            });
        } else {
            self.other_denials += count;
        }
    }
}
