//! The nonces of passes that any node may admit: claimed once, and removed when they have expired.

use anyhow::{Result, bail};
use etcd_client::{Compare, CompareOp, DeleteOptions, GetOptions, KeyValue, TxnOp};
use jiff::{SignedDuration, Timestamp, tz::TimeZone};
use pass_common::{
    canonical::Digest,
    reason::{Reason, Refusal},
};

use super::{
    Fleet,
    store::{BATCH, get},
};

/// No pass that expires by this time is admitted any more: its nonce may have been removed.
const SWEPT: &str = "swept";
/// Nor any that was issued by this time, when etcd was found to have lost what it knew.
const RESTORED: &str = "restored";
/// How long a day's totals are kept.
const KEPT_DAYS: SignedDuration = SignedDuration::from_hours(30 * 24);

#[derive(Clone, Copy)]
pub struct Claim {
    pub nonce: Digest,
    pub issued_at: Timestamp,
    pub expires_at: Timestamp,
}

impl Fleet {
    /// One transaction. A claim names this daemon, so one that is repeated is still won.
    pub async fn claim(&self, claim: Claim) -> Result<Result<(), Refusal>> {
        let Claim { nonce, issued_at, expires_at } = claim;
        let (store, expiry) = (&self.store, sortable(expires_at));
        let [key, swept, restored] =
            [store.key(format_args!("nonces/{nonce}")), store.key(SWEPT), store.key(RESTORED)];
        let owner = format!("{} {}", self.node, self.run);
        let when = [
            self.is_seated()?,
            Compare::create_revision(&*key, CompareOp::Equal, 0),
            Compare::value(&*swept, CompareOp::Less, &*expiry),
            Compare::value(restored, CompareOp::Less, sortable(issued_at)),
        ];
        let by_expiry = store.key(format_args!("expiries/{expiry}/{nonce}"));
        let then = [TxnOp::put(&*key, &*owner, None), TxnOp::put(by_expiry, "", None)];
        let done = store.txn(when, then, [get(&key), get(&swept)]).await?;
        Ok(match &done.found[..] {
            [] => Ok(()),
            [Some(won), _] if won.value() == owner.as_bytes() => Ok(()),
            [Some(lost), _] => Err(Reason::NonceReplayed.because(format_args!(
                "the node {} has admitted the pass; issue a new one",
                lost.value_str()?.split(' ').next().unwrap_or_default()
            ))),
            [_, Some(swept)] if swept.value() >= expiry.as_bytes() => Err(Reason::PassExpired
                .because(
                    "the fleet has seen the pass's expiry time go by; check this node's clock",
                )),
            _ => Err(Reason::NonceReplayed
                .because("etcd has lost data since the pass was issued; issue a new one")),
        })
    }

    /// From now on no node admits an unbound pass that has been issued so far.
    pub async fn distrust_the_past(&self) -> Result<()> {
        self.raise(RESTORED, sortable(Timestamp::now())).await
    }

    /// Removes the nonces whose passes have expired. Any node may, also several at once.
    ///
    /// The time is the median of the nodes that have reported since `revision`, so that one wrong
    /// clock removes nothing early. Returns the revision to give next time.
    pub async fn sweep(&self, revision: i64) -> Result<i64> {
        let (store, prefix) = (&self.store, self.store.key("expiries/"));
        let oldest = async |limit, until: Timestamp| {
            let options = GetOptions::new().with_keys_only().with_limit(limit);
            let end = format!("{prefix}{}/", sortable(until - self.config.timeout.0));
            anyhow::Ok(store.range(prefix.as_bytes(), &end, options).await?.take_kvs())
        };
        let next = store.latest.get();
        if oldest(1, Timestamp::now()).await?.is_empty() {
            return Ok(next);
        }
        let Some(now) = self.median_time(revision).await? else { return Ok(revision) };
        loop {
            let expired = oldest(16 * BATCH as i64, now).await?;
            let Some(last) = expired.last() else { break };
            // The mark goes first, so that no nonce is ever gone while its pass could be claimed.
            self.raise(SWEPT, split(last)?.0.into()).await?;
            for batch in expired.chunks(BATCH / 2) {
                let mut deletions = Vec::new();
                for entry in batch {
                    // The nonce may have been claimed again, by a later pass, since another's sweep.
                    let is_there = Compare::create_revision(entry.key(), CompareOp::Greater, 0);
                    let nonce = store.key(format_args!("nonces/{}", split(entry)?.1));
                    let both = [TxnOp::delete(nonce, None), TxnOp::delete(entry.key(), None)];
                    deletions
                        .push(TxnOp::txn(etcd_client::Txn::new().when([is_there]).and_then(both)));
                }
                store.run(deletions).await?;
            }
        }
        Ok(next)
    }

    /// Removes the totals of days that are long past.
    pub async fn sweep_days(&self) -> Result<()> {
        let Some(now) = self.median_time(0).await? else { return Ok(()) };
        let day = TimeZone::UTC.to_datetime(now - KEPT_DAYS).date();
        let [start, end] =
            ["0".into(), day.to_string()].map(|day| self.store.key(format_args!("budgets/{day}")));
        self.store
            .run([TxnOp::delete(start, Some(DeleteOptions::new().with_range(end)))])
            .await
            .map(drop)
    }

    pub(super) fn first_marks(&self) -> [TxnOp; 2] {
        [SWEPT, RESTORED].map(|mark| TxnOp::put(self.store.key(mark), "", None))
    }

    async fn median_time(&self, revision: i64) -> Result<Option<Timestamp>> {
        let mut times: Vec<_> =
            self.records(revision).await?.values().map(|node| node.time).collect();
        times.sort();
        Ok(times.get(times.len().saturating_sub(1) / 2).copied())
    }

    async fn raise(&self, mark: &str, time: String) -> Result<()> {
        let key = self.store.key(mark);
        let is_lower = Compare::value(&*key, CompareOp::Less, &*time);
        self.store.txn([is_lower], [TxnOp::put(key, time, None)], []).await.map(drop)
    }
}

/// The expiry and the nonce in a key of `expiries`.
fn split(entry: &KeyValue) -> Result<(&str, &str)> {
    match entry.key_str()?.rsplit('/').collect::<Vec<_>>()[..] {
        [nonce, expiry, ..] => Ok((expiry, nonce)),
        _ => bail!("etcd holds a key that is no expiry"),
    }
}

/// etcd compares bytes.
fn sortable(time: Timestamp) -> String {
    format!("{:015}", time.as_millisecond().max(0))
}
