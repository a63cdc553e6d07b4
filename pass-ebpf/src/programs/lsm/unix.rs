//! Unix sockets whose other end is outside the session.

use aya_ebpf::helpers::generated as helper;
use pass_common::abi::*;

use super::{
    confined,
    trail::{Place, Trail},
};
use crate::programs::{
    gate::{self, Intent},
    maps,
    sys::{self, Kernel},
};

// If the client is outside and the server inside, the server's end gets no tag, so it sends nothing.
hook!(unix_stream_connect, |arguments| {
    let Some(session) = confined() else { return 0 };
    let (client, server, accepted) =
        (arguments.pointer(0), arguments.pointer(1), arguments.pointer(2));
    if is_own(server, session) {
        let Some(tag) = maps::TAGS.get_or_create(accepted.as_ptr()) else { return sys::EPERM };
        tag.session = session;
        return 0;
    }
    let Some(tag) = maps::TAGS.get(client.as_ptr()) else { return sys::EPERM };
    let errno = admit(tag, server);
    if errno == 0 {
        tag.state = Tag::GRANTED;
    }
    errno
});

// Runs for each datagram, so a socket pays only when its destination changes.
hook!(unix_may_send, |arguments| {
    let Some(session) = confined() else { return 0 };
    let client: Kernel = arguments.pointer(0).get(Field::SocketSk);
    let server: Kernel = arguments.pointer(1).get(Field::SocketSk);
    if client.is_null() || server.is_null() {
        return sys::EPERM;
    }
    if is_own(server, session) {
        return 0;
    }
    let Some(tag) = maps::TAGS.get(client.as_ptr()) else { return sys::EPERM };
    // A standard stream reaches its peer, which has no name, and nothing else.
    let unnamed = server.untyped().follow(Field::UnixAddress).is_null();
    if tag.state == Tag::STREAM {
        return if unnamed { 0 } else { sys::EPERM };
    }
    admit(tag, server)
});

#[inline(always)]
fn is_own(sock: Kernel, session: Handle) -> bool {
    maps::TAGS
        .get(sock.as_ptr())
        .is_some_and(|tag| tag.session == session && tag.state != Tag::STREAM)
}

#[inline(never)]
fn admit(tag: &mut Tag, server: Kernel) -> i32 {
    // SAFETY: the verifier checks that this is a socket.
    let server = Kernel(unsafe { helper::bpf_skc_to_unix_sock(server.as_ptr()) } as u64);
    if server.is_null() {
        return sys::EPERM;
    }
    let Some(trail) = Trail::claim(tag.session) else { return sys::EPERM };
    let path = server.at(Field::UnixPath);
    let dentry: Kernel = path.get(Field::PathDentry);
    if dentry.is_null() {
        const FAMILY_LEN: u32 = 2;
        let address = server.untyped().follow(Field::UnixAddress);
        let len = address.at(Field::UnixAddressLen).read::<u32>().saturating_sub(FAMILY_LEN);
        trail.name_alone(address.at(Field::UnixAddressName).plus(FAMILY_LEN.into()), len);
    } else {
        trail.trace(Place { dentry, mount: path.get(Field::PathMount) });
    }
    let errno = admit_unix(tag, trail);
    trail.release();
    if errno == 0 { 0 } else { sys::EPERM }
}

verified_once! {
    fn admit_unix(tag: Tag, trail: Trail;) { spend(tag, trail) as u64 }
}

#[inline(always)]
fn spend(tag: &mut Tag, trail: &Trail) -> i32 {
    let scope = Scope::object(tag.session, ScopeKind::Unix, trail.entry, 0);
    if gate::live(tag.session, tag.grant).is_some_and(|grant| grant.has_scope(&scope)) {
        return 0;
    }
    let search = trail.search(Operation::UnixConnect);
    if trail.flags & Mark::FOR_GOOD != 0 {
        search.event.outcome = Outcome::Forbidden as u8;
    } else if search.run(Intent::Spend, trail.text(), move |search| {
        search.scope = Scope::object(search.event.session, ScopeKind::Unix, trail.entry, 0);
        core::mem::replace(&mut search.cursor[0], 1) == 0
    }) {
        tag.grant = search.event.grant;
        return 0;
    }
    trail.deny();
    sys::EPERM
}
