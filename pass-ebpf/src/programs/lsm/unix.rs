//! Unix sockets whose other end is outside the session.

use core::ops::ControlFlow::Continue;

use pass_common::abi::*;

use super::confined;
use crate::programs::{
    gate::{self, Intent, Search},
    maps, report,
    sys::{self, Kernel},
};

// Also runs for an outside client of a session's server, whose end of the connection gets no tag
// and so can send nothing.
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
    let unnamed = plain(server).at(Field::UnixAddress).read::<Kernel>().is_null();
    if tag.state == Tag::STREAM {
        return if unnamed { 0 } else { sys::EPERM };
    }
    admit(tag, server)
});

// The daemon asks what the kernel calls a file by passing its secret seed to `fcntl`: `stat` can
// report another device and inode than those that the hooks see.
hook!(file_fcntl, |arguments| {
    let Some(control) = maps::control() else { return 0 };
    if arguments.pointer(2).0 == control.seed.get()
        && let Some(scratch) = maps::SCRATCH.of_current_task()
    {
        let path = plain(arguments.pointer(0)).at(Field::FilePath);
        let identity = entry_identity(path.at(Field::PathDentry).read(), scratch);
        control.identity[0].set(identity[0]);
        control.identity[1].set(identity[1]);
    }
    0
});

#[inline(always)]
fn is_own(sock: Kernel, session: Handle) -> bool {
    maps::TAGS
        .get(sock.as_ptr())
        .is_some_and(|tag| tag.session == session && tag.state != Tag::STREAM)
}

/// The same address, as a number that the verifier no longer follows.
#[inline(always)]
fn plain(pointer: Kernel) -> Kernel {
    Kernel(core::ptr::from_ref(&pointer) as u64).read()
}

#[inline(never)]
fn admit(tag: &mut Tag, server: Kernel) -> i32 {
    const FAMILY_LEN: u32 = 2;
    let Some(scratch) = maps::SCRATCH.of_current_task() else { return sys::EPERM };
    let server = plain(server);
    let dentry: Kernel = server.at(Field::UnixPath).at(Field::PathDentry).read();
    let mut identity = if dentry.is_null() { [0; 2] } else { entry_identity(dentry, scratch) };

    let address: Kernel = server.at(Field::UnixAddress).read();
    let len = address.at(Field::UnixAddressLen).read::<u32>().saturating_sub(FAMILY_LEN);
    let name = address.at(Field::UnixAddressName).plus(FAMILY_LEN.into());
    let len = sys::opaque(len.into()) as usize % 128;
    let name_hash = read_and_hash(name, len, scratch);
    if dentry.is_null() {
        identity[1] = name_hash;
    }
    let scope = Scope::object(tag.session, ScopeKind::Unix, identity);
    if gate::live(tag.session, tag.grant).is_some_and(|grant| grant.has_scope(&scope)) {
        return 0;
    }

    let mut search = Search::new(tag.session, Operation::UnixConnect);
    sys::identify_current(&mut search.event.process);
    search.scope = scope;
    let text = &scratch[..sys::opaque(len as u64) as usize % 128];
    if search.run(Intent::Spend, text, |search| core::mem::replace(&mut search.cursor[0], 1) == 0) {
        tag.grant = search.event.grant;
        return 0;
    }
    report::deny(&mut search.event, text, name_hash);
    sys::EPERM
}

/// A directory and a name in it, which stay the same when a server makes its socket anew.
#[inline(always)]
fn entry_identity(dentry: Kernel, scratch: &mut [u8; 256]) -> [u64; 2] {
    let parent: Kernel = dentry.at(Field::DentryParent).read();
    let directory: Kernel = parent.at(Field::DentryInode).read();
    let device: u32 =
        directory.at(Field::InodeSuper).read::<Kernel>().at(Field::SuperDevice).read();
    let number: u64 = directory.at(Field::InodeNumber).read();
    let name = dentry.at(Field::DentryName);
    let len = name.at(Field::NameLen).read::<u32>() as usize;
    let name_hash = read_and_hash(name.at(Field::NameText).read(), len, scratch);
    [
        maps::control().map_or(0, |control| control.mix(control.mix(0, device.into()), number)),
        name_hash,
    ]
}

#[inline(never)]
fn read_and_hash(text: Kernel, len: usize, scratch: &mut [u8; 256]) -> u64 {
    let (mut hash, len) = (NAME_HASH_START, sys::opaque(len as u64) as usize % 256);
    if len != 0 {
        text.read_into(&mut scratch[..len]);
        let scratch = &*scratch;
        sys::repeat(len as u32, &mut hash, move |hash, index| {
            *hash = hash_name_byte(*hash, scratch[index as usize % 256]);
            Continue(())
        });
    }
    hash
}
