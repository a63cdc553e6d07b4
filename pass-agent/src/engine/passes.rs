//! Issuing, admitting and revoking passes.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use jiff::{Timestamp, TimestampRound, Unit};
use pass_common::{
    abi::{Handle, Scope},
    decision::{self, Capacity, Now, Presentation, Role},
    pass::{Binding, Pass, SignedPass, Terms, Validity},
    reason::{Reason, Refusal},
    record::{Admission, Gate, Receipt, Record, Revocation, Revoked},
    verifier::{self, VerifiedPass},
};

use super::{Effect, Engine, MILLISECOND};
use crate::{
    config::Config,
    keys,
    plan::{Plan, Planner, Subject},
    protocol::{GrantRequest, Issue, Verdict},
    sys,
};

/// A new pass for `terms` that is valid from `now`, to be signed with `key`.
pub fn draft(
    key: &ed25519_dalek::VerifyingKey,
    binding: Binding,
    terms: &Terms,
    now: Timestamp,
    ttl: Duration,
) -> Pass {
    let id = format!("ps_{:032x}", u128::from_ne_bytes(sys::random()));
    let millisecond =
        TimestampRound::new().smallest(Unit::Millisecond).mode(jiff::RoundMode::Floor);
    let [start, expires_at] = [now, now + ttl].map(|time| time.round(millisecond).unwrap_or(time));
    Pass::new(id, key, binding, terms, Validity { issued_at: start, not_before: start, expires_at })
}

pub enum Presented {
    Decided(Verdict),
    /// Nothing refuses the pass so far. Plan this off the engine's thread, and present it again.
    NeedsPlan(Subject),
}

impl Issue {
    /// By default a pass is for one use and five minutes.
    pub fn terms(self) -> (Terms, Duration) {
        let Self { grant, uses, bytes, aggregate_key, .. } = self;
        let ttl =
            self.ttl_ms.map_or(Duration::from_mins(5), |ms| Duration::from_millis(ms.min(1 << 40)));
        (Terms { grant, uses: uses.or(Some(1)), bytes, aggregate_key }, ttl)
    }
}

impl Engine {
    pub fn issue(&mut self, request: Issue) -> Result<SignedPass> {
        let (_, session) = self.open_session_named(&request.session)?;
        let (binding, limit) = (session.opening.binding.clone(), self.config.max_lifetime);
        let is_default = request.ttl_ms.is_none();
        let (terms, ttl) = request.terms();
        ensure!(
            is_default || ttl <= limit,
            "a pass may live {limit:?} at most (max_lifetime); give a shorter --ttl"
        );
        Ok(draft(&self.key.verifying_key(), binding, &terms, Timestamp::now(), ttl.min(limit))
            .sign(&self.key)?)
    }

    /// A refused pass leaves a receipt, and changes nothing else.
    pub fn present(
        &mut self,
        file: &[u8],
        session: Option<&str>,
        plan: Option<Result<Plan>>,
    ) -> Presented {
        self.reload_issuers();
        let now = sys::now();
        let (pass_id, session, result) = match self.verifier.verify(file, now.wall) {
            Ok(pass) => {
                let result = match self.decide(&pass, session, Role::Single, now) {
                    Ok(admission) => {
                        let subject = self.subject(
                            admission.lease.as_ref().expect("only a successor has no lease"),
                        );
                        if plan.is_none() && Planner::reads_files(&subject.action) {
                            return Presented::NeedsPlan(subject);
                        }
                        self.admit(
                            admission,
                            Some(plan.unwrap_or_else(|| self.planner.plan(&subject))),
                            now,
                        )
                    }
                    Err(refusal) => Err(refusal),
                };
                (
                    Some(pass.pass_id.clone()),
                    session.map(String::from).or(pass.holder.runtime_session_id.clone()),
                    result,
                )
            }
            Err(refusal) => (verifier::claimed_id(file), session.map(String::from), Err(refusal)),
        };
        if let Err(refusal) = &result
            && self.log.has_room()
        {
            let mut receipt = Receipt::new(
                Gate::Api,
                "present",
                pass_id.clone().unwrap_or_default(),
                refusal.reason,
            );
            receipt.pass_id = pass_id.as_deref().map(Into::into);
            receipt.detail = Some(refusal.detail.chars().take(500).collect());
            let session =
                session.and_then(|name| self.state.session(&name)).map(|(handle, _)| handle);
            self.record_receipt(Timestamp::now(), session.unwrap_or_default(), receipt);
        }
        Presented::Decided(Verdict::new(pass_id, result))
    }

    /// Ends the grants in the kernel, then records why. Returns how many were live.
    pub fn revoke(&mut self, mut revoked: Revoked) -> Result<usize> {
        match &mut revoked {
            Revoked::Session(name) | Revoked::Epoch(Some(name)) => {
                *name = self.session_named(name)?.1.id.clone()
            }
            Revoked::Pass(id) => {
                ensure!((1..=256).contains(&id.len()), "a pass id has 1 to 256 bytes")
            }
            Revoked::Fingerprint(_) | Revoked::Epoch(None) => {}
        }
        for session in self.state.sessions_under(&revoked) {
            self.kernel.session(session).generation.add(1);
        }
        let ended = self
            .state
            .grants_under(&revoked)
            .into_iter()
            .filter(|grant| self.end_grant(*grant))
            .count();
        self.record(Record::Revocation(Revocation { revoked }));
        Ok(ended)
    }

