//! The `evaluate` stage: what the mandate allows of an action.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::Value;

use super::{Now, ceiling, resolve::Approved, risk};
use crate::{
    action::Action,
    canonical::Digest,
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
    /// What the actions before this one in a batch will be charged.
    pub(super) earlier: Vec<Charges>,
    /// From the rule, or that there is none.
    pub(super) on_request: bool,
    pub(super) schema: Option<Digest>,
    pub(super) is_unnamed: bool,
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
            earlier: Vec::new(),
            on_request: false,
            schema: None,
            is_unnamed: false,
            doubts: Vec::new(),
        }
    }

    /// Whoever revoked the session's passes did not mean for it to help itself to new ones.
    pub(super) fn doubt_if_revoked(&mut self, session: &Session, fingerprint: Digest) {
        let mut keys = self.charges.rule.into_iter().chain([fingerprint]);
        if session.is_distrusted || keys.any(|key| session.revoked_rules.contains(&key)) {
            self.doubts.push(ReviewRequired.because("the session's pass for this was revoked"));
        }
    }

    pub(super) fn first_doubt(&self) -> Result<(), Refusal> {
        let Some(first) = self.doubts.iter().min_by_key(|doubt| doubt.reason) else {
            return Ok(());
        };
        // One approval answers all of them, so the reviewer is told of all.
        let mut refusal = first.clone();
        for other in self.doubts.iter().filter(|other| other.detail != first.detail) {
            refusal.detail += &format!("; {}", other.detail);
            refusal.needs_approvers |= other.needs_approvers;
            refusal.needs_verifier |= other.needs_verifier;
        }
        Err(refusal)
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
    ActionNotAllowed.when(
        matches!(question.action, Action::Inspect(_) | Action::Observe),
        || "only the node's own base pass can be for this",
    )?;
    let Some(policy) = session.policy.as_deref() else { return Ok(allowance) };
    let (reviews_the_rest, is_approved) =
        (policy.mandate.review_the_rest == Some(true), approved.count >= policy.approvals_needed());
    let (found, reviewing) = match facts {
        Some(facts) => find_for_tool(policy, facts)?,
        None => find_for_kernel(policy, question)?,
    };
    let mut review = None;
    let found = match found {
        Ok(found) => Some(found),
        Err(refusal) if reviews_the_rest => review.replace(refusal.detail).and(None),
        Err(refusal) => return Err(refusal),
    };
    allowance.is_unnamed = found.is_none();
    allowance.on_request = found.is_some_and(|found| found.rule.on_request == Some(true));
    allowance.schema = found.and_then(|found| found.rule.schema);
    // The verifier is the reviewer of a rule that names one.
    let is_verifiers = |rule: &Rule| rule.verifier == Some(true);
    let own = found.filter(|found| found.effect == Effect::Review).map(|found| found.rule);
    if !own.into_iter().chain(reviewing.iter().copied()).all(is_verifiers) {
        review = Some("the mandate sends this to review".into());
    }
    let rules: Vec<_> = found.map(|found| found.rule).into_iter().chain(reviewing).collect();
    if let Some(facts) = facts {
        review = risk::assess(
            &risk::Context {
                state,
                policy,
                rules: &rules,
                facts,
                approved,
                now: question.now,
                member: session.opening.account().map(|account| account.uid),
            },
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
    ceiling::apply(state, session, question, facts, &mut allowance)?;
    if rules.iter().copied().any(is_verifiers) && !approved.by_verifier {
        allowance
            .doubts
            .push(VerifierRequired.because("the mandate has an outside verifier decide this"));
    }
    allowance.doubts.extend(review.filter(|_| !is_approved).map(|why| ReviewRequired.because(why)));
    Ok(allowance)
}

/// The rule that names the action or why there is none, and any others that send it to review.
/// A prohibition is the outer error.
type Found<'a> = Result<(Result<Match<'a>, Refusal>, Vec<&'a Rule>), Refusal>;

fn find_for_kernel<'a>(
    policy: &'a Policy,
    Question { action, is_indirect, .. }: &Question,
) -> Found<'a> {
    let mut matches: Vec<_> = policy.matches(action).collect();
    if matches!(action, Action::Http(_)) {
        // Host and path narrow apart from each other, so the index cannot put these in order.
        let allowed: Vec<_> = matches
            .iter()
            .filter(|found| found.effect == Effect::Allow)
            .flat_map(|found| found.scope)
            .collect();
        matches.retain(|found| {
            found.effect != Effect::Review || !allowed.iter().any(|scope| found.yields_to(scope))
        });
        matches.sort_by_key(|found| (found.effect, found.scope != Some(action)));
    }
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
    let counts = |found: &Match| match (found.effect, found.scope) {
        (Effect::Allow, Some(scope)) if *is_indirect => scope.target() == action.target(),
        (Effect::Allow, Some(scope)) if scope.is_for_any_host() => action.is_for_any_host(),
        (effect, _) => effect != Effect::Prohibit,
    };
    let found = matches.into_iter().find(counts).ok_or_else(|| {
        let reason = match action.path() {
            _ if !policy.names(action.category()) => ActionNotAllowed,
            Some(_) => AssetNotAllowed,
            None => AdapterNotAllowed,
        };
        reason.because(format_args!("the mandate does not name {action}"))
    });
    Ok((found, Vec::new()))
}

