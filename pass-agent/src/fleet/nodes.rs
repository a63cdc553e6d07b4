//! Each node's own record: that it lives, how far it has followed, and where its log ends.

use std::{collections::BTreeMap, io::Write as _, time::Duration};

use anyhow::{Context as _, Result, bail, ensure};
use etcd_client::{Compare, CompareOp, DeleteOptions, GetOptions, KeyValue, TxnOp};
use jiff::Timestamp;
use pass_common::{chain::Head, statement::PublicKey};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{
    Fleet,
    store::{decode, encode, get},
    token,
};
use crate::protocol::{Confirmation, NodeView};

/// How long a command waits for the nodes that are alive to confirm.
const CONFIRMATION: Duration = Duration::from_secs(3);

/// What the engine has to say in the record.
#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    pub key: PublicKey,
    pub head: Head,
    pub applied: i64,
    pub sessions: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    name: String,
    run: String,
    pub time: Timestamp,
    timeout_ms: u64,
    #[serde(flatten)]
    report: Report,
}

/// The revisions at which this node's record was made, and last written by this daemon.
#[derive(Clone, Copy)]
pub struct Seat {
    made: i64,
    written: i64,
}

/// What a node finds as it comes to etcd.
pub struct Arrival {
    pub fleet: String,
    /// Whether etcd is behind what it has told this node before.
    pub has_gone_back: bool,
    /// Whether this daemon has no record there.
    pub is_new: bool,
    /// When etcd last knew of this node, or now.
    pub since: i64,
    /// The head that another daemon with this node's key has published.
    pub head: Option<Head>,
    written: i64,
}

impl Record {
    fn is_silent(&self) -> bool {
        self.silence_ms() > self.timeout_ms
    }

    fn silence_ms(&self) -> u64 {
        Timestamp::now().duration_since(self.time).as_millis().max(0) as u64
    }
}

impl Fleet {
    /// Founds the fleet if there is none. The ledger has followed `known` up to `applied`.
    pub async fn arrive(&self, known: Option<&str>, applied: i64) -> Result<Arrival> {
        let (id, heard) = (self.store.key("id"), self.store.latest.get());
        let reads =
            [get(&id), get(&self.node_key(&self.node)), get(&self.forgotten_key(&self.node))];
        let founding = [TxnOp::put(&*id, token(), None)].into_iter().chain(self.first_marks());
        let founding: Vec<_> = founding.chain(reads.clone()).collect();
        let is_new = Compare::create_revision(&*id, CompareOp::Equal, 0);
        let done = self.store.txn([is_new], founding, reads).await?;
        let [Some(id), own, forgotten] = &done.found[..] else {
            bail!("etcd has lost the fleet's id")
        };
        let (fleet, written) = (id.value_str()?, own.as_ref().map_or(0, KeyValue::mod_revision));
        let record = own.as_ref().map(decode::<Record>).transpose()?;
        let saved = || std::fs::read_to_string(&self.seat_file).ok()?.trim().parse().ok();
        let reported = self.seat.get().map(|seat| seat.written).or_else(saved).unwrap_or(0);
        let last = written.max(forgotten.as_ref().map_or(0, KeyValue::mod_revision));
        let is_known = known == Some(fleet);
        Ok(Arrival {
            has_gone_back: known.is_some()
                && (!is_known || done.revision < heard.max(applied) || last < reported),
            is_new: record.as_ref().is_none_or(|record| record.run != self.run),
            since: if is_known && last > 0 { last } else { done.revision },
            fleet: fleet.into(),
            head: record.filter(|record| record.run != self.run).map(|record| record.report.head),
            written,
        })
    }

    pub async fn sit_down(&self, arrival: &Arrival, report: Report) -> Result<()> {
        self.store.latest.set(0);
        self.write_record(arrival.written, report).await.map(drop)
    }

    /// Returns the revision of the latest fact.
    pub async fn beat(&self, report: Report) -> Result<i64> {
        self.write_record(self.seat()?.written, report).await
    }

    /// For when the watch is behind what a beat has shown.
    pub async fn leave_member(&self) -> Result<()> {
        self.store.leave_member().await
    }

    pub async fn nodes(&self) -> Result<Vec<NodeView>> {
        let records = self.records(0).await?;
        let behind = records.values().map(|record| record.report.applied).min().unwrap_or(0);
        let latest = self.store.run([get(&self.latest_key())]).await?.found.remove(0);
        let is_any_behind = latest.is_some_and(|latest| latest.mod_revision() > behind);
        let newer = if is_any_behind { self.facts_after(behind).await? } else { Vec::new() };
        let view = |(id, record): (String, Record)| NodeView {
            id,
            is_silent: record.is_silent(),
            heard_ms_ago: record.silence_ms(),
            behind: newer.iter().filter(|fact| **fact > record.report.applied).count(),
            sessions: record.report.sessions,
            key: record.report.key,
            head: record.report.head,
            name: record.name,
        };
        let mut nodes: Vec<_> = records.into_iter().map(view).collect();
        nodes.sort_by(|one, other| one.name.cmp(&other.name));
        Ok(nodes)
    }

