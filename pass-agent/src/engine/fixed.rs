//! Under `--landlock`, the passes that the session's processes carry as rules which cannot change.

use std::{
    fs::File,
    os::unix::fs::{FileExt as _, OpenOptionsExt as _, PermissionsExt as _},
};

use pass_common::{
    abi::Handle,
    pass::UNLIMITED,
    reason::{Reason, Refusal},
    record::{Lease, Mode},
    state::Session,
};

use super::Engine;
use crate::{
    environment, plan,
    protocol::Fixed,
    sys::{self, cgroup},
};

impl Engine {
    pub(super) fn is_fixed(&self, lease: &Lease) -> bool {
        self.state
            .sessions
            .get(&lease.session)
            .is_some_and(|session| session.opening.mode.fixes(&lease.action))
    }

    pub(super) fn check_fixed(&self, lease: &Lease) -> Result<(), Refusal> {
        Reason::InvalidExecutionContext.when(
            self.is_fixed(lease) && lease.uses != UNLIMITED,
            || {
                format!(
                    "--landlock cannot count the uses of {}; bound it by a ttl, or not at all",
                    lease.action
                )
            },
        )
    }

    /// No rule can be taken back, so the processes go with the pass.
    pub(super) fn stop_if_fixed(&self, lease: &Lease) {
        let session = self.state.sessions.get(&lease.session).filter(|_| self.is_fixed(lease));
        if let Some(own) =
            session.map(|session| &session.opening.cgroup).filter(|own| cgroup::exists(own))
            && let Err(error) = cgroup::kill(&own.path)
        {
            tracing::error!("cannot stop the processes in {}: {error}", own.path.display());
        }
    }

    pub(super) fn note_deadline(&mut self, grant: Handle) {
        let lease = self.state.grants.get(&grant).map(|grant| &grant.lease);
        self.moved_deadlines
            .extend(lease.filter(|lease| self.is_fixed(lease)).map(|lease| lease.session));
    }

    /// Each session's first process reads its own, so that it can stop the rest if the daemon dies.
    pub(super) fn publish_deadlines(&mut self) {
        for handle in std::mem::take(&mut self.moved_deadlines) {
            let Some(session) = self.state.sessions.get(&handle) else { continue };
            let grants = session.grants.iter().map(|grant| &self.state.grants[grant]);
            let first = grants
                .filter(|grant| self.is_fixed(&grant.lease))
                .map(|grant| {
                    grant.deadline_boot_ns.min(if grant.lease.base {
                        u64::MAX
                    } else {
                        self.contact_until()
                    })
                })
                .min();
            let directory = &session.opening.trust.directory;
            let write = || {
                let (_held, directory) = sys::open_roots_directory(directory)?;
                let file = File::options()
                    .write(true)
                    .create(true)
                    .truncate(false)
                    .custom_flags(libc::O_NOFOLLOW)
                    .open(directory.join(environment::DEADLINE))?;
                file.set_permissions(std::fs::Permissions::from_mode(0o644))?;
                file.write_all_at(&first.unwrap_or(0).to_ne_bytes(), 0)
            };
            if let Err(error) = write() {
                tracing::error!("cannot write to {}: {error}", directory.display());
            }
        }
    }
}

pub fn view(Session { opening, policy, .. }: &Session) -> Option<Fixed> {
    let policy = policy.as_ref().filter(|_| opening.mode == Mode::Landlock)?;
    Some(Fixed {
        protected: plan::protected_scopes(&opening.protected, policy),
        deadline: opening.trust.directory.join(environment::DEADLINE),
    })
}
