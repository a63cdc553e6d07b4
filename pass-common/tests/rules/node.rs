//! What a [`Node`] does with mandates, credentials, prices, reviews and tool actions.

use std::sync::Arc;

use pass_common::{
    action::Action,
    decision::{self, Allowance, Commit, Presentation, Question},
    mandate::{Mandate, Policy},
    pass::{BY_REVIEW, Pass},
    reason::{Reason, Refusal},
    record::*,
    review::{Approval, Decision, Item, Ruling},
    spelling::{Amount, parse_amount},
    statement::{Credential, PublicKey, Statement},
    tool::ToolAction,
};
use serde_json::Value;

use crate::support::*;

pub fn policy(text: &str) -> Result<Policy, String> {
    Mandate::parse(text)?.try_into()
}

pub fn tool(action: &Value) -> ToolAction {
    ToolAction::parse(&action.to_string()).unwrap()
}

pub fn public(seed: u8) -> PublicKey {
    PublicKey(key(seed).verifying_key().to_bytes())
}

impl Node {
    pub fn under(mandate: &Value) -> Self {
        let mut node = Self::new();
        node.attach(policy(&mandate.to_string()).unwrap());
        node
    }

    pub fn attach(&mut self, policy: Policy) {
        let (session, boot_ns) = (self.session.clone(), self.now.boot_ns);
        self.record(Record::Mandate(Attachment {
            session,
            mandate: Arc::new(policy),
            boot_ns,
            reinstates: false,
        }));
    }

    /// The claim is also the credential's id.
    pub fn credential(&mut self, subject: &str, claim: &str, expires: i64) {
        let (id, subject, claim) = (claim.into(), subject.into(), claim.into());
        let credential =
            Credential { id, subject, claim, issued_at: at(-9), expires_at: at(expires) };
        let signed = Statement::sign(&credential, &key(9)).unwrap();
        self.record(Record::Credential(
            HeldCredential { credential, key: public(9), signed }.into(),
        ));
    }

    pub fn price(&mut self, asset: &str, unit: &str, price: &str) {
        let price = Amount(parse_amount(price).unwrap());
        self.record(Record::Price(Price {
            asset: asset.into(),
            unit: unit.into(),
            price,
            as_of: None,
        }));
    }

    pub fn open_review(&mut self, id: &str, action: &Value, reason: Reason) {
        let action = Action::Tool(tool(action));
        self.review(id, action, &reason.because(""));
    }

    /// Opens the review that asking for the action would.
    pub fn refer(&mut self, id: &str, action: &Value) {
        let action = Action::Tool(tool(action));
        let question =
            Question { action: &action, is_indirect: false, review: None, now: self.now };
        let refusal =
            decision::preflight(&self.state, &self.state.sessions[&self.handle], &question);
        self.review(id, action, &refusal.unwrap_err());
    }

    fn review(&mut self, id: &str, action: Action, refusal: &Refusal) {
        let approvals = self.state.sessions[&self.handle].approvals_needed();
        let item =
            Item::new(id.into(), self.session.clone(), action, refusal, approvals, at(LIFETIME));
        self.record(Record::Review(item.into()));
    }

    pub fn rule(&mut self, id: &str, seed: u8, decision: Decision, is_verifier: bool) {
        let action_hash = self.state.review(id).unwrap().1.item.action_hash;
        let ruling = Ruling { review_id: id.into(), action_hash, decision };
        self.record(Record::Approval(Box::new(Approval {
            session: self.session.clone(),
            signed: Statement::sign(&ruling, &key(seed)).unwrap(),
            ruling,
            approver: format!("approver-{seed}"),
            key: public(seed),
            is_verifier,
            is_only_verifier: is_verifier,
        })));
    }

    pub fn preflight(&self, action: &Action) -> Result<Allowance, Reason> {
        let question = Question { action, is_indirect: false, review: None, now: self.now };
        decision::preflight(&self.state, &self.state.sessions[&self.handle], &question)
            .map_err(|refusal| refusal.reason)
    }

    pub fn tool_pass(&self, action: &Value) -> Pass {
        self.pass_on(
            &format!("p{}", self.log.len()),
            &terms(Action::Tool(tool(action)), Some(1), None),
        )
    }

    /// Commits under a fresh pass.
    pub fn act(&mut self, action: &Value) -> Reason {
        self.commit(&signed(&self.tool_pass(action)), action)
    }

    /// Commits under a fresh pass of the node's own that cites a review.
    pub fn act_citing(&mut self, review: &str, action: &Value) -> Reason {
        self.verifier.issuers[0].is_node = true;
        let mut pass = self.tool_pass(action);
        pass.authority.requested_ref = Some(format!("{BY_REVIEW}{review}"));
        self.commit(&signed(&pass), action)
    }

    pub fn commit(&mut self, file: &str, action: &Value) -> Reason {
        let decided = self.verifier.verify(file.as_bytes(), self.now.wall).and_then(|pass| {
            let (session, role, now) = (Some(&*self.session), self.role, self.now);
            let presentation = Presentation { pass: &pass, session, role, is_indirect: false, now };
            decision::commit(&self.state, &presentation, &tool(action), &self.capacity)
        });
        let Commit { session, admission, mut receipt } = match decided {
            Ok(commit) => commit,
            Err(refusal) => return refusal.reason,
        };
        admission.into_iter().for_each(|admission| self.record(Record::Pass(admission.into())));
        let grant = receipt.grant.unwrap();
        self.state.complete(&mut receipt, session, grant, 0);
        self.record(Record::Receipt(receipt));
        Reason::Authorized
    }

    /// Reports on the latest commit.
    pub fn outcome(&mut self) {
        let receipt_sequence = self.state.receipts;
        self.record(Record::Outcome(Outcome {
            session: self.session.clone(),
            receipt_sequence,
            receipt_digest: self.state.sessions[&self.handle].awaited[&receipt_sequence].0.unwrap(),
            status: "ok".into(),
            result_sha256: None,
            http_status: None,
            interim: false,
        }));
    }
}
