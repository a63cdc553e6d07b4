//! What a tool action is worth, and whether it says enough and no more.

use std::time::Duration;

use rust_decimal::Decimal;

use super::{Allowance, Now, resolve::Approved};
use crate::{
    canonical::Digest,
    mandate::{Limits, Policy, Rule},
    reason::{Reason::*, Refusal},
    record::{Bounds, Daily, Hold, Pot},
    spelling::{Amount, fold},
    state::State,
    tool::{Facts, Worth},
};

pub struct Context<'a> {
    pub state: &'a State,
    pub policy: &'a Policy,
    /// The rule that allows the action, if any, and those that send it to review.
    pub rules: &'a [&'a Rule],
    pub facts: &'a Facts,
    pub approved: Approved,
    pub now: Now,
    /// The uid of the member who wrote the mandate. No such mandate shares a total with another's.
    pub member: Option<u32>,
}

/// Applies the limits and notes what a commit is charged. Returns why it needs review, if it does.
pub fn assess(context: &Context, allowance: &mut Allowance) -> Result<Option<String>, Refusal> {
    let Context { policy, rules, facts, approved, .. } = *context;
    let mandate = &policy.mandate;
    let has_no_value = rules.first().is_some_and(|rule| rule.has_value == Some(false));
    let own = rules.iter().filter_map(|rule| Some((rule.limits.as_ref()?, Some(rule.key("")))));
    let (mut review, mut exceeded) = (None, Vec::new());
    for (limits, rule_key) in mandate.limits.iter().map(|limits| (limits, None)).chain(own) {
        let stated = facts.worth.as_ref().map_err(|why| InvalidExecutionContext.because(why))?;
        let counted = stated.quantity.map(|_| facts.counted());
        // The value could be that of one piece.
        if counted.as_ref().is_some_and(Vec::is_empty) && !approved.in_review {
            let why = "the action states a quantity, and no asset to price it by";
            allowance.doubts.push(EvidenceMissing.because(why));
        }
        let value = match worth(context, stated, &counted.unwrap_or_default(), limits) {
            Ok(Some(value)) => value,
            Ok(None) if has_no_value || approved.in_review => {
                continue;
            }
            Ok(None) => {
                allowance.doubts.push(EvidenceMissing.because(
                    "the action states no value, amount or quantity, and the mandate has limits",
                ));
                continue;
            }
            // No approval makes up for a price, because the limits would go unchecked.
            Err(missing) => {
                allowance.doubts.push(EvidenceMissing.because(missing));
                continue;
            }
        };
        let unit = limits.unit.as_deref().unwrap_or_default().to_uppercase();
        let owner = limits.aggregate_key.as_ref().map_or_else(
            || format!("{:?} {rule_key:?}", mandate.id()),
            |key| format!("shared {key}"),
        );
        let member = context.member.map(|uid| format!("u{uid} ")).unwrap_or_default();
        let (key, day) =
            (Digest::of(format!("{member}{owner} {unit}")), policy.day(context.now.wall));
        let so_far = context.state.total(Pot { day: Some(day), key });
        let in_batch = allowance
            .earlier
            .iter()
            .flat_map(|charges| &charges.daily)
            .filter(|charge| charge.key == key);
        let total = in_batch
            .map(|charge| charge.amount.0)
            .chain([value])
            .fold(so_far, Decimal::saturating_add);
        let above = |amount: Decimal, what: &str, limit: Option<Amount>| {
            limit.filter(|limit| amount > limit.0).map(|limit| {
                format!("{what} {amount} is above {} {unit}", limit.0).trim_end().to_owned()
            })
        };
        exceeded.extend(
            above(value, "the value", limits.per_transaction)
                .map(|why| TxLimitExceeded.because(why)),
        );
        exceeded.extend(
            above(total, "the day's total", limits.daily)
                .map(|why| DailyLimitExceeded.because(why)),
        );
        review = review.or(above(value, "the value", limits.review_above)).or(above(
            total,
            "the day's total",
            limits.daily_review_above,
        ));
        let [limit, review_above] =
            [limits.daily, limits.daily_review_above].map(|bound| Some(bound?.0));
        // A uid means something on one node only.
        let is_shared = context.member.is_none()
            && (limit.or(review_above).is_some() || limits.aggregate_key.is_some());
        let bounds = is_shared.then_some(Bounds { limit, review_above });
        match allowance.charges.daily.iter_mut().find(|charge| charge.key == key) {
            Some(charge) => {
                charge.bounds = charge.bounds.into_iter().chain(bounds).reduce(Bounds::tighter)
            }
            None => allowance.charges.daily.push(Daily { key, day, amount: Amount(value), bounds }),
        }
    }
    exceeded.into_iter().min_by_key(|refusal| refusal.reason).map_or(Ok(()), Err)?;

    let recorded = mandate
        .record
        .iter()
        .filter_map(|key| Some((key.clone(), facts.parameter(key).next()?.clone())));
    allowance.recorded = recorded.collect();
    let conflict = hold(context, allowance);
    if !approved.in_review {
        allowance.doubts.extend(rules.iter().flat_map(|rule| gaps(rule, facts)).chain(conflict));
    }
    Ok(review)
}

