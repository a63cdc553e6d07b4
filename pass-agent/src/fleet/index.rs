//! Which node has which sessions and open review items, so that commands find them from any node.

use std::collections::HashMap;

use anyhow::Result;
use etcd_client::{GetOptions, TxnOp};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    Fleet,
    store::{BATCH, decode, encode},
};
use crate::protocol::{ListedSession, ReviewView};

/// A transaction may hold 1.5 MB.
const BATCH_BYTES: usize = 512 << 10;

const BYTES_A_SECOND: f64 = 64e3;

/// What a node lists under its own id.
pub trait Listed: Serialize + DeserializeOwned {
    const KIND: &str;
    fn id(&self) -> &str;
}

impl Listed for ListedSession {
    const KIND: &str = "sessions";

    fn id(&self) -> &str {
        &self.id
    }
}

impl Listed for ReviewView {
    const KIND: &str = "reviews";

    fn id(&self) -> &str {
        &self.item.id
    }
}

impl Fleet {
    /// Those of all nodes.
    pub async fn listed<T: Listed>(&self) -> Result<Vec<T>> {
        let prefix = self.store.key(format_args!("{}/", T::KIND));
        self.store.list(&prefix, GetOptions::new()).await?.0.iter().map(decode).collect()
    }

    /// This node's, by their ids.
    pub async fn own_listing<T: Listed>(&self) -> Result<HashMap<String, T>> {
        let (entries, _) = self.store.list(&self.listing_key::<T>(""), GetOptions::new()).await?;
        let items = entries.iter().map(decode::<T>);
        items.map(|item| item.map(|item| (item.id().into(), item))).collect()
    }

    /// Brings this node's listing from `listed` to `current`.
    pub async fn relist<T: Listed + PartialEq>(
        &self,
        listed: &mut HashMap<String, T>,
        current: Vec<T>,
    ) -> Result<()> {
        let current: HashMap<_, _> =
            current.into_iter().map(|item| (item.id().to_owned(), item)).collect();
        let gone = listed.keys().filter(|id| !current.contains_key(*id)).map(|id| (id, None));
        let new = current.iter().filter(|(id, item)| listed.get(*id) != Some(item));
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for (id, value) in gone.chain(new.map(|(id, item)| (id, Some(encode(item))))) {
            let key = self.listing_key::<T>(id);
            bytes += value.as_ref().map_or(0, Vec::len);
            batch.push(match value {
                Some(value) => TxnOp::put(key, value, None),
                None => TxnOp::delete(key, None),
            });
            if batch.len() == BATCH || bytes >= BATCH_BYTES {
                self.write_slowly(std::mem::take(&mut batch), std::mem::take(&mut bytes)).await?;
            }
        }
        if !batch.is_empty() {
            self.write_slowly(batch, bytes).await?;
        }
        *listed = current;
        Ok(())
    }

    /// Agents open review items at will, and must not be able to fill etcd with their history.
    async fn write_slowly(&self, batch: Vec<TxnOp>, bytes: usize) -> Result<()> {
        self.store.run(batch).await?;
        tokio::time::sleep(std::time::Duration::from_secs_f64(bytes as f64 / BYTES_A_SECOND)).await;
        Ok(())
    }

    fn listing_key<T: Listed>(&self, id: &str) -> String {
        self.store.key(format_args!("{}/{}/{id}", T::KIND, self.node))
    }
}
