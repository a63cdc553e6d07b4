//! Handing enforcement from one build's programs to another's, over the same maps.
//!
//! Each step can be repeated, and after each some build enforces all of it. So the next daemon
//! finishes what a crash has interrupted.

use std::{
    fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use pass_common::abi::{Alert, Handle};

use super::{Kernel, load};
use crate::sys::{bpf, cgroup};

/// In a session's word for [`Alert::Crowded`]: we froze it. A later daemon must thaw it.
pub const FROZEN: u64 = 2;
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Debug, thiserror::Error)]
#[error(
    "the upgrade has failed, and the earlier programs keep enforcing. Start the earlier version again, or end all sessions and run `pass-agent unload`"
)]
pub struct FailedUpgrade;

impl Kernel {
    /// Puts this build in charge if `prove` succeeds under it, and otherwise the one that was.
    pub(super) fn take_over(&mut self, prove: fn(&mut Self) -> Result<()>) -> Result<()> {
        let (ours, before) = (load::build(), self.control().build.get());
        let others =
            load::builds(&self.pins).into_iter().filter(|build| *build != ours).collect::<Vec<_>>();
        if others.is_empty() {
            return prove(self);
        }
        if let Err(error) = self.hand_over(ours).and_then(|()| prove(self)) {
            if before != ours && self.hand_over(before).is_ok() {
                load::remove_build(&self.pins, ours)?;
            }
            return Err(error.context(FailedUpgrade));
        }
        tracing::info!("took over from the programs of another build");
        others.into_iter().try_for_each(|build| load::remove_build(&self.pins, build))
    }

    fn hand_over(&self, build: u64) -> Result<()> {
        // A cgroup's link changes its program in one step. One whose cgroup is gone runs none.
        let cgroups = fs::read_dir(self.pins.join("cgroups")).into_iter().flatten().flatten();
        for link in cgroups.flat_map(|cgroup| fs::read_dir(cgroup.path())).flatten().flatten() {
            match bpf::relink(
                &link.path(),
                &load::programs(&self.pins, build).join(link.file_name()),
            ) {
                Err(error) if error.raw_os_error() == Some(libc::ENOLINK) => {}
                result => {
                    result.with_context(|| format!("cannot replace {}", link.path().display()))?
                }
            }
        }
        if self.control().build.get() == build {
            return Ok(());
        }

        // An LSM link cannot, so both builds are attached and one word says which acts. A call that
        // was between the two as it changed would meet both or neither, so none may be under way.
        let frozen = self.freeze()?;
        let start = Instant::now();
        while !frozen.iter().all(|(_, path)| cgroup::is_still(path)) && start.elapsed() < PATIENCE {
            std::thread::sleep(Duration::from_millis(1));
        }
        let is_still = start.elapsed() < PATIENCE;
        if is_still {
            self.control().build.set(build);
        }
        for (session, path) in frozen {
            let _ = cgroup::set_frozen(&path, false);
            self.session(session).alerted[Alert::Crowded as usize].set(0);
        }
        ensure!(
            is_still,
            "a session's process is stuck in a system call, perhaps on a disk or a network file system"
        );
        Ok(())
    }

    /// A cgroup that someone else has frozen is theirs to thaw.
    fn freeze(&self) -> Result<Vec<(Handle, PathBuf)>> {
        let sessions = self.table::<u64, Handle>("CGROUPS")?;
        let freeze = |path: PathBuf| {
            let session = sessions
                .get(cgroup::id(&path)?)
                .filter(|session| self.session(*session).network_only.get() == 0)?;
            let mark = &self.session(session).alerted[Alert::Crowded as usize];
            if mark.get() != FROZEN && cgroup::is_frozen(&path) {
                return None;
            }
            mark.set(FROZEN);
            let _ = cgroup::set_frozen(&path, true);
            Some((session, path))
        };
        Ok(cgroup::subtree(&self.hierarchy.mount).filter_map(freeze).collect())
    }
}
