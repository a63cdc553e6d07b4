//! Proof bundles: one session's records as the log has them, closed by a signed manifest.
//!
//! A bundle is checked with the node's public key alone, and no clock.

use std::collections::HashMap;

use ed25519_dalek::VerifyingKey;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::{
    abi::Handle,
    action::Action,
    canonical::Digest,
    chain::{Header, Tip},
    decision::{self, Now},
    record::*,
    review::{Approval, Decision, Review, Ruling, Status},
    state::State,
    statement::{Content, Credential, Statement},
    verifier::{Issuer, Verifier},
};

/// The kernel stamps commits on the boot clock, and the wall clock is slewed against that.
const SKEW: SignedDuration = SignedDuration::from_secs(1);

/// The node's word that these are all of a session's records, up to a point in its verified log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    pub session: Text,
    pub records: u64,
    /// Of the lines before the manifest, each with its line break.
    pub digest: Digest,
    pub log: Tip,
}

impl Content for Manifest {
    const KIND: &str = "proof";
}

/// Counts and hashes a bundle's lines.
#[derive(Default)]
pub struct Lines {
    count: u64,
    hasher: Sha256,
}

impl Lines {
    pub fn add(&mut self, line: &str) {
        self.count += 1;
        self.hasher.update(line);
        self.hasher.update("\n");
    }

    pub fn manifest(self, session: Text, log: Tip) -> Manifest {
        Manifest {
            session,
            records: self.count,
            digest: Digest(self.hasher.finalize().into()),
            log,
        }
    }
}

#[derive(Debug, Default, Serialize)]
pub struct Report {
    pub session: Text,
    pub name: String,
    /// Whether the session was over, so that no record of it can follow.
    pub closed: bool,
    pub records: u64,
    pub passes: u64,
    pub commits: u64,
    /// Commits that no pass allowed, in a session that only observed.
    pub observed: u64,
    pub denials: u64,
    pub outcomes: u64,
    pub gaps: u64,
    pub approvals: Vec<Approved>,
}

/// Who decided what.
#[derive(Debug, Serialize)]
pub struct Approved {
    pub time: Timestamp,
    pub review_id: String,
    pub approver: String,
    pub key_id: String,
    pub decision: Decision,
    pub action: Action,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProofError {
    #[error("line {line} of the bundle: {why}")]
    Line { line: u64, why: String },
    #[error("the bundle is cut off: it ends without its manifest")]
    NoManifest,
}

/// Checks a bundle line by line.
pub struct Check {
    node: VerifyingKey,
    lines: Lines,
    is_done: bool,
    report: Report,
    /// Each pass's window and action, by its nonce.
    passes: HashMap<Text, (Timestamp, Timestamp, Digest)>,
    uses_left: HashMap<Handle, u64>,
    /// The node's ledger, as far as the bundle shows it.
    state: State,
    /// When each grant was ended ahead of its pass. Its last kernel receipts may be logged later.
    ended: HashMap<Handle, Timestamp>,
    reviews: HashMap<String, Review>,
    /// The minimum digests of the commits that can have an outcome.
    commits: HashMap<u64, Digest>,
}

impl Check {
    pub fn new(node: VerifyingKey) -> Self {
        Self {
            node,
            lines: Lines::default(),
            is_done: false,
            report: Report::default(),
            passes: HashMap::new(),
            uses_left: HashMap::new(),
            state: State::default(),
            ended: HashMap::new(),
            reviews: HashMap::new(),
            commits: HashMap::new(),
        }
    }

    pub fn line(&mut self, line: &str) -> Result<(), ProofError> {
        let number = self.lines.count + 1;
        let result = match Header::parse(line) {
            _ if self.is_done => Err("it follows the manifest".into()),
            Some(header) => self.record(header, line),
            None => self.manifest(line),
        };
        result.map_err(|why| ProofError::Line { line: number, why: why.to_string() })
    }

    pub fn finish(self) -> Result<Report, ProofError> {
        if self.is_done { Ok(self.report) } else { Err(ProofError::NoManifest) }
    }

    fn manifest(&mut self, line: &str) -> Checked {
        let statement = Statement::parse(line.as_bytes())?;
        let signed: Manifest = statement.open(&self.node)?;
        require(
            serde_json::to_string(&statement)? == line
                && statement.key_id == crate::pass::key_id(&self.node),
            "the manifest was edited",
        )?;
        let found =
            std::mem::take(&mut self.lines).manifest(self.report.session.clone(), signed.log);
        require(found.records == signed.records, "records were removed or added")?;
        (self.is_done, self.report.records) = (true, found.records);
        require(found == signed, "records were edited or moved")
    }

