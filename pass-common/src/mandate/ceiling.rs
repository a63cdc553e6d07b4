//! The most that an administrator lets a member's session have, whatever its own mandate says.

use serde::{Deserialize, Serialize};

use super::{Effect, Mandate, Match, Policy, Rule};
use crate::{action::Action, spelling::List};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ceiling {
    /// Each pass must lie within one of these rules.
    pub allowed: Policy,
    /// These join the member's own mandate. So a ceiling can allow `*` and prohibit one host,
    /// which no mandate can.
    prohibited: List<Rule>,
}

impl TryFrom<Mandate> for Ceiling {
    type Error = String;

    fn try_from(mut mandate: Mandate) -> Result<Self, String> {
        let limits = mandate.allow.iter().map(|rule| &rule.limits).chain([&mandate.limits]);
        if !mandate.review.is_empty()
            || mandate.review_the_rest == Some(true)
            || mandate.allow.iter().any(|rule| rule.verifier == Some(true))
            || limits
                .flatten()
                .any(|limits| limits.review_above.or(limits.daily_review_above).is_some())
        {
            return Err("a ceiling sends nothing to review, because members decide their own; allow it or prohibit it".into());
        }
        if mandate.actor.is_some() || mandate.subject.is_some() || !mandate.environment.is_empty() {
            return Err(
                "a ceiling is for every member; leave out actor, subject and environment".into()
            );
        }
        let mut prohibited = std::mem::take(&mut mandate.prohibited);
        let unreadable = std::mem::take(&mut mandate.deny_read).0.into_iter().map(Action::Read);
        let unwritable = std::mem::take(&mut mandate.deny_write).0.into_iter().map(Action::Write);
        prohibited.0.extend(unreadable.chain(unwritable).map(Rule::naming));
        // Credentials need a subject, which is each member.
        mandate.subject = Some("member".into());
        Ok(Self { allowed: mandate.try_into()?, prohibited })
    }
}

impl Ceiling {
    /// A member's mandate as it is in force. `names_programs` is whether a flag beside it does.
    pub fn impose(
        &self,
        mut mandate: Mandate,
        member: &str,
        names_programs: bool,
    ) -> Result<Mandate, String> {
        let ceiling = &self.allowed.mandate;
        if mandate.subject.get_or_insert(member.into()) != member {
            return Err(format!(
                "a member acts only for their own account; leave out subject, or write {member:?}"
            ));
        }
        mandate.prohibited.0.extend(self.prohibited.iter().cloned());
        mandate.required_credentials.0.extend(ceiling.required_credentials.iter().cloned());
        mandate.expires =
            mandate.expires.into_iter().chain(ceiling.expires).min_by_key(|time| time.0);
        if !names_programs && mandate.allow.iter().all(|rule| rule.exec.is_empty()) {
            let programs = ceiling.allow.iter().flat_map(Rule::kernel_actions);
            let programs = programs.filter(|action| matches!(action, Action::Exec(_)));
            mandate.allow.0.extend(programs.map(Rule::naming));
        }
        Ok(mandate)
    }

    /// Whether the ceiling has no say: it names no program, and so any may run.
    pub fn leaves_open(&self, action: &Action) -> bool {
        matches!(action, Action::Exec(_)) && !self.allowed.allows_programs()
    }

    /// The narrowest rule that covers a kernel action. A path that is protected, or goes through a
    /// symlink, takes one for that very path or for `/`.
    pub fn rule_for(&self, action: &Action, is_indirect: bool) -> Option<Match<'_>> {
        let counts = |found: &Match| {
            let fits = |scope: &Action| {
                !is_indirect || [&*action.target(), "/"].contains(&&*scope.target())
            };
            found.effect == Effect::Allow && found.scope.is_some_and(fits)
        };
        // Connecting to a socket takes the right to write it, also for the kernel.
        let as_file = || match action {
            Action::Unix(socket) => socket.as_str().parse().ok().map(Action::Write),
            _ => None,
        };
        self.allowed
            .matches(action)
            .find(counts)
            .or_else(|| self.allowed.matches(&as_file()?).find(counts))
    }
}
