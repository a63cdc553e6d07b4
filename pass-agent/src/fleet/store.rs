//! The connection to etcd: one member at a time, and the next when that fails.

use std::{cell::Cell, fs, time::Duration};

use anyhow::{Context as _, Result, anyhow};
use etcd_client::{
    Certificate, Client, Compare, ConnectOptions, Error, EventType, GetOptions, GetResponse,
    Identity, KeyValue, TlsOptions, Txn, TxnOp, TxnOpResponse, WatchOptions, WatchStream,
};
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::{config::FleetConfig, sys};

/// Long enough for etcd to elect a leader twice.
const PATIENCE: Duration = Duration::from_secs(5);
const PAGE: i64 = 1000;
/// Below the most that etcd takes in one transaction by default.
pub const BATCH: usize = 120;

pub struct Store {
    config: FleetConfig,
    /// With the number of the turn, which picks the member.
    client: watch::Sender<(usize, Client)>,
    /// The highest revision that etcd has answered with.
    pub latest: Cell<i64>,
}

/// What a transaction came to.
pub struct Done {
    pub succeeded: bool,
    pub revision: i64,
    /// The first key that each of its reads found.
    pub found: Vec<Option<KeyValue>>,
}

/// The keys under a prefix, in the order of their last change, and then each that is written.
pub struct Feed<'a> {
    store: &'a Store,
    prefix: String,
    revision: i64,
    stream: Option<(WatchStream, watch::Receiver<(usize, Client)>)>,
}

impl Store {
    pub async fn new(config: FleetConfig) -> Result<Self> {
        // Nodes spread over the members.
        let turn = usize::from(u16::from_ne_bytes(sys::random()));
        let client = watch::Sender::new((turn, connect(&config, turn).await?));
        Ok(Self { config, client, latest: Cell::new(0) })
    }

    pub fn key(&self, path: impl std::fmt::Display) -> String {
        format!("{}/{path}", self.config.prefix.trim_end_matches('/'))
    }