    pub async fn has_node(&self, id: &str) -> Result<bool> {
        Ok(self.store.run([get(&self.node_key(id))]).await?.found[0].is_some())
    }

    /// The revision at which this node came to the fleet.
    pub fn joined_at(&self) -> Result<i64> {
        Ok(self.seat()?.made)
    }

    /// The node of this name or id.
    pub async fn find_node(&self, wanted: &str) -> Result<NodeView> {
        let mut nodes = self.nodes().await?;
        nodes.retain(|node| node.id == wanted || node.name == wanted);
        let ids: Vec<_> = nodes.iter().map(|node| &*node.id).collect();
        ensure!(
            ids.len() < 2,
            "several nodes are named {wanted:?}; give one of {}",
            ids.join(", ")
        );
        nodes
            .pop()
            .with_context(|| format!("there is no node {wanted:?}; `pass-agent status` shows them"))
    }

    /// Waits a little for every node to have put `revision` in force, and says which have.
    pub async fn confirm(&self, revision: i64) -> Confirmation {
        let (mut records, mut feed) = (BTreeMap::new(), self.store.feed(self.node_key(""), 0));
        let is_done = |record: &Record| record.report.applied >= revision;
        let _ = timeout(CONFIRMATION, async {
            while let Ok(written) = feed.next().await {
                records.extend(written.iter().filter_map(|entry| self.read_record(entry).ok()));
                if records.values().all(|record| is_done(record) || record.is_silent()) {
                    break;
                }
            }
        })
        .await;
        let names = |done| {
            let records = records.values().filter(|record| is_done(record) == done);
            let mut names: Vec<_> = records.map(|record| record.name.clone()).collect();
            names.sort();
            names
        };
        Confirmation { confirmed: names(true), unconfirmed: names(false) }
    }

    /// What it holds of any budget stays spent.
    pub async fn forget(&self, wanted: &str) -> Result<NodeView> {
        let node = self.find_node(wanted).await?;
        ensure!(
            node.is_silent,
            "the node {wanted:?} is alive; stop its daemon, and wait for its timeout"
        );
        let below = |kind| {
            let options = DeleteOptions::new().with_prefix();
            TxnOp::delete(self.store.key(format_args!("{kind}/{}/", node.id)), Some(options))
        };
        let record = TxnOp::delete(self.node_key(&node.id), None);
        let mark = TxnOp::put(self.forgotten_key(&node.id), "", None);
        self.store.run([record, mark, below("sessions"), below("reviews")]).await?;
        Ok(node)
    }

    /// Fails in an etcd that was restored to before this node's last report, until it has joined anew.
    pub(super) fn is_seated(&self) -> Result<Compare> {
        let written = self.seat()?.written;
        Ok(Compare::mod_revision(self.node_key(&self.node), CompareOp::Greater, written - 1))
    }

    fn seat(&self) -> Result<Seat> {
        self.seat.get().context("this node has not reached etcd yet")
    }

    /// By their nodes' ids, those that were written after `revision`.
    pub(super) async fn records(&self, revision: i64) -> Result<BTreeMap<String, Record>> {
        let options = GetOptions::new().with_min_mod_revision(revision + 1);
        let (entries, _) = self.store.list(&self.node_key(""), options).await?;
        entries.iter().map(|entry| self.read_record(entry)).collect()
    }

    /// Only over the record that was last seen, so that two copies of a node cannot both go on.
    async fn write_record(&self, over: i64, report: Report) -> Result<i64> {
        let (key, name, run) = (self.node_key(&self.node), self.name.clone(), self.run.clone());
        let timeout_ms = self.config.timeout.0.as_millis() as u64;
        let record = Record { name, run, time: Timestamp::now(), timeout_ms, report };
        let is_same = Compare::mod_revision(&*key, CompareOp::Equal, over);
        let then = [TxnOp::put(&*key, encode(&record), None), get(&key), get(&self.latest_key())];
        let done = self.store.txn([is_same], then, []).await?;
        let [Some(own), latest] = &done.found[..] else {
            bail!("this node's record in etcd has changed under it")
        };
        self.seat.set(Some(Seat { made: own.create_revision(), written: own.mod_revision() }));
        // In place and not flushed, like the log's head: an older one is as true.
        let file =
            std::fs::File::options().write(true).create(true).truncate(false).open(&self.seat_file);
        if let Err(error) = file
            .and_then(|mut file| file.write_all(format!("{:20}\n", own.mod_revision()).as_bytes()))
        {
            tracing::warn!("cannot write {}: {error}", self.seat_file.display());
        }
        Ok(latest.as_ref().map_or(0, KeyValue::mod_revision))
    }

    fn read_record(&self, entry: &KeyValue) -> Result<(String, Record)> {
        Ok((entry.key_str()?.rsplit('/').next().unwrap_or_default().into(), decode(entry)?))
    }

    /// Tells a node that returns that etcd has not lost its record.
    fn forgotten_key(&self, id: &str) -> String {
        self.store.key(format_args!("forgotten/{id}"))
    }

    fn node_key(&self, id: &str) -> String {
        self.store.key(format_args!("nodes/{id}"))
    }
}
