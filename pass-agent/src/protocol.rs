//! The requests and replies of the API under `/v1`.

use std::{collections::BTreeMap, path::PathBuf};

use jiff::Timestamp;
use pass_common::{
    action::Action,
    canonical::Digest,
    mandate::Mandate,
    pass::{Binding, SignedPass},
    reason::{Lane, Reason, Refusal},
    record::{Mode, Protected, Text, Update},
    review::{self, Item, Ruling},
    state::Denial,
    statement::{Content, Credential, Statement},
};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub const STATUS: &str = "/v1/status";
pub const SESSIONS: &str = "/v1/sessions";
pub const UPDATE_SESSION: &str = "/v1/sessions/update";
pub const CLOSE_SESSION: &str = "/v1/sessions/close";
pub const ISSUE: &str = "/v1/passes/issue";
pub const REVOKE: &str = "/v1/revocations";
pub const RESUME: &str = "/v1/resumptions";
pub const CREDENTIALS: &str = "/v1/credentials";
pub const PRICES: &str = "/v1/prices";
pub const REVIEWS: &str = "/v1/reviews";
pub const RULINGS: &str = "/v1/rulings";
pub const OWN_RULINGS: &str = "/v1/rulings/root";
pub const SYNC: &str = "/v1/log/sync";

/// Where a session finds the rest.
pub const INTERNAL_HOST: &str = "pass.internal";
pub const ASK: &str = "/v1/ask";
pub const CHECK: &str = "/v1/check";
pub const PRESENT: &str = "/v1/passes/present";
pub const COMMIT: &str = "/v1/commit";
pub const OUTCOME: &str = "/v1/outcomes";
pub const OWN_SESSION: &str = "/v1/session";
pub const OWN_REVIEW: &str = "/v1/review";
pub const DENIALS: &str = "/v1/denials";

/// One action, with the bounds that its pass gets.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GrantRequest {
    pub grant: Action,
    pub uses: Option<u64>,
    pub bytes: Option<u64>,
    pub ttl_ms: Option<u64>,
}

impl GrantRequest {
    pub fn new(grant: Action) -> Self {
        Self { grant, uses: None, bytes: None, ttl_ms: None }
    }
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
    pub mandate: Option<Mandate>,
    pub protected: Protected,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UpdateSession {
    pub session: String,
    pub mandate: Option<Mandate>,
    #[serde(default)]
    pub update: Update,
}

/// Each is JSON, or a string that holds it. A pass may also be its base64url form.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CommitRequest {
    pub pass: Box<RawValue>,
    pub action: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OutcomeReport {
    pub receipt_sequence: u64,
    pub status: String,
    pub result_sha256: Option<Digest>,
}

/// What an approver signs to see the open reviews.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListReviews {
    pub time: Timestamp,
}

impl Content for ListReviews {
    const KIND: &str = "review-list";
}

pub enum Ruled {
    Signed(Statement),
    /// The node signs it.
    ByRoot(Ruling),
}

#[derive(Serialize, Deserialize)]
pub struct ReviewView {
    pub item: Item,
    pub session_name: String,
    pub status: review::Status,
    pub approvals: usize,
}

#[derive(Serialize, Deserialize)]
pub struct RulingResult {
    pub review: ReviewView,
    /// What became of the action, if this ruling completed its approval.
    pub minted: Option<Verdict>,
}

#[derive(Serialize, Deserialize)]
pub struct CredentialView {
    #[serde(flatten)]
    pub credential: Credential,
    pub key_id: String,
    pub status: String,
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
    /// The id of its mandate, if it has one besides its flags.
    pub mandate: Option<String>,
    pub home: Option<PathBuf>,
    #[serde(flatten)]
    pub binding: Binding,
    pub predicates: BTreeMap<String, serde_json::Value>,
    /// What took its grants off the fast lane.
    pub drift: Option<Reason>,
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
pub struct Denials {
    pub id: Text,
    pub denials: Vec<Denial>,
    pub other_denials: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Count {
    pub count: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Verdict {
    pub lane: Lane,
    pub reason: Reason,
    pub pass_id: Option<String>,
    pub detail: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub review_id: Option<String>,
    /// The pass that `ask` minted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pass: Option<SignedPass>,
    /// The receipt that `commit` wrote.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub receipt_sequence: Option<u64>,
}

impl Verdict {
    pub fn new(pass_id: Option<String>, result: Result<(), Refusal>) -> Self {
        let (reason, detail) = result
            .err()
            .map_or((Reason::Authorized, None), |refusal| (refusal.reason, Some(refusal.detail)));
        Self {
            lane: reason.lane(),
            reason,
            pass_id,
            detail,
            review_id: None,
            pass: None,
            receipt_sequence: None,
        }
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
    pub open_reviews: usize,
    /// Of the actions that were not blocked, the share that took the fast lane.
    pub fast_path_coverage: Option<f64>,
    /// Of the commits, the share that waited for no approval.
    pub zero_wait_ratio: Option<f64>,
    /// Of the commits and denials, the share that has a receipt.
    pub receipt_emission: Option<f64>,
    pub slow_lane_reasons: BTreeMap<Reason, u64>,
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