    fn record(&mut self, Header { kind, time, .. }: Header, line: &str) -> Checked {
        self.lines.add(line);
        let time: Timestamp = time.parse()?;
        let record = Record::parse(kind, line).ok_or("its kind is unknown")??;
        self.follow(time, &record);
        match record {
            Record::Session(change) => match change.change {
                Change::Opened(opening) => {
                    (self.report.session, self.report.name) = (change.session, opening.name)
                }
                Change::Closed | Change::Ended => self.report.closed = true,
                Change::Updated(_) => {}
            },
            Record::Credential(held) => require(
                held.signed.open::<Credential>(&held.key.verifying()?)? == held.credential,
                "the credential is not what was signed",
            )?,
            Record::Pass(admission) => self.admission(time, &admission)?,
            Record::Review(item) => drop(self.reviews.insert(item.id.clone(), Review::new(*item))),
            Record::Approval(approval) => self.approval(time, *approval)?,
            Record::Receipt(receipt) => self.receipt(time, &receipt)?,
            Record::Outcome(outcome) => {
                require(
                    self.commits.get(&outcome.receipt_sequence) == Some(&outcome.receipt_digest),
                    "the outcome belongs to no receipt",
                )?;
                if !outcome.interim {
                    self.commits.remove(&outcome.receipt_sequence);
                    self.report.outcomes += 1;
                }
            }
            Record::Gap(_) => self.report.gaps += 1,
            Record::Start(_)
            | Record::Pruning(_)
            | Record::Fleet(_)
            | Record::Mandate(_)
            | Record::Resumption(_)
            | Record::Price(_)
            | Record::Revocation(_)
            | Record::Settlement(_) => {}
        }
        Ok(())
    }

    fn follow(&mut self, time: Timestamp, record: &Record) {
        if !matches!(record, Record::Receipt(_)) {
            self.state.apply(time, record);
        }
        if matches!(record, Record::Revocation(_) | Record::Session(_) | Record::Mandate(_)) {
            let takes_tools =
                matches!(record, Record::Revocation(Revocation { revoked: Revoked::Session(_) }));
            for (handle, grant) in &self.state.grants {
                if !self.state.stands(grant) || takes_tools && grant.is_for_tool() {
                    self.ended.entry(*handle).or_insert(time);
                }
            }
        }
    }

    /// The node says which key it trusted. That this key signed the pass, we check ourselves.
    fn admission(&mut self, time: Timestamp, admission: &Admission) -> Checked {
        let verifier = Verifier {
            issuers: vec![Issuer::new(admission.key.verifying()?)],
            max_lifetime: SignedDuration::MAX,
        };
        let pass = verifier.verify(admission.signed.as_str().as_bytes(), time)?;
        let (window, action_hash) = (pass.validity, pass.action_binding.allowed_fingerprint);
        require(
            self.passes
                .insert(
                    pass.nonce.as_str().into(),
                    (window.not_before, window.expires_at, action_hash),
                )
                .is_none(),
            "a nonce was admitted twice",
        )?;
        self.report.passes += 1;
        let Some(lease) = &admission.lease else { return Ok(()) };
        self.uses_left.insert(admission.grant, lease.uses.min(pass.budget.limit));
        let Some(id) = &lease.review else { return Ok(()) };
        let review =
            self.reviews.get(id).ok_or("the pass cites a review that is not in the bundle")?;
        require(
            review.status(time) == Status::Approved && review.item.action_hash == action_hash,
            "the pass cites a review that did not approve it",
        )
    }

    fn approval(&mut self, time: Timestamp, approval: Approval) -> Checked {
        let ruling: Ruling = approval.signed.open(&approval.key.verifying()?)?;
        let review = self
            .reviews
            .get_mut(&ruling.review_id)
            .ok_or("the approval is for a review that is not in the bundle")?;
        require(
            ruling.action_hash == review.item.action_hash && ruling == approval.ruling,
            "the approval is for another action",
        )?;
        review.count(&approval);
        let (approver, key_id, action) =
            (approval.approver, approval.signed.key_id, review.item.action.clone());
        self.report.approvals.push(Approved {
            time,
            review_id: ruling.review_id,
            approver,
            key_id,
            decision: ruling.decision,
            action,
        });
        Ok(())
    }

    fn receipt(&mut self, time: Timestamp, receipt: &Receipt) -> Checked {
        if receipt.commit_result == CommitResult::Denied {
            self.report.denials = self.report.denials.saturating_add(receipt.count);
            return Ok(());
        }
        self.report.commits += 1;
        self.report.observed += u64::from(receipt.observed);
        let pass = receipt.nonce.as_ref().and_then(|nonce| self.passes.get(nonce));
        let (start, end, action_hash) = *pass.ok_or("the commit has no pass in the bundle")?;
        let end = receipt
            .grant
            .and_then(|grant| self.ended.get(&grant))
            .map_or(end, |ended| end.min(*ended));
        let is_by_daemon = matches!(receipt.gate, Gate::Api | Gate::Gateway);
        if is_by_daemon && !receipt.observed {
            let session = self.state.session(&self.report.session).ok_or("its session is over")?.1;
            decision::standing(&self.state, session, &action_hash, Now { wall: time, boot_ns: 0 })?;
        }
        require(
            start.duration_since(time) < SKEW && time.duration_since(end) < SKEW,
            "the pass was not valid at the time of the commit",
        )?;
        require(
            receipt.action_hash == Some(action_hash),
            "the commit is for another action than its pass",
        )?;
        if let Some(left) = receipt.released.and_then(|grant| self.uses_left.get_mut(&grant)) {
            *left += 1;
        }
        if let Some(grant) = receipt.grant {
            let left =
                self.uses_left.get_mut(&grant).ok_or("the commit has no grant in the bundle")?;
            *left =
                left.checked_sub(1).ok_or("the pass was used more often than its budget allows")?;
        }
        self.commits
            .extend(is_by_daemon.then(|| (receipt.receipt_sequence, receipt.minimum_digest())));
        Ok(())
    }
}

type Checked = Result<(), Box<dyn std::error::Error>>;

fn require(holds: bool, otherwise: &str) -> Checked {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}
