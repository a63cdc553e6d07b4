//! Shared writable mappings. The kernel cannot withdraw one, so its holder is killed.

use std::{
    fs,
    os::unix::fs::MetadataExt as _,
    path::Path,
    time::{Duration, Instant},
};

use nix::{
    sys::{
        signal,
        statfs::{TMPFS_MAGIC, statfs},
    },
    unistd::Pid,
};
use pass_common::{abi::Handle, path::PathScope};

use crate::{
    kernel::Kernel,
    sys::{cgroup, mounts},
};

/// What /proc calls memory that needs no pass for a path.
const NOT_FILES: [&str; 5] = ["/memfd:", "/SYSV", "/dev/zero", "/dev/shm/", "/[aio]"];
const PATIENCE: Duration = Duration::from_secs(10);

/// Kills each process that can write a file through a mapping without a `live` grant, and returns
/// once their memory is gone. `ended` are the grants that the session has just lost.
pub fn kill_holders(
    kernel: &Kernel,
    session: Handle,
    cgroup: &Path,
    insider: Option<u32>,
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
    let root = format!("/proc/{}", insider.unwrap_or(std::process::id()));
    let has_mounted = kernel.session(session).has_mounted.get() != 0;
    let table =
        has_mounted.then(|| mounts::table_at(&format!("{root}/mountinfo")).unwrap_or_default());
    // In a mount namespace of its own, a session can give a file any path.
    let may_keep = |thread: u32, (range, file): (String, &str)| {
        let Some(table) = &table else { return may_write(file) };
        let link = format!("/proc/{thread}/map_files/{range}");
        let Ok(mapped) = fs::metadata(&link) else { return !Path::new(&link).is_symlink() };
        let device =
            u64::from(libc::major(mapped.dev())) << 20 | u64::from(libc::minor(mapped.dev()));
        let is_own = statfs(&*link).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC)
            && !table.is_empty()
            && table.iter().all(|mount| mount.device != device);
        let is_there = fs::metadata(format!("{root}/root{file}"))
            .is_ok_and(|named| (named.dev(), named.ino()) == (mapped.dev(), mapped.ino()));
        is_own || (is_there || mapped.nlink() == 0) && may_write(file)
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
                .all(|mapping| may_keep(thread, mapping))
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

/// The addresses, as `map_files` spells them, and the path.
fn shared_writable_file(line: &str) -> Option<(String, &str)> {
    let mut fields = line.splitn(6, ' ');
    let ((start, end), access, path) =
        (fields.next()?.split_once('-')?, fields.next()?.as_bytes(), fields.nth(3)?.trim_start());
    (matches!(access, [_, b'w', _, b's']) && path.starts_with('/')).then(|| {
        (
            format!("{}-{}", start.trim_start_matches('0'), end.trim_start_matches('0')),
            path.trim_end_matches(" (deleted)"),
        )
    })
}

/// Without symlinks.
fn as_proc_spells(scope: &PathScope) -> PathScope {
    let (path, start) = scope.split();
    let start = start.map(|start| format!("/{start}*")).unwrap_or_default();
    let real = Path::new(path)
        .canonicalize()
        .ok()
        .and_then(|real| format!("{}{start}", real.to_str()?).parse().ok());
    real.unwrap_or_else(|| scope.clone())
}
