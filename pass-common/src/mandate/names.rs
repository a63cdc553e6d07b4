//! The assets or venues that a rule lists.

use std::{collections::BTreeSet, fmt};

use serde::{Deserialize, Serialize, Serializer};

use crate::spelling::{List, fold_apart};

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

pub(crate) fn climbs(name: &str) -> bool {
    name.split(['/', '\\']).any(|part| part == "..")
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
        let ends = name.char_indices().map(|(index, _)| index).chain([name.len()]);
        !self.starts.is_empty() && ends.take(512).any(|end| self.starts.contains(&name[..end]))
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
