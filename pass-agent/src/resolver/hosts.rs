//! The node's hosts file, which is trusted.

use std::{collections::BTreeMap, fs, net::IpAddr, path::Path};

use pass_common::host::{Pattern, is_host_name};

use crate::sys;

#[derive(Default)]
pub struct Hosts {
    names: BTreeMap<String, Vec<IpAddr>>,
    version: Option<[i64; 4]>,
}

impl Hosts {
    pub fn read(path: &Path) -> Self {
        let version = sys::file_version(path);
        Self {
            version,
            ..Self::parse(&String::from_utf8_lossy(&fs::read(path).unwrap_or_default()))
        }
    }

    pub fn is_outdated(&self, path: &Path) -> bool {
        self.version != sys::file_version(path)
    }

    pub fn addresses(&self, name: &str) -> Vec<IpAddr> {
        self.names.get(name).cloned().unwrap_or_default()
    }

    /// Each name under `pattern` with each of its addresses, but for those that block a name.
    pub fn under<'a>(&'a self, pattern: &'a Pattern) -> impl Iterator<Item = (&'a str, IpAddr)> {
        let exact = self.names.get_key_value(pattern.as_str());
        let below = pattern
            .is_wildcard()
            .then(|| self.names.iter().filter(|(name, _)| pattern.covers(name)));
        let names = exact.into_iter().chain(below.into_iter().flatten());
        let pairs = names.flat_map(|(name, addresses)| {
            addresses.iter().map(move |address| (name.as_str(), *address))
        });
        pairs.filter(|(_, address)| !address.is_unspecified())
    }

    fn parse(text: &str) -> Self {
        let mut names = BTreeMap::<String, Vec<IpAddr>>::new();
        // Clients such as curl know `localhost` without reading the file.
        for line in text.lines().chain(["127.0.0.1 localhost", "::1 localhost"]) {
            let mut words = line
                .trim_start_matches('\u{feff}')
                .split('#')
                .next()
                .unwrap_or_default()
                .split_whitespace();
            let Some(Ok(address)) = words.next().map(str::parse::<IpAddr>) else { continue };
            for name in words
                .map(|name| name.trim_end_matches('.').to_ascii_lowercase())
                .filter(|name| is_host_name(name))
            {
                let addresses = names.entry(name).or_default();
                if !addresses.contains(&address.to_canonical()) {
                    addresses.push(address.to_canonical());
                }
            }
        }
        Self { names, version: None }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_in_any_spelling() {
        let hosts = Hosts::parse(
            "\u{feff}192.0.2.1\tA.test. b.test # c.test\r\nnonsense d.test\r\n192.0.2.1 a.test",
        );
        assert_eq!(hosts.addresses("a.test"), [IpAddr::from([192, 0, 2, 1])]);
        assert_eq!(hosts.names.keys().collect::<Vec<_>>(), ["a.test", "b.test", "localhost"]);
    }
}
