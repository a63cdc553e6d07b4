//! The API gate as a library, for a harness or a receiving service that runs no daemon.
//!
//! It is one session in a ledger of its own, under the same decision as the daemon's. It keeps
//! nothing on disk: store the records that it returns before acting, and give them to
//! [`Gate::replay`] after a restart, or a spent pass would be admitted again.

use std::sync::Arc;

use jiff::Timestamp;

use crate::{
    abi::Handle,
    decision::{self, Capacity, Now, Presentation, Role},
    mandate::Policy,
    pass::Binding,
    reason::Refusal,
    record::*,
    state::{self, State},
    tool::ToolAction,
    verifier::Verifier,
};

const SESSION: Handle = Handle::new(1, 0);

pub struct Gate {
    verifier: Verifier,
    state: State,
    id: Text,
    /// Clear this while records cannot be stored, and commits are refused.
    pub log_has_room: bool,
}

impl Gate {
    /// `binding` says who this gate is and what passes must be bound to; a value that a pass names
    /// and `binding` lacks does not match. Without a mandate, the trusted issuers alone decide.
    pub fn new(
        verifier: Verifier,
        binding: Binding,
        mandate: Option<Policy>,
        now: Timestamp,
    ) -> Self {
        let id = state::session_id("library", None, 0, SESSION);
        let mut gate =
            Self { verifier, state: State::default(), id: id.clone(), log_has_room: true };
        let change = Change::Opened(Box::new(Opening { binding, ..Opening::default() }));
        gate.replay(
            now,
            &Record::Session(Box::new(SessionChange {
                session: id.clone(),
                handle: SESSION,
                change,
            })),
        );
        if let Some(policy) = mandate {
            gate.replay(
                now,
                &Record::Mandate(Attachment {
                    session: id,
                    mandate: Arc::new(policy),
                    boot_ns: clocks(now).boot_ns,
                    reinstates: false,
                }),
            );
        }
        gate
    }

    /// The id by which records name this gate's session.
    pub fn session(&self) -> (Handle, &Text) {
        (SESSION, &self.id)
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// Takes in a stored record, or news such as a revocation, a price or a credential.
    pub fn replay(&mut self, time: Timestamp, record: &Record) {
        self.state.apply(time, record);
        // A record from before a restart shows that the mandate's `ttl`s were running by then.
        let starts =
            self.state.sessions.values_mut().flat_map(|session| session.rule_starts.values_mut());
        starts.for_each(|start| *start = clocks(time).boot_ns.min(*start));
    }

    /// Spends one use of the pass on `action`. The last of the records is the receipt.
    pub fn commit(
        &mut self,
        pass: &[u8],
        action: &ToolAction,
        now: Timestamp,
    ) -> Result<Vec<Record>, Refusal> {
        let pass = &self.verifier.verify(pass, now)?;
        let presentation = Presentation {
            pass,
            session: Some(&self.id),
            role: Role::Single,
            is_indirect: false,
            now: clocks(now),
        };
        let capacity = Capacity {
            max_passes: usize::MAX,
            max_passes_per_session: usize::MAX,
            free_slot: Some(0),
            log_has_room: self.log_has_room,
            session_quota: u64::MAX,
        };
        let decision::Commit { admission, mut receipt, .. } =
            decision::commit(&self.state, &presentation, action, &capacity)?;

        let mut records: Vec<_> =
            admission.map(|admission| Record::Pass(Box::new(admission))).into_iter().collect();
        records.iter().for_each(|record| self.replay(now, record));
        let grant = receipt.grant.unwrap_or_default();
        self.state.complete(&mut receipt, SESSION, grant, 0);
        records.push(Record::Receipt(receipt));
        records.last().into_iter().for_each(|record| self.replay(now, record));
        Ok(records)
    }

    /// Forgets passes that have expired. Call it now and then, to keep memory bounded.
    pub fn prune(&mut self, now: Timestamp) {
        let expired = self.state.grants.iter().filter(|(_, grant)| grant.pass.expires_at < now);
        let settle = |(handle, grant): (&Handle, &state::Grant)| {
            let (session, pass_id) = (self.id.clone(), grant.pass.pass_id.clone());
            Record::Settlement(Settlement {
                session,
                grant: *handle,
                pass_id,
                uses_spent: grant.uses_spent,
                bytes_spent: 0,
            })
        };
        expired.map(settle).collect::<Vec<_>>().iter().for_each(|record| self.replay(now, record));
        self.state.prune(clocks(now));
    }
}

/// A library has only the time that it is given.
fn clocks(wall: Timestamp) -> Now {
    Now { wall, boot_ns: wall.as_nanosecond().max(1) as u64 }
}