    /// A try that got no answer may have taken effect, or may do so yet. So each transaction must
    /// be harmless when it is repeated or late.
    pub async fn call<T>(&self, request: impl AsyncFn(Client) -> Result<T, Error>) -> Result<T> {
        let (started, limit) = (Instant::now(), self.config.beat().max(Duration::from_secs(1)));
        loop {
            let (turn, client) = self.client.borrow().clone();
            let why = match timeout(limit.min(PATIENCE / 2), request(client)).await {
                Ok(Ok(answer)) => return Ok(answer),
                Ok(Err(Error::GRpcStatus(status))) if !may_pass(status.code().into()) => {
                    return Err(anyhow!("etcd refused: {}", status.message()));
                }
                Ok(Err(Error::GRpcStatus(status))) => {
                    let cause = anyhow::Chain::new(&status).skip(1).last();
                    cause.map_or(status.message().into(), ToString::to_string)
                }
                Ok(Err(error)) => error.to_string(),
                Err(_) => "no answer".into(),
            };
            self.move_on(turn).await?;
            if started.elapsed() >= PATIENCE {
                let member = &self.config.endpoints[turn % self.config.endpoints.len()];
                return Err(anyhow!("cannot reach etcd: {member}: {why}"));
            }
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// Leaves the member in use, whose answers have stopped or lag.
    pub async fn leave_member(&self) -> Result<()> {
        let turn = self.client.borrow().0;
        self.move_on(turn).await
    }

    pub async fn txn(
        &self,
        when: impl Into<Vec<Compare>>,
        then: impl Into<Vec<TxnOp>>,
        otherwise: impl Into<Vec<TxnOp>>,
    ) -> Result<Done> {
        let txn = Txn::new().when(when).and_then(then).or_else(otherwise);
        let answer = self.call(async |mut client| client.txn(txn.clone()).await).await?;
        let revision = answer.header().map_or(0, |header| header.revision());
        self.latest.set(self.latest.get().max(revision));
        let reads = answer.op_responses().into_iter().filter_map(|done| match done {
            TxnOpResponse::Get(mut read) => Some(read.take_kvs().into_iter().next()),
            _ => None,
        });
        Ok(Done { succeeded: answer.succeeded(), revision, found: reads.collect() })
    }

    pub async fn run(&self, operations: impl Into<Vec<TxnOp>>) -> Result<Done> {
        self.txn([], operations, []).await
    }

    /// The keys from `start` on, up to the end of `prefix`, which ends with a slash.
    pub async fn range(
        &self,
        start: &[u8],
        prefix: &str,
        options: GetOptions,
    ) -> Result<GetResponse> {
        let options = options.with_range(format!("{}0", prefix.trim_end_matches('/')));
        self.call(async |client| {
            let mut client = client.kv_client().max_decoding_message_size(usize::MAX);
            client.get(start, Some(options.clone())).await
        })
        .await
    }

    /// All under `prefix` at one revision, which comes with them.
    pub async fn list(&self, prefix: &str, options: GetOptions) -> Result<(Vec<KeyValue>, i64)> {
        let (mut all, mut start, mut revision) = (Vec::new(), Vec::from(prefix), 0);
        loop {
            let options = options.clone().with_limit(PAGE).with_revision(revision);
            let mut page = self.range(&start, prefix, options).await?;
            if revision == 0 {
                revision = page.header().context("etcd sent no revision")?.revision();
            }
            all.append(&mut page.take_kvs());
            match all.last().filter(|_| page.more()) {
                Some(last) => start = [last.key(), &[0]].concat(),
                None => return Ok((all, revision)),
            }
        }
    }

    /// Leaves out what was last written by `revision`.
    pub fn feed(&self, prefix: String, revision: i64) -> Feed<'_> {
        Feed { store: self, prefix, revision, stream: None }
    }

    async fn move_on(&self, failed: usize) -> Result<()> {
        if self.client.borrow().0 == failed {
            let next = connect(&self.config, failed + 1).await?;
            self.client.send_if_modified(|current| {
                (current.0 == failed).then(|| *current = (failed + 1, next)).is_some()
            });
        }
        Ok(())
    }
}

impl Feed<'_> {
    /// The first batch, and the first after each break, is read and not watched. It may be empty.
    /// So it does not matter how much history etcd has compacted.
    pub async fn next(&mut self) -> Result<Vec<KeyValue>> {
        while let Some((stream, member)) = &mut self.stream {
            let message = tokio::select! {
                message = stream.message() => message.ok().flatten(),
                _ = member.changed() => None,
            };
            let Some(message) = message.filter(|message| !message.canceled()) else {
                self.stream = None;
                sleep(Duration::from_millis(20)).await;
                break;
            };
            let puts = message.events().iter().filter(|event| event.event_type() == EventType::Put);
            let is_unread = |entry: &&KeyValue| entry.mod_revision() > self.revision;
            let written: Vec<_> =
                puts.filter_map(|event| event.kv()).filter(is_unread).cloned().collect();
            if let Some(last) = written.last() {
                self.revision = last.mod_revision();
                return Ok(written);
            }
        }
        let (store, prefix, member) = (self.store, &self.prefix, self.store.client.subscribe());
        // Before the reading, and from now on. A watch that starts in the past waits for etcd's
        // next round of catching up, which comes every 100 ms.
        let watch = async |client: Client| {
            let mut client = client.watch_client().max_decoding_message_size(usize::MAX);
            let mut stream =
                client.watch(&**prefix, Some(WatchOptions::new().with_prefix())).await?;
            let is_made = stream.message().await?.is_some_and(|it| it.created() && !it.canceled());
            is_made.then_some(stream).ok_or(etcd_client::Error::WatchError("it was refused".into()))
        };
        let stream = store.call(watch).await?;
        // etcd pages faster with no filter.
        let newer = if self.revision > 0 { self.revision + 1 } else { 0 };
        let (mut written, revision) =
            store.list(prefix, GetOptions::new().with_min_mod_revision(newer)).await?;
        written.sort_by_key(KeyValue::mod_revision);
        (self.stream, self.revision) = (Some((stream, member)), revision);
        Ok(written)
    }
}

pub fn get(key: &str) -> TxnOp {
    TxnOp::get(key, None)
}

pub fn encode(value: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(value).expect("what etcd holds is plain JSON")
}

pub fn decode<T: DeserializeOwned>(entry: &KeyValue) -> Result<T> {
    serde_json::from_slice(entry.value()).with_context(|| {
        let key = String::from_utf8_lossy(entry.key());
        format!("cannot read {key:?} in etcd; if a newer version wrote it, upgrade this node")
    })
}

/// The files are read each time, so a renewed certificate is taken up when the old one fails.
async fn connect(config: &FleetConfig, turn: usize) -> Result<Client> {
    let mut options = ConnectOptions::new().with_require_leader(true);
    if let Some(files) = config.tls() {
        let read = |file| fs::read(file).with_context(|| format!("cannot read {file:?}"));
        let [ca, cert, key] = files.map(read);
        let tls = TlsOptions::new().ca_certificate(Certificate::from_pem(ca?));
        options = options.with_tls(tls.identity(Identity::from_pem(cert?, key?)));
    }
    let member = &config.endpoints[turn % config.endpoints.len()];
    Client::connect([member], Some(options))
        .await
        .context("cannot use [fleet] of the configuration")
}

/// gRPC's codes for a call that was cancelled, timed out or broke off, and for a missing leader.
fn may_pass(code: i32) -> bool {
    matches!(code, 1 | 2 | 4 | 13 | 14)
}
