//! The gate itself: find a grant, check it, reserve the receipt, spend, submit.

use core::ops::ControlFlow::{Break, Continue};

use bytemuck::{Pod, Zeroable};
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
}

impl Search {
    #[inline(always)]
    pub fn new(session: Handle, operation: Operation) -> Self {
        Self { event: report::event(session, operation), ..Self::zeroed() }
    }

    /// Tries each scope that `next_scope` sets, until a grant commits or it returns false.
    /// Says whether one did; if not, the event's outcome is the most telling refusal.
    #[inline(always)]
    pub fn run(
        &mut self,
        intent: Intent,
        text: &[u8],
        next_scope: impl Fn(&mut Self) -> bool,
    ) -> bool {
        self.event.outcome = Outcome::NoPass as u8;
        self.next = Handle::NONE;
        sys::repeat(sys::MAX_ROUNDS, self, move |search, _| {
            if search.next == Handle::NONE {
                if !next_scope(search) {
                    return Break(());
                }
                match maps::lookup(&maps::SCOPES, &search.scope) {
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
        self.event.outcome == Outcome::Committed as u8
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
        self.event.grant = handle;
        self.event.nonce = grant.nonce.get();
        self.event.needs_tls = grant.needs_tls.get() as u8;
        let now = self.event.time_boot_ns;
        let outcome = grant.check(handle, session, now);
        if outcome != Outcome::Committed || intent == Intent::Peek {
            return outcome;
        }
        self.event.outcome = Outcome::Committed as u8;
        report::record(Ring::Receipts, session, &mut self.event, text, || {
            grant.spend_use(handle, session, now)
        })
    }
}

/// The grant behind an admitted socket or file, if it is still in force.
#[inline(always)]
pub fn live(session: Handle, handle: Handle) -> Option<&'static Grant> {
    let session = maps::session(session)?;
    maps::grant(handle).filter(|grant| grant.is_live(handle, session, sys::now_boot_ns()))
}
