//! The receipt log on disk: a directory of segments, and the signed head beside them.

mod ahead;
mod index;
mod reader;
mod retention;
#[cfg(test)]
pub mod sample;
mod search;
mod shipping;
mod terms;
mod writer;

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, TryLockError},
};

use anyhow::{Context as _, Result};
use pass_common::{canonical::Digest, chain::Head};

pub use self::{
    reader::{Reader, for_each_line, read_lines},
    retention::{Bounds, overdue, remove},
    search::{Filter, Found, Page, Query, Search, find_session, members_page, session_reader},
    shipping::{Shipment, shipped},
    terms::{ShownLane, header},
    writer::Log,
};

const HEAD: &str = "head.json";
const OPEN: &str = "jsonl";
const CLOSED: &str = "jsonl.gz";

/// Held while they are compressed or removed.
static CLOSED_SEGMENTS: Mutex<()> = Mutex::new(());

/// Keeps others from changing them, unless someone is at it now.
pub fn closed_segments() -> Option<MutexGuard<'static, ()>> {
    match CLOSED_SEGMENTS.try_lock() {
        Ok(turn) => Some(turn),
        Err(TryLockError::Poisoned(turn)) => Some(turn.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// The latest position that the node has signed, if the log has one beside it.
pub fn saved_head(directory: &Path) -> Result<Option<Head>> {
    let path = directory.join(HEAD);
    path.exists().then(|| read_head(&path)).transpose()
}

/// Whether the log has this very record, or has had it pruned.
pub fn holds(directory: &Path, head: &Head) -> Result<bool> {
    let Some(start) = segments(directory)?.into_iter().rfind(|start| *start <= head.seq) else {
        return Ok(true);
    };
    let (mut seq, mut is_there) = (start, false);
    read_lines(open_segment(directory, start)?, |line| {
        is_there |= seq == head.seq && Digest::of(line) == head.hash;
        seq += 1;
        Ok(())
    })?;
    Ok(is_there)
}

pub fn read_head(path: &Path) -> Result<Head> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_slice(&bytes)
        .with_context(|| format!("{} is not a signed head", path.display()))
}

/// The sequence number that each segment starts at, in order.
fn segments(directory: &Path) -> io::Result<Vec<u64>> {
    let mut starts = Vec::new();
    for entry in fs::read_dir(directory)? {
        let name = entry?.file_name();
        if let Some((start, OPEN | CLOSED)) = name.to_str().and_then(|name| name.split_once('.')) {
            starts.extend(start.parse::<u64>());
        }
    }
    starts.sort_unstable();
    starts.dedup();
    Ok(starts)
}

/// A segment's file, and whether it is the compressed one. It may be becoming that just now.
fn segment_file(directory: &Path, start: u64) -> io::Result<(fs::File, bool)> {
    match fs::File::open(segment_path(directory, start, OPEN)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Ok((fs::File::open(segment_path(directory, start, CLOSED))?, true))
        }
        file => Ok((file?, false)),
    }
}

fn open_segment(directory: &Path, start: u64) -> io::Result<Box<dyn io::Read + Send>> {
    segment_file(directory, start).map(|(file, is_compressed)| inflated(file, is_compressed))
}

fn inflated(file: impl io::Read + Send + 'static, is_compressed: bool) -> Box<dyn io::Read + Send> {
    if is_compressed { Box::new(flate2::read::GzDecoder::new(file)) } else { Box::new(file) }
}

/// On disk, or zero if it is gone.
fn segment_size(directory: &Path, start: u64) -> u64 {
    let mut files = [CLOSED, OPEN].into_iter().map(|kind| segment_path(directory, start, kind));
    files.find_map(|path| path.metadata().ok()).map_or(0, |file| file.len())
}

fn segment_path(directory: &Path, start: u64, extension: &str) -> PathBuf {
    directory.join(format!("{start:020}.{extension}"))
}