/// In the limits' unit. Where both a value and a priced quantity are given, the larger counts.
fn worth(
    Context { state, policy, now, .. }: &Context,
    worth: &Worth,
    counted: &[String],
    limits: &Limits,
) -> Result<Option<Decimal>, String> {
    let unit = limits.unit.as_ref().map(|unit| unit.to_uppercase());
    let priced = |amount: Decimal, asset: &str| {
        let prices = state
            .prices
            .get(&asset.to_uppercase())
            .into_iter()
            .flatten()
            .filter(|(of, _)| unit.as_ref().is_none_or(|unit| unit == *of));
        let is_fresh = |time| {
            Duration::try_from(now.wall.duration_since(time))
                .is_ok_and(|age| age <= policy.max_price_age())
        };
        let price =
            prices.filter(|(_, (_, time))| is_fresh(*time)).map(|(_, (price, _))| price.0).max();
        let price = price.ok_or_else(|| format!("there is no price for {asset:?} from the last {:?}; state one with `pass-agent price`", policy.max_price_age()));
        price.map(|price| amount.checked_mul(price).unwrap_or(Decimal::MAX))
    };
    let stated = match (worth.value, &worth.unit) {
        (Some(value), Some(other)) if unit.as_ref().is_some_and(|unit| unit != other) => {
            Some(priced(value, other)?)
        }
        (value, _) => value,
    };

    counted
        .iter()
        .filter_map(|asset| Some(priced(worth.quantity?, asset)))
        .try_fold(stated, |most, by_quantity| Ok(most.max(Some(by_quantity?))))
}

fn gaps(rule: &Rule, facts: &Facts) -> impl Iterator<Item = Refusal> {
    let is_hash = |value: &serde_json::Value| {
        value
            .as_str()
            .and_then(|text| text.strip_prefix("sha256:"))
            .is_some_and(|hex| hex.parse::<Digest>().is_ok())
    };
    let missing = rule.requires.iter().find(|key| facts.parameter(key).next().is_none());
    let exposed = rule.hashed.iter().find(|key| !facts.parameter(key).all(is_hash));
    let missing = missing.map(|key| {
        EvidenceMissing
            .because(format_args!("the action lacks {key:?}, which the mandate requires"))
    });
    missing.into_iter().chain(
        exposed.map(|key| {
            PrivacyExposed.because(format_args!("{key:?} may appear only as sha256:HEX"))
        }),
    )
}

/// Takes the resource for this commit, and says if another still has it.
fn hold(
    Context { state, policy, facts, now, .. }: &Context,
    allowance: &mut Allowance,
) -> Option<Refusal> {
    let (resource, mandate) = (facts.changes.as_ref()?, &policy.mandate);
    let key = Digest::of(format!("{:?} {}", mandate.subject, fold(resource)));
    let period = mandate.hold.map_or(Duration::from_secs(10), |hold| hold.0);
    allowance.charges.hold =
        Some(Hold { key, until_boot_ns: now.boot_ns + period.as_nanos() as u64 });
    let (receipt, _) = state.holds.get(&key).filter(|(_, until)| now.boot_ns < *until)?;
    Some(ResourceConflict.because(format_args!(
        "the commit with receipt {receipt} is on {resource:?} and has no outcome yet"
    )))
}
