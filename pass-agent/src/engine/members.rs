//! Sessions that members of the group start as themselves.

use std::fs;

use anyhow::{Context as _, Result, bail, ensure};
use pass_common::{
    abi::Handle,
    reason::Reason,
    record::{Cgroup, Member, Opening, Revoked},
    state::{self, Session},
};

use super::Engine;
use crate::kernel::MAX_LEVELS;

/// Sessions of one member, so that none takes all of the node's.
const MAX_SESSIONS: usize = 64;
/// Depths of the cgroup tree that stay for root's sessions, wherever members are.
const KEPT_LEVELS: usize = 1;
/// Depths that one member can have to themselves.
const OWN_LEVELS: usize = 2;

impl Engine {
    /// Another's session is no more to be found than one that does not exist.
    pub fn members_session(&self, uid: u32, name: &str) -> Result<(String, Opening)> {
        let found = self
            .sessions_of(uid)
            .rfind(|session| [&*session.id, &session.opening.name].contains(&name));
        let session = found.with_context(|| {
            format!("you have no session {name:?}; `pass-agent session list` shows yours")
        })?;
        Ok((session.id.to_string(), session.opening.clone()))
    }

    pub fn check_members_review(&self, uid: u32, id: &str) -> Result<()> {
        ensure!(
            self.sessions_of(uid).any(|session| session.reviews.contains_key(id)),
            "you have no review {id:?}; `pass-agent review list` shows yours"
        );
        Ok(())
    }

    /// The revocation, if it touches nothing but the member's own sessions.
    pub fn members_revocation(&self, uid: u32, revoked: Revoked) -> Result<Revoked> {
        let own = |name: &str| self.members_session(uid, name).map(|(id, _)| id.into());
        match revoked {
            Revoked::Session(name) => own(&name).map(Revoked::Session),
            Revoked::Epoch(Some(name)) => own(&name).map(|id| Revoked::Epoch(Some(id))),
            Revoked::Pass(ref id) => {
                let grants = self.state.grants_under(&revoked);
                let is_own = |grant: &Handle| {
                    state::is_members(
                        &self.state.sessions[&self.state.grants[grant].lease.session].id,
                        uid,
                    )
                };
                ensure!(
                    !grants.is_empty() && grants.iter().all(is_own),
                    "none of your sessions holds the pass {id:?}; `pass-agent session list` shows those that they do"
                );
                Ok(revoked)
            }
            _ => bail!(
                "that would reach other users' sessions, so it takes root; revoke a pass or a --session of your own"
            ),
        }
    }

    /// Below the caller's own, so that the limits and filters on that one go on holding.
    pub(super) fn make_members_cgroup(
        &self,
        member: &Member,
        caller: u32,
        handle: Handle,
    ) -> Result<Cgroup> {
        Reason::CapacityExceeded
            .when(self.sessions_of(member.account.uid).count() >= MAX_SESSIONS, || {
                format!("a member can have {MAX_SESSIONS} sessions; end one")
            })?;
        let path = self
            .kernel
            .hierarchy
            .of_process(caller as i32)?
            .join(format!("pass-agent-{}-{:x}", self.node, handle.0));
        let mut levels = self.levels();
        let others = self.state.sessions.values().filter(|session| {
            session.opening.account().is_none_or(|account| account.uid != member.account.uid)
        });
        let all = levels.len();
        others.for_each(|session| _ = levels.remove(&session.opening.cgroup.level));
        let max_levels = if levels.len() >= OWN_LEVELS { all } else { MAX_LEVELS - KEPT_LEVELS };
        fs::create_dir(&path)
            .with_context(|| format!("cannot create the cgroup {}", path.display()))?;
        self.adopt_cgroup(&path, max_levels).inspect_err(|_| drop(fs::remove_dir(&path)))
    }

    fn sessions_of(&self, uid: u32) -> impl DoubleEndedIterator<Item = &Session> {
        self.state.sessions.values().filter(move |session| {
            session.opening.account().is_some_and(|account| account.uid == uid)
        })
    }
}
