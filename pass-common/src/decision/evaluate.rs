//! The `evaluate` stage: what the mandate allows of an action.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::Value;

use super::{Now, resolve::Approved, risk};
use crate::{
    action::{Action, Destination},
    canonical::Digest,
    host::Host,
    mandate::{Effect, Match, Names, Policy, Rule},
    reason::{Reason::*, Refusal},
    record::Charges,
    state::{Session, State},
    tool::Facts,
};

#[derive(Clone, Copy)]
pub struct Question<'a> {
    pub action: &'a Action,
    /// The action's path goes through a symlink, or is protected. That it is spelled like
    /// something in a rule's tree then means nothing, and only a rule for this very path allows it.
    pub is_indirect: bool,
    /// A review that has approved the action.
    pub review: Option<&'a str>,
    pub now: Now,
}

/// The most that a pass for the action may have.
#[derive(Debug)]
pub struct Allowance {
    pub uses: Option<u64>,
    pub bytes: Option<u64>,
    /// When the mandate or a credential expires.
    pub ends_at: Timestamp,
    pub rule_ends_boot_ns: u64,
    pub(super) credentials: Vec<String>,
    pub(super) charges: Charges,
    pub(super) recorded: BTreeMap<String, Value>,
    /// Reasons for the slow lane. They come after every reason to block.
    pub(super) doubts: Vec<Refusal>,
}

impl Allowance {
    pub(super) fn unbounded() -> Self {
        Self {
            uses: None,
            bytes: None,
            ends_at: Timestamp::MAX,
            rule_ends_boot_ns: u64::MAX,
            credentials: Vec::new(),
            charges: Charges::default(),
            recorded: BTreeMap::new(),
            doubts: Vec::new(),
        }
    }

    pub(super) fn first_doubt(&self) -> Result<(), Refusal> {
        self.doubts.iter().min_by_key(|doubt| doubt.reason).cloned().map_or(Ok(()), Err)
    }
}

/// `facts` are those of a tool action. A session without a mandate takes its issuers' word.
pub fn evaluate(
    state: &State,
    session: &Session,
    question: &Question,
    facts: Option<&Facts>,
    approved: Approved,
    mut allowance: Allowance,
) -> Result<Allowance, Refusal> {
    let Some(policy) = session.policy.as_deref() else { return Ok(allowance) };
    let (reviews_the_rest, is_approved) =
        (policy.mandate.review_the_rest == Some(true), approved.count >= policy.approvals_needed());
    let mut rules = Vec::new();
    let found = match facts {
        Some(facts) => find_for_tool(policy, facts, &mut rules)?,
        None => find_for_kernel(policy, question)?,
    };
    let mut review = None;
    let found = match found {
        Ok(found) => Some(found),
        Err(refusal) if reviews_the_rest => review.replace(refusal.detail).and(None),
        Err(refusal) => return Err(refusal),
    };
    if found.is_some_and(|found| found.effect == Effect::Review) {
        review = Some("the mandate sends this to review".into());
    }
    if let Some(facts) = facts {
        let rules: Vec<_> = found.map(|found| found.rule).into_iter().chain(rules).collect();
        review = risk::assess(
            &risk::Context { state, policy, rules: &rules, facts, approved, now: question.now },
            &mut allowance,
        )?
        .or(review);
    }
    // Where the rest goes to review, what lies beyond a rule's bounds is part of the rest.
    if let Some(found) =
        found.filter(|found| !(reviews_the_rest && is_approved && found.effect == Effect::Allow))
    {
        match bound(session, found, question, facts, &mut allowance) {
            Err(refusal) if reviews_the_rest && found.effect == Effect::Allow => {
                review = Some(refusal.detail)
            }
            result => result?,
        }
    }
    if found.is_some_and(|found| found.needs_verifier) && !approved.by_verifier {
        allowance
            .doubts
            .push(VerifierRequired.because("the mandate has an outside verifier decide this"));
    }
    allowance.doubts.extend(review.filter(|_| !is_approved).map(|why| ReviewRequired.because(why)));
    Ok(allowance)
}

/// A prohibition is the outer error. The inner one says that no rule names the action.
type Found<'a> = Result<Result<Match<'a>, Refusal>, Refusal>;

