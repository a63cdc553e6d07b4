//! Shared writable mappings. The kernel cannot withdraw one, so its holder is killed.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use nix::{sys::signal, unistd::Pid};
use pass_common::{abi::Handle, action::Action, path::PathScope};

use super::Engine;
use crate::sys::cgroup;

/// What /proc calls memory that stays inside the session.
const NOT_FILES: [&str; 5] = ["/memfd:", "/SYSV", "/dev/zero", "/dev/shm/", "/[aio]"];
const PATIENCE: Duration = Duration::from_secs(1);

impl Engine {
    /// Kills each process of the session that can write a file through a mapping without a live
    /// grant, and returns once their memory is gone.
    pub(super) fn kill_mappers(&self, handle: Handle) {
        let Some(session) = self.state.sessions.get(&handle) else { return };
        let live = session.grants.iter().filter(|grant| self.kernel.is_live(handle, **grant));
        let granted: Vec<_> = live
            .filter_map(|grant| match &self.state.grants[grant].lease.action {
                Action::Write(scope) | Action::Stream(scope) => Some(as_proc_spells(scope)),
                _ => None,
            })
            .collect();
        let holds_one = |thread: &u32| {
            let maps = fs::read(format!("/proc/{thread}/maps")).unwrap_or_default();
            String::from_utf8_lossy(&maps)
                .lines()
                .filter_map(shared_writable_file)
                .any(|file| !granted.iter().any(|scope| scope.covers(file)))
        };
        // A child that was forked meanwhile has the mapping too, so look until none is left.
        let start = Instant::now();
        while start.elapsed() < PATIENCE {
            let holders: Vec<_> = cgroup::threads(&session.opening.cgroup.path)
                .into_iter()
                .filter(holds_one)
                .collect();
            if holders.is_empty() {
                return;
            }
            for thread in holders {
                let _ = signal::kill(Pid::from_raw(thread as i32), signal::SIGKILL);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        tracing::warn!(
            "a process of the session {} still maps a file that it may not write",
            session.id
        );
    }
}

fn shared_writable_file(line: &str) -> Option<&str> {
    let mut fields = line.splitn(6, ' ');
    let (access, path) = (fields.nth(1)?.as_bytes(), fields.nth(3)?.trim_start());
    let is_file = path.starts_with('/') && !NOT_FILES.iter().any(|start| path.starts_with(start));
    (matches!(access, [_, b'w', _, b's']) && is_file).then_some(path)
}

/// Without symlinks.
fn as_proc_spells(scope: &PathScope) -> PathScope {
    let (path, start) =
        scope.prefix().map_or((scope.as_str(), String::new()), |(directory, start)| {
            (directory, format!("/{start}*"))
        });
    let real = Path::new(path)
        .canonicalize()
        .ok()
        .and_then(|real| format!("{}{start}", real.to_str()?).parse().ok());
    real.unwrap_or_else(|| scope.clone())
}
