//! What a node takes from its fleet.

use std::{fmt, str::FromStr};

use jiff::{Timestamp, civil::Date};
use rust_decimal::Decimal;
use serde::{Deserialize, Serialize};

use crate::{
    abi::Handle, canonical::Digest, canonical::serde_as_text, spelling::Amount,
    statement::PublicKey, verifier::Trust,
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FleetChange {
    pub fleet: News,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum News {
    /// The node is in the fleet with this id. It holds no slice until it has leased one anew.
    Joined {
        id: String,
        /// etcd has lost some of what it knew, so all is read and told again.
        afresh: bool,
        /// If all is read again: the revision before which nothing was meant for this node's sessions.
        since: i64,
    },
    Left,
    /// All that the fleet has published up to this revision of etcd's is in force.
    Applied(i64),
    Issuer(TrustedKey),
    Distrusted(PublicKey),
    /// Without a slice, the fleet knows all that the node has drawn from the pot.
    Slice {
        pot: Pot,
        slice: Option<Slice>,
    },
    /// A grant gets more of its shared budget.
    Share {
        grant: Handle,
        uses: u64,
    },
}

/// An issuer, as the configuration or the fleet names it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TrustedKey {
    pub key: PublicKey,
    pub key_id: String,
    pub id: Option<String>,
    pub not_before: Option<Timestamp>,
    pub not_after: Option<Timestamp>,
    pub unbound: bool,
    pub trust: Trust,
}

/// A total that several nodes may draw on: the uses of a shared budget, or a day's value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Pot {
    pub day: Option<Date>,
    pub key: Digest,
}

/// The part of a pot that is this node's.
///
/// It counts as spent at the moment of its lease, after all that the others held then. So the
/// fleet's commits have an order in which a lone node would have allowed each of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Slice {
    /// How much the node may have drawn in all.
    pub held: Amount,
    pub elsewhere: Amount,
}

/// What a decision takes from a pot.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Draw {
    pub pot: Pot,
    pub amount: Decimal,
    pub bounds: Bounds,
}

/// The totals above which a draw is blocked, and above which it goes to review.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bounds {
    pub limit: Option<Decimal>,
    pub review_above: Option<Decimal>,
}

impl Draw {
    pub fn of_uses(key: Digest, uses: u64, limit: u64) -> Self {
        let bounds = Bounds { limit: Some(limit.into()), review_above: None };
        Self { pot: Pot::of_uses(key), amount: uses.into(), bounds }
    }

    /// What a node should hold that has `drawn` so much and makes this draw, if the pot has room.
    ///
    /// A slice doubles as the node goes on drawing, but takes an eighth of what is free at most. So
    /// a busy node seldom asks, and the last of a budget is not stranded.
    pub fn slice(&self, drawn: Decimal, elsewhere: Decimal) -> Option<Decimal> {
        let needed = drawn.saturating_add(self.amount);
        let total = needed.saturating_add(elsewhere);
        let Bounds { limit, review_above } = self.bounds;
        let next =
            [limit, review_above].into_iter().flatten().filter(|bound| *bound >= total).min();
        let spare = next.map_or(Decimal::ZERO, |bound| (bound - total) / Decimal::from(8));
        let spare = spare.min(drawn).trunc_with_scale(self.amount.scale());
        limit.is_none_or(|limit| total <= limit).then(|| needed.saturating_add(spare))
    }
}

impl Bounds {
    pub fn tighter(self, other: Self) -> Self {
        let least = |one: Option<Decimal>, other| one.into_iter().chain(other).min();
        Self {
            limit: least(self.limit, other.limit),
            review_above: least(self.review_above, other.review_above),
        }
    }
}

impl Pot {
    pub fn of_uses(key: Digest) -> Self {
        Self { day: None, key }
    }
}

impl fmt::Display for Pot {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.day {
            Some(day) => write!(f, "{day}/{}", self.key),
            None => write!(f, "uses/{}", self.key),
        }
    }
}

impl FromStr for Pot {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str = "a pot is `uses` or a day, a slash and a digest";
        let (day, key) = text.split_once('/').ok_or(FORM)?;
        let day = (day != "uses").then(|| day.parse()).transpose().map_err(|_| FORM)?;
        Ok(Self { day, key: key.parse()? })
    }
}

serde_as_text!(Pot);
