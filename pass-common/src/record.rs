//! The records of the log. `docs/formats.md` specifies them.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    abi::Handle,
    action::Action,
    canonical::Digest,
    pass::{Binding, SignedPass},
    reason::Reason,
};

/// Text that many records repeat.
pub type Text = Arc<str>;

macro_rules! records {
    ($($(#[$doc:meta])* $kind:literal $name:ident($body:ty),)*) => {
        #[derive(Clone, Debug, Serialize)]
        #[serde(untagged)]
        #[expect(clippy::large_enum_variant, reason = "most records are receipts, which a box would slow")]
        pub enum Record { $($(#[$doc])* $name($body)),* }

        impl Record {
            pub fn kind(&self) -> &'static str {
                match self { $(Self::$name(_) => $kind),* }
            }

            /// Reads a line of the given kind, or gives `None` for a kind that is no record.
            pub fn parse(kind: &str, line: &str) -> Option<serde_json::Result<Self>> {
                match kind {
                    $($kind => Some(serde_json::from_str(line).map(Self::$name)),)*
                    _ => None,
                }
            }
        }
    };
}

records! {
    "start" Start(Start),
    "session" Session(Box<SessionChange>),
    "pass" Pass(Box<Admission>),
    "revocation" Revocation(Revocation),
    "lease" Lease(Settlement),
    "receipt" Receipt(Receipt),
    "gap" Gap(Gap),
}

/// What the kernel enforces for a session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    Full,
    NetworkOnly,
}

/// The daemon has started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    pub version: String,
    pub mode: Mode,
    /// Names the loaded programs. When it changes, no earlier session or grant exists any more.
    pub instance: String,
    /// A moment on the boot clock by which every pass admitted so far has expired.
    pub horizon_boot_ns: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionChange {
    pub session: Text,
    pub handle: Handle,
    pub change: Change,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Opened(Box<Opening>),
    /// It takes no more passes, and its processes stay denied.
    Closed,
    /// Its cgroup is gone, or belongs to a new session.
    Ended,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Opening {
    pub name: String,
    pub mode: Mode,
    pub cgroup: Cgroup,
    pub binding: Binding,
    pub predicates: BTreeMap<String, serde_json::Value>,
    /// The `run` command that the session belongs to, if the daemon made the cgroup for one.
    pub runner: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cgroup {
    pub path: std::path::PathBuf,
    pub id: u64,
    /// Levels below the root of the hierarchy.
    pub level: u32,
}

/// A pass was admitted: its nonce is spent and its whole budget is debited.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Admission {
    pub session: Text,
    pub grant: Handle,
    pub pass: PassRef,
    pub nonce_key: Digest,
    /// When the pass itself expires, on the boot clock. The grant's deadline may be sooner.
    pub expires_boot_ns: u64,
    pub deadline_boot_ns: u64,
    /// Absent if the pass only renews the grant.
    pub lease: Option<Lease>,
    pub signed: SignedPass,
}

/// What receipts say of the pass behind them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PassRef {
    pub pass_id: Text,
    pub nonce: Text,
    pub expires_at: Timestamp,
}

/// The authority and the budget that a grant holds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    pub session: Handle,
    pub action: Action,
    pub action_hash: Digest,
    pub key_id: Text,
    pub uses: u64,
    pub bytes: Option<u64>,
    /// The shared budget that the uses are drawn from.
    pub shared: Option<Digest>,
    /// Until when the daemon renews the grant, on the boot clock.
    pub renew_until_boot_ns: Option<u64>,
    /// A base pass lasts until its session closes, unless it is revoked by its own id.
    pub base: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Revocation {
    pub revoked: Revoked,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Revoked {
    /// This pass, and with a renewed one its whole chain.
    Pass(String),
    /// Every pass for this action.
    Fingerprint(Digest),
    /// Every pass issued for this session so far.
    Session(Text),
    /// The epoch of one session or of all is raised, so that their passes drift.
    Epoch(Option<Text>),
}

/// A grant is over. What it did not spend goes back to a shared budget.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settlement {
    pub session: Text,
    pub grant: Handle,
    pub pass_id: Text,
    pub uses_spent: u64,
    pub bytes_spent: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Gate {
    Kernel,
    Resolver,
    Api,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CommitResult {
    Committed,
    Denied,
}

/// What held a connection to its destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BoundBy {
    Address,
    Sni,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Receipt {
    pub receipt_sequence: u64,
    pub session: Option<Text>,
    pub gate: Gate,
    pub mode: Mode,
    pub operation: std::borrow::Cow<'static, str>,
    /// Chosen by the agent: escape it before it reaches a terminal or a page.
    pub target: String,
    pub commit_result: CommitResult,
    pub reason: Reason,
    /// How many times the same thing was denied. 1 for a commit.
    pub count: u64,
    pub pass_id: Option<Text>,
    pub action_hash: Option<Digest>,
    pub policy_digest: Option<Text>,
    pub state_digest: Option<Text>,
    pub nonce: Option<Text>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
    /// The grant that would have allowed what was denied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub needs: Option<Action>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pid: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub process: Option<String>,
    /// The real address behind a name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<std::net::IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bound_by: Option<BoundBy>,
    /// The grant that paid one use for this commit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub grant: Option<Handle>,
    /// Whether that grant is a base pass.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub base: bool,
    /// A grant that got back the use which it had paid for the same connection.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub released: Option<Handle>,
    /// How far the kernel's ring has been read, so that a restart doubles nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ring_position: Option<u64>,
}

impl Receipt {
    /// A receipt that names no session, pass or process yet.
    pub fn new(gate: Gate, operation: &'static str, target: String, reason: Reason) -> Self {
        Self {
            receipt_sequence: 0,
            session: None,
            gate,
            mode: Mode::Full,
            operation: operation.into(),
            target,
            commit_result: match reason {
                Reason::Authorized => CommitResult::Committed,
                _ => CommitResult::Denied,
            },
            reason,
            count: 1,
            pass_id: None,
            action_hash: None,
            policy_digest: None,
            state_digest: None,
            nonce: None,
            detail: None,
            needs: None,
            pid: None,
            process: None,
            address: None,
            bound_by: None,
            grant: None,
            base: false,
            released: None,
            ring_position: None,
        }
    }
}

/// Receipts that the log does not hold.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gap {
    pub cause: String,
    pub session: Option<Text>,
    /// How many, if that is known.
    pub count: Option<u64>,
}
