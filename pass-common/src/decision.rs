//! The decision: stage by stage, the first rule that refuses gives the one reason code.
//!
//! The `validate` stage is in [`crate::verifier`]. Nothing here changes anything: the caller logs
//! the [`Admission`], and applying that record spends the nonce.

use jiff::Timestamp;

use crate::{
    abi::Handle,
    action::Action,
    canonical::Digest,
    nonces::Nonces,
    reason::{Lane, Reason::*, Refusal},
    record::{Admission, Lease, PassRef},
    state::{Session, State},
    verifier::VerifiedPass,
};

/// One moment on both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub wall: Timestamp,
    /// Counts suspend, and never jumps. Deadlines are kept on it.
    pub boot_ns: u64,
}

impl Now {
    pub fn boot_ns_at(self, time: Timestamp) -> u64 {
        let ahead = time.duration_since(self.wall).as_nanos();
        (i128::from(self.boot_ns) + ahead).clamp(1, u64::MAX.into()) as u64
    }
}

/// A pass that asks to become a grant.
pub struct Presentation<'a> {
    pub pass: &'a VerifiedPass,
    /// The session that presents it. Without one, it is for the session that it names.
    pub session: Option<&'a str>,
    pub role: Role,
    pub now: Now,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The grant ends with the pass.
    Single,
    /// The daemon minted the pass, and will renew it until then.
    Renewable { until_boot_ns: u64 },
    /// The daemon minted the pass as one that the session has without asking.
    Base,
    /// The daemon minted the pass to move this grant's deadline.
    Successor(Handle),
}

/// What the node has room for.
pub struct Capacity {
    pub max_passes: usize,
    pub max_passes_per_session: usize,
    /// A free grant slot in the kernel.
    pub free_slot: Option<u32>,
    pub log_has_room: bool,
}

/// Decides on a pass. The node may still find that it cannot enforce the action.
pub fn decide(
    state: &State,
    presentation: &Presentation,
    capacity: &Capacity,
) -> Result<Admission, Refusal> {
    let Presentation { pass, now, role, .. } = *presentation;
    let name = presentation.session.or(pass.holder.runtime_session_id.as_deref());
    let found = name.and_then(|name| state.session(name));

    let action = decode(pass)?;

    let (session_handle, session) = resolve(pass, name, found)?;
    let nonce_key = check_pass(state, session, presentation, &action)?;
    let (uses, shared) = evaluate(state, pass)?;
    check_freshness(session, pass)?;
    let grant = commit(state, session, role, capacity)?;

    let lease = Lease {
        session: session_handle,
        action,
        action_hash: pass.action_binding.allowed_fingerprint,
        key_id: pass.issuer.key_ref.as_str().into(),
        uses,
        bytes: pass.authority.granted.constraints.max_bytes,
        shared,
        renew_until_boot_ns: match role {
            Role::Renewable { until_boot_ns } => Some(until_boot_ns),
            Role::Base => Some(u64::MAX),
            Role::Single | Role::Successor(_) => None,
        },
        base: role == Role::Base,
    };
    Ok(Admission {
        session: session.id.clone(),
        grant,
        pass: PassRef {
            pass_id: pass.pass_id.as_str().into(),
            nonce: pass.nonce.as_str().into(),
            expires_at: pass.validity.expires_at,
        },
        nonce_key,
        expires_boot_ns: now.boot_ns_at(pass.validity.expires_at),
        deadline_boot_ns: now.boot_ns_at(pass.ends_at()),
        lease: (!matches!(role, Role::Successor(_))).then_some(lease),
        signed: pass.signed(),
    })
}

fn decode(pass: &VerifiedPass) -> Result<Action, Refusal> {
    let canonical = serde_json::from_str(pass.action_binding.canonical_action.0.get());
    let canonical = canonical.map_err(|error| InvalidExecutionContext.because(error))?;
    let action =
        Action::decode(&canonical).map_err(|error| InvalidExecutionContext.because(error))?;
    let metered = pass.authority.granted.constraints.max_bytes.is_some();
    InvalidExecutionContext
        .when(metered && !action.is_metered(), || "max_bytes applies to network actions alone")?;
    InvalidExecutionContext.when(
        pass.revocation_binding.digest.is_some(),
        || "this node keeps no revocation digest; bind the pass to the session's epoch instead",
    )?;
    Ok(action)
}

fn resolve<'a>(
    pass: &VerifiedPass,
    name: Option<&str>,
    found: Option<(Handle, &'a Session)>,
) -> Result<(Handle, &'a Session), Refusal> {
    let Some((handle, session)) = found.filter(|(_, session)| session.open) else {
        return Err(ActorNotAuthorized.because(match name {
            Some(name) => format!("no session {name:?} is open on this node"),
            None => "the pass names no session; present it with --session NAME".into(),
        }));
    };
    let (named, actual) = (&pass.holder, &session.opening.binding.holder);
    ActorNotAuthorized.when(
        named.runtime_session_id.is_none() && !pass.may_be_unbound(),
        || "the pass names no session, and its issuer is not trusted for unbound passes",
    )?;
    for (member, named, actual) in [
        ("session", &named.runtime_session_id, &actual.runtime_session_id),
        ("agent", &named.agent_id, &actual.agent_id),
        ("principal", &named.principal_id, &actual.principal_id),
        ("workspace", &named.workspace_id, &actual.workspace_id),
    ] {
        ActorNotAuthorized.when(differs(named, actual), || mismatch(member, named, actual))?;
    }
    Ok((handle, session))
}