pub(super) fn find_for_tool<'a>(policy: &'a Policy, facts: &Facts) -> Found<'a> {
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
                && found.rule.arguments.as_ref().is_none_or(|fields| {
                    facts.arguments().iter().any(|given| fields.catches(given))
                })
        })
    };
    ActionNotAllowed.when(narrows(Effect::Prohibit).next().is_some(), || {
        format!("the mandate prohibits {name:?}")
    })?;

    let on_assets = || {
        matches.iter().filter(|found| {
            found.effect != Effect::Prohibit && allows(&found.rule.assets, &mandate.assets, assets)
        })
    };
    let is_by_adapter = !venues.is_empty() && venues.iter().all(|venue| policy.has_adapter(venue));
    let at_venues = || {
        on_assets().filter(|Match { rule, .. }| {
            allows(&rule.venues, &mandate.venues, venues)
                || is_by_adapter && rule.venues.is_none() && mandate.venues.is_none()
        })
    };
    let mut fitting = at_venues().filter(|Match { effect, rule, .. }| {
        rule.arguments.as_ref().is_none_or(|fields| match effect {
            Effect::Allow => facts.arguments().iter().all(|given| fields.admits(given, false)),
            _ => facts.arguments().iter().any(|given| fields.catches(given)),
        })
    });
    // A rule that only asks for review leaves the allowing rule's limits in force.
    let found =
        fitting.clone().find(|found| found.effect == Effect::Allow).or_else(|| fitting.next());
    let found = match found {
        Some(found) => Ok(*found),
        None if !policy.names(name) && !policy.names("*") => {
            Err(ActionNotAllowed
                .because(format_args!("the mandate does not name the action {name:?}")))
        }
        None if on_assets().next().is_none() => Err(AssetNotAllowed
            .because(format_args!("the mandate does not allow {name:?} on the assets {assets:?}"))),
        None if at_venues().next().is_some() => Err(ActionNotAllowed
            .because(format_args!("the mandate does not allow {name:?} with these arguments"))),
        None => Err(AdapterNotAllowed
            .because(format_args!("the mandate does not allow {name:?} at the venues {venues:?}"))),
    };
    Ok((found, narrows(Effect::Review).map(|found| found.rule).collect()))
}

fn bound(
    session: &Session,
    found: Match,
    question: &Question,
    facts: Option<&Facts>,
    allowance: &mut Allowance,
) -> Result<(), Refusal> {
    let key = found.key(facts.map_or("", |facts| &facts.name));
    let start = found.rule.ttl.and_then(|_| session.rule_starts.get(&found.clock()).copied());
    Rest::of(session, found.rule, key, start.unwrap_or(0), question, allowance)?.narrow(allowance);
    allowance.charges.rule = Some(key);
    Ok(())
}

/// What is left of a rule's own bounds.
pub(super) struct Rest {
    uses: Option<u64>,
    bytes: Option<u64>,
    ends_boot_ns: u64,
}

impl Rest {
    /// The session's draws on the rule are counted under `key`.
    pub fn of(
        session: &Session,
        Rule { uses, bytes, ttl, .. }: &Rule,
        key: Digest,
        start_boot_ns: u64,
        question: &Question,
        allowance: &Allowance,
    ) -> Result<Self, Refusal> {
        let [used, sent] = session.drawn.get(&key).copied().unwrap_or_default();
        let draws = |charges: &&Charges| [charges.rule, charges.ceiling_rule].contains(&Some(key));
        let in_batch = allowance.earlier.iter().filter(draws).count();
        let uses = uses.map(|uses| uses.saturating_sub(used).saturating_sub(in_batch as u64));
        let bytes = bytes
            .filter(|_| question.action.is_metered())
            .map(|bytes| bytes.0.saturating_sub(sent));
        let ends =
            ttl.map_or(u64::MAX, |ttl| start_boot_ns.saturating_add(ttl.0.as_nanos() as u64));

        BudgetExhausted.when(uses == Some(0), || "the rule's uses are spent or leased")?;
        BudgetExhausted.when(bytes == Some(0), || "the rule's bytes are spent or leased")?;
        BudgetExhausted.when(ends <= question.now.boot_ns, || "the rule's ttl has run out")?;
        Ok(Self { uses, bytes, ends_boot_ns: ends })
    }

    pub fn narrow(self, allowance: &mut Allowance) {
        allowance.uses = allowance.uses.into_iter().chain(self.uses).min();
        allowance.bytes = allowance.bytes.into_iter().chain(self.bytes).min();
        allowance.rule_ends_boot_ns = allowance.rule_ends_boot_ns.min(self.ends_boot_ns);
    }
}
