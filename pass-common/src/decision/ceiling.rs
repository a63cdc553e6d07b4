//! The `evaluate` stage once more, for a member: no approval or flag lifts the ceiling.

use super::{
    Allowance, Question,
    evaluate::{Rest, find_for_tool},
    resolve::Approved,
    risk,
};
use crate::{
    canonical::Digest,
    reason::{Reason::*, Refusal},
    state::{Session, State},
    tool::Facts,
};

/// Narrows `allowance` to the ceiling's bounds, and adds what a commit is charged under it.
pub fn apply(
    state: &State,
    session: &Session,
    question: &Question,
    facts: Option<&Facts>,
    allowance: &mut Allowance,
) -> Result<(), Refusal> {
    let Question { action, is_indirect, now, .. } = *question;
    let member = session.opening.member.as_ref();
    let Some(member) = member.filter(|member| !member.ceiling.leaves_open(action)) else {
        return Ok(());
    };
    let policy = &member.ceiling.allowed;
    let found = match facts {
        Some(facts) => find_for_tool(policy, facts)?.0.ok(),
        None => member.ceiling.rule_for(action, is_indirect),
    };
    let found = found.ok_or_else(|| {
        ActionNotAllowed.because(format_args!(
            "the group's ceiling does not allow {action}; ask the administrator to add it"
        ))
    })?;
    let under_ceiling = |refusal: Refusal| {
        refusal.reason.because(format_args!("under the group's ceiling, {}", refusal.detail))
    };

    if let Some(facts) = facts {
        let mut own = Allowance { earlier: allowance.earlier.clone(), ..Allowance::unbounded() };
        let (rules, approved) = (&[found.rule], Approved::default());
        let context = risk::Context { state, policy, rules, facts, approved, now, member: None };
        risk::assess(&context, &mut own).map_err(under_ceiling)?;
        // The member's own mandate minds who holds a resource.
        if let Some(doubt) = own.doubts.iter().find(|doubt| doubt.reason != ResourceConflict) {
            return Err(under_ceiling(ActionNotAllowed.because(&doubt.detail)));
        }
        allowance.charges.daily.append(&mut own.charges.daily);
    }

    let key = Digest::of(format!("ceiling {}", found.key(facts.map_or("", |facts| &facts.name))));
    let rest = Rest::of(session, found.rule, key, member.since_boot_ns, question, allowance);
    rest.map_err(under_ceiling)?.narrow(allowance);
    allowance.charges.ceiling_rule = Some(key);
    Ok(())
}
