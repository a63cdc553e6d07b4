//! Keeping the log within its bounds, and each session within its share.

use anyhow::Result;
use pass_common::{
    abi::Handle,
    decision,
    reason::{Reason, Refusal},
    record::Record,
};

use super::Engine;
use crate::{
    log::{self, Bounds},
    sys,
};

impl Engine {
    /// Has this turn look at the log's age, and says when that is next worth doing.
    pub fn mind_age(&mut self) -> std::time::Duration {
        self.is_pruning_due = true;
        (self.config.max_log_age.0 / 8).min(std::time::Duration::from_hours(1))
    }

    pub fn require_room(&mut self) -> Result<(), Refusal> {
        self.require_room_beside(0)
    }

    pub(super) fn require_room_beside(&mut self, more: usize) -> Result<(), Refusal> {
        Reason::ReceiptUnavailable
            .when(!self.log.has_room_beside(more), || "the log's disk is full; free some space")
    }

    /// For a record that the session causes.
    pub(super) fn require_quota(&mut self, session: Handle) -> Result<(), Refusal> {
        self.require_room()?;
        Reason::ReceiptUnavailable.when(self.is_over_quota(session), || decision::OVER_QUOTA)
    }

    pub(super) fn is_over_quota(&self, session: Handle) -> bool {
        self.state
            .sessions
            .get(&session)
            .is_some_and(|session| session.logged() > self.config.session_quota.0)
    }

    /// Tells the kernel, which then has no room for the session's receipts.
    pub(super) fn apply_quota(&self, session: Handle) {
        if self.state.sessions.contains_key(&session) {
            self.kernel.session(session).is_over_quota.set(self.is_over_quota(session).into());
        }
    }

    pub(super) fn unshipped(&self) -> Option<u64> {
        self.config
            .collector
            .as_ref()
            .map(|_| self.log.sequence().saturating_sub(log::shipped(&self.paths.log())))
    }

    /// Starts a new segment if it is time, and removes old ones. Call it with all flushed.
    pub(super) fn keep_log(&mut self) -> Result<()> {
        let (now, age, directory) = (sys::now(), self.config.max_log_age.0, self.paths.log());
        let is_old = self.is_pruning_due && self.log.is_older_than(age / 8, now.wall);
        if self.log.is_due_for_rotation() || is_old {
            self.state.prune(now);
            self.log.rotate(&self.state, now.wall)?;
            self.is_pruning_due = true;
        }
        // Compressing takes seconds, and the engine must not wait for it.
        let Some(_turn) = self.is_pruning_due.then(log::closed_segments).flatten() else {
            return Ok(());
        };
        self.is_pruning_due = false;
        // The log is only as old as the daemon has seen it grow, so that a jump of the clock costs none.
        let trusted =
            self.started.wall + std::time::Duration::from_nanos(now.boot_ns - self.started.boot_ns);
        let shipped =
            if self.config.collector.is_some() { log::shipped(&directory) } else { u64::MAX };
        let bounds = Bounds { size: self.config.max_log_size.0, age, shipped };
        let overdue = log::overdue(&directory, &bounds, trusted.min(now.wall))
            .inspect_err(|error| tracing::warn!("cannot prune the log: {error}"));
        for (start, pruning) in overdue.unwrap_or_default() {
            self.record(Record::Pruning(pruning));
            self.log.checkpoint(now.wall, false);
            self.log.flush()?;
            if let Err(error) = log::remove(&directory, start) {
                tracing::warn!("cannot remove log segment {start}: {error}");
                break;
            }
        }
        Ok(())
    }
}
