//! The LSM programs. They run for every process on the node, so each leaves early if it can.

/// Declares a program for the hook of the same name. The body gives 0 or an `errno` of ours.
macro_rules! hook {
    ($name:ident, $body:expr) => {
        #[aya_ebpf::macros::lsm]
        pub fn $name(context: aya_ebpf::programs::LsmContext) -> i32 {
            if !$crate::programs::lsm::is_in_charge() {
                return 0;
            }
            let body: fn(&$crate::programs::lsm::Arguments) -> i32 = $body;
            $crate::programs::lsm::verdict(body(&$crate::programs::lsm::Arguments(context)))
        }
    };
}

mod owners;
mod runtime;
mod trail;

mod access;
mod exec;
mod files;
mod ipc;
mod mounts;
mod privilege;
mod processes;
mod socket;
mod unix;

use aya_ebpf::{EbpfContext as _, programs::LsmContext};
use pass_common::abi::*;

pub use self::{exec::PendingExec, trail::Trail};
use super::{
    maps, report,
    sys::{self, Kernel},
};

pub struct Arguments(LsmContext);

impl Arguments {
    #[inline(always)]
    fn pointer(&self, index: usize) -> Kernel {
        // SAFETY: the verifier checks the index. It refuses the access unless that is a constant,
        // which the volatile load keeps it.
        unsafe { self.0.as_ptr().cast::<Kernel>().add(index).read_volatile() }
    }

    #[inline(always)]
    fn number(&self, index: usize) -> u32 {
        self.pointer(index).0 as u32
    }
}

/// Around an upgrade two builds are attached, and only one may spend.
#[inline(always)]
fn is_in_charge() -> bool {
    maps::control().is_none_or(|control| control.build.get() == sys::build())
}

/// Newer kernels want proof that the result is 0 or a negative `errno`.
#[inline(always)]
fn verdict(errno: i32) -> i32 {
    if errno == 0 { 0 } else { sys::opaque(-errno as u64) as i32 | !0xff }
}

/// The session of the running task, unless it has none, only its network is enforced, or the
/// task is a container's runtime.
#[inline(always)]
fn confined() -> Option<Handle> {
    let handle = maps::current_session();
    if handle == Handle::NONE {
        return None;
    }
    // A slot that is just being filled or cleared confines, too.
    let is_left_alone = |session: &Session| {
        session.network_only.get() != 0 || session.is_container.get() != 0 && runtime::is_current()
    };
    (!maps::session(handle).is_some_and(is_left_alone)).then_some(handle)
}

/// Reports something that no pass can allow, and returns `EPERM`.
#[inline(never)]
fn forbid(session: Handle, operation: Operation, argument: u32) -> i32 {
    let mut event = report::event(session, operation);
    (event.to.port, event.outcome) = (argument.into(), Outcome::Forbidden as u8);
    sys::identify_current(&mut event.process);
    report::deny_plain(&mut event);
    sys::EPERM
}

/// Refuses an operation to every session.
#[inline(always)]
fn forbid_to_all(operation: Operation) -> i32 {
    confined().map_or(0, |session| forbid(session, operation, 0))
}

/// Whether the kernel is acting under borrowed credentials, as overlayfs does on its layers after
/// the hooks have judged the same operation on the overlay.
#[inline(always)]
fn is_on_behalf() -> bool {
    // An io_uring worker borrows the credentials that its submitter once had.
    const IO_WORKER: u32 = 0x10;
    let task = sys::current_task();
    task.get::<u64>(Field::TaskCred) != task.get::<u64>(Field::TaskRealCred)
        && task.get::<u32>(Field::TaskFlags) & IO_WORKER == 0
}
