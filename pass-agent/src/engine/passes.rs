//! Passes that come from outside: presented, committed under, and revoked.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use hyper::body::Bytes;
use jiff::Timestamp;
use pass_common::{
    abi::{Handle, Scope},
    action::Action,
    decision::{self, Capacity, Now, Presentation, Role},
    reason::{Lane, Reason, Refusal},
    record::{Admission, Gate, Outcome, Receipt, Record, Revocation, Revoked},
    spelling::clip,
    tool::ToolAction,
    verifier::{self, VerifiedPass, Verifier},
};

use super::{Effect, Engine, Pending};
use crate::{
    plan::{Plan, Planner, Subject},
    protocol::{Count, OutcomeReport, Verdict},
    sys,
};

pub enum Step {
    Decided(Box<Verdict>),
    /// Nothing refuses so far. Plan this off the engine's thread, and come again.
    NeedsPlan(Subject),
    /// Nothing refuses so far. Come again, with any plan, once the fleet has answered.
    Waits(Pending, Option<Box<Result<Plan>>>),
}

/// A pass file, and what a list of issuers made of it.
#[derive(Clone)]
pub struct Verified {
    file: Bytes,
    by: Arc<Verifier>,
    result: Result<Arc<VerifiedPass>, Refusal>,
}

/// What was refused, for its receipt and its review.
pub(super) struct Attempt<'a> {
    pub operation: &'static str,
    pub session: Option<&'a str>,
    pub pass_id: Option<String>,
    pub action: Option<Action>,
}

impl Verified {
    pub fn new(file: Bytes, by: Arc<Verifier>, now: Timestamp) -> Self {
        Self { result: by.verify(&file, now).map(Arc::new), file, by }
    }

    pub fn may_come_again(&self) -> bool {
        self.result.as_ref().is_ok_and(|pass| pass.budget.limit > 1)
    }

    fn attempt<'a>(&'a self, operation: &'static str, session: Option<&'a str>) -> Attempt<'a> {
        let pass = self.result.as_ref().ok();
        Attempt {
            operation,
            session: session.or(pass.and_then(|pass| pass.holder.runtime_session_id.as_deref())),
            pass_id: pass
                .map(|pass| pass.pass_id.clone())
                .or_else(|| verifier::claimed_id(&self.file)),
            action: pass.and_then(|pass| pass.action().ok()),
        }
    }
}

impl Engine {
    /// A refused pass leaves a receipt, and changes nothing else.
    pub fn present(
        &mut self,
        verified: Verified,
        session: Option<&str>,
        plan: Option<Result<Plan>>,
    ) -> Step {
        let now = sys::now();
        let verified = self.under_current_issuers(verified, now);
        let admit = |engine: &mut Self, pass: &VerifiedPass| {
            engine.require_contact()?;
            let admission = engine.decide(pass, session, Role::Single, plan.as_ref(), now)?;
            let subject =
                engine.subject(admission.lease.as_ref().expect("only a successor has no lease"));
            if plan.is_none() && Planner::reads_files(&subject.action) {
                return Ok(Step::NeedsPlan(subject));
            }
            // A pass that this node cannot enforce stays free for another.
            if !matches!(plan, Some(Err(_)))
                && let Some(pending) = engine.await_fleet(Some((pass, &admission)), &[])?
            {
                return Ok(Step::Waits(pending, plan.map(Box::new)));
            }
            engine
                .admit(admission, plan, now)
                .map(|()| Verdict::new(Some(pass.pass_id.clone()), Ok(())).into())
        };
        let step = verified.result.clone().and_then(|pass| admit(self, &pass));
        step.unwrap_or_else(|refusal| {
            self.refuse(verified.attempt("present", session), refusal).into()
        })
    }

