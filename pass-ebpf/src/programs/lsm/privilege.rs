//! Powers that even root does not have in a session.

use pass_common::abi::{Field, KEPT_CAPABILITIES, Operation};

use super::{confined, forbid, forbid_to_all, is_on_behalf};
use crate::programs::sys::EPERM;

// Modules, reboot, the clock, devices, the network's settings and much else ask here first. In a
// user namespace of its own, a session has these powers over nothing but its own namespaces.
hook!(capable, |arguments| {
    /// DAC_READ_SEARCH, LINUX_IMMUTABLE, SYS_ADMIN, SYS_RESOURCE and MKNOD.
    const NEEDED_BY_OVERLAYFS: u64 = 1 << 2 | 1 << 9 | 1 << 21 | 1 << 24 | 1 << 27;
    /// DAC_READ_SEARCH and SYS_RESOURCE, which the kernel tries in passing and does without.
    const TRIED_IN_PASSING: u64 = 1 << 2 | 1 << 24;
    const NOAUDIT: u32 = 1 << 1;
    let capability = arguments.number(2);
    let is_in = |set: u64| set >> (capability & 63) & 1 != 0;
    let Some(session) = (!is_in(KEPT_CAPABILITIES)).then(confined).flatten() else { return 0 };
    if arguments.pointer(1).get::<u32>(Field::UserNamespaceLevel) != 0
        || is_in(NEEDED_BY_OVERLAYFS) && is_on_behalf()
    {
        0
    } else if arguments.number(3) & NOAUDIT != 0 || is_in(TRIED_IN_PASSING) {
        EPERM
    } else {
        forbid(session, Operation::Capability, capability)
    }
});

hook!(bpf, |_| forbid_to_all(Operation::Bpf));

// A ring that runs requests under other credentials would pass for overlayfs at work.
hook!(uring_override_creds, |_| forbid_to_all(Operation::Trace));
