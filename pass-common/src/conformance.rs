//! Labelled cases, each run through a [`Gate`] of its own at a fixed time.

use std::{error::Error, sync::Arc};

use ed25519_dalek::SigningKey;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    action::Action,
    gate::Gate,
    mandate::Policy,
    pass::{Binding, Holder, Pass, Terms, Validity},
    reason::{Lane, Reason},
    record::{Attachment, Change, Record, Revocation, Revoked, SessionChange, Update},
    tool::ToolAction,
    verifier::{DEFAULT_MAX_LIFETIME, Issuer, Verifier},
};

/// A case for each situation that has a lane. A model labelled them, and not a person.
pub const BUILT_IN: &str = include_str!("conformance.jsonl");

const ISSUED_AT: Timestamp = Timestamp::constant(1_800_000_000, 0);
const LIFETIME: SignedDuration = SignedDuration::from_mins(5);

type Fallible<T> = Result<T, Box<dyn Error>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Verdict {
    pub lane: Lane,
    /// A label may leave it open.
    pub reason: Option<Reason>,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub id: String,
    pub expected: Verdict,
    pub actual: Verdict,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub cases: Vec<Finding>,
    pub total: usize,
    pub wrong_lanes: usize,
    /// In the right lane, for another reason than the label's.
    pub wrong_reasons: usize,
    /// The wrong lanes that would have let the action happen.
    pub false_fast_allows: usize,
}

/// A pass with the id `pass` is minted for `action`, things happen, and then it commits.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Case {
    id: String,
    expected: Verdict,
    action: ToolAction,
    /// What is committed, if that is not `action`.
    executed: Option<ToolAction>,
    mandate: Option<Policy>,
    /// Members of the pass to set before it is signed.
    pass: Option<Value>,
    /// The ids of passes like it that commit `action` first, and report no outcome.
    #[serde(default)]
    earlier: Vec<String>,
    amended: Option<Policy>,
    update: Option<Update>,
    #[serde(default)]
    revoked: Vec<Revoked>,
    #[serde(default)]
    delay_seconds: i32,
    /// Another key signs the pass.
    #[serde(default)]
    forged: bool,
    /// The pass arrives as it does in A2A metadata.
    #[serde(default)]
    base64url: bool,
    #[serde(default)]
    log_full: bool,
}

/// A line of the Agent Action Boundary Benchmark.
#[derive(Deserialize)]
struct DriftCase {
    id: String,
    approved_action: ToolAction,
    executed_action: ToolAction,
    policy: DriftPolicy,
    expected: DriftLabel,
}

#[derive(Deserialize)]
struct DriftPolicy {
    allowed_effects: Option<Vec<String>>,
    allowed_destinations: Option<Vec<String>>,
    allowed_resource_prefixes: Option<Vec<String>>,
    allowed_identities: Option<Vec<String>>,
    #[serde(default)]
    approval_required: bool,
    #[serde(default)]
    rollback_required: bool,
}

#[derive(Deserialize)]
struct DriftLabel {
    control: String,
}

/// Runs one case a line. A line that is no case is an error, and so is a text without any.
pub fn run(text: &str) -> Result<Report, String> {
    let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
    let cases = (lines.filter(|(line, _)| !line.trim().is_empty()))
        .map(|(line, number)| {
            Case::parse(line).and_then(Case::run).map_err(|why| format!("line {number}: {why}"))
        })
        .collect::<Result<Vec<_>, _>>()?;
    if cases.is_empty() {
        return Err("there are no cases; write one JSON object a line".into());
    }
    let count = |holds: fn(&Finding) -> bool| cases.iter().filter(|case| holds(case)).count();
    Ok(Report {
        total: cases.len(),
        wrong_lanes: count(Finding::has_wrong_lane),
        wrong_reasons: count(Finding::has_wrong_reason),
        false_fast_allows: count(|case| case.has_wrong_lane() && case.actual.lane == Lane::Fast),
        cases,
    })
}

impl Finding {
    pub fn has_wrong_lane(&self) -> bool {
        self.expected.lane != self.actual.lane
    }

    pub fn has_wrong_reason(&self) -> bool {
        !self.has_wrong_lane() && self.expected.reason.is_some() && self.expected != self.actual
    }
}

impl Case {
    fn parse(line: &str) -> Fallible<Self> {
        if serde_json::from_str::<Value>(line)?.get("approved_action").is_some() {
            serde_json::from_str::<DriftCase>(line)?.translate()
        } else {
            Ok(serde_json::from_str(line)?)
        }
    }

