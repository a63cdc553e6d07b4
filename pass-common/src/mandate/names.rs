//! The assets or venues that a rule lists.

use std::{
    collections::BTreeSet,
    fmt,
    ops::Bound::{Included, Unbounded},
};

use serde::{Deserialize, Serialize, Serializer};

use crate::spelling::{List, climbs, fold_apart};

/// Exact names, and starts of names that end in `*`.
#[derive(Clone, PartialEq, Deserialize)]
#[serde(from = "List<String>")]
pub struct Names {
    written: Sets,
    pub(super) folded: Sets,
}

#[derive(Clone, PartialEq)]
pub(super) struct Sets {
    pub exact: BTreeSet<String>,
    pub starts: BTreeSet<String>,
}

impl Names {
    pub fn contains(&self, name: &str) -> bool {
        // A start does not reach past a `..`, which many resources would follow back out.
        let may_start = || self.written.starts.contains("") || !climbs(name);
        self.written.exact.contains(name) || self.written.has_start_of(name) && may_start()
    }

    /// For rules that narrow: a service may fold a name, and one with a `..` could lead under
    /// any start.
    pub fn may_contain(&self, name: &str) -> bool {
        let (folded, Sets { exact, starts }) = (&fold_apart(name), &self.folded);
        exact.contains(folded)
            || self.folded.has_start_of(folded)
            || self.written.has_start_of(name)
            || !starts.is_empty() && climbs(folded)
    }

    pub fn exact(&self) -> &BTreeSet<String> {
        &self.written.exact
    }

    pub(super) fn replace(&mut self, name: &str, others: &[String]) {
        if self.written.exact.contains(name) {
            let kept = self.spelled().filter(|kept| kept != name);
            *self = List(kept.chain(others.iter().cloned()).collect()).into();
        }
    }

    fn spelled(&self) -> impl Iterator<Item = String> {
        let Sets { exact, starts } = &self.written;
        exact.iter().cloned().chain(starts.iter().map(|start| format!("{start}*")))
    }
}

impl Sets {
    fn has_start_of(&self, name: &str) -> bool {
        let mut rest = name;
        // Any start of `rest` sorts no later than `nearest`, and so is also a start of that.
        while let Some(nearest) =
            self.starts.range::<str, _>((Unbounded, Included(rest))).next_back()
        {
            if rest.starts_with(nearest) {
                return true;
            }
            let shared = rest.chars().zip(nearest.chars()).take_while(|(own, other)| own == other);
            rest = &rest[..shared.map(|(own, _)| own.len_utf8()).sum()];
        }
        false
    }
}

impl From<List<String>> for Names {
    fn from(List(names): List<String>) -> Self {
        let sets = |spell: fn(&str) -> String| Sets {
            starts: names.iter().filter_map(|name| name.strip_suffix('*')).map(spell).collect(),
            exact: names
                .iter()
                .filter(|name| !name.ends_with('*'))
                .map(|name| spell(name))
                .collect(),
        };
        Self { written: sets(str::to_owned), folded: sets(fold_apart) }
    }
}

impl Serialize for Names {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(self.spelled())
    }
}

/// The keys of stored totals are hashes of this text, so it must not change.
impl fmt::Debug for Names {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Sets { exact, starts } = &self.written;
        f.debug_struct("Names").field("exact", exact).field("starts", starts).finish()
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #[test]
        fn a_start_is_found_among_any_others(starts in vec("[abé]{0,4}", 0..12), name in "[abé]{0,6}") {
            let names = Names::from(List(starts.iter().map(|start| format!("{start}*")).collect()));
            prop_assert_eq!(names.contains(&name), starts.iter().any(|start| name.starts_with(start)));
        }
    }
}
