//! The check that lets an action commit. The kernel programs run it, and the daemon reads by it.

use crate::abi::{Grant, Handle, Outcome, Scope, Session};

impl Grant {
    /// Whether this slot still holds the grant `handle`, and that grant is in force.
    #[inline(always)]
    pub fn is_live(&self, handle: Handle, session: &Session, now_boot_ns: u64) -> bool {
        let generation = self.generation.get();
        self.handle.get() == handle.0
            && self.scope[0].get() == session.handle.get()
            && (generation == Self::BASE
                || generation == session.generation.get()
                    && now_boot_ns <= session.contact_until_boot_ns.get().wrapping_sub(1))
            && now_boot_ns < self.deadline_boot_ns.get()
    }

    /// What an attempt to spend a use would come to now. Spends nothing.
    #[inline(always)]
    pub fn check(&self, handle: Handle, session: &Session, now_boot_ns: u64) -> Outcome {
        if !self.is_live(handle, session, now_boot_ns) {
            Outcome::Ended
        } else if self.uses.get() as i64 <= 0 {
            Outcome::UsesSpent
        } else if self.bytes.get() as i64 <= 0 {
            Outcome::BytesSpent
        } else {
            Outcome::Committed
        }
    }

    /// Spends one use. Call it with the receipt already reserved.
    ///
    /// Looking again after the spend means that whoever ends a grant, and then reads the ring's
    /// end, has seen the receipt of every commit that the grant will ever make.
    #[inline(always)]
    pub fn spend_use(&self, handle: Handle, session: &Session, now_boot_ns: u64) -> Outcome {
        if self.uses.add(-1) <= 0 {
            self.uses.add(1);
            Outcome::UsesSpent
        } else if self.is_live(handle, session, now_boot_ns) {
            Outcome::Committed
        } else {
            Outcome::Ended
        }
    }

    /// Spends all of `count` bytes or none of them.
    #[inline(always)]
    pub fn spend_bytes(&self, count: u32) -> bool {
        let count = i64::from(count);
        let enough = self.bytes.add(-count) >= count;
        if !enough {
            self.bytes.add(count);
        }
        enough
    }

    /// A slot can change hands while a program follows a link to it, so the link proves nothing.
    #[inline(always)]
    pub fn has_scope(&self, scope: &Scope) -> bool {
        self.scope[0].get() == scope.session.0
            && self.scope[1].get() == scope.class
            && self.scope[2].get() == scope.id[0]
            && self.scope[3].get() == scope.id[1]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HANDLE: Handle = Handle::new(1, 0);

    fn grant(uses: u64, bytes: u64) -> Grant {
        let grant = Grant::default();
        grant.handle.set(HANDLE.0);
        grant.generation.set(1);
        grant.deadline_boot_ns.set(10);
        grant.uses.set(uses);
        grant.bytes.set(bytes);
        grant
    }

    fn session() -> Session {
        let session = Session::default();
        session.generation.set(1);
        session
    }

    #[test]
    fn racing_threads_spend_a_budget_exactly() {
        let (grant, session) = (grant(1000, 70_000), session());
        let spend = || {
            let used = |_: &u32| grant.spend_use(HANDLE, &session, 0) == Outcome::Committed;
            ((0..500).filter(used).count(), (0..5000).filter(|_| grant.spend_bytes(7)).count())
        };
        let spent = std::thread::scope(|scope| {
            let threads: [_; 8] = core::array::from_fn(|_| scope.spawn(spend));
            threads.map(|thread| thread.join().unwrap())
        });
        assert_eq!(spent.iter().map(|(uses, _)| uses).sum::<usize>(), 1000);
        assert_eq!(spent.iter().map(|(_, sends)| sends).sum::<usize>(), 10_000);
    }

    #[test]
    fn deadline_generation_and_slot_reuse_each_end_a_grant() {
        let (grant, session) = (grant(1, 1), session());
        assert_eq!(grant.check(HANDLE, &session, 9), Outcome::Committed);
        assert_eq!(grant.check(HANDLE, &session, 10), Outcome::Ended);
        assert_eq!(grant.check(Handle::new(2, 0), &session, 9), Outcome::Ended);
        session.contact_until_boot_ns.set(5);
        assert_eq!([4, 5].map(|now| grant.is_live(HANDLE, &session, now)), [true, false]);
        session.contact_until_boot_ns.set(0);
        session.generation.add(1);
        assert_eq!(grant.spend_use(HANDLE, &session, 9), Outcome::Ended);
    }
}
