//! What one session did and tried, from its records.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Result;
use jiff::Timestamp;
use pass_common::{
    abi::Handle,
    action::Action,
    chain::SNAPSHOT,
    mandate::Policy,
    record::{self, CommitResult, Gate, Lease, Opening, Receipt, Record, Text},
    review::Decision,
    spelling::{self, Amount},
    state::State,
    tool::Facts,
};

use super::places::Places;
use crate::{
    log,
    views::{risk, stream::Fold, words},
};

/// Distinct things that are remembered of a session.
const MAX_NEEDS: usize = 2000;
const MAX_PATHS: usize = 500_000;

#[derive(Default)]
pub struct Run {
    id: Text,
    pub(super) opening: Opening,
    pub(super) places: Places,
    pub(super) policy: Option<Arc<Policy>>,
    /// The grants that it used, and those that it lacked, except for writing.
    pub(super) needs: BTreeMap<Action, Usage>,
    /// The paths that it changed without a pass. What lies in a directory that it made counts there.
    pub(super) changes: BTreeMap<String, Change>,
    pub(super) tools: BTreeMap<String, ToolUse>,
    /// What a person denied it.
    pub(super) refused: BTreeSet<Action>,
    /// What it tried that names no grant.
    pub(super) beyond: BTreeSet<String>,
    pub(super) is_closed: bool,
    pub(super) is_partial: bool,
    is_open: bool,
    leases: HashMap<Handle, Lease>,
    /// What its base passes let it write.
    private: Vec<Action>,
    reviews: HashMap<String, Action>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Usage {
    pub count: u64,
    pub bytes: u64,
    /// The first few.
    pub processes: BTreeSet<String>,
    pub lacked_pass: bool,
    pub was_denied: bool,
    pub is_protected: bool,
    /// It stands for many short-lived names, which differ from run to run.
    pub is_guess: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Change {
    pub usage: Usage,
    /// The name itself came or went, so it may not exist when the next run starts.
    pub is_of_name: bool,
    pub was_made: bool,
    /// It was made, and then removed or renamed.
    pub was_temporary: bool,
}

#[derive(Default)]
pub(super) struct ToolUse {
    pub count: u64,
    pub assets: BTreeSet<String>,
    pub venues: BTreeSet<String>,
    pub units: BTreeSet<String>,
    pub largest: Option<Amount>,
    pub total: Option<Amount>,
    pub has_quantity: bool,
    /// The log does not show what it was worth, as for a call that an adapter derived.
    pub is_opaque: bool,
    pub was_approved: bool,
}

impl Run {
    pub fn read(directory: &Path, wanted: &str) -> Result<Self> {
        let id = log::find_session(directory, wanted)?;
        let mut run = Self { id: id.clone(), ..Self::default() };
        log::session_reader(directory, &id)?.with_progress().for_each(|line| {
            let concerns_it =
                matches!(log::header(line)?.kind, SNAPSHOT | "gap") || line.contains(&*id);
            if concerns_it { run.feed(line) } else { Ok(()) }
        })?;
        Ok(run)
    }

    pub fn home(&self) -> Option<PathBuf> {
        self.places.home.clone().map(Into::into)
    }

    pub fn workspace(&self) -> Option<PathBuf> {
        self.places.workspace.clone().map(Into::into)
    }

    fn open(&mut self, opening: Opening) {
        (self.places, self.opening, self.is_open) = (Places::of(&opening), opening, true);
    }

    fn attach(&mut self, policy: Arc<Policy>) {
        let mandate = &policy.mandate;
        self.places.protected.extend(mandate.deny_read.iter().chain(&*mandate.deny_write).cloned());
        self.policy = Some(policy);
    }

    fn lease(&mut self, grant: Handle, lease: Lease) {
        if lease.base {
            self.private.push(lease.action);
        } else {
            self.leases.insert(grant, lease);
        }
    }

    fn need(&mut self, action: Action, usage: &Usage) {
        if self.needs.len() < MAX_NEEDS || self.needs.contains_key(&action) {
            self.needs.entry(action).or_default().add(usage);
        } else {
            self.is_partial = true;
        }
    }

    fn receipt(&mut self, receipt: &Receipt) {
        let was_denied = receipt.commit_result == CommitResult::Denied;
        let usage = Usage {
            count: receipt.count,
            processes: receipt.process.iter().cloned().collect(),
            lacked_pass: was_denied || receipt.observed,
            was_denied,
            is_protected: risk::is_protected(receipt.detail.as_deref()),
            ..Usage::default()
        };
        if let Some((name, venue)) = words::call(receipt).filter(|_| !was_denied) {
            if let Some(tool) = self.tool(&spelling::fold(name)) {
                tool.venues.extend((tool.venues.len() < ToolUse::MAX_NAMES).then(|| venue.into()));
                (tool.count, tool.is_opaque) = (tool.count + 1, true);
            }
            if receipt.observed {
                return;
            }
        }
        if !usage.lacked_pass {
            return self.commit(receipt, &usage);
        }
        // A name too long for a prefix has no grant of its own, but a directory above it does.
        let is_unspelled = receipt.gate == Gate::Kernel
            && receipt.detail.is_none()
            && receipt.target.starts_with('/')
            && matches!(
                &*receipt.operation,
                "create" | "remove" | "rename" | "link" | "open" | "change" | "truncate"
            );
        match &receipt.needs {
            _ if risk::is_harmless_probe(&receipt.operation, &receipt.target) => {}
            Some(Action::Write(scope)) => {
                self.write(receipt, scope.as_str().trim_end_matches('*'), usage)
            }
            Some(action) => self.need(action.clone(), &usage),
            None if is_unspelled => self.write(receipt, &receipt.target, usage),
            None if self.beyond.len() < MAX_NEEDS => _ = self.beyond.insert(words::deed(receipt)),
            None => {}
        }
    }

    fn commit(&mut self, receipt: &Receipt, usage: &Usage) {
        // Of two names with one address, the kernel first charged the wrong one's pass.
        if let Some(lease) = receipt.released.and_then(|grant| self.leases.get(&grant)) {
            self.needs.retain(|action, usage| {
                usage.count = usage.count.saturating_sub(u64::from(*action == lease.action));
                usage.count > 0
            });
        }
        let Some(lease) = receipt.grant.and_then(|grant| self.leases.get(&grant)) else { return };
        let was_approved = lease.review.is_some();
        match lease.action.facts() {
            Ok(None) => self.need(lease.action.clone(), usage),
            Ok(Some(facts)) if receipt.derived_hash.is_none() => {
                self.tool(&facts.name).into_iter().for_each(|tool| tool.add(&facts, was_approved))
            }
            _ => {}
        }
    }

    fn tool(&mut self, name: &str) -> Option<&mut ToolUse> {
        let has_room = self.tools.len() < MAX_NEEDS || self.tools.contains_key(name);
        self.is_partial |= !has_room;
        has_room.then(|| self.tools.entry(name.into()).or_default())
    }

    /// The kernel names the first end of a rename that lacks a pass. The other may lack one too.
    fn write(&mut self, receipt: &Receipt, refused: &str, usage: Usage) {
        let operation = &*receipt.operation;
        let ends: Vec<_> = receipt.target.split(" -> ").collect();
        let (from, to) = match (operation, &ends[..]) {
            ("rename" | "link", [from, to]) if to.starts_with('/') => (Some(*from), Some(*to)),
            ("create", _) => (None, Some(refused)),
            _ => (Some(refused), None),
        };
        for (path, is_made) in
            from.map(|path| (path, false)).into_iter().chain(to.map(|path| (path, true)))
        {
            let scope = path.parse().ok().map(Action::Write).filter(|_| path != refused);
            let mut held =
                self.private.iter().chain(self.leases.values().map(|lease| &lease.action));
            if !scope.is_some_and(|scope| held.any(|action| action.covers(&scope))) {
                let usage =
                    Usage { is_protected: usage.is_protected && path == refused, ..usage.clone() };
                self.change(
                    path,
                    usage,
                    is_made,
                    !is_made && matches!(operation, "remove" | "rename"),
                );
            }
        }
    }

    fn change(&mut self, path: &str, mut usage: Usage, is_made: bool, is_gone: bool) {
        let is_own = |above: &&str| {
            self.changes.get(*above).is_some_and(|change| change.was_made)
                && !self.places.is_wide(above)
        };
        let own = path.match_indices('/').map(|(end, _)| &path[..end]).find(is_own);
        if let Some(directory) =
            own.filter(|_| !usage.is_protected).and_then(|own| self.changes.get_mut(own))
        {
            return directory.usage.add(&usage);
        }
        if self.changes.len() >= MAX_PATHS && !self.changes.contains_key(path) {
            return self.is_partial = true;
        }
        usage.is_protected |= self.places.is_protected(path);
        let change = self.changes.entry(path.into()).or_default();
        change.usage.add(&usage);
        change.is_of_name |= is_made || is_gone;
        change.was_made |= is_made;
        change.was_temporary = change.was_made && (is_gone || change.was_temporary && !is_made);
    }
}

impl Fold for Run {
    fn wants_snapshot(&self) -> bool {
        !self.is_open
    }

    /// If the session is in it, the start of its records is pruned.
    fn snapshot(&mut self, _: Timestamp, state: State) {
        let Some((_, session)) = state.session(&self.id) else { return };
        self.open(session.opening.clone());
        session.policy.iter().for_each(|policy| self.attach(policy.clone()));
        session
            .grants
            .iter()
            .for_each(|grant| self.lease(*grant, state.grants[grant].lease.clone()));
        (self.is_partial, self.is_closed) = (true, !session.open);
    }

    fn record(&mut self, _: Timestamp, record: Record) {
        match record {
            Record::Receipt(receipt) if receipt.session.as_ref() == Some(&self.id) => {
                self.receipt(&receipt)
            }
            Record::Session(change) if change.session == self.id => match change.change {
                record::Change::Opened(opening) => self.open(*opening),
                record::Change::Updated(_) => {}
                _ => self.is_closed = true,
            },
            Record::Mandate(attached) if attached.session == self.id => {
                self.attach(attached.mandate)
            }
            Record::Pass(admission) if admission.session == self.id => {
                admission.lease.into_iter().for_each(|lease| self.lease(admission.grant, lease))
            }
            Record::Settlement(settled) => {
                let lease = self.leases.remove(&settled.grant).filter(|_| settled.bytes_spent > 0);
                let usage = Usage { bytes: settled.bytes_spent, ..Usage::default() };
                lease.into_iter().for_each(|lease| self.need(lease.action, &usage));
            }
            Record::Review(item) if item.session == self.id => {
                _ = self.reviews.insert(item.id, item.action)
            }
            Record::Approval(approval) if approval.ruling.decision == Decision::Deny => {
                self.refused.extend(self.reviews.remove(&approval.ruling.review_id))
            }
            Record::Gap(gap) if self.is_open && !self.is_closed => {
                self.is_partial |= gap.session.is_none_or(|session| session == self.id)
            }
            _ => {}
        }
    }
}

impl Usage {
    pub fn add(&mut self, other: &Self) {
        self.count += other.count;
        self.bytes = self.bytes.saturating_add(other.bytes);
        let room = 3_usize.saturating_sub(self.processes.len());
        self.processes.extend(other.processes.iter().take(room).cloned());
        self.lacked_pass |= other.lacked_pass;
        self.was_denied |= other.was_denied;
        self.is_protected |= other.is_protected;
    }
}

impl ToolUse {
    pub const MAX_NAMES: usize = 50;

    fn add(&mut self, facts: &Facts, was_approved: bool) {
        let room = Self::MAX_NAMES.saturating_sub(self.assets.len() + self.venues.len());
        self.assets.extend(facts.assets.iter().take(room).cloned());
        self.venues.extend(facts.venues.iter().take(room).cloned());
        self.count += 1;
        self.was_approved |= was_approved;
        let Ok(worth) = &facts.worth else { return self.is_opaque = true };
        self.units.extend(worth.unit.clone().filter(|_| self.units.len() < 2));
        self.has_quantity |= worth.quantity.is_some();
        if let Some(value) = worth.value {
            self.largest = self.largest.max(Some(Amount(value)));
            self.total =
                Some(Amount(self.total.map_or(value, |total| total.0.saturating_add(value))));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_500000_changed_paths_a_run_is_partial() {
        let mut run = Run::default();
        let mut change = |path: &str, is_made| {
            run.change(path, Usage::default(), is_made, false);
            run.is_partial
        };
        change("/srv/work/made", true);
        assert!(!(1..500_000).any(|index| change(&format!("/{index}"), false)));
        assert!(!change("/1", false) && !change("/srv/work/made/inside", true));
        assert!(change("/another", false));
        assert_eq!(run.changes.len(), 500_000);
    }
}
