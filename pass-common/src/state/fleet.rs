//! The fleet in the ledger: how far the node has followed it, and its slices of shared totals.
//!
//! The decision sees the same totals as on a lone node, raised by what the others hold. A node in a
//! fleet then acts on a decision only once [`State::lacking`] finds nothing.

use std::collections::BTreeMap;

use rust_decimal::{Decimal, prelude::ToPrimitive as _};
use serde::{Deserialize, Serialize};

use super::{Grant, State};
use crate::{
    canonical::Digest,
    record::{Admission, Bounds, Charges, Draw, Lease, News, Pot, Receipt, Slice, TrustedKey},
};

/// The most that a grant's first share holds. Later ones grow with what it has spent.
const FIRST_SHARE: u64 = 1024;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Membership {
    pub id: String,
    pub applied: i64,
    /// Amendments and epochs from before this revision are not for its sessions.
    pub since: i64,
    /// By their keys.
    pub issuers: BTreeMap<String, TrustedKey>,
    /// Also the pots of which the fleet may count more as this node's than it has drawn.
    pub slices: BTreeMap<Pot, Slice>,
}

impl State {
    /// What this node has spent of a pot, or leased to its grants.
    pub fn drawn(&self, Pot { day, key }: Pot) -> Decimal {
        match day {
            None => self.shared_budgets.get(&key).copied().unwrap_or(0).into(),
            Some(day) => self
                .daily
                .get(&key)
                .and_then(|days| days.get(&day))
                .map_or(Decimal::ZERO, |sum| sum.0),
        }
    }

    /// The same, with what other nodes hold.
    pub fn total(&self, pot: Pot) -> Decimal {
        self.drawn(pot).saturating_add(self.slice(pot).elsewhere.0)
    }

    pub fn total_uses(&self, key: Digest) -> u64 {
        self.total(Pot::of_uses(key)).to_u64().unwrap_or(u64::MAX)
    }

    pub fn slice(&self, pot: Pot) -> Slice {
        self.fleet.as_ref().and_then(|fleet| fleet.slices.get(&pot)).copied().unwrap_or_default()
    }

    /// The first pot of which these records would take more than the node holds.
    pub fn lacking(&self, admission: Option<&Admission>, receipts: &[Receipt]) -> Option<Draw> {
        self.fleet.as_ref()?;
        let new = admission.and_then(|admission| admission.lease.as_ref());
        let mut draws: Vec<_> = new.and_then(first_draw).into_iter().collect();
        for receipt in receipts {
            let Some(Charges { shared, daily, .. }) = receipt.charges.as_deref() else { continue };
            let paying = receipt.grant.and_then(|grant| self.grants.get(&grant));
            let limit =
                paying.map(|grant| &grant.lease).or(new).and_then(|lease| lease.fleet_limit);
            draws.extend(shared.zip(limit).map(|(key, limit)| Draw::of_uses(key, 1, limit)));
            draws.extend(daily.iter().filter_map(|charge| {
                let pot = Pot { day: Some(charge.day), key: charge.key };
                Some(Draw { pot, amount: charge.amount.0, bounds: charge.bounds? })
            }));
        }
        let sum = |pot| {
            draws.iter().copied().filter(|draw| draw.pot == pot).reduce(|one, other| Draw {
                amount: one.amount.saturating_add(other.amount),
                // The decision holds each action to its own limit, so the lease may go up to the highest.
                bounds: Bounds {
                    limit: one
                        .bounds
                        .limit
                        .zip(other.bounds.limit)
                        .map(|(one, other)| one.max(other)),
                    ..one.bounds.tighter(other.bounds)
                },
                pot,
            })
        };
        draws.iter().filter_map(|draw| sum(draw.pot)).find(|draw| self.lacks(draw))
    }

    pub fn lacks(&self, Draw { pot, amount, .. }: &Draw) -> bool {
        self.fleet.is_some()
            && !amount.is_zero()
            && self.drawn(*pot).saturating_add(*amount) > self.slice(*pot).held.0
    }

    /// What to add to the share of a grant that has `left` uses of it, once that runs low.
    pub fn top_up(&self, grant: &Grant, left: u64) -> Option<Draw> {
        let Lease { shared, fleet_limit, share, uses, .. } = &grant.lease;
        let (key, limit, share) = ((*shared)?, (*fleet_limit)?, (*share)?);
        let free = limit.saturating_sub(self.total_uses(key));
        let more = portion(free, grant.uses_spent).min(uses - share);
        (more > 0 && left <= more / 2).then(|| Draw::of_uses(key, more, limit))
    }

    pub(super) fn take_news(&mut self, news: &News) {
        match (news, &mut self.fleet) {
            (News::Left, fleet) => *fleet = None,
            (News::Joined { id, afresh, since }, fleet) => {
                let fleet = fleet.get_or_insert_default();
                if fleet.id != *id {
                    fleet.issuers.clear();
                }
                if fleet.id != *id || *afresh {
                    let uses = self.shared_budgets.keys().copied().map(Pot::of_uses);
                    let days = self.daily.iter().flat_map(|(key, days)| {
                        days.keys().rev().take(1).map(|day| Pot { day: Some(*day), key: *key })
                    });
                    fleet.slices.extend(uses.chain(days).map(|pot| (pot, Slice::default())));
                    (fleet.id, fleet.applied, fleet.since) = (id.clone(), 0, *since);
                }
                fleet.slices.values_mut().for_each(|slice| *slice = Slice::default());
            }
            (News::Share { grant, uses }, _) => {
                let Some(Grant { lease, .. }) = self.grants.get_mut(grant) else { return };
                lease.share = Some(lease.allotted() + uses);
                lease
                    .shared
                    .iter()
                    .for_each(|key| *self.shared_budgets.entry(*key).or_default() += uses);
            }
            (_, None) => {}
            (News::Applied(revision), Some(fleet)) => fleet.applied = *revision,
            (News::Issuer(issuer), Some(fleet)) => {
                fleet.issuers.insert(issuer.key.to_string(), issuer.clone());
            }
            (News::Distrusted(key), Some(fleet)) => _ = fleet.issuers.remove(&key.to_string()),
            (News::Slice { pot, slice: Some(slice) }, Some(fleet)) => {
                fleet.slices.insert(*pot, *slice);
            }
            (News::Slice { pot, slice: None }, Some(fleet)) => _ = fleet.slices.remove(pot),
        }
    }
}

/// How much of what is `free` a grant takes at a time. The kernel spends without asking, so the
/// share must outlast a burst, and yet leave most to the other nodes.
pub fn portion(free: u64, spent: u64) -> u64 {
    free.div_ceil(8).min(FIRST_SHARE.saturating_add(spent))
}

fn first_draw(lease: &Lease) -> Option<Draw> {
    Some(Draw::of_uses(lease.shared?, lease.allotted(), lease.fleet_limit?))
}
