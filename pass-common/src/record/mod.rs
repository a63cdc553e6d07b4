//! The records of the log. `docs/formats.md` specifies them.

mod fleet;
mod receipt;

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use self::{fleet::*, receipt::*};
use crate::{
    abi::Handle,
    action::Action,
    canonical::{Digest, json_len},
    http::Secret,
    mandate::{Ceiling, Policy},
    pass::{Binding, SignedPass},
    path::PathScope,
    review::{Approval, Item},
    spelling::Amount,
    statement::{Credential, PublicKey, Statement},
};
pub use crate::{canonical::Text, chain::Pruning};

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
    "mandate" Mandate(Attachment),
    "resumption" Resumption(Resumption),
    "credential" Credential(Box<HeldCredential>),
    "price" Price(Price),
    "pass" Pass(Box<Admission>),
    "review" Review(Box<Item>),
    "approval" Approval(Box<Approval>),
    "revocation" Revocation(Revocation),
    "lease" Settlement(Settlement),
    "receipt" Receipt(Receipt),
    "outcome" Outcome(Outcome),
    "gap" Gap(Gap),
    "pruning" Pruning(Pruning),
    "fleet" Fleet(FleetChange),
}

impl Record {
    /// The session that has caused it and about its length, for the kinds that one can cause at will.
    pub fn weight(&self) -> Option<(&str, usize)> {
        const USUAL: usize = 600;
        let (session, more) = match self {
            Self::Receipt(receipt) => {
                let needs = receipt.needs.as_ref().map_or(0, |_| receipt.target.len());
                (
                    receipt.session.as_ref()?,
                    receipt.target.len() + needs + receipt.detail.as_ref().map_or(0, String::len),
                )
            }
            Self::Pass(admission) if admission.lease.is_some() => {
                (&admission.session, 2 * admission.signed.as_str().len())
            }
            Self::Review(item) => (&item.session, item.action.to_string().len()),
            Self::Outcome(outcome) => (&outcome.session, 0),
            Self::Mandate(attachment) => (&attachment.session, json_len(&attachment.mandate)),
            Self::Session(change) => match &change.change {
                Change::Updated(update) => (&change.session, json_len(update)),
                _ => return None,
            },
            _ => return None,
        };
        Some((session, USUAL + more))
    }
}

/// What the kernel enforces for a session.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    Full,
    NetworkOnly,
    /// The network as ever. Landlock, namespaces and seccomp hold the rest, as it was at the start.
    Landlock,
}

impl Mode {
    /// Whether a pass for this can be had only as the session opens, and ends only with its processes.
    pub fn fixes(self, action: &Action) -> bool {
        self == Self::Landlock && !action.is_metered() && !matches!(action, Action::Tool(_))
    }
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
    Updated(Update),
    /// It takes no more passes, and its processes stay denied.
    Closed,
    /// Its cgroup is gone, or belongs to a new session.
    Ended,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Opening {
    pub name: String,
    pub mode: Mode,
    pub cgroup: Cgroup,
    pub binding: Binding,
    pub predicates: BTreeMap<String, serde_json::Value>,
    /// The `run` command that the session belongs to, if the daemon made the cgroup for one.
    pub runner: Option<u32>,
    pub protected: Protected,
    /// What would be denied is recorded, and happens.
    #[serde(default)]
    pub observing: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<Container>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub secrets: Vec<Secret>,
    #[serde(default)]
    pub trust: CaFiles,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub member: Option<Member>,
}

/// Who started a session without root, and the most that it may have.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub account: Account,
    pub ceiling: Arc<Ceiling>,
    /// When the ceiling's `ttl`s began.
    pub since_boot_ns: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

impl Opening {
    /// The account with whose rights the daemon acts for the session, if not with its own.
    pub fn account(&self) -> Option<&Account> {
        self.member.as_ref().map(|member| &member.account)
    }

    /// A process that sees the files and the network as the session's own do, and outlasts them.
    pub fn insider(&self) -> Option<u32> {
        self.runner.or(self.container.as_ref().map(|container| container.pid))
    }
}

/// Where the daemon publishes a session's CA, and the bundles that it adds it to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CaFiles {
    pub directory: std::path::PathBuf,
    pub bundles: Vec<std::path::PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Container {
    pub id: String,
    /// Its first process, whose view of the files gives the session's paths their meaning.
    pub pid: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workload: Option<Arc<Workload>>,
}

/// What Kubernetes calls a container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Workload {
    pub namespace: String,
    pub pod: String,
    pub container: String,
}

/// What a session is kept from, besides the defaults and what its mandate says.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Protected {
    pub deny_read: Vec<PathScope>,
    pub deny_write: Vec<PathScope>,
    /// Home directories. The first is what `${HOME}` means in its mandate.
    pub homes: Vec<std::path::PathBuf>,
    /// The session's processes may be any user's, so all homes are protected.
    pub any_user: bool,
}

/// New values for what passes are bound to. What is absent stays.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Update {
    pub state_digest: Option<String>,
    pub predicates: BTreeMap<String, serde_json::Value>,
    pub epoch: Option<String>,
    /// The digest of each tool's schema, by the tool's name.
    pub tool_schemas: BTreeMap<String, String>,
    /// The adapter at which a server has listed those tools, if one has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub listed_at: Option<String>,
}

/// A session gets its mandate, or an amended one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attachment {
    pub session: Text,
    pub mandate: Arc<Policy>,
    pub boot_ns: u64,
    /// What was revoked in the session may be granted again, and each `ttl` starts anew.
    #[serde(default)]
    pub reinstates: bool,
}

/// A suspended mandate is in force again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Resumption {
    pub mandate: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HeldCredential {
    pub credential: Credential,
    pub key: PublicKey,
    pub signed: Statement,
}

/// What one of an asset is worth.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Price {
    pub asset: String,
    pub unit: String,
    pub price: Amount,
    /// When it was stated, if that was before the record's time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub as_of: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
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
    /// The key that signed the pass.
    pub key: PublicKey,
    /// The ids of the credentials that the grant rests on.
    pub credentials: Vec<String>,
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
    /// That budget's limit, if other nodes draw on it too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fleet_limit: Option<u64>,
    /// How many of its uses it has drawn from that budget, if it takes them bit by bit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub share: Option<u64>,
    /// The mandate's rule that its uses and bytes are drawn from.
    pub rule: Option<Digest>,
    /// The same for a member's ceiling.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ceiling_rule: Option<Digest>,
    /// The review that approved it.
    pub review: Option<String>,
    /// Until when the daemon renews the grant, on the boot clock.
    pub renew_until_boot_ns: Option<u64>,
    /// A base pass lasts until its session closes, unless it is revoked by its own id.
    pub base: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool: Option<ToolTerms>,
}

impl Lease {
    /// The uses that the grant has been given so far.
    pub fn allotted(&self) -> u64 {
        self.share.unwrap_or(self.uses)
    }
}

/// What the gateway must know of a tool's pass, which it spends without being shown it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolTerms {
    /// It counts as an approval.
    pub is_vouched: bool,
    pub schema: Option<String>,
    pub shared: Option<Digest>,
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
    /// Every pass, now and later, of this agent or principal.
    Identity(String),
    /// The credential with this id, and the grants that rest on it.
    Credential(String),
    /// The approvals of this public key, and the passes that they minted.
    Approver(String),
    /// The mandate with this id, until it is resumed.
    Suspension(String),
    /// The mandate with this id, for good.
    Withdrawal(String),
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

/// Receipts that the log does not hold.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Gap {
    pub cause: String,
    pub session: Option<Text>,
    /// How many, if that is known.
    pub count: Option<u64>,
}
