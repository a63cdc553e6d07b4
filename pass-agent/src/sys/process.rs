//! Starting a process inside a cgroup, with no more privilege than it should have.

use std::{
    fs::File,
    io::{self, PipeReader, Read as _},
    os::fd::{AsFd as _, AsRawFd as _, FromRawFd as _, OwnedFd},
    path::Path,
};

use nix::{
    Error,
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sched::CloneFlags,
    sys::{prctl, signal::SigSet, wait::WaitStatus},
    unistd::{self, Gid, Pid, Uid},
};
use pass_common::{abi::KEPT_CAPABILITIES, record::Account};

/// Forks a child that is born in `cgroup` and in new `namespaces`, runs `child` in it, and exits
/// with what that returns.
///
/// Moving a process afterwards would wait for a lock on all cgroups, which takes milliseconds.
/// The caller must have one thread only, or the child could inherit a lock that nobody releases.
pub fn fork(
    cgroup: Option<&Path>,
    namespaces: CloneFlags,
    child: impl FnOnce() -> i32,
) -> io::Result<Pid> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    // SAFETY: it has only numbers.
    let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
    (arguments.flags, arguments.exit_signal) = (namespaces.bits() as u64, libc::SIGCHLD as u64);
    let cgroup = cgroup.map(File::open).transpose()?;
    if let Some(cgroup) = &cgroup {
        arguments.flags |= CLONE_INTO_CGROUP;
        arguments.cgroup = cgroup.as_raw_fd() as u64;
    }
    // SAFETY: with no stack and no sharing flags this is `fork`, and the caller has one thread.
    match Error::result(unsafe {
        libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments))
    })? {
        // SAFETY: ends the child without running the parent's exit handlers.
        0 => unsafe { libc::_exit(child()) },
        pid => Ok(Pid::from_raw(pid as i32)),
    }
}

