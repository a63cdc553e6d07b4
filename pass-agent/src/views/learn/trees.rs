//! From many changed paths to a few trees and name prefixes.

use std::collections::BTreeMap;

use pass_common::path::PathScope;

use super::{
    places::Places,
    run::{Change, Usage},
};
use crate::plan;

/// A directory that would take more rules than this gets one for the whole of it.
const MAX_RULES: usize = 3;

type Rules = Vec<(PathScope, Usage)>;

#[derive(Default)]
struct Node<'a> {
    change: Option<&'a Change>,
    below: BTreeMap<&'a str, Node<'a>>,
    total: Usage,
}

/// Scopes that cover the changes, and how many changes no scope can spell. A protected path gets
/// a scope of its own, and counts towards no tree.
pub fn cover<'a>(
    changes: impl Iterator<Item = (&'a String, &'a Change)>,
    places: &Places,
) -> (Rules, u64) {
    let (mut root, mut rules, mut unnamed) = (Node::default(), Vec::new(), 0);
    for (path, change) in changes {
        if change.usage.is_protected {
            match spell(path, change.is_of_name) {
                Some(scope) => rules.push((scope, change.usage.clone())),
                None => unnamed += change.usage.count,
            }
            continue;
        }
        let mut node = &mut root;
        for name in path.split('/').filter(|name| !name.is_empty()) {
            node = node.below.entry(name).or_default();
            node.total.add(&change.usage);
        }
        node.change = Some(change);
    }
    rules.extend(root.cover_shared("", places, &mut unnamed));
    (rules, unnamed)
}

impl Node<'_> {
    /// `None` if only a rule for the directory above will do.
    fn cover(&self, path: &str, places: &Places, unnamed: &mut u64) -> Option<Rules> {
        let is_of_name = self.change.is_some_and(|change| change.is_of_name);
        let own = spell(path, is_of_name)?;
        if places.is_wide(path) {
            let own = self.change.map(|change| (own, change.usage.clone()));
            return Some(own.into_iter().chain(self.cover_shared(path, places, unnamed)).collect());
        }
        let parts = || {
            let mut rules = Vec::new();
            for (name, node) in &self.below {
                // The next run's temporary names differ. And settings are protected only inside a tree.
                if node.is_temporary() || plan::may_name_settings(name) || rules.len() > MAX_RULES {
                    return None;
                }
                rules.extend(node.cover(&format!("{path}/{name}"), places, unnamed)?);
            }
            (rules.len() <= MAX_RULES).then_some(rules)
        };
        Some(
            self.change
                .is_none()
                .then(parts)
                .flatten()
                .unwrap_or_else(|| vec![(own, self.total.clone())]),
        )
    }

    /// For a directory that is never granted whole.
    fn cover_shared(&self, path: &str, places: &Places, unnamed: &mut u64) -> Rules {
        let (mut rules, below): (Rules, Vec<_>) = (Vec::new(), self.below.iter().collect());
        let are_alike = |(a, first): &(&&str, &Node), (b, second): &(&&str, &Node)| {
            first.is_temporary() && second.is_temporary() && common_start(a, b).len() >= 2
        };
        for group in below.chunk_by(are_alike) {
            let start = common_start(group[0].0, group[group.len() - 1].0);
            if let Some(scope) =
                spell(&format!("{path}/{start}"), true).filter(|_| group.len() > MAX_RULES)
            {
                let mut usage = Usage { is_guess: true, ..Usage::default() };
                group.iter().for_each(|(_, node)| usage.add(&node.total));
                rules.push((scope, usage));
                continue;
            }
            for (name, node) in group {
                match node.cover(&format!("{path}/{name}"), places, unnamed) {
                    Some(more) => rules.extend(more),
                    None => *unnamed += node.total.count,
                }
            }
        }
        rules
    }

    fn is_temporary(&self) -> bool {
        self.change.is_some_and(|change| change.was_temporary)
    }
}

/// In a receipt a backslash starts an escape, and in a rule a `*` makes a prefix.
fn spell(path: &str, as_prefix: bool) -> Option<PathScope> {
    let text = if as_prefix { format!("{path}*") } else { path.into() };
    text.parse()
        .ok()
        .filter(|scope: &PathScope| scope.as_str() == text && !path.contains(['\\', '*']))
}

fn common_start<'a>(a: &'a str, b: &str) -> &'a str {
    let same = a.chars().zip(b.chars()).take_while(|(a, b)| a == b);
    &a[..same.map(|(c, _)| c.len_utf8()).sum()]
}
