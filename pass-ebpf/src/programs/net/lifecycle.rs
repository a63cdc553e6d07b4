//! Making and closing a socket.

use aya_ebpf::{
    helpers::generated as helper,
    macros::cgroup_sock,
    programs::{SkBuffContext, SockContext},
};
use pass_common::abi::*;

use super::{admit, packet};
use crate::programs::{maps, report, sys};

const SOCK_STREAM: u32 = 1;
const SOCK_DGRAM: u32 = 2;

/// Tags a TCP or UDP socket with its session. Other protocols would get round the `connect` and
/// `sendmsg` programs, so they fail as if the kernel lacked them, which lets clients fall back.
#[cgroup_sock(sock_create)]
pub fn sock_create(context: SockContext) -> i32 {
    // SAFETY: the context is the kernel's.
    let (family, kind, protocol) =
        unsafe { ((*context.sock).family, (*context.sock).type_, (*context.sock).protocol) };
    let session = maps::current_session();
    if session == Handle::NONE {
        return sys::refuse(sys::EPERM);
    }
    if (kind, protocol) != (SOCK_STREAM, sys::TCP) && (kind, protocol) != (SOCK_DGRAM, sys::UDP) {
        deny_kind(session, family, kind, protocol);
        return sys::refuse(sys::EPROTONOSUPPORT);
    }
    let Some(tag) = maps::TAGS.get_or_create(context.sock.cast()) else {
        aya_log_ebpf::warn!(&context, "no kernel memory for a socket's tag, so it was refused");
        return sys::refuse(sys::EPERM);
    };
    tag.session = session;
    sys::identify_current(&mut tag.process);
    1
}

/// Takes in a socket from before the session. A listener is then like any other. Nothing has judged
/// where the rest lead, so they are destroyed.
#[inline(never)]
pub fn adopt(context: &SkBuffContext) {
    let Some(socket) = packet::socket(context) else { return };
    // SAFETY: the verifier checks that this is a socket.
    let ancestor = |level| unsafe { helper::bpf_sk_ancestor_cgroup_id(socket.cast(), level) };
    let Some(session) = maps::session(maps::session_above(ancestor)) else { return };
    let Some(tag) = maps::TAGS.get_or_create(socket.cast()) else { return };
    tag.session = Handle(session.handle.get());
    if !packet::is_listening(socket) {
        tag.state = Tag::DEAD;
        report::alert(session, Alert::DeadSocket);
    }
}

/// A socket that closes without ever having had an answer counts against its address.
#[cgroup_sock(sock_release)]
pub fn sock_release(context: SockContext) -> i32 {
    if let Some(tag) = maps::TAGS.get(context.sock.cast()) {
        give_up_address(tag);
    }
    1
}

/// Sends the name's next connection to its next address, if this one has not answered.
#[inline(always)]
pub fn give_up_address(tag: &mut Tag) {
    let next = u32::from(core::mem::take(&mut tag.unanswered));
    if next != 0
        && let Some(route) = admit::route(tag.session, tag.name, tag.asked.address)
        && route.preferred == next - 1
    {
        route.preferred = if next < route.address_count { next } else { 0 };
    }
}

#[inline(never)]
pub fn deny_kind(session: Handle, family: u32, kind: u32, protocol: u32) {
    let mut event = report::event(session, Operation::Socket);
    event.to = Endpoint { address: Address([family.into(), kind.into()]), port: protocol.into() };
    event.outcome = Outcome::Forbidden as u8;
    sys::identify_current(&mut event.process);
    report::deny_plain(&mut event);
}
