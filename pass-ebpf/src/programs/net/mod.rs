//! The cgroup programs, which govern TCP and UDP.
//!
//! They run only for sockets made in a session's cgroup, so a socket without a tag is denied.

mod admit;
mod datagram;
mod dial;
mod lifecycle;
mod packet;
mod peer;
mod scan;
mod stream;

use aya_ebpf::{macros::cgroup_skb, programs::SkBuffContext};

use self::packet::Packet;
pub use self::{datagram::Flows, lifecycle::deny_kind, scan::Scan};
use super::{maps, sys};

/// Checks every packet that leaves against its socket's grant, and meters it.
#[cgroup_skb(egress)]
pub fn egress(context: SkBuffContext) -> i32 {
    let mut packet = Packet::EMPTY;
    if !packet.parse(&context) {
        return 0;
    }
    // A bare reset carries nothing, and tells the peer that the connection is over.
    if packet.is_bare_reset() {
        return 1;
    }
    let Some(socket) = packet::socket(&context) else { return 0 };
    let Some(tag) = maps::TAGS.get(socket.cast()) else {
        lifecycle::adopt(&context);
        return 0;
    };
    let allowed = match packet.protocol {
        sys::TCP => stream::send(&context, &packet, tag),
        _ => datagram::send(&context, &packet, tag),
    };
    sys::opaque(allowed.into()) as i32 & 1
}

/// Keeps outside clients from a session's listening sockets, unless a pass lets them in.
#[cgroup_skb(ingress)]
pub fn ingress(context: SkBuffContext) -> i32 {
    let Some(socket) = packet::socket(&context) else { return 1 };
    if !packet::is_listening(socket) {
        return 1;
    }
    let mut packet = Packet::EMPTY;
    if maps::TAGS.get(socket.cast()).is_none() {
        lifecycle::adopt(&context);
    }
    let Some(tag) = maps::TAGS.get(socket.cast()) else { return 0 };
    let allowed = packet.parse(&context) && stream::knock(&context, &packet, tag);
    sys::opaque(allowed.into()) as i32 & 1
}