fn find_for_kernel<'a>(
    policy: &'a Policy,
    Question { action, is_indirect, .. }: &Question,
) -> Found<'a> {
    let matches: Vec<_> = policy.matches(action).collect();
    // Reading is prohibited by a rule for reading alone, and writing by either.
    let prohibits = |found: &&Match| {
        found.effect == Effect::Prohibit
            && (!matches!(action, Action::Read(_)) || matches!(found.scope, Some(Action::Read(_))))
    };
    let unreadable = || {
        action.path().filter(|_| matches!(action, Action::Write(_))).and_then(|path| {
            policy.matches(&Action::Read(path.clone())).find(|found| {
                found.effect == Effect::Prohibit && matches!(found.scope, Some(Action::Read(_)))
            })
        })
    };
    if let Some(prohibited) = matches
        .iter()
        .find(prohibits)
        .copied()
        .or_else(unreadable)
        .and_then(|found| found.scope)
        .or_else(|| policy.prohibited_within(action))
    {
        return Err(ActionNotAllowed.because(format_args!("the mandate prohibits {prohibited}")));
    }
    // `*` is any public host, while a pass that names a host also reaches its private addresses.
    let only_as_written = |scope: &Action| {
        *is_indirect
            || matches!(scope, Action::Net(Destination { host: Host::Pattern(any), .. }) if any.is_any())
    };
    let counts = |found: &Match| match (found.effect, found.scope) {
        (Effect::Allow, Some(scope)) if only_as_written(scope) => scope.target() == action.target(),
        (effect, _) => effect != Effect::Prohibit,
    };
    Ok(matches.into_iter().find(counts).ok_or_else(|| {
        let reason = match action.path() {
            _ if !policy.names(action.category()) => ActionNotAllowed,
            Some(_) => AssetNotAllowed,
            None => AdapterNotAllowed,
        };
        reason.because(format_args!("the mandate does not name {action}"))
    }))
}

/// `reviewing` gets the rules that send the action to review.
fn find_for_tool<'a>(
    policy: &'a Policy,
    facts: &Facts,
    reviewing: &mut Vec<&'a Rule>,
) -> Found<'a> {
    let Facts { name, assets, venues, .. } = facts;
    let mandate = &policy.mandate;
    // To narrow, one listed asset is enough. To allow, all must be listed, and one must be given.
    let touches = |names: &Option<Names>, given: &[String]| {
        names.as_ref().is_none_or(|names| given.iter().any(|name| names.may_contain(name)))
    };
    let allows = |own: &Option<Names>, general: &Option<Names>, given: &[String]| match own
        .as_ref()
        .or(general.as_ref())
    {
        Some(names) if given.is_empty() => names.contains(""),
        Some(names) => given.iter().all(|name| names.contains(name)),
        None => given.is_empty(),
    };
    let matches: Vec<_> = policy.tool_matches(facts).collect();
    let narrows = |effect| {
        matches.iter().filter(move |found| {
            found.effect == effect
                && touches(&found.rule.assets, assets)
                && touches(&found.rule.venues, venues)
        })
    };
    ActionNotAllowed.when(narrows(Effect::Prohibit).next().is_some(), || {
        format!("the mandate prohibits {name:?}")
    })?;

    reviewing.extend(narrows(Effect::Review).map(|found| found.rule));

    let on_assets = || {
        matches.iter().filter(|found| {
            found.effect != Effect::Prohibit && allows(&found.rule.assets, &mandate.assets, assets)
        })
    };
    let mut fitting =
        on_assets().filter(|found| allows(&found.rule.venues, &mandate.venues, venues));
    // A rule that only asks for review leaves the allowing rule's limits in force.
    let found =
        fitting.clone().find(|found| found.effect == Effect::Allow).or_else(|| fitting.next());
    Ok(match found {
        Some(found) => Ok(Match {
            effect: narrows(Effect::Review).next().map_or(found.effect, |review| review.effect),
            needs_verifier: found.needs_verifier
                || narrows(Effect::Review).any(|review| review.needs_verifier),
            ..*found
        }),
        None if !policy.names(name) && !policy.names("*") => {
            Err(ActionNotAllowed
                .because(format_args!("the mandate does not name the action {name:?}")))
        }
        None if on_assets().next().is_none() => Err(AssetNotAllowed
            .because(format_args!("the mandate does not allow {name:?} on the assets {assets:?}"))),
        None => Err(AdapterNotAllowed
            .because(format_args!("the mandate does not allow {name:?} at the venues {venues:?}"))),
    })
}

/// What is left of a rule's own bounds.
fn bound(
    session: &Session,
    found: Match,
    question: &Question,
    facts: Option<&Facts>,
    allowance: &mut Allowance,
) -> Result<(), Refusal> {
    let Rule { uses, bytes, ttl, .. } = found.rule;
    let key = found.scope.map_or_else(
        || risk::rule_key(found.rule, facts.map_or("", |facts| &facts.name)),
        |scope| Digest::of(scope.to_string()),
    );
    let [used, sent] = session.drawn.get(&key).copied().unwrap_or_default();
    let uses = uses.map(|uses| uses.saturating_sub(used));
    let bytes =
        bytes.filter(|_| question.action.is_metered()).map(|bytes| bytes.0.saturating_sub(sent));
    let ends =
        ttl.map_or(u64::MAX, |ttl| session.mandate_boot_ns.saturating_add(ttl.0.as_nanos() as u64));
    BudgetExhausted.when(uses == Some(0), || "the rule's uses are spent or leased")?;
    BudgetExhausted.when(bytes == Some(0), || "the rule's bytes are spent or leased")?;
    BudgetExhausted.when(ends <= question.now.boot_ns, || "the rule's ttl has run out")?;
    (allowance.uses, allowance.bytes, allowance.rule_ends_boot_ns, allowance.charges.rule) =
        (uses, bytes, ends, Some(key));
    Ok(())
}