    /// The API gate. The caller learns of a commit only once its receipt is on disk.
    pub fn commit_action(
        &mut self,
        verified: Verified,
        action: &str,
        session: Option<&str>,
    ) -> Step {
        let now = sys::now();
        let verified = self.under_current_issuers(verified, now);
        let performed =
            ToolAction::parse(action).map_err(|why| Reason::InvalidExecutionContext.because(why));
        let commit = |engine: &mut Self, pass: &VerifiedPass| {
            engine.require_contact()?;
            let (presentation, capacity) = (
                Presentation { pass, session, role: Role::Single, is_indirect: false, now },
                engine.capacity(),
            );
            let decision::Commit { session, admission, receipt } =
                decision::commit(&engine.state, &presentation, &performed.clone()?, &capacity)?;
            let admitted = admission.as_ref().map(|admission| (pass, admission));
            if let Some(pending) = engine.await_fleet(admitted, std::slice::from_ref(&receipt))? {
                return Ok(Step::Waits(pending, None));
            }
            admission.map_or(Ok(()), |admission| engine.admit(admission, None, now))?;
            let grant = receipt.grant.unwrap_or_default();
            engine.record_receipt(now.wall, session, (grant, 0), receipt);
            if pass.budget.limit == 1 {
                engine.end_grant(grant);
            }
            Ok(Verdict {
                receipt_sequence: Some(engine.state.receipts),
                ..Verdict::new(Some(pass.pass_id.clone()), Ok(()))
            }
            .into())
        };
        verified.result.clone().and_then(|pass| commit(self, &pass)).unwrap_or_else(|refusal| {
            self.refuse(
                Attempt {
                    action: performed.ok().map(Action::Tool),
                    ..verified.attempt("commit", session)
                },
                refusal,
            )
            .into()
        })
    }

    /// Enriches a commit's receipt, and frees the resource that it held.
    pub fn report_outcome(
        &mut self,
        name: &str,
        OutcomeReport { receipt_sequence, status, result_sha256 }: OutcomeReport,
    ) -> Result<()> {
        ensure!(
            (1..=64).contains(&status.len()),
            "a status is a word of up to 64 bytes, such as succeeded or failed"
        );
        self.require_room()?;
        let (_, session) = self.session_named(name)?;
        let receipt_digest = session.awaited.get(&receipt_sequence).and_then(|(digest, _)| *digest).with_context(|| {
            format!(
                "the session has no commit with receipt {receipt_sequence} that awaits an outcome"
            )
        })?;
        self.record(Record::Outcome(Outcome {
            session: session.id.clone(),
            receipt_sequence,
            receipt_digest,
            status,
            result_sha256,
            http_status: None,
            interim: false,
        }));
        Ok(())
    }

    /// Ends the grants in the kernel, then records why. Counts those that were live.
    pub fn revoke(&mut self, mut revoked: Revoked) -> Result<Count> {
        check_revocation(&revoked)?;
        if let Revoked::Session(name) | Revoked::Epoch(Some(name)) = &mut revoked {
            *name = self.session_named(name)?.1.id.clone();
        }
        for session in self.state.sessions_under(&revoked) {
            self.kernel.session(session).generation.add(1);
        }
        let count = self
            .state
            .grants_under(&revoked)
            .into_iter()
            .filter(|grant| self.end_grant(*grant))
            .count();
        self.record(Record::Revocation(Revocation { revoked }));
        Ok(Count { count, nodes: None })
    }

    /// Leaves a receipt and, for the slow lane, opens a review.
    pub(super) fn refuse(
        &mut self,
        Attempt { operation, session, pass_id, action }: Attempt,
        refusal: Refusal,
    ) -> Verdict {
        let session = session
            .and_then(|name| self.state.session(name))
            .map_or(Handle::NONE, |(handle, _)| handle);
        let reviewable = action.as_ref().filter(|_| refusal.reason.lane() == Lane::Slow);
        let review_id = reviewable.and_then(|action| self.open_review(session, action, &refusal));
        if self.log.has_room() {
            let target = action
                .as_ref()
                .map(|action| {
                    if let Action::Http(scope) = action {
                        scope.request.target()
                    } else {
                        action.target()
                    }
                })
                .or(pass_id.clone())
                .unwrap_or_default();
            let receipt = Receipt {
                pass_id: pass_id.as_deref().map(Into::into),
                action_hash: action.map(|action| action.fingerprint()),
                detail: Some(clip(&refusal.detail)),
                review_id: review_id.clone(),
                ..Receipt::new(Gate::Api, operation, clip(&target), refusal.reason)
            };
            self.record_receipt(Timestamp::now(), session, (Handle::NONE, 0), receipt);
        }
        Verdict { review_id, ..Verdict::new(pass_id, Err(refusal)) }
    }

