//! Search lists.
//!
//! A client with `ndots:5` asks for `api.example.com.cluster.test` before `api.example.com`, and
//! takes the first answer. A stand-in for the first would hide the name that it means.

use std::path::Path;

use nix::fcntl::ResolveFlag;

use super::book::Book;

pub struct SearchList {
    /// Each with a leading dot.
    suffixes: Vec<String>,
    ndots: usize,
}

impl SearchList {
    /// Joins the lists in these resolv.conf files. An agent may have written one, or made it a pipe.
    pub fn read(paths: &[&Path]) -> Self {
        let mut list = Self { suffixes: Vec::new(), ndots: 1 };
        for path in paths {
            let bytes = crate::sys::read_regular(path, 16 << 10, ResolveFlag::empty());
            let (config, _) = resolv_conf::Config::parse_with_errors(&bytes);
            let domains = config
                .get_last_search_or_domain()
                .map(|domain| domain.trim_matches('.').to_ascii_lowercase());
            list.suffixes.extend(
                domains.filter(|domain| !domain.is_empty()).map(|domain| format!(".{domain}")),
            );
            list.ndots = list.ndots.max(config.ndots as usize);
        }
        list
    }

    /// Whether `name`, which no pass covers, is the search list's guess at another name.
    pub fn is_expansion(&self, book: &mut Book, name: &str) -> bool {
        // This also sees through a list that we cannot read, such as one from the environment.
        let mut starts = name.match_indices('.').map(|(dot, _)| &name[..dot]);
        if starts.any(|start| book.covering(start).is_some() || book.is_inspected(start)) {
            return true;
        }
        // The client has been through its list, and now asks for the name as it is.
        if book.expanded.iter().any(|bare| bare == name) {
            return false;
        }
        // A single label means nothing without its suffix, so that expansion is the name.
        let bare = self
            .suffixes
            .iter()
            .filter_map(|suffix| name.strip_suffix(&**suffix))
            .min_by_key(|bare| bare.len());
        let Some(bare) = bare.filter(|bare| (1..self.ndots).contains(&bare.matches('.').count()))
        else {
            return false;
        };
        book.expanded.push_front(bare.into());
        book.expanded.truncate(64);
        true
    }
}
