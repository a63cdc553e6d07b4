//! The layout of everything that the kernel programs and the daemon share.
//!
//! Pinned maps outlive the daemon, and new programs take them over if [`LAYOUT`] is the same.

mod event;
mod fields;
mod files;
mod forbidden;
mod net;

use bytemuck::{Pod, Zeroable};

pub use self::{event::*, fields::*, files::*, forbidden::*, net::*};
pub use crate::word::Word;

/// Raise this whenever the meaning of anything in a map changes.
pub const LAYOUT: u64 = 3;
/// Session slots. The last one belongs to the start-up self-test.
pub const SESSION_SLOTS: usize = 1024;
/// Grant slots.
pub const GRANT_SLOTS: usize = 1 << 17;

/// What root keeps in a session: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP,
/// NET_BIND_SERVICE, IPC_LOCK, SYS_CHROOT and SYS_PTRACE. Passes and hooks confine each of them.
pub const KEPT_CAPABILITIES: u64 = 0b1100_0100_0101_1111_1011;

/// Names a session or a grant: its slot, and a serial number that tells the slot's tenants apart.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
#[cfg_attr(feature = "std", derive(serde::Serialize, serde::Deserialize))]
pub struct Handle(pub u64);

impl Handle {
    pub const NONE: Self = Self(0);
    const SLOT_BITS: u32 = 20;

    /// `serial` starts at 1, so that no handle equals [`Handle::NONE`].
    pub const fn new(serial: u64, slot: u32) -> Self {
        Self(serial << Self::SLOT_BITS | slot as u64)
    }

    #[inline(always)]
    pub const fn slot(self) -> u32 {
        (self.0 & ((1 << Self::SLOT_BITS) - 1)) as u32
    }

    pub const fn serial(self) -> u64 {
        self.0 >> Self::SLOT_BITS
    }
}

/// Node-wide settings and counters: the one entry of the `CONTROL` map.
#[repr(C)]
#[derive(Default)]
pub struct Control {
    /// Random, and written last: zero means that loading did not finish.
    pub instance: Word,
    /// A digest of the programs in charge. The LSM programs of any other build stand aside.
    pub build: Word,
    pub layout: Word,
    /// The levels below the root at which sessions' cgroups sit, one a byte, lowest byte first.
    pub levels: Word,
    /// Keys [`Control::mix`], so that an agent cannot aim for a collision.
    pub seed: Word,
    /// The first IPv4 stand-in address.
    pub stand_in_base: Word,
    pub stand_in_count: Word,
    pub malformed_hellos: Word,
    /// The most bytes of receipts that one session may have waiting.
    pub receipt_room: Word,
    pub identity: Identity,
}

impl Control {
    /// Folds `value` into a keyed hash.
    #[inline(always)]
    pub fn mix(&self, hash: u64, value: u64) -> u64 {
        let seed = self.seed.get();
        let first = (hash ^ value ^ seed).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let second = (first ^ first >> 32).wrapping_mul(seed | 1);
        second ^ second >> 29
    }
}

/// A session as the kernel holds it.
#[repr(C)]
#[derive(Default)]
pub struct Session {
    pub handle: Word,
    /// Grants of any other generation are dead, so one write ends them all.
    pub generation: Word,
    /// In a fleet, all grants but base ones pause at this moment unless the node hears from etcd
    /// again. Zero on a lone node.
    pub contact_until_boot_ns: Word,
    pub cgroup_id: Word,
    pub cgroup_level: Word,
    /// Non-zero if the LSM programs leave this session alone.
    pub network_only: Word,
    /// Non-zero if another process makes its `connect` calls, so that receipts name a socket's maker.
    pub is_brokered: Word,
    /// Non-zero if a container's runtime has work to do in the cgroup.
    pub is_container: Word,
    /// Non-zero while it has used up its share of the log.
    pub is_over_quota: Word,
    /// Non-zero once some of its connections go to the gateway.
    pub inspects: Word,
    /// Bit `n` is set once the session has held a grant for a block with an `n`-bit prefix.
    pub prefixes: [Word; 2],
    /// Bytes in each [`Ring`] that the log does not hold yet.
    pub pending: [Word; 2],
    /// Denials that found no room in their ring.
    pub lost: Word,
    /// Non-zero while an [`Alert`] of that kind waits for the daemon.
    pub alerted: [Word; Alert::KINDS],
    /// Until when a lookup may wait for the daemon to enter a new network namespace.
    pub wait_until_boot_ns: Word,
    /// For denials still in the ring: a hash above [`REPEAT_BITS`] bits that count repeats.
    pub repeats: [Word; 16],
    /// Non-zero once it has mapped a file for writing.
    pub has_mapped: Word,
    /// Non-zero once it has made a user namespace, in which it can give a file any path.
    pub has_mounted: Word,
    /// Its shared-memory files and checkouts in the `OWNERS` map.
    pub owned: Word,
    /// Hashes of opens that have paid their use as a creation. The file may turn out to exist.
    pub paid_opens: [Word; 8],
    /// The grants behind files that were lately written: each with itself XOR the file's hash.
    pub open_files: [[Word; 2]; 16],
    /// The keys of files that have a [`Mark`].
    pub marked: Filter,
    /// Those of them that matter to reading.
    pub marked_for_reads: Filter,
}

