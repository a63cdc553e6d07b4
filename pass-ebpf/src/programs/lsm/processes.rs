//! Processes outside the session are out of its reach, and it stays in its cgroup.

use aya_ebpf::helpers::generated as helper;
use pass_common::abi::*;

use super::{Arguments, access, confined, forbid, forbid_to_all, owners, runtime};
use crate::programs::sys::{self, EPERM, Kernel};

hook!(task_kill, |arguments| {
    // With credentials, the kernel is sending on behalf of someone who is not running.
    if !arguments.pointer(3).untyped().is_null() {
        return 0;
    }
    // Signal 0 only asks whether the process exists.
    reach(arguments.pointer(0), Operation::Signal, arguments.number(2) == 0)
});

// Also guards /proc/PID/mem, environ and fd, process_vm_readv, pidfd_getfd, move_pages and perf.
hook!(ptrace_access_check, |arguments| {
    // Whoever steers the runtime is as unconfined as it is.
    if runtime::is(arguments.pointer(0)) && confined().is_some() {
        return EPERM;
    }
    /// Tools such as `ps` look at every process, and do without.
    const ATTACH: u32 = 2;
    reach(arguments.pointer(0), Operation::Trace, arguments.number(1) & ATTACH == 0)
});
hook!(ptrace_traceme, steer);
hook!(task_setnice, steer);
hook!(task_setioprio, steer);
hook!(task_setscheduler, steer);
hook!(task_setrlimit, steer);

// The other way out is writing to a cgroup's files, which `file_open` refuses.
hook!(task_alloc, |arguments| {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    if !runtime::bequeath(arguments.pointer(0)) {
        sys::ENOMEM
    } else if arguments.pointer(1).0 & CLONE_INTO_CGROUP == 0 {
        0
    } else {
        forbid_to_all(Operation::Cgroup)
    }
});

/// Judges an `fcntl`, or with `owner` all ones an ioctl.
///
/// A file's owner gets a signal of the caller's choosing when the file is ready. So the owner is
/// nobody, the caller itself, or a process of a container, whose numbers reach no further.
#[inline(always)]
pub fn may_control(file: Kernel, command: u32, owner: u32) -> i32 {
    const F_SETFL: u32 = 4;
    const O_ASYNC: u32 = 0o20000;
    const FIOASYNC: u32 = 0x5452;
    const F_SETOWN: u32 = 8;
    const F_SETOWN_EX: u32 = 15;
    const FIOSETOWN: u32 = 0x8901;
    const SIOCSPGRP: u32 = 0x8902;
    // SAFETY: takes no arguments.
    let is_self =
        || owner == 0 || u64::from(owner) == unsafe { helper::bpf_get_current_pid_tgid() } >> 32;
    let is_ioctl = owner == u32::MAX && matches!(command, FIOSETOWN | SIOCSPGRP);
    // This makes a terminal's foreground processes its owner, whoever they are.
    if (command == FIOASYNC || command == F_SETFL && owner & O_ASYNC != 0)
        && access::kind_of(file.get(Field::FileInode)) == access::CHARACTER_DEVICE
    {
        return forbid_to_all(Operation::Signal);
    }
    if !(is_ioctl || command == F_SETOWN_EX || command == F_SETOWN && !is_self()) {
        return 0;
    }
    let in_container =
        sys::current_task().get::<Kernel>(Field::TaskPid).get::<u32>(Field::PidLevel) != 0;
    if in_container { 0 } else { forbid_to_all(Operation::Signal) }
}

#[inline(always)]
fn steer(arguments: &Arguments) -> i32 {
    reach(arguments.pointer(0), Operation::Trace, false)
}

#[inline(always)]
fn reach(task: Kernel, operation: Operation, quietly: bool) -> i32 {
    match confined() {
        Some(session) if !owners::has_task(session, task) => {
            if quietly {
                EPERM
            } else {
                forbid(session, operation, task.get(Field::TaskGroupId))
            }
        }
        _ => 0,
    }
}
