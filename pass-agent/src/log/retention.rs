//! Which closed segments are too old, or too many.

use std::{
    fs,
    io::{self, Read as _},
    path::Path,
    time::Duration,
};

use jiff::Timestamp;
use pass_common::{chain::Header, record::Pruning};

use super::{open_segment, segment_size, segments};

pub struct Bounds {
    pub size: u64,
    pub age: Duration,
    /// No record after this one may go.
    pub shipped: u64,
}

/// The segments to remove, oldest first, each with the record that must be on disk before it goes.
pub fn overdue(
    directory: &Path,
    bounds: &Bounds,
    now: Timestamp,
) -> io::Result<Vec<(u64, Pruning)>> {
    let starts = segments(directory)?;
    let size = |start| segment_size(directory, start);
    let (mut total, mut overdue): (u64, _) = (starts.iter().copied().map(size).sum(), Vec::new());
    for &[start, next] in starts.array_windows() {
        let pruning = before(directory, next)?;
        let is_old =
            Duration::try_from(now.duration_since(pruning.until)).is_ok_and(|age| age > bounds.age);
        if !(is_old || total > bounds.size) || pruning.through.seq > bounds.shipped {
            break;
        }
        total = total.saturating_sub(size(start));
        overdue.push((start, pruning));
    }
    Ok(overdue)
}

/// What removing all before a segment would come to.
pub(super) fn before(directory: &Path, start: u64) -> io::Result<Pruning> {
    let mut opening = Vec::new();
    open_segment(directory, start)?.take(256).read_to_end(&mut opening)?;
    let opening = String::from_utf8_lossy(&opening);
    let read = |header: Header| {
        Some(Pruning { through: header.before()?, until: header.time.parse().ok()? })
    };
    Header::parse(&opening)
        .and_then(read)
        .ok_or_else(|| io::Error::other(format!("segment {start} opens with no record")))
}

/// Also removes whatever else was made of the segment. Hold [`super::closed_segments`].
pub fn remove(directory: &Path, start: u64) -> io::Result<()> {
    let stem = format!("{start:020}.");
    let mut own = fs::read_dir(directory)?
        .flatten()
        .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(stem.as_bytes()));
    own.try_for_each(|entry| fs::remove_file(entry.path()))
}
