//! Which agent could do what under which mandate, and how much of that it used.

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use jiff::civil::Date;
use pass_common::{
    abi::Handle,
    action::Action,
    canonical::Digest,
    mandate::{Effect, Limits, Match, Policy},
    pass::UNLIMITED,
    record::{Daily, Lease, Receipt, Settlement},
    spelling::{Amount, fold},
    tool::{Facts, ToolAction},
};
use serde::Serialize;
use serde_json::json;

use super::tally::Tally;
use crate::views::words;

const MAX_AUTHORITIES: usize = 10_000;
const MAX_DAILY_LIMITS: usize = 1000;

#[derive(Default, Serialize)]
pub struct Exposure {
    pub authorities: Vec<Authority>,
    /// Rules and passes for which there was no room.
    pub left_out: u64,
    pub daily: BTreeMap<Digest, DailyBudget>,
    #[serde(skip)]
    places: HashMap<[String; 3], usize>,
}

/// One thing that a mandate or a pass allows an agent, over all of its sessions.
#[derive(Default, Serialize)]
pub struct Authority {
    pub agent: String,
    pub mandate: String,
    pub scope: String,
    pub passes: u64,
    /// Its total is the uses.
    pub resources: Tally,
    /// Of uses and of bytes, each from the session that came nearest to its limit.
    pub budgets: [Option<Budget>; 2],
}

#[derive(Serialize)]
pub struct Budget {
    pub session: String,
    pub spent: u64,
    pub limit: u64,
}

#[derive(Serialize)]
pub struct DailyBudget {
    pub mandate: String,
    /// The tool whose rule has the limit, unless the whole mandate has.
    pub action: Option<String>,
    pub limits: Option<Limits>,
    pub days: BTreeMap<Date, Amount>,
}

/// What one session holds.
pub struct Holdings {
    agent: String,
    policy: Option<Arc<Policy>>,
    /// Each live grant's authority and action.
    grants: HashMap<Handle, (usize, Action)>,
    spending: HashMap<usize, [Spending; 2]>,
}

#[derive(Clone, Copy, Default)]
struct Spending {
    spent: u64,
    by_rule: Option<u64>,
    leased: u64,
}

impl Exposure {
    /// A rule is authority even if no pass is ever asked for under it.
    pub fn attach(&mut self, holdings: &mut Holdings, policy: Arc<Policy>) {
        holdings.policy = Some(policy.clone());
        let scopes = policy.scopes().filter(|(effect, ..)| *effect == Effect::Allow);
        let tools = policy.mandate.allow.iter().flat_map(|rule| rule.action.iter());
        let tools = tools.chain(policy.mandate.actions.iter()).map(|name| tool_scope(name));
        for scope in scopes.map(|(.., scope)| scope.to_string()).chain(tools) {
            self.place(holdings, &scope);
        }
    }

    pub fn admit(&mut self, holdings: &mut Holdings, grant: Handle, lease: Lease, spent: u64) {
        if lease.base {
            return;
        }
        let Some(place) = self.place_of(holdings, &lease.action) else { return };
        self.authorities[place].passes += 1;
        self.authorities[place].resources.total += spent;
        let [uses, bytes] = holdings.spending.entry(place).or_default();
        uses.spent += spent;
        // A pass for one use, spent once, is no budget to speak of.
        let is_bounded =
            lease.uses > 1 || !matches!(lease.action, Action::Tool(_)) && lease.review.is_none();
        uses.leased = uses.leased.saturating_add(if is_bounded { lease.uses } else { UNLIMITED });
        bytes.leased = bytes.leased.saturating_add(lease.bytes.unwrap_or(UNLIMITED));
        holdings.grants.insert(grant, (place, lease.action));
    }

    pub fn spend(&mut self, holdings: &mut Holdings, receipt: &Receipt) {
        if let Some((place, action)) =
            receipt.released.and_then(|grant| holdings.grants.get(&grant))
        {
            self.authorities[*place].resources.take_back(&action.target());
            let uses = &mut holdings.spending.entry(*place).or_default()[0];
            uses.spent = uses.spent.saturating_sub(1);
        }
        let Some((place, action)) = receipt.grant.and_then(|grant| holdings.grants.get(&grant))
        else {
            return;
        };
        self.authorities[*place].resources.add(&resource(action, &receipt.target), 1);
        holdings.spending.entry(*place).or_default()[0].spent += 1;
        // The adapter's pass pays for a call, and the tool's rule allows it.
        let call = words::call(receipt).filter(|_| !matches!(action, Action::Tool(_)));
        let call = call.and_then(|(name, venue)| {
            ToolAction::parse(&json!({"action": name, "venue": venue}).to_string()).ok()
        });
        match call.map(Action::Tool) {
            Some(call) => {
                if let Some(place) = self.place_of(holdings, &call) {
                    self.authorities[place].resources.add(&resource(&call, ""), 1);
                    holdings.spending.entry(place).or_default()[0].spent += 1;
                }
                self.charge(holdings, &call, receipt)
            }
            None => self.charge(holdings, action, receipt),
        }
    }

    fn charge(&mut self, holdings: &Holdings, action: &Action, receipt: &Receipt) {
        let charged = receipt.charges.as_ref().map_or(&[][..], |charges| &charges.daily);
        for (index, Daily { key, day, amount, .. }) in charged.iter().enumerate() {
            if self.daily.len() < MAX_DAILY_LIMITS || self.daily.contains_key(key) {
                let budget = self
                    .daily
                    .entry(*key)
                    .or_insert_with(|| holdings.daily_budget(action, index, charged.len()));
                let total = budget.days.entry(*day).or_insert(Amount(Default::default()));
                total.0 = total.0.saturating_add(amount.0);
            }
        }
    }

