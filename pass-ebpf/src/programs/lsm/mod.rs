//! The LSM programs. They run for every process on the node, so each leaves early if it can.

/// Declares a program for the hook of the same name. The body gives 0 or an `errno` of ours.
macro_rules! hook {
    ($name:ident, $body:expr) => {
        #[aya_ebpf::macros::lsm]
        pub fn $name(context: aya_ebpf::programs::LsmContext) -> i32 {
            let body: fn(&$crate::programs::lsm::Arguments) -> i32 = $body;
            $crate::programs::lsm::verdict(body(&$crate::programs::lsm::Arguments(context)))
        }
    };
}

mod privilege;
mod socket;
mod unix;

use aya_ebpf::programs::LsmContext;
use pass_common::abi::*;

use super::{
    maps, report,
    sys::{self, Kernel},
};

pub struct Arguments(LsmContext);

impl Arguments {
    #[inline(always)]
    fn pointer(&self, index: usize) -> Kernel {
        Kernel(self.0.arg(index))
    }

    #[inline(always)]
    fn number(&self, index: usize) -> u32 {
        self.0.arg::<u64>(index) as u32
    }
}

/// Newer kernels want proof that the result is 0 or a negative `errno`.
#[inline(always)]
fn verdict(errno: i32) -> i32 {
    if errno == 0 { 0 } else { sys::opaque(-errno as u64) as i32 | !0xff }
}

/// The session of the running task, unless it has none or only its network is enforced.
#[inline(always)]
fn confined() -> Option<Handle> {
    let handle = maps::current_session();
    if handle == Handle::NONE {
        return None;
    }
    // A slot that is just being filled or cleared confines, too.
    maps::session(handle).is_none_or(|session| session.network_only.get() == 0).then_some(handle)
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
