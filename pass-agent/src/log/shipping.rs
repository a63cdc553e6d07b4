//! Reading the log for a collector, in batches, from where it last acknowledged.

use std::{
    fs,
    io::{BufRead as _, BufReader, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use pass_common::chain::{Head, Header};

use super::{open_segment, saved_head, segments};

const SHIPPED: &str = "shipped";
const BATCH: usize = 1 << 20;

pub struct Shipment {
    directory: PathBuf,
    /// The last record that was read.
    seq: u64,
    reader: Option<BufReader<Box<dyn Read + Send>>>,
}

pub struct Batch {
    pub first: u64,
    pub lines: Vec<u8>,
    /// If the batch ends at the node's signed head.
    pub head: Option<Head>,
}

/// The last record that the collector has acknowledged. If that is lost, all is sent again.
pub fn shipped(directory: &Path) -> u64 {
    fs::read_to_string(directory.join(SHIPPED))
        .ok()
        .and_then(|seq| seq.trim().parse().ok())
        .unwrap_or(0)
}

impl Shipment {
    pub fn resume(directory: PathBuf) -> Self {
        Self { seq: shipped(&directory), directory, reader: None }
    }

    /// Only what a checkpoint covers, which is on disk and so never taken back.
    pub fn next(&mut self) -> Result<Option<Batch>> {
        let Some(head) = saved_head(&self.directory)?.filter(|head| head.seq > self.seq) else {
            return Ok(None);
        };
        let (mut first, mut lines, mut line) = (None, Vec::new(), String::new());
        while self.seq < head.seq && lines.len() < BATCH {
            line.clear();
            let is_new = self.reader.is_none();
            if self.reader()?.read_line(&mut line)? == 0 {
                ensure!(!is_new, "the log ends before record {}", head.seq);
                self.reader = None;
                ensure!(
                    segments(&self.directory)?.last().is_some_and(|start| *start > self.seq),
                    "the log ends before record {}",
                    head.seq
                );
                continue;
            }
            let seq = Header::parse(&line).context("a line of the log is not a record")?.seq;
            if seq > self.seq {
                (self.seq, first) = (seq, first.or(Some(seq)));
                lines.extend(line.as_bytes());
            }
        }
        Ok(first.map(|first| Batch { first, lines, head: (self.seq == head.seq).then_some(head) }))
    }

    pub fn acknowledge(&self) -> Result<()> {
        let staged = self.directory.join(SHIPPED).with_extension("new");
        fs::write(&staged, self.seq.to_string())?;
        Ok(fs::rename(staged, self.directory.join(SHIPPED))?)
    }

    fn reader(&mut self) -> Result<&mut BufReader<Box<dyn Read + Send>>> {
        if self.reader.is_none() {
            let starts = segments(&self.directory)?;
            let start = starts
                .iter()
                .rfind(|start| **start <= self.seq + 1)
                .or(starts.first())
                .context("the log has no segment")?;
            self.reader = Some(BufReader::new(open_segment(&self.directory, *start)?));
        }
        Ok(self.reader.as_mut().expect("it was just opened"))
    }
}
