//! What holds on every node: revocations, credentials, prices, issuers and mandates.
//!
//! A fact is only ever replaced by a later one on the same matter, and never deleted. So the keys
//! that have changed since a revision, in the order of their changes, bring any node up to date.

use anyhow::{Result, ensure};
use etcd_client::{Compare, CompareOp, GetOptions, KeyValue, TxnOp};
use pass_common::{
    canonical::Digest,
    record::{Price, Revoked, TrustedKey},
    statement::{PublicKey, Statement},
};
use serde::{Deserialize, Serialize};

use super::{
    Feed, Fleet,
    store::{decode, encode, get},
    token,
};
use crate::protocol::Source;

const MAX_SIZE: usize = 1 << 20;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fact {
    Revocation(Revoked),
    Resumption(String),
    Credential(Statement),
    Price(Price),
    Issuer(TrustedKey),
    Distrust(PublicKey),
    /// For the open sessions whose mandate has this name.
    Amendment {
        name: String,
        source: Source,
    },
    /// For containers that name it. Without a source it is removed.
    Mandate {
        name: String,
        source: Option<Source>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Published {
    pub node: String,
    pub fact: Fact,
}

impl Fact {
    /// Whether it is about the sessions that were open at the time, and not about all to come.
    pub fn is_passing(&self) -> bool {
        matches!(self, Self::Amendment { .. } | Self::Revocation(Revoked::Epoch(_)))
    }

    fn matter(&self) -> String {
        let (kind, about) = match self {
            Self::Revocation(revoked) => ("revocations", encode(revoked)),
            Self::Resumption(mandate) => ("resumptions", encode(mandate)),
            Self::Credential(signed) => ("credentials", encode(signed)),
            Self::Price(Price { asset, unit, .. }) => {
                ("prices", encode(&[asset, unit].map(|name| name.to_uppercase())))
            }
            // Credentials that came in between rest on the earlier one, so none is replaced.
            Self::Issuer(_) => ("issuers", token().into()),
            Self::Distrust(_) => ("distrusts", token().into()),
            Self::Amendment { name, .. } => ("amendments", encode(name)),
            Self::Mandate { name, .. } => ("mandates", encode(name)),
        };
        format!("{kind}/{}", Digest::of(about))
    }
}

impl Published {
    pub fn read(entry: &KeyValue) -> Result<Self> {
        decode(entry)
    }
}

impl Fleet {
    /// Returns the revision from which it holds.
    pub async fn publish(&self, fact: Fact) -> Result<i64> {
        let key = self.store.key(format_args!("facts/{}", fact.matter()));
        let is_revocation = matches!(fact, Fact::Revocation(_));
        let value = encode(&Published { node: self.node.clone(), fact });
        ensure!(value.len() <= MAX_SIZE, "a fleet shares nothing larger than 1 MiB; shorten it");
        let latest = self.latest_key();
        let puts = [TxnOp::put(key, value, None), TxnOp::put(&*latest, "", None)];
        // What grants must not come late, after the suspension or distrust that was meant to follow it.
        let mut done =
            self.store.run(if is_revocation { puts.to_vec() } else { vec![get(&latest)] }).await?;
        while let Some(found) = done.found.pop() {
            let revision = found.as_ref().map_or(0, KeyValue::mod_revision);
            let is_same = Compare::mod_revision(&*latest, CompareOp::Equal, revision);
            done = self.store.txn([is_same], puts.clone(), [get(&latest)]).await?;
        }
        Ok(done.revision)
    }

    pub fn facts(&self, after: i64) -> Feed<'_> {
        self.store.feed(self.store.key("facts/"), after)
    }

    pub async fn mandates(&self) -> Result<Vec<String>> {
        let prefix = self.store.key("facts/mandates/");
        let mut names = Vec::new();
        for entry in self.store.list(&prefix, GetOptions::new()).await?.0 {
            if let Fact::Mandate { name, source: Some(_) } = Published::read(&entry)?.fact {
                names.push(name);
            }
        }
        names.sort();
        Ok(names)
    }

    /// The revisions of the facts that are newer than this one.
    pub(super) async fn facts_after(&self, revision: i64) -> Result<Vec<i64>> {
        let options = GetOptions::new().with_keys_only().with_min_mod_revision(revision + 1);
        let (facts, _) = self.store.list(&self.store.key("facts/"), options).await?;
        Ok(facts.iter().map(KeyValue::mod_revision).collect())
    }

    /// Written with each fact, so that one read says whether a node has them all.
    pub(super) fn latest_key(&self) -> String {
        self.store.key("latest")
    }
}