    /// Turns a flag into a pass, and admits it like any other.
    pub(super) fn grant(
        &mut self,
        session: Handle,
        request: GrantRequest,
        is_base: bool,
        plan: Plan,
    ) -> Result<(), Refusal> {
        let GrantRequest { grant, uses, bytes, ttl_ms } = request;
        let now = sys::now();
        let until_boot_ns = ttl_ms
            .map_or(u64::MAX, |ms| now.boot_ns.saturating_add(ms.saturating_mul(MILLISECOND)));
        let pass = self.draft(
            session,
            &Terms { grant, uses, bytes, aggregate_key: None },
            now,
            until_boot_ns,
        );
        self.sign_and_admit(
            &pass,
            if is_base { Role::Base } else { Role::Renewable { until_boot_ns } },
            Some(plan),
            now,
        )
    }

    /// Moves a grant's deadline with a successor pass.
    pub(super) fn renew(&mut self, handle: Handle, until_boot_ns: u64) -> Result<(), Refusal> {
        let (grant, now) = (&self.state.grants[&handle], sys::now());
        let lease = &grant.lease;
        let terms = Terms {
            grant: lease.action.clone(),
            uses: Some(lease.uses),
            bytes: lease.bytes,
            aggregate_key: None,
        };
        let mut pass = self.draft(lease.session, &terms, now, until_boot_ns);
        pass.pass_id = format!("{}.{}", grant.first_pass_id, self.log.sequence() + 1);
        pass.authority.granted.constraints.renews = Some(grant.pass.pass_id.to_string());
        self.sign_and_admit(&pass, Role::Successor(handle), None, now)
    }

    pub(super) fn renewal_period(&self) -> Duration {
        self.config.renewal.min(self.config.max_lifetime)
    }

    /// Takes up a changed list of issuers. A file with a mistake leaves the old list in force.
    pub(super) fn reload_issuers(&mut self) {
        let version = sys::file_version(&self.paths.config);
        if std::mem::replace(&mut self.config_version, version) == version {
            return;
        }
        match Config::load(&self.paths.config)
            .and_then(|config| keys::verifier(&config, self.key.verifying_key()))
        {
            Ok(verifier) => {
                self.verifier.issuers = verifier.issuers;
                self.revoke_untrusted();
            }
            Err(error) => tracing::error!("the issuers stay as they were: {error:#}"),
        }
    }

    /// Ends the grants of keys that are no longer trusted.
    pub(super) fn revoke_untrusted(&mut self) {
        let now = Timestamp::now();
        let current = self
            .verifier
            .issuers
            .iter()
            .filter(|issuer| issuer.not_after.is_none_or(|end| now < end));
        let trusted: BTreeSet<_> = current.filter_map(|issuer| issuer.key_id.as_deref()).collect();
        let orphans =
            self.state.grants.iter().filter(|(_, grant)| !trusted.contains(&*grant.lease.key_id));
        for (handle, id) in orphans
            .map(|(handle, grant)| (*handle, grant.pass.pass_id.to_string()))
            .collect::<Vec<_>>()
        {
            if self.end_grant(handle) {
                self.record(Record::Revocation(Revocation { revoked: Revoked::Pass(id) }));
            }
        }
    }

    fn draft(&self, session: Handle, terms: &Terms, now: Now, until_boot_ns: u64) -> Pass {
        let ttl = Duration::from_nanos(until_boot_ns.saturating_sub(now.boot_ns))
            .min(self.renewal_period());
        let binding = self.state.sessions[&session].opening.binding.clone();
        draft(&self.key.verifying_key(), binding, terms, now.wall, ttl)
    }

    fn sign_and_admit(
        &mut self,
        pass: &Pass,
        role: Role,
        plan: Option<Plan>,
        now: Now,
    ) -> Result<(), Refusal> {
        let signed = pass.sign(&self.key).map_err(|error| Reason::MalformedPass.because(error))?;
        let pass = self.verifier.verify(signed.as_str().as_bytes(), now.wall)?;
        let admission = self.decide(&pass, None, role, now)?;
        self.admit(admission, plan.map(Ok), now)
    }

    fn decide(
        &mut self,
        pass: &VerifiedPass,
        session: Option<&str>,
        role: Role,
        now: Now,
    ) -> Result<Admission, Refusal> {
        let capacity = Capacity {
            max_passes: self.config.max_passes,
            max_passes_per_session: self.config.max_passes_per_session,
            free_slot: self.slots.next_free(),
            log_has_room: self.log.has_room(),
        };
        decision::decide(&self.state, &Presentation { pass, session, role, now }, &capacity)
    }

    /// The only way into the kernel's grants. A successor needs no plan.
    fn admit(
        &mut self,
        admission: Admission,
        plan: Option<Result<Plan>>,
        now: Now,
    ) -> Result<(), Refusal> {
        let handle = admission.grant;
        let mut effect = Effect::Renew(handle);
        if let (Some(plan), Some(lease)) = (plan, &admission.lease) {
            // Marks allow nothing by themselves, and protections must be there before the grant.
            let marked = plan.and_then(|plan| {
                self.kernel
                    .marks()
                    .add(&self.kernel, lease.session, &plan.marks)
                    .map(|()| plan.scope)
            });
            let unenforceable = |error: anyhow::Error| {
                Reason::InvalidExecutionContext.because(format_args!("{error:#}"))
            };
            let scope = marked.map_err(|error| error.downcast().unwrap_or_else(unenforceable))?;
            effect = Effect::Install(handle, Scope { session: lease.session, ..scope });
            self.slots.take_next_free();
        }
        self.record_at(now.wall, Record::Pass(Box::new(admission)));
        self.effects.push(effect);
        self.schedule(handle);
        Ok(())
    }
}
