//! Shared budgets and daily totals: what each node holds of one, and the sum of that.

use std::time::Duration;

use anyhow::{Result, ensure};
use etcd_client::{Compare, CompareOp, KeyValue, TxnOp};
use pass_common::{
    record::{Pot, Slice},
    spelling::Amount,
};
use rust_decimal::Decimal;

use super::{
    Fleet,
    store::{decode, encode, get},
};
use crate::sys;

impl Fleet {
    /// Sets what this node holds of a pot to what `choose` makes of the others' sum.
    ///
    /// It writes even if nothing changes, which keeps any earlier try that is still under way from
    /// taking effect. Only one call for a pot may run on a node at a time.
    pub async fn hold(&self, pot: Pot, choose: impl Fn(Decimal) -> Decimal) -> Result<Slice> {
        let sum = self.store.key(format_args!("budgets/{pot}"));
        // A node that was forgotten starts anew, and what it held before stays spent.
        let own = format!("{sum}/{}-{}", self.node, self.joined_at()?);
        let reads = [get(&sum), get(&own)];
        let mut found = self.store.run(reads.clone()).await?.found;
        for round in 0_u64.. {
            let amount = |entry: &Option<KeyValue>| {
                anyhow::Ok(entry.as_ref().map(decode::<Amount>).transpose()?.unwrap_or_default().0)
            };
            let elsewhere = (amount(&found[0])? - amount(&found[1])?).max(Decimal::ZERO);
            let held = choose(elsewhere);
            let revision = found[0].as_ref().map_or(0, KeyValue::mod_revision);
            let is_same = Compare::mod_revision(&*sum, CompareOp::Equal, revision);
            let puts = [(&sum, elsewhere.saturating_add(held)), (&own, held)]
                .map(|(key, amount)| TxnOp::put(&**key, encode(&Amount(amount)), None));
            let done = self.store.txn([is_same, self.is_seated()?], puts, reads.clone()).await?;
            if done.succeeded {
                return Ok(Slice { held: Amount(held), elsewhere: Amount(elsewhere) });
            }
            let is_unchanged = done.found[0].as_ref().map_or(0, KeyValue::mod_revision) == revision;
            ensure!(!is_unchanged, "etcd has lost data, and this node has yet to join anew");
            found = done.found;
            if round > 1 {
                let pause = u64::from(u8::from_ne_bytes(sys::random())) % (4 * round).min(200);
                tokio::time::sleep(Duration::from_millis(pause)).await;
                found = self.store.run(reads.clone()).await?.found;
            }
        }
        unreachable!("the rounds do not end")
    }
}