fn check_pass(
    state: &State,
    session: &Session,
    presentation: &Presentation,
    action: &Action,
) -> Result<Digest, Refusal> {
    let Presentation { pass, now, role, .. } = *presentation;
    let revoked_with_session = match &pass.revocation_binding.epoch {
        Some(epoch) => session.revoked_epochs.contains(epoch),
        None => session.revoked_at.is_some_and(|time| pass.validity.issued_at <= time),
    };
    let chain_ended = matches!(role, Role::Successor(grant) if !state.grants.get(&grant).is_some_and(|grant| state.stands(grant)));
    PassRevoked.when(
        state.revoked_passes.contains(&pass.pass_id) || chain_ended,
        || "the pass was revoked",
    )?;
    PassRevoked.when(
        state.revoked_fingerprints.contains(&pass.action_binding.allowed_fingerprint),
        || "every pass for this action was revoked",
    )?;
    PassRevoked.when(
        revoked_with_session,
        || "the session's passes were revoked after this one was issued",
    )?;

    pass.check_window(now.wall)?;
    PassExpired.when(
        state.nonces.may_be_forgotten(pass.validity.expires_at),
        || "this node has already seen the pass's expiry time go by; check the clock",
    )?;
    let nonce_key = Nonces::key(&pass.issuer.id, &pass.nonce);
    NonceReplayed.when(
        state.nonces.is_spent(&nonce_key),
        || "the pass has been admitted before; issue a new one",
    )?;

    let granted = &pass.authority.granted;
    let target = action.target();
    let within = granted.operations.iter().any(|operation| operation == action.operation())
        && [&granted.destinations, &granted.resource_scope]
            .iter()
            .all(|list| list.is_empty() || list.contains(&target));
    ActionMismatch
        .when(!within, || "the action lies outside the authority that the pass grants")?;
    ActionMismatch.when(
        granted.constraints.renews.is_some() != matches!(role, Role::Successor(_)),
        || "a successor pass only prolongs its own grant",
    )?;
    Ok(nonce_key)
}

/// How many uses the pass gets, and from which shared budget.
fn evaluate(state: &State, pass: &VerifiedPass) -> Result<(u64, Option<Digest>), Refusal> {
    let budget = &pass.budget;
    let shared = budget.aggregate_key.as_ref().map(|key| Nonces::key(&pass.issuer.id, key));
    let drawn = shared.and_then(|key| state.shared_budgets.get(&key)).copied().unwrap_or(0);
    let uses = budget.limit.saturating_sub(budget.consumed + drawn);
    BudgetExhausted.when(uses == 0, || {
        format!("all {} uses of the budget are spent or leased", budget.limit)
    })?;
    Ok((uses, shared))
}

fn check_freshness(session: &Session, pass: &VerifiedPass) -> Result<(), Refusal> {
    let current = &session.opening.binding;
    let drift = |reason: crate::reason::Reason, member, bound, current| {
        reason.when(differs(bound, current), || mismatch(member, bound, current))
    };
    drift(
        PolicyDrift,
        "policy digest",
        &pass.policy_binding.policy_digest,
        &current.policy_digest,
    )?;
    drift(StateDrift, "state digest", &pass.state_binding.state_digest, &current.state_digest)?;
    for (name, bound) in &pass.state_binding.predicates {
        PredicateDrift.when(session.opening.predicates.get(name) != Some(bound), || {
            format!("the session's predicate {name:?} is not {bound}")
        })?;
    }
    drift(EpochDrift, "epoch", &pass.revocation_binding.epoch, &current.epoch)?;
    let privacy = &pass.privacy_profile;
    PrivacyExposed.when(
        privacy.fast_lane_requires_minimized && privacy.disclosure != "minimized",
        || {
            format!(
                "the fast lane needs minimized disclosure, and the pass has {:?}",
                privacy.disclosure
            )
        },
    )?;
    VerifierRequired.when(
        pass.commit_profile.remote_verifier_required,
        || "the pass needs an outside verifier",
    )?;
    ReviewRequired
        .when(pass.commit_profile.lane != Lane::Fast, || "the pass is not for the fast lane")?;
    ReviewRequired.when(!matches!(&*pass.risk.class, "low" | "medium"), || {
        format!("a pass of risk class {:?} needs approval", pass.risk.class)
    })
}

/// Nothing live is evicted: the newcomer is refused.
fn commit(
    state: &State,
    session: &Session,
    role: Role,
    capacity: &Capacity,
) -> Result<Handle, Refusal> {
    let grant = if let Role::Successor(grant) = role {
        grant
    } else {
        let Capacity { max_passes, max_passes_per_session, .. } = *capacity;
        let is_counted = role != Role::Base;
        CapacityExceeded.when(is_counted && session.grants.len() - session.base_grants >= max_passes_per_session, || {
            format!("the session holds {max_passes_per_session} live passes (max_passes_per_session); revoke some or let them expire")
        })?;
        let slot = capacity.free_slot.filter(|_| !is_counted || state.grants.len() - state.base_grants < max_passes).ok_or_else(|| {
            CapacityExceeded.because(format_args!("the node holds {max_passes} live passes (max_passes); revoke some or let them expire"))
        })?;
        Handle::new(state.serial + 1, slot)
    };
    ReceiptUnavailable
        .when(!capacity.log_has_room, || "the log's disk is full; free some space")?;
    Ok(grant)
}

/// A pass that leaves a value null is not bound to it.
fn differs(bound: &Option<String>, current: &Option<String>) -> bool {
    bound.is_some() && bound != current
}

fn mismatch(member: &str, bound: &Option<String>, current: &Option<String>) -> String {
    let [bound, current] = [bound, current].map(|value| value.as_deref().unwrap_or_default());
    format!("the pass is for the {member} {bound:?}, and the session has {current:?}")
}
