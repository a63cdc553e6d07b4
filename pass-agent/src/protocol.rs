//! The requests and replies of the API under `/v1`.

use std::path::PathBuf;

use jiff::Timestamp;
use pass_common::{
    action::Action,
    pass::Binding,
    path::PathScope,
    reason::{Lane, Reason, Refusal},
    record::{Mode, Text},
    state::Denial,
};
use serde::{Deserialize, Serialize};

pub const STATUS: &str = "/v1/status";
pub const SESSIONS: &str = "/v1/sessions";
pub const SHOW_SESSION: &str = "/v1/sessions/show";
pub const CLOSE_SESSION: &str = "/v1/sessions/close";
pub const ISSUE: &str = "/v1/passes/issue";
pub const PRESENT: &str = "/v1/passes/present";
pub const REVOKE: &str = "/v1/revocations";
pub const SYNC: &str = "/v1/log/sync";

/// One action, with the bounds that its pass gets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GrantRequest {
    pub grant: Action,
    pub uses: Option<u64>,
    pub bytes: Option<u64>,
    pub ttl_ms: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OpenSession {
    pub name: Option<String>,
    /// Without one, the daemon makes a cgroup, and closes the session once the caller is gone.
    pub cgroup: Option<PathBuf>,
    pub mode: Mode,
    pub agent: Option<String>,
    pub principal: Option<String>,
    pub workspace: Option<String>,
    pub grants: Vec<GrantRequest>,
    /// Base passes besides those that every session has.
    pub base: Vec<Action>,
    pub deny_read: Vec<PathScope>,
    pub deny_write: Vec<PathScope>,
    /// Home directories to protect.
    pub homes: Vec<PathBuf>,
    /// The session's processes may be any user's, so all homes are protected.
    pub any_user: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NameSession {
    pub session: String,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CloseSession {
    pub session: String,
    /// First let sockets that their programs have closed send what they still hold.
    #[serde(default)]
    pub drain: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Issue {
    pub session: String,
    pub grant: Action,
    pub uses: Option<u64>,
    pub bytes: Option<u64>,
    pub ttl_ms: Option<u64>,
    pub aggregate_key: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct SessionView {
    pub id: Text,
    pub name: String,
    pub cgroup: PathBuf,
    pub mode: Mode,
    pub open: bool,
    #[serde(flatten)]
    pub binding: Binding,
    pub grants: Vec<GrantView>,
    pub base: Vec<GrantView>,
}

#[derive(Serialize, Deserialize)]
pub struct GrantView {
    pub pass_id: Text,
    pub grant: Action,
    pub target: String,
    /// `None` is unlimited.
    pub uses_left: Option<u64>,
    pub bytes_left: Option<u64>,
    pub expires_at: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub struct Closed {
    pub id: Text,
    pub denials: Vec<Denial>,
    pub other_denials: u64,
}

#[derive(Serialize, Deserialize)]
pub struct RevokedGrants {
    /// How many live grants ended.
    pub grants: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Verdict {
    pub lane: Lane,
    pub reason: Reason,
    pub pass_id: Option<String>,
    pub detail: Option<String>,
}

impl Verdict {
    pub fn new(pass_id: Option<String>, result: Result<(), Refusal>) -> Self {
        let (reason, detail) = result
            .err()
            .map_or((Reason::Authorized, None), |refusal| (refusal.reason, Some(refusal.detail)));
        Self { lane: reason.lane(), reason, pass_id, detail }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub enforcing: bool,
    pub mode: Mode,
    pub pid: u32,
    pub node: String,
    pub sessions: usize,
    pub grants: usize,
    pub receipts: u64,
    pub log_sequence: u64,
    pub log_has_room: bool,
    pub malformed_dns: u64,
    pub malformed_hellos: u64,
}

/// The body of every reply that is not a success.
#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{error}")]
pub struct Failure {
    pub error: String,
    /// Set if the decision refused, and not if something broke.
    pub reason: Option<Reason>,
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let reason = error.downcast_ref::<Refusal>().map(|refusal| refusal.reason);
        Self { error: format!("{error:#}"), reason }
    }
}