impl Session {
    /// Forgets the slot's last tenant.
    pub fn clear(&self) {
        let lists = [
            &self.prefixes[..],
            &self.pending,
            &self.alerted,
            &self.repeats,
            &self.paid_opens,
            self.open_files.as_flattened(),
            &self.marked.0,
            &self.marked_for_reads.0,
        ];
        let words = [
            &self.handle,
            &self.inspects,
            &self.is_over_quota,
            &self.lost,
            &self.has_mapped,
            &self.has_mounted,
            &self.owned,
            &self.wait_until_boot_ns,
        ];
        words.into_iter().chain(lists.into_iter().flatten()).for_each(|word| word.set(0));
    }
}

pub const REPEAT_BITS: u32 = 24;

/// An admitted pass as the kernel holds it.
#[repr(C)]
#[derive(Default)]
pub struct Grant {
    /// Written last when the slot is filled.
    pub handle: Word,
    /// Its session's, or [`Grant::BASE`].
    pub generation: Word,
    /// Zero once revoked. Renewal only ever moves a non-zero deadline.
    pub deadline_boot_ns: Word,
    /// The start of the digest of the current pass's nonce.
    pub nonce: Word,
    /// Signed, and only ever added to: a lost race takes it below zero.
    pub uses: Word,
    pub bytes: Word,
    /// The next older grant with the same scope.
    pub next: Word,
    /// Non-zero if a connection must open with a ClientHello.
    pub needs_tls: Word,
    pub scope: [Word; 4],
}

impl Grant {
    /// The generation of a base pass, which lasts through all of its session's.
    pub const BASE: u64 = 0;
}

/// What a grant is for: the key under which the kernel finds it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Scope {
    pub session: Handle,
    /// A [`ScopeKind`], a prefix length and a port.
    pub class: u64,
    pub id: [u64; 2],
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScopeKind {
    Tcp = 1,
    Udp,
    Listen,
    Unix,
    Read,
    Write,
    /// A file's content, and not its name or metadata.
    Stream,
    Devices,
    Exec,
    /// Whatever no other grant allows, in a session that only observes.
    Observed,
    /// Allows nothing: TCP to this destination goes to the gateway.
    Inspected,
    /// The daemon spends these, and the kernel never looks for them.
    Daemon,
}

impl Scope {
    /// Stands where an address has its prefix length.
    const BY_NAME: u8 = 255;

    #[inline(always)]
    const fn new(session: Handle, kind: ScopeKind, prefix: u8, port: u16, id: [u64; 2]) -> Self {
        Self { session, class: (kind as u64) << 24 | (prefix as u64) << 16 | port as u64, id }
    }

    /// The block around `address` with a prefix of that many bits, out of 128.
    #[inline(always)]
    pub fn block(session: Handle, kind: ScopeKind, to: Endpoint, prefix: u8) -> Self {
        Self::new(session, kind, prefix, to.port as u16, to.address.masked(prefix).0)
    }

    /// A host name or a wildcard, by the digest of its text.
    #[inline(always)]
    pub const fn pattern(session: Handle, kind: ScopeKind, pattern: u64, port: u16) -> Self {
        Self::new(session, kind, Self::BY_NAME, port, [pattern, 0])
    }

    /// Port 0 stands for any port.
    #[inline(always)]
    pub const fn listen(session: Handle, port: u16) -> Self {
        Self::new(session, ScopeKind::Listen, 0, port, [0; 2])
    }

    /// A file by its key, or an abstract Unix socket by its name's hash. For a program,
    /// `bound_to` is the hash of its version and arguments where the pass binds them, else 0.
    #[inline(always)]
    pub const fn object(session: Handle, kind: ScopeKind, key: u64, bound_to: u64) -> Self {
        Self::new(session, kind, 0, 0, [key, bound_to])
    }

    #[inline(always)]
    pub const fn observed(session: Handle) -> Self {
        Self::object(session, ScopeKind::Observed, 0, 0)
    }

    #[inline(always)]
    pub const fn is(&self, kind: ScopeKind) -> bool {
        self.class >> 24 == kind as u64
    }

    /// The prefix length, if this is a block of more than one address.
    pub fn block_prefix(&self) -> Option<u8> {
        let (kind, prefix) = ((self.class >> 24) as u8, (self.class >> 16) as u8);
        (kind <= ScopeKind::Udp as u8 && prefix < 128).then_some(prefix)
    }
}

const _: () = {
    assert!(size_of::<Control>() == 128);
    assert!(size_of::<Session>() == 2672);
    assert!(size_of::<Grant>() == 96);
    assert!(size_of::<Scope>() == 32);
};
