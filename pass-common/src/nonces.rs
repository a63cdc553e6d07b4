//! Spent nonces. Each is admitted once, whatever the wall clock does.

use std::collections::{BTreeMap, HashMap};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::canonical::Digest;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Nonces {
    /// For each, its pass's expiry in Unix seconds, and the same moment on the boot clock.
    spent: HashMap<Digest, (i64, u64)>,
    /// For each hour, the latest expiry among the nonces that were dropped. A pass that expires no
    /// later in that hour could be one of them, should the clock ever go back.
    forgotten: BTreeMap<i64, i64>,
}

const HOUR: i64 = 3600;

impl Nonces {
    /// Nonces of different issuers do not collide.
    pub fn key(issuer: &str, nonce: &str) -> Digest {
        Digest::of(format!("{}:{issuer}{nonce}", issuer.len()))
    }

    pub fn is_spent(&self, key: &Digest) -> bool {
        self.spent.contains_key(key)
    }

    /// Whether a pass with this expiry may have been spent and forgotten.
    pub fn may_be_forgotten(&self, expires_at: Timestamp) -> bool {
        let second = expires_at.as_second();
        self.forgotten.get(&second.div_euclid(HOUR)).is_some_and(|latest| second <= *latest)
    }

    pub fn spend(&mut self, key: Digest, expires_at: Timestamp, expires_boot_ns: u64) {
        self.spent.insert(key, (expires_at.as_second(), expires_boot_ns));
    }

    /// Drops nonces whose passes have expired on both clocks, so a jump of one drops none.
    pub fn prune(&mut self, now: Timestamp, now_boot_ns: u64) {
        self.spent.retain(|_, &mut (second, boot_ns)| {
            let keep = second >= now.as_second() || boot_ns >= now_boot_ns;
            if !keep {
                let latest = self.forgotten.entry(second.div_euclid(HOUR)).or_insert(second);
                *latest = second.max(*latest);
            }
            keep
        });
    }

    /// The boot clock has started again: keep every nonce at least until `boot_ns`.
    pub fn restart_clock(&mut self, boot_ns: u64) {
        self.spent.values_mut().for_each(|(_, expires_boot_ns)| *expires_boot_ns = boot_ns);
    }
}
