//! Counting without bound in memory that has one.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use serde::{Serialize, ser::SerializeStruct as _};

use crate::{log::ShownLane, views::words};

/// How often something happened, and to what most often.
#[derive(Default)]
pub struct Tally {
    pub total: u64,
    counts: HashMap<String, u64>,
}

/// Counts for each lane over time. Its steps grow as the log's span does.
#[derive(Serialize)]
pub struct Timeline {
    pub step_seconds: i64,
    /// By the second at which each step starts.
    pub steps: BTreeMap<i64, [u64; 4]>,
    pub first: Option<Timestamp>,
    pub last: Option<Timestamp>,
}

impl Tally {
    const KEPT: usize = 16;
    const MAX_NAME: usize = 160;

    /// Rare names make way for new ones, so a name's count can be too low. The total is exact.
    pub fn add(&mut self, name: &str, count: u64) {
        self.total += count;
        let name = words::clip(name, Self::MAX_NAME);
        if let Some(known) = self.counts.get_mut(&*name) {
            return *known += count;
        }
        if self.counts.len() == 2 * Self::KEPT {
            let mut all: Vec<_> = self.counts.drain().collect();
            all.select_nth_unstable_by_key(Self::KEPT, |(_, count)| std::cmp::Reverse(*count));
            self.counts.extend(all.into_iter().take(Self::KEPT));
        }
        self.counts.insert(name.into(), count);
    }

    /// Takes back one of an earlier [`add`](Self::add).
    pub fn take_back(&mut self, name: &str) {
        self.total = self.total.saturating_sub(1);
        self.counts.retain(|known, count| {
            *count -= u64::from(known == name);
            *count > 0
        });
    }

    /// The most frequent names, and how much is left for all others.
    pub fn top(&self, limit: usize) -> (Vec<(&str, u64)>, u64) {
        let mut all: Vec<_> = self.counts.iter().map(|(name, count)| (&**name, *count)).collect();
        all.sort_by_key(|(name, count)| (std::cmp::Reverse(*count), *name));
        all.truncate(limit);
        let shown: u64 = all.iter().map(|(_, count)| count).sum();
        (all, self.total.saturating_sub(shown))
    }
}

impl Serialize for Tally {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut members = out.serialize_struct("Tally", 2)?;
        members.serialize_field("total", &self.total)?;
        members.serialize_field("top", &self.top(Self::KEPT).0)?;
        members.end()
    }
}

impl Default for Timeline {
    fn default() -> Self {
        Self { step_seconds: 1, steps: BTreeMap::new(), first: None, last: None }
    }
}

impl Timeline {
    pub const MAX_STEPS: i64 = 120;
    /// Each divides the next, so that two steps merge exactly. Past a day they double.
    const LENGTHS: [i64; 14] =
        [1, 2, 10, 30, 60, 120, 600, 1800, 3600, 7200, 21_600, 43_200, 86_400, 172_800];

    pub fn add(&mut self, time: Timestamp, lane: ShownLane, count: u64) {
        let first = *self.first.insert(self.first.map_or(time, |first| first.min(time)));
        let last = *self.last.insert(self.last.map_or(time, |last| last.max(time)));
        while last.as_second() - first.as_second() >= Self::MAX_STEPS * self.step_seconds {
            let longer = Self::LENGTHS.into_iter().find(|length| *length > self.step_seconds);
            self.step_seconds = longer.unwrap_or(2 * self.step_seconds);
            for (start, counts) in std::mem::take(&mut self.steps) {
                self.step_at(start).iter_mut().zip(counts).for_each(|(sum, count)| *sum += count);
            }
        }
        self.step_at(time.as_second())[lane as usize] += count;
    }

    pub fn total(&self, lane: ShownLane) -> u64 {
        self.steps.values().map(|counts| counts[lane as usize]).sum()
    }

    fn step_at(&mut self, second: i64) -> &mut [u64; 4] {
        self.steps.entry(second - second.rem_euclid(self.step_seconds)).or_default()
    }
}
