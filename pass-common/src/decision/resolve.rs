//! The `resolve` stage: who presents, under whose authority, and who has approved.

use super::{Allowance, Now, Presentation};
use crate::{
    abi::Handle,
    canonical::Digest,
    pass::{BY_OPERATOR, BY_REVIEW},
    reason::{Reason::*, Refusal},
    review::Status,
    state::{Session, Standing, State},
    verifier::VerifiedPass,
};

#[derive(Clone, Copy, Default)]
pub struct Approved {
    /// Distinct keys.
    pub count: usize,
    /// They saw this very action in the slow lane.
    pub in_review: bool,
    pub by_verifier: bool,
}

impl Approved {
    pub fn of_pass(session: &Session, pass: &VerifiedPass, now: Now) -> Self {
        let reviewed = Self::by_review(
            session,
            review_of(pass),
            &pass.action_binding.allowed_fingerprint,
            now,
        );
        // The node signs what sessions ask for too, so its key alone approves nothing.
        let by_issuer = if pass.issuer().is_node {
            pass.authority.requested_ref.as_deref() == Some(BY_OPERATOR)
        } else {
            pass.issuer().trust.approvals
        };
        Self { count: reviewed.count.max(by_issuer.into()), ..reviewed }
    }

    pub fn by_review(session: &Session, id: Option<&str>, action_hash: &Digest, now: Now) -> Self {
        let review = id.and_then(|id| session.reviews.get(id));
        let review = review.filter(|review| {
            review.item.action_hash == *action_hash && review.status(now.wall) == Status::Approved
        });
        review.map_or(Self::default(), |review| Self {
            count: review.approvers.len(),
            in_review: review.approvers.len() >= session.approvals_needed(),
            by_verifier: !review.verifiers.is_empty(),
        })
    }
}

/// The review whose approval minted the pass.
pub fn review_of(pass: &VerifiedPass) -> Option<&str> {
    pass.authority
        .requested_ref
        .as_deref()?
        .strip_prefix(BY_REVIEW)
        .filter(|_| pass.issuer().is_node)
}

pub fn holder<'a>(
    state: &'a State,
    presentation: &Presentation,
) -> Result<(Handle, &'a Session), Refusal> {
    let pass = presentation.pass;
    let name = presentation.session.or(pass.holder.runtime_session_id.as_deref());
    let Some((handle, session)) =
        name.and_then(|name| state.session(name)).filter(|(_, session)| session.open)
    else {
        return Err(ActorNotAuthorized.because(match name {
            Some(name) => format!("no session {name:?} is open on this node"),
            None => "the pass names no session; present it with --session NAME".into(),
        }));
    };
    let (named, actual) = (&pass.holder, &session.opening.binding.holder);
    ActorNotAuthorized.when(
        named.runtime_session_id.is_none() && !pass.issuer().unbound,
        || "the pass names no session, and its issuer is not trusted for unbound passes",
    )?;
    for (member, named, actual) in [
        ("session", &named.runtime_session_id, &actual.runtime_session_id),
        ("agent", &named.agent_id, &actual.agent_id),
        ("principal", &named.principal_id, &actual.principal_id),
        ("workspace", &named.workspace_id, &actual.workspace_id),
    ] {
        mismatch(member, named, actual)
            .map_or(Ok(()), |detail| Err(ActorNotAuthorized.because(detail)))?;
    }
    Ok((handle, session))
}

/// Until when the session's mandate and credentials hold.
pub fn authority(state: &State, session: &Session, now: Now) -> Result<Allowance, Refusal> {
    let mut allowance = Allowance::unbounded();
    let Some(mandate) = session.policy.as_ref().map(|policy| &policy.mandate) else {
        return Ok(allowance);
    };
    let standing = mandate.id().and_then(|id| state.mandates.get(&id).copied());
    let agent = &session.opening.binding.holder.agent_id;
    ActorNotAuthorized.when(mandate.actor.is_some() && mandate.actor != *agent, || {
        format!(
            "the mandate is for {:?}, and the session's agent is {:?}",
            mandate.actor.as_deref().unwrap_or_default(),
            agent.as_deref().unwrap_or_default()
        )
    })?;
    ActorNotAuthorized
        .when(standing == Some(Standing::Withdrawn), || "the mandate was withdrawn")?;
    allowance.ends_at = mandate.expires.map_or(allowance.ends_at, |expires| expires.0);
    MandateExpired.when(now.wall >= allowance.ends_at, || {
        format!("the mandate expired at {}", allowance.ends_at)
    })?;
    MandateSuspended.when(standing == Some(Standing::Suspended), || "the mandate is suspended")?;

    let held = mandate.subject.as_ref().and_then(|subject| state.credentials.get(subject));
    let mut refusals = Vec::new();
    for claim in mandate.required_credentials.iter() {
        let candidates = held.into_iter().flat_map(|held| held.values()).filter(|held| {
            held.credential.claim == *claim && held.credential.issued_at <= now.wall
        });
        // One that is not revoked if there is any, and of those the one that lasts longest.
        let best = candidates
            .map(|held| {
                (!state.revoked_credentials.contains(&held.credential.id), &held.credential)
            })
            .max_by_key(|(stands, credential)| {
                (*stands && now.wall < credential.expires_at, credential.expires_at)
            });
        match best {
            None => refusals.push(MissingCredential.because(format_args!(
                "the subject has no credential {claim:?}; add one with `pass-agent credential add`"
            ))),
            Some((_, credential)) if now.wall >= credential.expires_at => {
                refusals.push(CredentialExpired.because(format_args!(
                    "the credential {claim:?} expired at {}",
                    credential.expires_at
                )));
            }
            Some((false, _)) => refusals.push(
                CredentialRevoked.because(format_args!("the credential {claim:?} was revoked")),
            ),
            Some((true, credential)) => {
                allowance.ends_at = allowance.ends_at.min(credential.expires_at);
                allowance.credentials.push(credential.id.clone());
            }
        }
    }
    refusals.into_iter().min_by_key(|refusal| refusal.reason).map_or(Ok(allowance), Err)
}

/// A pass that leaves a value null is not bound to it.
pub fn mismatch(member: &str, bound: &Option<String>, current: &Option<String>) -> Option<String> {
    let bound = bound.as_ref().filter(|_| bound != current)?;
    Some(format!(
        "the pass is for the {member} {bound:?}, and the session has {:?}",
        current.as_deref().unwrap_or_default()
    ))
}