    pub fn close(&mut self, session: &str, holdings: Holdings) {
        for (place, spending) in holdings.spending {
            for (budget, Spending { spent, by_rule, leased }) in
                self.authorities[place].budgets.iter_mut().zip(spending)
            {
                let limit = by_rule.or((1..UNLIMITED).contains(&leased).then_some(leased));
                let own = limit.map(|limit| Budget { session: session.into(), spent, limit });
                *budget = budget
                    .take()
                    .into_iter()
                    .chain(own)
                    .max_by(|a, b| a.share().total_cmp(&b.share()));
            }
        }
    }

    /// The authority of the rule that allows `action`, or else one of its own. Notes the rule's bounds.
    fn place_of(&mut self, holdings: &mut Holdings, action: &Action) -> Option<usize> {
        let found = holdings.policy.as_deref().and_then(|policy| {
            rules_for(policy, action).into_iter().find(|found| found.effect == Effect::Allow)
        });
        let scope = match (action, found) {
            (_, Some(Match { scope: Some(scope), .. })) => scope.to_string(),
            (Action::Tool(_), Some(found)) if found.rule.action.contains(&"*".into()) => {
                tool_scope("*")
            }
            (Action::Tool(tool), _) => tool_scope(&tool.name()),
            (action, _) => action.to_string(),
        };
        let place = self.place(holdings, &scope)?;
        let [uses, bytes] = holdings.spending.entry(place).or_default();
        uses.by_rule = found.and_then(|found| found.rule.uses);
        bytes.by_rule = found.and_then(|found| found.rule.bytes).map(|size| size.0);
        Some(place)
    }

    fn place(&mut self, holdings: &Holdings, scope: &str) -> Option<usize> {
        let key =
            [holdings.agent.clone(), holdings.mandate_label(), words::clip(scope, 300).into()];
        if let Some(place) = self.places.get(&key) {
            return Some(*place);
        }
        if self.authorities.len() == MAX_AUTHORITIES {
            self.left_out += 1;
            return None;
        }
        let [agent, mandate, scope] = key.clone();
        self.places.insert(key, self.authorities.len());
        self.authorities.push(Authority { agent, mandate, scope, ..Authority::default() });
        Some(self.authorities.len() - 1)
    }
}

impl Authority {
    pub fn is_unused(&self) -> bool {
        self.resources.total == 0
    }
}

impl Budget {
    pub fn share(&self) -> f64 {
        self.spent as f64 / self.limit.max(1) as f64
    }
}

impl Holdings {
    pub fn new(agent: String) -> Self {
        Self { agent, policy: None, grants: HashMap::new(), spending: HashMap::new() }
    }

    pub fn mandate_name(&self) -> Option<String> {
        Some(words::clip(&self.policy.as_ref()?.mandate.id()?, 200).into())
    }

    pub fn settle(&mut self, settled: &Settlement) {
        if let Some((place, _)) = self.grants.remove(&settled.grant) {
            let bytes = &mut self.spending.entry(place).or_default()[1];
            bytes.spent = bytes.spent.saturating_add(settled.bytes_spent);
        }
    }

    fn mandate_label(&self) -> String {
        self.mandate_name().unwrap_or("(flags)".into())
    }

    /// A commit is charged under the mandate's limits first, and then under its rules'. The receipt
    /// does not say which rules those were, so their limits are given only where that is certain.
    fn daily_budget(&self, action: &Action, index: usize, charges: usize) -> DailyBudget {
        let (mut limits, mut name) = (None, Some(words::clip(&action.target(), 200).into()));
        if let Some(policy) = self.policy.as_deref() {
            let mut rules = rules_for(policy, action);
            rules.sort_by_key(|found| found.effect != Effect::Allow);
            let own = rules.iter().filter_map(|found| found.rule.limits.as_ref());
            let all: Vec<_> = policy.mandate.limits.iter().chain(own).collect();
            let is_general = index == 0 && policy.mandate.limits.is_some();
            limits = all
                .get(index)
                .filter(|_| is_general || all.len() == charges)
                .map(|limits| Limits::clone(limits));
            name = name.filter(|_| !is_general);
        }
        DailyBudget { mandate: self.mandate_label(), action: name, limits, days: BTreeMap::new() }
    }
}

fn rules_for<'a>(policy: &'a Policy, action: &Action) -> Vec<Match<'a>> {
    match action.facts() {
        Ok(Some(facts)) => policy.tool_matches(&facts).collect(),
        _ => policy.matches(action).collect(),
    }
}

fn tool_scope(name: &str) -> String {
    format!("action {}", fold(name))
}

/// What a commit touched. For a tool that is its assets and venues. In a granted tree, all that lies
/// below one of its entries counts as that entry.
fn resource<'a>(granted: &Action, target: &'a str) -> Cow<'a, str> {
    if let Ok(Some(Facts { assets, venues, .. })) = granted.facts() {
        let places = [assets, venues].concat();
        return if places.is_empty() { target.into() } else { places.join(", ").into() };
    }
    let Some(scope) = granted.path().filter(|scope| scope.covers(target)) else {
        return target.into();
    };
    let tree = scope.split().0.trim_end_matches('/');
    let below = target.match_indices(['/', ' ']).find(|(at, found)| {
        *at > tree.len() && (*found == "/" || target[*at..].starts_with(" -> /"))
    });
    below.map_or(target, |(end, _)| &target[..end]).into()
}
