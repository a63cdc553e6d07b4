//! Starting a process inside a cgroup, with no more privilege than it should have.

use std::{
    ffi::CString,
    fs::File,
    io,
    os::fd::{AsRawFd as _, FromRawFd as _, OwnedFd},
    path::Path,
};

use nix::{
    Error,
    sys::{prctl, signal::SigSet, wait::WaitStatus},
    unistd::{self, Pid, User},
};
use pass_common::abi::KEPT_CAPABILITIES;

/// Forks a child that is born in `cgroup`, runs `child` in it, and exits with what that returns.
///
/// Moving a process afterwards would wait for a lock on all cgroups, which takes milliseconds.
/// The caller must have one thread only, or the child could inherit a lock that nobody releases.
pub fn fork_into(cgroup: &Path, child: impl FnOnce() -> i32) -> io::Result<Pid> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    let cgroup = File::open(cgroup)?;
    // `struct clone_args`: flags first, the exit signal fifth, the cgroup last.
    let mut arguments = [0_u64; 11];
    (arguments[0], arguments[4], arguments[10]) =
        (CLONE_INTO_CGROUP, libc::SIGCHLD as u64, cgroup.as_raw_fd() as u64);
    // SAFETY: with no stack and no sharing flags this is `fork`, and the caller has one thread.
    match Error::result(unsafe {
        libc::syscall(libc::SYS_clone3, &arguments, size_of_val(&arguments))
    })? {
        // SAFETY: ends the child without running the parent's exit handlers.
        0 => unsafe { libc::_exit(child()) },
        pid => Ok(Pid::from_raw(pid as i32)),
    }
}

/// Becomes `user`, unable to gain a capability ever again.
pub fn drop_privileges(user: Option<&User>) -> io::Result<()> {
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
    let mut sets = [[0_u32; 3]; 2];
    let header = [0x2008_0522_u32, 0];
    // SAFETY: version 3 of the interface reads the header, and reads or writes two sets.
    unsafe {
        Error::result(libc::syscall(libc::SYS_capget, &header, &mut sets))?;
        (sets[0][2], sets[1][2]) = (0, 0);
        Error::result(libc::syscall(libc::SYS_capset, &header, &sets))?;
    }
    if let Some(user) = user {
        unistd::initgroups(&CString::new(&*user.name)?, user.gid)?;
        unistd::setresgid(user.gid, user.gid, user.gid)?;
        unistd::setresuid(user.uid, user.uid, user.uid)?;
    }
    Ok(prctl::set_no_new_privs()?)
}

/// Waits for `child`, and passes on each of the blocked `signals` that a process sends to us.
/// Those from the terminal have reached it already. Returns its status as a shell would.
pub fn wait_forwarding(child: Pid, signals: &SigSet) -> io::Result<u8> {
    use nix::sys::{signal, signalfd::SignalFd, wait};
    let incoming = SignalFd::new(signals)?;
    loop {
        match wait::waitpid(child, Some(wait::WaitPidFlag::WNOHANG))? {
            WaitStatus::Exited(_, status) => return Ok(status as u8),
            WaitStatus::Signaled(_, signal, _) => return Ok(128 + signal as u8),
            _ => {}
        }
        if let Ok(Some(info)) = incoming.read_signal()
            && info.ssi_code <= 0
            && info.ssi_pid != child.as_raw() as u32
        {
            signal::kill(child, signal::Signal::try_from(info.ssi_signo as i32)?)?;
        }
    }
}

/// Where a shell would find a program.
pub fn find_program(name: &std::ffi::OsStr) -> Option<std::path::PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        return std::path::absolute(name).ok();
    }
    let is_program = |path: &std::path::PathBuf| {
        path.is_file() && unistd::access(path, unistd::AccessFlags::X_OK).is_ok()
    };
    let found = std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|directory| directory.join(name))
        .find(is_program);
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
        .and_then(|name| nix::unistd::User::from_name(&name).ok()?);
    caller.map(|user| user.dir).or_else(std::env::home_dir)
}

/// A descriptor that stands for a process.
pub fn handle(pid: u32) -> io::Result<OwnedFd> {
    // SAFETY: takes plain numbers, and nothing else owns the descriptor that it returns.
    unsafe {
        Ok(OwnedFd::from_raw_fd(Error::result(libc::syscall(libc::SYS_pidfd_open, pid, 0))? as i32))
    }
}

/// A copy of one of a process's descriptors.
pub fn descriptor(pid: u32, number: i32) -> io::Result<OwnedFd> {
    let process = handle(pid)?;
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
