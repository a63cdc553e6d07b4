//! The log as one stream of records, whether it is stored or still being written.

use anyhow::{Context as _, Result};
use jiff::Timestamp;
use pass_common::{
    chain::{CHECKPOINT, Header, SNAPSHOT},
    record::Record,
    state::State,
};
use serde::Deserialize;

use crate::log;

/// A view that is built from records.
pub trait Fold {
    /// A snapshot can be large, and says nothing new to a view that saw what came before it.
    fn wants_snapshot(&self) -> bool;
    /// What stood at the start of a segment. The log before it may be pruned, or not be read.
    fn snapshot(&mut self, time: Timestamp, state: State);
    fn record(&mut self, time: Timestamp, record: Record);
    fn checkpoint(&mut self) {}

    /// Lines of a kind that this version does not know are passed over.
    fn feed(&mut self, line: &str) -> Result<()> {
        #[derive(Deserialize)]
        struct Snapshot {
            state: State,
        }
        let Header { seq, time, kind, .. } = log::header(line)?;
        let mut take = || {
            match kind {
                SNAPSHOT if self.wants_snapshot() => {
                    self.snapshot(time.parse()?, serde_json::from_str::<Snapshot>(line)?.state)
                }
                CHECKPOINT => self.checkpoint(),
                _ => {
                    if let Some(record) = Record::parse(kind, line) {
                        self.record(time.parse()?, record?);
                    }
                }
            }
            anyhow::Ok(())
        };
        take().with_context(|| format!("cannot read record {seq}"))
    }
}
