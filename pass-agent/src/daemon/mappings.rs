//! Shared writable mappings. The kernel cannot withdraw one, so its holder is killed.

use std::{
    fs,
    path::Path,
    time::{Duration, Instant},
};

use nix::{sys::signal, unistd::Pid};
use pass_common::{abi::Handle, path::PathScope};

use crate::{kernel::Kernel, sys::cgroup};

/// What /proc calls memory that needs no pass for a path.
const NOT_FILES: [&str; 5] = ["/memfd:", "/SYSV", "/dev/zero", "/dev/shm/", "/[aio]"];
const PATIENCE: Duration = Duration::from_secs(10);

/// Kills each process that can write a file through a mapping without a `live` grant, and returns
/// once their memory is gone. `ended` are the grants that the session has just lost.
pub fn kill_holders(
    kernel: &Kernel,
    session: Handle,
    cgroup: &Path,
    live: &[PathScope],
    ended: &[PathScope],
) {
    let [live, ended] =
        [live, ended].map(|scopes| scopes.iter().map(as_proc_spells).collect::<Vec<_>>());
    let is_protected = |path: &str| {
        kernel.identify_for(session, Path::new(path)).is_ok_and(|file| file.is_protected)
    };
    let may_write = |file: &str| {
        let needs_no_path = NOT_FILES.iter().any(|start| file.starts_with(start))
            && !ended.iter().any(|scope| scope.covers(file));
        let reaches = |scope: &PathScope| {
            !is_protected(file) || is_protected(scope.as_str().trim_end_matches('*'))
        };
        needs_no_path || live.iter().any(|scope| scope.covers(file) && reaches(scope))
    };
    // A child that was forked meanwhile has the mapping too, so look until none is left.
    let start = Instant::now();
    while start.elapsed() < PATIENCE {
        let mut is_clear = true;
        for thread in cgroup::threads(cgroup) {
            let maps = fs::read(format!("/proc/{thread}/maps")).unwrap_or_default();
            if !String::from_utf8_lossy(&maps)
                .lines()
                .filter_map(shared_writable_file)
                .all(may_write)
            {
                is_clear = false;
                let _ = signal::kill(Pid::from_raw(thread as i32), signal::SIGKILL);
            }
        }
        if is_clear {
            return;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    tracing::warn!("a process in {} still maps a file that it may not write", cgroup.display());
}

fn shared_writable_file(line: &str) -> Option<&str> {
    let mut fields = line.splitn(6, ' ');
    let (access, path) = (fields.nth(1)?.as_bytes(), fields.nth(3)?.trim_start());
    (matches!(access, [_, b'w', _, b's']) && path.starts_with('/'))
        .then(|| path.trim_end_matches(" (deleted)"))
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
