//! The words that the generator, the model and the driver share.

use std::collections::BTreeMap;

/// Sessions in an episode, and targets of each kind.
pub const PAIR: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Tcp,
    Udp,
    File,
    Program,
}

/// One of the servers, files or programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target(pub Kind, pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    One(Target),
    /// The address block or the directory that holds the kind's targets.
    All(Kind),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rule {
    pub uses: Option<u64>,
    pub on_request: bool,
}

pub type Mandate = BTreeMap<Scope, Rule>;

#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub scope: Scope,
    pub uses: u64,
    pub bytes: Option<u64>,
    /// It ends at the next [`Operation::Expire`]. The others outlast the episode.
    pub is_brief: bool,
}

/// Sessions and passes are named by their numbers, which count from 0 in each episode.
#[derive(Clone, Debug)]
pub enum Operation {
    Issue { session: usize, terms: Terms },
    Present { session: usize, pass: usize },
    Act { session: usize, act: Act },
    RevokePass { pass: usize },
    RevokeSession { session: usize },
    RaiseEpoch { session: usize },
    Amend { session: usize, mandate: Mandate, reinstate: bool },
    Expire,
    Crash,
    Stop,
    Restart,
}

/// What a session's process does. It holds one connection, one datagram socket and one file.
#[derive(Clone, Debug)]
pub enum Act {
    Connect(Target),
    /// On the connection.
    Send(String),
    Datagram {
        to: Target,
        text: String,
        from_new_socket: bool,
    },
    Open(Target),
    /// One byte, at the end of the file.
    Write,
    Execute(Target),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    Done,
    /// By the kernel.
    Denied,
    /// By the daemon, with this reason code.
    Refused(String),
    /// A send that delivers nothing, though the call may succeed: its packet is dropped later.
    Dropped,
}

/// What a commit's receipt says: the kind of target, and the pass that paid unless a rule's did.
pub type Commit = (Kind, Option<usize>);

impl Scope {
    pub fn kind(self) -> Kind {
        let (Self::One(Target(kind, _)) | Self::All(kind)) = self;
        kind
    }

    /// The scopes that cover this one, narrowest first.
    pub fn and_wider(self) -> [Self; 2] {
        [self, Self::All(self.kind())]
    }
}

impl Operation {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Issue { .. } => "issue",
            Self::Present { .. } => "present",
            Self::Act { act: Act::Connect(_), .. } => "connect",
            Self::Act { act: Act::Send(_), .. } => "send",
            Self::Act { act: Act::Datagram { .. }, .. } => "datagram",
            Self::Act { act: Act::Open(_), .. } => "open",
            Self::Act { act: Act::Write, .. } => "write",
            Self::Act { act: Act::Execute(_), .. } => "execute",
            Self::RevokePass { .. } | Self::RevokeSession { .. } | Self::RaiseEpoch { .. } => {
                "revoke"
            }
            Self::Amend { .. } => "amend",
            Self::Expire => "expire",
            Self::Crash => "crash",
            Self::Stop => "stop",
            Self::Restart => "restart",
        }
    }
}
