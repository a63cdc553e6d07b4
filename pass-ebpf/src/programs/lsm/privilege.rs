//! Powers that even root does not have in a session.

use pass_common::abi::{Field, Operation};

use super::{confined, forbid};
use crate::programs::sys::EPERM;

const CAP_NET_ADMIN: u32 = 12;
const CAP_NET_RAW: u32 = 13;
/// The caller only wants to know, and carries on either way.
const CAP_OPT_NOAUDIT: u32 = 1 << 1;

// Netlink, ioctl and socket options all ask for these before they change the node's network.
// In a user namespace of its own, a session holds them over nothing but its own namespaces.
hook!(capable, |arguments| {
    let capability = arguments.number(2);
    if capability != CAP_NET_ADMIN && capability != CAP_NET_RAW {
        return 0;
    }
    let Some(session) = confined() else { return 0 };
    if arguments.pointer(1).get::<u32>(Field::UserNamespaceLevel) != 0 {
        0
    } else if arguments.number(3) & CAP_OPT_NOAUDIT != 0 {
        EPERM
    } else {
        forbid(session, Operation::Capability, capability)
    }
});
