//! Receipts, and the outcomes that enrich them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Mode, Text};
use crate::{
    abi::Handle, action::Action, canonical::Digest, http::Request, reason::Reason, spelling::Amount,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Gate {
    Kernel,
    Resolver,
    Gateway,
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
    /// The gateway dialled the host that the request named.
    Host,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workload: Option<std::sync::Arc<super::Workload>>,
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
    /// No pass allowed it, and it happened because the session only observes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub observed: bool,
    /// The fingerprint of the action that an adapter derived.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub derived_hash: Option<Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query_sha256: Option<Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body_sha256: Option<Digest>,
    /// A grant that got back the use which it had paid for the same connection.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub released: Option<Handle>,
    /// The review that a denial opened or joined.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub review_id: Option<String>,
    /// What a commit through the API cost.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub charges: Option<Box<Charges>>,
    /// The parameters that the mandate asks to record.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub recorded: BTreeMap<String, serde_json::Value>,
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
            workload: None,
            address: None,
            bound_by: None,
            grant: None,
            base: false,
            observed: false,
            derived_hash: None,
            query_sha256: None,
            body_sha256: None,
            released: None,
            review_id: None,
            charges: None,
            recorded: BTreeMap::new(),
            ring_position: None,
        }
    }

    pub fn describe(&mut self, request: &Request) {
        (self.query_sha256, self.body_sha256) =
            (request.line.query.digest(), request.body_digest());
        self.bound_by = Some(BoundBy::Host);
    }

    /// Makes a denial the receipt of the same action under an observer's grant.
    pub fn observe(self, grant: Handle) -> Self {
        Self { commit_result: CommitResult::Committed, observed: true, grant: Some(grant), ..self }
    }

    /// What an outcome is bound to: the hash of the minimum receipt's members, as a JSON list.
    pub fn minimum_digest(&self) -> Digest {
        let Self {
            pass_id,
            action_hash,
            policy_digest,
            state_digest,
            nonce,
            commit_result,
            receipt_sequence,
            ..
        } = self;
        let minimum = (
            pass_id,
            action_hash,
            policy_digest,
            state_digest,
            nonce,
            commit_result,
            receipt_sequence,
        );
        Digest::of(serde_json::to_vec(&minimum).expect("these are plain JSON"))
    }
}

#[serde_with::apply(
    Option => #[serde(skip_serializing_if = "Option::is_none")],
    Vec => #[serde(skip_serializing_if = "Vec::is_empty")],
)]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Charges {
    /// One use of a shared budget, and one of a rule.
    pub shared: Option<Digest>,
    pub rule: Option<Digest>,
    pub ceiling_rule: Option<Digest>,
    pub daily: Vec<Daily>,
    pub hold: Option<Hold>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Daily {
    pub key: Digest,
    pub day: jiff::civil::Date,
    pub amount: Amount,
    /// Present if a fleet's nodes share the total.
    #[serde(skip)]
    pub bounds: Option<super::Bounds>,
}

/// A resource that no other commit may change meanwhile.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Hold {
    pub key: Digest,
    pub until_boot_ns: u64,
}

/// What came of a commit, as the harness or the gateway reports it afterwards.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    pub session: Text,
    pub receipt_sequence: u64,
    /// See [`Receipt::minimum_digest`].
    pub receipt_digest: Digest,
    pub status: String,
    pub result_sha256: Option<Digest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub http_status: Option<u16>,
    /// Another outcome may follow, as after the gateway's `sent`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub interim: bool,
}
