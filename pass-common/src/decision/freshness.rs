//! The `freshness` stage, as far as it is about the pass: what has changed since it was issued.

use super::resolve::{Approved, mismatch};
use crate::{
    action::Action,
    reason::{Lane, Reason::*, Refusal},
    spelling::fold,
    state::Session,
    verifier::VerifiedPass,
};

pub fn doubts(
    session: &Session,
    pass: &VerifiedPass,
    action: &Action,
    approved: Approved,
) -> impl Iterator<Item = Refusal> {
    let (current, privacy) = (&session.opening.binding, &pass.privacy_profile);
    let changed = pass
        .state_binding
        .predicates
        .iter()
        .find(|(name, bound)| session.opening.predicates.get(*name) != Some(bound));
    let schema = || match action {
        Action::Tool(tool) => session.tool_schemas.get(&fold(&tool.name())).cloned(),
        _ => None,
    };
    let bound_schema = &pass.authority.granted.constraints.tool_schema_digest;
    let is_exposed = privacy.fast_lane_requires_minimized
        && (privacy.disclosure != "minimized" || privacy.material_class.starts_with("raw"));
    let is_risky = !matches!(&*pass.risk.class, "low" | "medium")
        && approved.count < session.approvals_needed();
    let found = [
        (
            PolicyDrift,
            mismatch("policy digest", &pass.policy_binding.policy_digest, &current.policy_digest),
        ),
        (
            StateDrift,
            mismatch("state digest", &pass.state_binding.state_digest, &current.state_digest),
        ),
        (
            PredicateDrift,
            changed.map(|(name, bound)| format!("the session's predicate {name:?} is not {bound}")),
        ),
        (EpochDrift, mismatch("epoch", &pass.revocation_binding.epoch, &current.epoch)),
        (
            ToolSchemaDrift,
            bound_schema.as_ref().and_then(|_| mismatch("tool schema", bound_schema, &schema())),
        ),
        (
            PrivacyExposed,
            is_exposed.then(|| {
                format!(
                    "the fast lane needs minimized material, and the pass has {:?} {:?}",
                    privacy.disclosure, privacy.material_class
                )
            }),
        ),
        (
            VerifierRequired,
            pass.commit_profile
                .remote_verifier_required
                .then(|| "the pass needs an outside verifier".into()),
        ),
        (
            ReviewRequired,
            (pass.commit_profile.lane != Lane::Fast)
                .then(|| "the pass is not for the fast lane".into()),
        ),
        (
            ReviewRequired,
            is_risky.then(|| format!("a pass of risk class {:?} needs approval", pass.risk.class)),
        ),
    ];
    found.into_iter().filter_map(|(reason, detail)| Some(reason.because(detail?)))
}
