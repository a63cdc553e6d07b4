//! What the kernel programs tell the daemon.

use bytemuck::{Contiguous, Pod, Zeroable};

use super::{Endpoint, Handle, SESSION_SLOTS};

/// A commit or a denial. In a ring, `text_len` bytes of text follow it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Event {
    pub time_boot_ns: u64,
    pub session: Handle,
    pub grant: Handle,
    pub nonce: u64,
    /// A grant that gets its use back, because the server name showed that another one applies.
    pub released: Handle,
    /// Where the connection or datagram goes. Other operations keep their arguments here.
    pub to: Endpoint,
    pub process: Process,
    /// The [`Name`](super::Name) that was dialled, or 0.
    pub name: u32,
    pub text_len: u16,
    /// An [`Operation`].
    pub operation: u8,
    /// An [`Outcome`].
    pub outcome: u8,
    /// Non-zero if the connection must show the name in a ClientHello.
    pub needs_tls: u8,
    /// One more than the index of the session's counter for repeats of this denial, or 0.
    pub repeat: u8,
    /// Non-zero if the path is a protected one.
    pub is_protected: u8,
    pub padding: [u8; 5],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Process {
    pub pid: u64,
    pub name: [u8; 16],
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Contiguous)]
pub enum Operation {
    Connect,
    Send,
    Accept,
    UnixConnect,
    /// Creating a socket; the address holds family and type, the port its protocol.
    Socket,
    /// Using a socket that was made outside the session.
    ForeignSocket,
    /// Using a capability, whose number is in the port.
    Capability,
    Multicast,
    Signal,
    /// Tracing, reading or steering a process outside the session.
    Trace,
    Ipc,
    Mount,
    Bpf,
    Keyring,
    Terminal,
    Cgroup,
    // The rest are on files. The address holds the device and the mount's id, or 0, and the text
    // is the path from the root of the file system. Of two paths, the port says which was refused.
    Read,
    Exec,
    Open,
    Write,
    Truncate,
    Change,
    Create,
    Remove,
    Rename,
    Link,
}

/// Of two refusals, the later one is the more telling. A pass would lift those up to `BytesSpent`.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Contiguous)]
pub enum Outcome {
    Committed,
    NoPass,
    /// Only a pass that names the path would do.
    Protected,
    Ended,
    UsesSpent,
    BytesSpent,
    /// A pass covers the name, but the daemon has no address for it.
    Unresolved,
    /// The text is the server name that the hello carried.
    OtherName,
    NoName,
    NotTls,
    MalformedHello,
    /// The sender could still change the bytes that were scanned.
    SharedPages,
    /// The program's arguments are not those of any pass.
    OtherArguments,
    /// Something protected lies below the path.
    Pinned,
    /// A pass is bound to the file's hash.
    Sealed,
    TooDeep,
    /// No pass can allow this.
    Forbidden,
    NoRoom,
}

/// The two rings whose records go into the log.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ring {
    Receipts,
    Denials,
}

impl Ring {
    pub const ALL: [Self; 2] = [Self::Receipts, Self::Denials];

    #[inline(always)]
    pub const fn size(self) -> usize {
        match self {
            Self::Receipts => 32 << 20,
            Self::Denials => 8 << 20,
        }
    }

    /// Room that is one session's alone. Together they take under half of the ring.
    #[inline(always)]
    pub const fn reserved(self) -> usize {
        self.size() / 8 * 3 / SESSION_SLOTS
    }

    /// A session may go past its reserve while the ring holds less than this.
    #[inline(always)]
    pub const fn shared(self) -> usize {
        self.size() / 16 * 9
    }

    /// The most that one session may have waiting, unless less is configured.
    #[inline(always)]
    pub const fn session_limit(self) -> usize {
        match self {
            Self::Receipts => self.size() / 8 * 3,
            Self::Denials => self.size() / 8,
        }
    }

    /// What a record of `len` bytes takes, with the ring's header and alignment.
    #[inline(always)]
    pub const fn footprint(len: usize) -> usize {
        (len + 15) & !7
    }
}

/// A request for help that needs no record in the log.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Contiguous)]
pub enum Alert {
    /// A socket's packets are being dropped: destroy it, so that its client gets an error.
    DeadSocket,
    /// A lookup came from a network namespace that has no resolver yet.
    NewNamespace,
    /// The session is outrunning the log.
    Crowded,
}

impl Alert {
    pub const KINDS: usize = 3;
    /// Room for every alert of every session at once.
    pub const RING_SIZE: usize = 128 << 10;
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct AlertEvent {
    pub session: Handle,
    pub alert: u64,
}

const _: () = assert!(size_of::<Event>() == 104);
