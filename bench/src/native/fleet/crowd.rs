//! Many simulated nodes on a real etcd, beside one real daemon that revokes.
//!
//! Each does what an idle daemon does there: one connection, two watches, a report every three
//! seconds and after each revocation, and a look for expired nonces now and then.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use etcd_client::{Client, Compare, CompareOp, GetOptions, Txn, TxnOp, WatchOptions};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};
use tokio::{
    sync::Notify,
    task::{LocalSet, spawn_blocking, spawn_local},
    time::{sleep, timeout},
};

use super::{
    confirmed,
    etcd::{ENDPOINTS, Etcd},
    member,
};
use crate::{
    native::{Bench, api::Api},
    table::Table,
};

const BEAT: Duration = Duration::from_secs(3);
const WATCHED: Duration = Duration::from_secs(15);

#[derive(Default)]
struct Tally {
    beats: RefCell<Vec<f64>>,
    /// When each node had the latest revocation.
    arrivals: RefCell<Vec<Instant>>,
    bytes: Cell<usize>,
    failures: Cell<usize>,
}

pub fn crowd(bench: &Bench) -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let (etcd, node) = (Etcd::start(bench, "crowd")?, member(bench, "real")?);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    LocalSet::new().block_on(&runtime, async {
        let mut client = Client::connect(ENDPOINTS, None).await?;
        let real = client.get("/pass-agent/nodes/", Some(GetOptions::new().with_prefix())).await?;
        let record: Value = serde_json::from_slice(real.kvs().first().context("no record")?.value())?;
        let (tally, mut started) = (Rc::new(Tally::default()), 1);
        for count in [100, 1000] {
            for number in std::mem::replace(&mut started, count)..count {
                let (tally, record) = (tally.clone(), record.clone());
                spawn_local(async move {
                    let _ = simulate(number, record, &tally).await;
                    tally.failures.update(|count| count + 1);
                });
                sleep(BEAT / count as u32).await;
            }
            sleep(2 * BEAT).await;
            tally.beats.take();
            let (before, own) = (etcd.cpu_time()?, node.cpu_time()?);
            sleep(WATCHED).await;
            let share = |time: Duration| time.as_secs_f64() / WATCHED.as_secs_f64();
            let (cores, beats) = (share(etcd.cpu_time()? - before), tally.beats.take());
            println!(
                "\nfleet-crowd: {count} idle nodes\n  {:.0} writes a second, of {} bytes; etcd's three members take {cores:.2} cores, \
                 {:.2} ms a second for each node; the real daemon takes {:.2} ms a second",
                beats.len() as f64 / WATCHED.as_secs_f64(),
                tally.bytes.get(),
                1e3 * cores / count as f64,
                1e3 * share(node.cpu_time()? - own),
            );

            let (mut reached, mut answered) = (Vec::new(), Vec::new());
            for round in 0..10 {
                let (mut api, body) = (Api::connect(&node, "")?, json!({"pass": format!("{count}-{round}")}));
                tally.arrivals.take();
                let start = Instant::now();
                let reply = spawn_blocking(move || api.post("/v1/revocations", &body.to_string())).await??;
                answered.push(start.elapsed().as_secs_f64());
                ensure!(confirmed(&reply)? == count && tally.failures.get() == 0, "not all of {count} nodes confirmed");
                reached.extend(tally.arrivals.take().iter().map(|time| (*time - start).as_secs_f64()));
                sleep(Duration::from_secs(1)).await;
            }
            let rows = [("a report", beats), ("a revocation, to a node", reached), ("until all have confirmed", answered)];
            Table::print(&format!("fleet-crowd: {count} nodes, on the cores that also run etcd"), None, rows);
        }
        Ok(())
    })
}

async fn simulate(number: usize, mut record: Value, tally: &Tally) -> Result<()> {
    let mut client = Client::connect([ENDPOINTS[number % 3]], None).await?;
    let (id, prefixed) = (format!("{number:012x}"), || Some(WatchOptions::new().with_prefix()));
    let mut facts = client.watch("/pass-agent/facts/", prefixed()).await?;
    let _calls = client.watch(format!("/pass-agent/calls/{id}/"), prefixed()).await?;
    let (applied, news, key) = (Cell::new(0), Notify::new(), format!("/pass-agent/nodes/{id}"));
    let follow = async {
        while let Some(message) = facts.message().await? {
            if let Some(fact) = message.events().last().and_then(|event| event.kv()) {
                tally.arrivals.borrow_mut().push(Instant::now());
                applied.set(fact.mod_revision());
                news.notify_one();
            }
        }
        anyhow::Ok(())
    };
    let report = async {
        let mut written = 0;
        for turn in number.. {
            (record["name"], record["applied"]) = (json!(id), json!(applied.get()));
            record["time"] = json!(jiff::Timestamp::now());
            let (value, start) = (record.to_string(), Instant::now());
            tally.bytes.set(key.len() + value.len());
            let then = [
                TxnOp::put(&*key, value, None),
                TxnOp::get(&*key, None),
                TxnOp::get("/pass-agent/latest", None),
            ];
            let is_same = Compare::mod_revision(&*key, CompareOp::Equal, written);
            let done = client.txn(Txn::new().when([is_same]).and_then(then)).await?;
            written = done
                .header()
                .filter(|_| done.succeeded())
                .context("the record has changed")?
                .revision();
            tally.beats.borrow_mut().push(start.elapsed().as_secs_f64());
            if turn % 8 == 0 {
                client
                    .get(
                        "/pass-agent/expiries/",
                        Some(GetOptions::new().with_prefix().with_limit(1)),
                    )
                    .await?;
            }
            let _ = timeout(BEAT, news.notified()).await;
        }
        anyhow::Ok(())
    };
    tokio::try_join!(follow, report).map(drop)
}