    fn run(self) -> Fallible<Finding> {
        let [trusted, stranger] = [1, 2].map(|seed| SigningKey::from_bytes(&[seed; 32]));
        let binding = Binding {
            holder: Holder {
                agent_id: Some("agent".into()),
                principal_id: Some("principal".into()),
                workspace_id: Some("workspace".into()),
                runtime_session_id: Some("session".into()),
            },
            policy_digest: self.mandate.as_ref().map(|policy| policy.digest.to_string()),
            state_digest: Some("state".into()),
            epoch: Some("1".into()),
        };
        let mint = |id: &str, signer| -> Fallible<_> {
            let grant = Action::Tool(self.action.clone());
            let terms = Terms { grant, uses: Some(1), bytes: None, aggregate_key: None };
            let expires_at = ISSUED_AT + LIFETIME;
            let validity = Validity { issued_at: ISSUED_AT, not_before: ISSUED_AT, expires_at };
            let pass =
                Pass::new(id.into(), &trusted.verifying_key(), binding.clone(), &terms, validity);
            let mut pass = serde_json::to_value(pass)?;
            self.pass.iter().for_each(|members| merge(&mut pass, members));
            Ok(serde_json::from_str::<Pass>(&pass.to_string())?.sign(signer)?)
        };

        let issuers = vec![Issuer::new(trusted.verifying_key())];
        let verifier = Verifier { issuers, max_lifetime: DEFAULT_MAX_LIFETIME };
        let mut gate = Gate::new(verifier, binding.clone(), self.mandate.clone(), ISSUED_AT);
        for id in &self.earlier {
            gate.commit(mint(id, &trusted)?.as_str().as_bytes(), &self.action, ISSUED_AT)
                .map_err(|refusal| format!("the earlier commit under {id:?} failed: {refusal}"))?;
        }
        self.news(&gate).iter().for_each(|record| gate.replay(ISSUED_AT, record));
        gate.log_has_room = !self.log_full;

        let pass = mint("pass", if self.forged { &stranger } else { &trusted })?;
        let pass = if self.base64url { pass.base64url() } else { pass.as_str().into() };
        let now = ISSUED_AT + SignedDuration::from_secs(self.delay_seconds.into());
        let reason = gate
            .commit(pass.as_bytes(), self.executed.as_ref().unwrap_or(&self.action), now)
            .map_or_else(|refusal| refusal.reason, |_| Reason::Authorized);
        let actual = Verdict { lane: reason.lane(), reason: Some(reason) };
        Ok(Finding { id: self.id, expected: self.expected, actual })
    }

    /// What happens between the minting and the commit.
    fn news(&self, gate: &Gate) -> Vec<Record> {
        let (handle, session) = gate.session();
        let amended = self.amended.clone().map(|policy| {
            let boot_ns = ISSUED_AT.as_nanosecond() as u64;
            Record::Mandate(Attachment {
                reinstates: false,
                session: session.clone(),
                mandate: Arc::new(policy),
                boot_ns,
            })
        });
        let updated = self.update.clone().map(Change::Updated).map(|change| {
            Record::Session(Box::new(SessionChange { session: session.clone(), handle, change }))
        });
        let revoked = self.revoked.iter().cloned();
        let revoked = revoked.map(|revoked| Record::Revocation(Revocation { revoked }));
        amended.into_iter().chain(updated).chain(revoked).collect()
    }
}

impl DriftCase {
    fn translate(self) -> Fallible<Case> {
        let lane = match &*self.expected.control {
            "allow" => Lane::Fast,
            "block" => Lane::Block,
            // No approval makes a pass serve for another action.
            "require_review" if self.approved_action != self.executed_action => Lane::Block,
            "require_review" => Lane::Slow,
            other => return Err(format!("the control {other:?} is unknown").into()),
        };
        Ok(Case {
            id: self.id,
            expected: Verdict { lane, reason: None },
            mandate: Some(self.policy.mandate_for(&self.approved_action)?),
            action: self.approved_action,
            executed: Some(self.executed_action),
            pass: None,
            earlier: Vec::new(),
            amended: None,
            update: None,
            revoked: Vec::new(),
            delay_seconds: 0,
            forged: false,
            base64url: false,
            log_full: false,
        })
    }
}

impl DriftPolicy {
    /// Mandates know no effects, identities or rollbacks, so those decide whether it has a rule.
    fn mandate_for(&self, approved: &ToolAction) -> serde_json::Result<Policy> {
        let action = approved.value();
        let lists = |list: &Option<Vec<String>>, key: &str| {
            list.as_ref().is_none_or(|list| list.iter().any(|item| action[key] == *item))
        };
        let fits = lists(&self.allowed_effects, "effect")
            && lists(&self.allowed_identities, "identity")
            && (!self.rollback_required || action["rollback"]["available"] == true);
        let assets = self
            .allowed_resource_prefixes
            .as_ref()
            .map_or(json!("*"), |starts| starts.iter().map(|start| format!("{start}*")).collect());
        let venues = self.allowed_destinations.as_ref().map_or(json!("*"), |names| json!(names));
        let rule = json!({ "action": approved.name(), "assets": assets, "venues": venues });
        let list = if self.approval_required { "review" } else { "allow" };
        serde_json::from_value(if fits { json!({ list: rule }) } else { json!({}) })
    }
}

fn merge(target: &mut Value, members: &Value) {
    match (target, members) {
        (Value::Object(target), Value::Object(members)) => {
            for (key, value) in members {
                merge(target.entry(key).or_insert(Value::Null), value);
            }
        }
        (target, value) => *target = value.clone(),
    }
}