    pub(super) fn decide(
        &mut self,
        pass: &VerifiedPass,
        session: Option<&str>,
        role: Role,
        plan: Option<&Result<Plan>>,
        now: Now,
    ) -> Result<Admission, Refusal> {
        let is_indirect = matches!(plan, Some(Ok(plan)) if plan.insight.is_indirect());
        let capacity = self.capacity();
        decision::decide(
            &self.state,
            &Presentation { pass, session, role, is_indirect, now },
            &capacity,
        )
    }

    /// The only way into the kernel's grants. Without a plan, it must be one that reads no file.
    pub(super) fn admit(
        &mut self,
        admission: Admission,
        plan: Option<Result<Plan>>,
        now: Now,
    ) -> Result<(), Refusal> {
        let handle = admission.grant;

        let inspected = admission
            .lease
            .as_ref()
            .and_then(|lease| Some((lease.session, self.config.inspected(&lease.action)?)));
        inspected
            .iter()
            .try_for_each(|(session, origin)| self.plan_inspection(*session, origin).map(drop))?;
        match &admission.lease {
            None => self.effects.push(Effect::Renew(handle)),
            Some(lease) if matches!(lease.action, Action::Tool(_)) => self.slots.take_next_free(),
            Some(lease) => {
                // Marks allow nothing by themselves, and protections must be there before the grant.
                let plan = plan.unwrap_or_else(|| self.planner.plan(&self.subject(lease)));
                let marked = plan.and_then(|plan| {
                    self.kernel
                        .marks()
                        .add(&self.kernel, lease.session, &plan.marks)
                        .map(|()| plan.scope)
                });
                let unenforceable = |error: anyhow::Error| {
                    Reason::InvalidExecutionContext.because(format_args!("{error:#}"))
                };
                let scope =
                    marked.map_err(|error| error.downcast().unwrap_or_else(unenforceable))?;
                self.check_fixed(lease)?;
                self.effects
                    .push(Effect::Install(handle, Scope { session: lease.session, ..scope }));
                self.slots.take_next_free();
            }
        }
        self.record_at(now.wall, Record::Pass(Box::new(admission)));
        self.schedule(handle);
        inspected.map_or(Ok(()), |(session, origin)| self.inspect(session, origin))
    }

    fn capacity(&mut self) -> Capacity {
        Capacity {
            max_passes: self.config.max_passes,
            max_passes_per_session: self.config.max_passes_per_session,
            free_slot: self.slots.next_free(),
            log_has_room: self.log.has_room(),
            session_quota: self.config.session_quota.0,
        }
    }

    /// Verifies again if the issuers have changed, or the key has expired, since that was done.
    fn under_current_issuers(&mut self, verified: Verified, now: Now) -> Verified {
        self.reload_config();
        let current = self.verifier.borrow().clone();
        let has_lapsed =
            verified.result.as_ref().is_ok_and(|pass| !pass.issuer().is_valid_at(now.wall));
        if Arc::ptr_eq(&verified.by, &current) && !has_lapsed {
            verified
        } else {
            Verified::new(verified.file, current, now.wall)
        }
    }
}

pub fn check_revocation(revoked: &Revoked) -> Result<()> {
    if let Revoked::Pass(id)
    | Revoked::Identity(id)
    | Revoked::Credential(id)
    | Revoked::Approver(id)
    | Revoked::Suspension(id)
    | Revoked::Withdrawal(id) = revoked
    {
        ensure!((1..=512).contains(&id.len()), "a name or an id has 1 to 512 bytes");
    }
    Ok(())
}

impl From<Verdict> for Step {
    fn from(verdict: Verdict) -> Self {
        Self::Decided(Box::new(verdict))
    }
}
