//! Lanes, and the one reason code that each decision has.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Lane {
    /// Execute.
    Fast,
    /// Do not execute; a person may approve.
    Slow,
    Block,
}

/// In the order of the rules: of two that refuse, the earlier one is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
pub enum Reason {
    // validate
    MalformedPass,
    UntrustedIssuer,
    BadSignature,
    InvalidExecutionContext,
    // resolve
    ActorNotAuthorized,
    MandateExpired,
    MandateSuspended,
    MissingCredential,
    CredentialExpired,
    CredentialRevoked,
    // pass
    NoPass,
    PassRevoked,
    PassNotYetValid,
    PassExpired,
    NonceReplayed,
    ActionMismatch,
    // evaluate
    ActionNotAllowed,
    AssetNotAllowed,
    AdapterNotAllowed,
    TxLimitExceeded,
    DailyLimitExceeded,
    BudgetExhausted,
    // freshness
    PolicyDrift,
    StateDrift,
    PredicateDrift,
    EpochDrift,
    ToolSchemaDrift,
    EvidenceMissing,
    PrivacyExposed,
    VerifierRequired,
    ResourceConflict,
    ReviewRequired,
    // commit
    CapacityExceeded,
    ReceiptUnavailable,
    Authorized,
}

impl Reason {
    pub fn lane(self) -> Lane {
        match self {
            Self::Authorized => Lane::Fast,
            _ if (Self::PolicyDrift..=Self::ReviewRequired).contains(&self) => Lane::Slow,
            _ => Lane::Block,
        }
    }

    /// A refusal for this reason.
    pub fn because(self, detail: impl fmt::Display) -> Refusal {
        let needs_verifier = self == Self::VerifierRequired;
        Refusal {
            reason: self,
            detail: detail.to_string(),
            needs_approvers: !needs_verifier,
            needs_verifier,
        }
    }

    /// Refuses for this reason if `refuses` holds.
    pub fn when<D: fmt::Display>(
        self,
        refuses: bool,
        detail: impl FnOnce() -> D,
    ) -> Result<(), Refusal> {
        if refuses { Err(self.because(detail())) } else { Ok(()) }
    }
}

/// Why something does not take the fast lane.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{reason}: {detail}")]
pub struct Refusal {
    pub reason: Reason,
    /// The evidence, for people. It may quote the pass, so treat it as untrusted text.
    pub detail: String,
    /// In the slow lane, who must agree.
    pub needs_approvers: bool,
    pub needs_verifier: bool,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.serialize(f)
    }
}
