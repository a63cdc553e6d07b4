//! Who on this node would get a packet.

use core::ffi::c_void;

use aya_ebpf::{bindings::BPF_F_CURRENT_NETNS, helpers::generated as helper};
use pass_common::abi::{Endpoint, Handle, Tag};

use crate::programs::{maps, sys};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    Nobody,
    /// A socket of the same session. What stays inside a session needs no pass.
    Own,
    /// The daemon's resolver for this session.
    Resolver,
    /// Anyone else, on this node or beyond it.
    Outside,
}

/// Finds the socket that a packet on loopback would reach. Any other address is outside.
#[inline(never)]
pub fn find(
    context: *mut c_void,
    protocol: u32,
    from: &Endpoint,
    to: &Endpoint,
    session: Handle,
) -> Peer {
    if to.address.is_loopback() {
        find_local(context, protocol, from, to, session)
    } else {
        Peer::Outside
    }
}

/// Finds the socket that a packet would reach if `to` were an address of this node.
#[inline(always)]
pub fn find_local(
    context: *mut c_void,
    protocol: u32,
    from: &Endpoint,
    to: &Endpoint,
    session: Handle,
) -> Peer {
    let ports = ((from.port as u32) << 16 | to.port as u32).to_be();
    let ([from_upper, from_lower], [to_upper, to_lower]) = (from.address.0, to.address.0);
    let mut tuple = [0_u64; 5];
    let len = if to.address.is_v4() {
        tuple[0] = (from_lower << 32 | to_lower & 0xffff_ffff).to_be();
        tuple[1] = ports.into();
        12
    } else {
        tuple = [
            from_upper.to_be(),
            from_lower.to_be(),
            to_upper.to_be(),
            to_lower.to_be(),
            ports.into(),
        ];
        36
    };
    let (tuple, here) = (tuple.as_mut_ptr().cast(), BPF_F_CURRENT_NETNS as i64 as u64);
    // SAFETY: the tuple is at least `len` bytes long, and the socket is released below.
    let socket = unsafe {
        match protocol {
            sys::TCP => helper::bpf_sk_lookup_tcp(context, tuple, len, here, 0),
            _ => helper::bpf_sk_lookup_udp(context, tuple, len, here, 0),
        }
    };
    if socket.is_null() {
        return Peer::Nobody;
    }
    let peer = match maps::TAGS.get(socket.cast()) {
        Some(tag) if tag.session != session || tag.state == Tag::STREAM => Peer::Outside,
        Some(tag) if tag.state == Tag::RESOLVER => Peer::Resolver,
        Some(_) => Peer::Own,
        None => Peer::Outside,
    };
    // SAFETY: the lookup took this reference.
    unsafe { helper::bpf_sk_release(socket.cast()) };
    peer
}