/// Becomes `account` if we are root, unable to gain a capability ever again.
pub fn drop_privileges(account: Option<&Account>) -> io::Result<()> {
    prctl::set_no_new_privs()?;
    if !unistd::geteuid().is_root() {
        return Ok(());
    }
    for capability in (0..64_u32).filter(|capability| KEPT_CAPABILITIES >> capability & 1 == 0) {
        // SAFETY: takes plain numbers.
        match Error::result(unsafe {
            libc::prctl(libc::PR_CAPBSET_DROP, libc::c_ulong::from(capability), 0, 0, 0)
        }) {
            // The kernel has no further capability.
            Err(Error::EINVAL) => break,
            result => result?,
        };
    }
    // Root's next program would get its inheritable capabilities, whatever the bounding set says.
    super::account::change_capabilities(|[effective, permitted, _]| [effective, permitted, 0])?;
    if let Some(account) = account {
        let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
        unistd::setgroups(&account.groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
        unistd::setresgid(gid, gid, gid)?;
        unistd::setresuid(uid, uid, uid)?;
    }
    Ok(())
}

/// The command gets `SIGTERM` when the calling thread ends.
pub fn end_with_us(command: &mut std::process::Command) -> &mut std::process::Command {
    let arrange = || Ok(nix::sys::prctl::set_pdeathsig(nix::sys::signal::Signal::SIGTERM)?);
    // SAFETY: it makes one system call, and takes no lock.
    unsafe { std::os::unix::process::CommandExt::pre_exec(command, arrange) }
}

/// Waits for `child`, and passes on each of the blocked `signals` that a process sends to us.
/// Those from the terminal have reached it already. Returns its status as a shell would, or as it
/// writes it to `early` before it exits.
pub fn wait_forwarding(
    child: Pid,
    signals: &SigSet,
    mut early: Option<PipeReader>,
) -> io::Result<u8> {
    use nix::sys::{
        signal,
        signalfd::{SfdFlags, SignalFd},
        wait,
    };
    let incoming = SignalFd::with_flags(signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    loop {
        // A namespace's first process has the orphans to bury too.
        match wait::waitpid(None, Some(wait::WaitPidFlag::WNOHANG | wait::WaitPidFlag::__WALL))? {
            WaitStatus::Exited(pid, status) if pid == child => return Ok(status as u8),
            WaitStatus::Signaled(pid, signal, _) if pid == child => return Ok(128 + signal as u8),
            WaitStatus::StillAlive => {}
            _ => continue,
        }
        let sources = [incoming.as_fd()].into_iter().chain(early.as_ref().map(PipeReader::as_fd));
        let mut sources: Vec<_> =
            sources.map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
        let _ = poll(&mut sources, PollTimeout::NONE);
        let mut status = [0];
        if sources.get(1).is_some_and(|early| early.any() == Some(true)) {
            match early.as_mut().map(|early| early.read_exact(&mut status)) {
                Some(Ok(())) => return Ok(status[0]),
                _ => early = None,
            }
        }
        if let Ok(Some(info)) = incoming.read_signal()
            && info.ssi_code <= 0
            && info.ssi_pid != child.as_raw() as u32
        {
            signal::kill(child, signal::Signal::try_from(info.ssi_signo as i32)?)?;
        }
    }
}

/// The words after `key` in a process's status, such as its four `Uid`s.
pub fn status(pid: u32, key: &str) -> Option<Vec<u32>> {
    let text = std::fs::read(format!("/proc/{pid}/status")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let words = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    words.split_whitespace().map(|word| word.parse().ok()).collect()
}

/// Where a shell would find a program.
pub fn find_program(name: &std::ffi::OsStr) -> Option<std::path::PathBuf> {
    find_program_on(&std::env::var_os("PATH").unwrap_or_default(), name)
}

pub fn find_program_on(
    path: &std::ffi::OsStr,
    name: &std::ffi::OsStr,
) -> Option<std::path::PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        return std::path::absolute(name).ok();
    }
    let is_program = |path: &std::path::PathBuf| {
        path.is_file() && unistd::access(path, unistd::AccessFlags::X_OK).is_ok()
    };
    let found = std::env::split_paths(path).map(|directory| directory.join(name)).find(is_program);
    std::path::absolute(found?).ok()
}

pub fn is_alive(pid: u32) -> bool {
    nix::sys::signal::kill(Pid::from_raw(pid as i32), None).is_ok()
}

/// Detaches a command from our terminal, and from any descriptor that our caller left open.
pub fn detach(command: &mut std::process::Command) {
    use std::os::unix::process::CommandExt as _;
    let prepare = || {
        unistd::setsid()?;
        // SAFETY: takes plain numbers, and closes nothing before the exec.
        Error::result(unsafe {
            libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
        })?;
        Ok(())
    };
    // SAFETY: `prepare` makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) };
}

/// The home of whoever called sudo, and otherwise our own.
pub fn callers_home() -> Option<std::path::PathBuf> {
    let caller = std::env::var("SUDO_USER")
        .ok()
        .filter(|_| unistd::geteuid().is_root())
        .and_then(|name| nix::unistd::User::from_name(&name).ok()?);
    caller.map(|user| user.dir).or_else(std::env::home_dir)
}

/// A descriptor that stands for a process.
pub fn handle(pid: u32) -> io::Result<OwnedFd> {
    open_handle(pid, 0)
}

fn open_handle(pid: u32, flags: i32) -> io::Result<OwnedFd> {
    // SAFETY: takes plain numbers, and nothing else owns the descriptor that it returns.
    unsafe {
        Ok(OwnedFd::from_raw_fd(
            Error::result(libc::syscall(libc::SYS_pidfd_open, pid, flags))? as i32
        ))
    }
}

/// A copy of one of a thread's descriptors.
pub fn descriptor(thread: u32, number: i32) -> io::Result<OwnedFd> {
    const OF_A_THREAD: i32 = libc::O_EXCL;
    // Before Linux 6.9 only a process has a handle.
    let leader = || status(thread, "Tgid").and_then(|ids| ids.first().copied()).unwrap_or(thread);
    let process = open_handle(thread, OF_A_THREAD)
        .or_else(|_| handle(thread))
        .or_else(|_| handle(leader()))?;
    // SAFETY: takes plain numbers, and nothing else owns the descriptor that it returns.
    unsafe {
        Ok(OwnedFd::from_raw_fd(Error::result(libc::syscall(
            libc::SYS_pidfd_getfd,
            process.as_raw_fd(),
            number,
            0,
        ))? as i32))
    }
}
