//! The gate itself: find a grant, check it, reserve the receipt, spend, submit.

use core::ops::ControlFlow::{Break, Continue};

use bytemuck::{Contiguous as _, Pod, Zeroable};
use pass_common::abi::*;

use super::{maps, report, sys};

/// A walk over the grants that could allow one action.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Search {
    /// The receipt to be. After a commit it names the grant.
    pub event: Event,
    /// The scope being tried.
    pub scope: Scope,
    /// For the caller to keep its place among the scopes.
    pub cursor: [u64; 3],
    next: Handle,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Spend,
    /// Only ask whether a use is left.
    Peek,
    /// Only ask whether a grant lives, as for a write to a file that is open already.
    Continue,
}

impl Search {
    #[inline(always)]
    pub fn new(session: Handle, operation: Operation) -> Self {
        Self { event: report::event(session, operation), ..Self::zeroed() }
    }

    /// Tries each scope that `next_scope` sets, and then an observer's, until a grant commits.
    /// Says whether one did; if not, the event's outcome is the most telling refusal.
    #[inline(always)]
    pub fn run(
        &mut self,
        intent: Intent,
        text: &[u8],
        next_scope: impl Fn(&mut Self) -> bool,
    ) -> bool {
        self.event.outcome = Outcome::NoPass as u8;
        (self.next, self.scope.class) = (Handle::NONE, 0);
        sys::repeat(sys::MAX_ROUNDS, self, move |search, _| {
            if search.next == Handle::NONE {
                if search.scope.is(ScopeKind::Observed) {
                    return Break(());
                } else if !next_scope(search) {
                    search.scope = Scope::observed(search.event.session);
                }
                // Linux 6.1 takes a key only from the stack or from a map.
                match maps::lookup(&maps::SCOPES, &{ search.scope }) {
                    Some(newest) => search.next = *newest,
                    None => return Continue(()),
                }
            }
            let so_far = search.event.outcome;
            let outcome = search.try_next(intent, text);
            if outcome == Outcome::Committed || outcome == Outcome::NoRoom {
                search.event.outcome = outcome as u8;
                return Break(());
            }
            search.event.outcome = so_far.max(outcome as u8);
            Continue(())
        });
        self.outcome() == Outcome::Committed
    }

    #[inline(always)]
    pub fn outcome(&self) -> Outcome {
        Outcome::from_integer(self.event.outcome).unwrap_or(Outcome::NoPass)
    }

    #[inline(always)]
    fn try_next(&mut self, intent: Intent, text: &[u8]) -> Outcome {
        let handle = core::mem::take(&mut self.next);
        let (Some(session), Some(grant)) = (maps::session(self.event.session), maps::grant(handle))
        else {
            return Outcome::NoPass;
        };
        if !grant.has_scope(&self.scope) {
            return Outcome::NoPass;
        }
        self.next = Handle(grant.next.get());
        commit(&mut self.event, session, handle, grant, intent, text)
    }
}

/// Checks one grant and, to spend, reserves the receipt before it takes the use.
#[inline(always)]
pub fn commit(
    event: &mut Event,
    session: &Session,
    handle: Handle,
    grant: &Grant,
    intent: Intent,
    text: &[u8],
) -> Outcome {
    event.grant = handle;
    event.nonce = grant.nonce.get();
    event.needs_tls = grant.needs_tls.get() as u8;
    let now = event.time_boot_ns;
    match (grant.check(handle, session, now), intent) {
        (Outcome::Committed, Intent::Spend) => {
            event.outcome = Outcome::Committed as u8;
            report::record(Ring::Receipts, session, event, text, || {
                grant.spend_use(handle, session, now)
            })
        }
        (Outcome::UsesSpent, Intent::Continue) => Outcome::Committed,
        (outcome, _) => outcome,
    }
}

/// The grant behind an admitted socket or file, if it is still in force.
#[inline(always)]
pub fn live(session: Handle, handle: Handle) -> Option<&'static Grant> {
    let session = maps::session(session)?;
    maps::grant(handle).filter(|grant| grant.is_live(handle, session, sys::now_boot_ns()))
}
