//! Commands for another node's sessions. They travel through etcd, so that no node listens.

use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use etcd_client::{Compare, CompareOp, KeyValue, PutOptions, TxnOp};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::{
    Feed, Fleet,
    store::{decode, encode},
    token,
};
use crate::protocol::Failure;

/// After this a call is withdrawn, and etcd drops it even if its caller has died.
const PATIENCE: Duration = Duration::from_secs(10);
const MAX_SIZE: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Forwarded {
    pub method: String,
    pub path: String,
    pub query: String,
    pub body: String,
}

pub type Answer = Result<Box<RawValue>, Failure>;

impl Fleet {
    pub async fn forward(&self, node: &str, call: Forwarded) -> Result<Answer> {
        let (store, id, call) = (&self.store, token(), encode(&call));
        ensure!(call.len() <= MAX_SIZE, "this is too large to forward; run it on the node {node}");
        let ttl = PATIENCE.as_secs() as i64;
        let lease = store.call(async |mut client| client.lease_grant(ttl, None).await).await?.id();
        let put =
            |key: String, value| TxnOp::put(key, value, Some(PutOptions::new().with_lease(lease)));
        let exchange = async {
            let mut replies = store.feed(store.key(format_args!("replies/{id}/")), 0);
            replies.next().await?;
            // The call's key goes when it is taken. This one stays, so that a second try adds none.
            let sent = store.key(format_args!("sent/{id}"));
            let is_new = Compare::create_revision(&*sent, CompareOp::Equal, 0);
            let puts =
                [put(store.key(format_args!("calls/{node}/{id}")), call), put(sent, Vec::new())];
            store.txn([is_new], puts, []).await?;
            loop {
                if let Some(reply) = replies.next().await?.first() {
                    return decode(reply);
                }
            }
        };
        let answer = timeout(PATIENCE, exchange).await;
        let _ = store.call(async |mut client| client.lease_revoke(lease).await).await;
        answer.with_context(|| {
            format!("the node {node} did not answer, and may or may not have acted; `pass-agent status` shows whether it is alive")
        })?
    }

    pub fn calls(&self) -> Feed<'_> {
        self.store.feed(self.store.key(format_args!("calls/{}/", self.node)), 0)
    }

    /// Takes the call out of etcd first, so that it is served once at most.
    pub async fn serve(
        &self,
        entry: KeyValue,
        serve: impl AsyncFnOnce(Forwarded) -> Answer,
    ) -> Result<()> {
        let is_there = Compare::create_revision(entry.key(), CompareOp::Greater, 0);
        if !self.store.txn([is_there], [TxnOp::delete(entry.key(), None)], []).await?.succeeded {
            return Ok(());
        }
        let mut answer = encode(&serve(decode(&entry)?).await);
        if answer.len() > MAX_SIZE {
            let error = format!("the answer is too large to forward; run this on {}", self.name);
            answer = encode(&Answer::Err(Failure { error, reason: None }));
        }
        let id = entry.key_str()?.rsplit('/').next().unwrap_or_default();
        let options = PutOptions::new().with_lease(entry.lease());
        let reply =
            TxnOp::put(self.store.key(format_args!("replies/{id}/0")), answer, Some(options));
        self.store.run([reply]).await.map(drop)
    }
}
