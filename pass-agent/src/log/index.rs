//! A Bloom filter beside each closed segment, so that a search can skip it.
//!
//! It is a cache. Without one a segment is read, and verification never looks at it.

use std::{
    fs::File,
    io::{Read as _, Write as _},
    os::unix::fs::FileExt as _,
    path::Path,
};

use anyhow::Result;
use bytemuck::{Pod, Zeroable};
use flate2::read::GzDecoder;
use jiff::Timestamp;
use pass_common::{chain::Header, record::Receipt};

use super::{
    CLOSED,
    reader::read_lines,
    segment_path, segments,
    terms::{Names, ShownLane, header, word_runs},
};

const EXTENSION: &str = "index";
const VERSION: u64 = 1;
/// The filter starts this large, whatever the segment holds, and is halved while it stays sparse.
const MAX_BYTES: usize = 1 << 20;
const MIN_BYTES: usize = 1 << 10;
const PROBES: u64 = 8;

pub struct Index {
    file: File,
    head: Head,
}

/// Something that a segment may hold.
#[derive(Clone, Copy)]
pub enum Key<'a> {
    /// A session's name or id, with or without receipts.
    Session(&'a str),
    /// A receipt with this session, lane and reason. An empty one stands for any.
    Receipt([&'a str; 3]),
    /// One of a target's [`word_runs`].
    Words(&'a str),
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Head {
    version: u64,
    /// Of the compressed segment, so that a stale index is noticed.
    segment_len: u64,
    filter_len: u64,
    /// The earliest and the latest receipt, in microseconds.
    times: [i64; 2],
}

/// Indexes the closed segments that lack it.
pub fn update(directory: &Path) {
    let is_closed = |start: &u64| segment_path(directory, *start, CLOSED).exists();
    for start in segments(directory).unwrap_or_default().into_iter().filter(is_closed) {
        if Index::open(directory, start).is_none()
            && let Err(error) = write(directory, start)
        {
            tracing::warn!("cannot index log segment {start}: {error:#}");
        }
    }
}

impl Index {
    /// `None` unless the segment has a whole index of this version.
    pub(super) fn open(directory: &Path, start: u64) -> Option<Self> {
        let (mut file, mut head) =
            (File::open(segment_path(directory, start, EXTENSION)).ok()?, Head::zeroed());
        file.read_exact(bytemuck::bytes_of_mut(&mut head)).ok()?;
        let segment = segment_path(directory, start, CLOSED).metadata().ok()?;
        let filter_len = file.metadata().ok()?.len().checked_sub(size_of::<Head>() as u64)?;
        let fits = (head.version, head.segment_len, head.filter_len)
            == (VERSION, segment.len(), filter_len);
        (fits && filter_len.is_power_of_two()).then_some(Self { file, head })
    }

    /// False only if the segment does not hold it.
    pub fn may_hold(&self, key: Key) -> bool {
        key.places(self.head.filter_len).all(|(offset, bit)| {
            let mut byte = [0];
            let read = self.file.read_exact_at(&mut byte, size_of::<Head>() as u64 + offset);
            read.is_err() || byte[0] & bit != 0
        })
    }

    pub fn has_receipts_between(&self, since: Timestamp, until: Timestamp) -> bool {
        let [first, last] = self.head.times;
        since.as_microsecond() <= last && first <= until.as_microsecond()
    }
}

impl Key<'_> {
    /// Its bytes and bits in a filter of `len` bytes. The hash is FNV-1a, stretched by SplitMix64:
    /// the standard library's may change between releases, and these files outlast one.
    fn places(self, len: u64) -> impl Iterator<Item = (u64, u8)> {
        let (kind, parts) = match self {
            Self::Session(name) => (1, [name, "", ""]),
            Self::Receipt(parts) => (2, parts),
            Self::Words(words) => (3, [words, "", ""]),
        };
        let bytes = parts.into_iter().flat_map(|part| part.bytes().chain([kind]));
        let hash = bytes.fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
            (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
        });
        let mixed = (hash ^ hash >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        let mixed = mixed ^ mixed >> 31;
        (0..PROBES).map(move |probe| {
            let place = mixed.wrapping_add(probe * (mixed >> 32 | 1));
            (place >> 3 & (len - 1), 1 << (place & 7))
        })
    }
}

fn write(directory: &Path, start: u64) -> Result<()> {
    let segment = File::open(segment_path(directory, start, CLOSED))?;
    let (mut filter, mut names, mut times) =
        (vec![0; MAX_BYTES], Names::default(), [i64::MAX, i64::MIN]);
    let mut add = |key: Key| {
        key.places(MAX_BYTES as u64).for_each(|(offset, bit)| filter[offset as usize] |= bit)
    };
    let mut last: Option<Receipt> = None;
    read_lines(GzDecoder::new(&segment), |line| {
        let header = header(line)?;
        for (id, name) in names.note(header.kind, line)? {
            [&*id, &*name].map(Key::Session).into_iter().for_each(&mut add);
        }
        if let Header { kind: "receipt", time, .. } = header {
            let time = time.parse::<Timestamp>()?.as_microsecond();
            times = [times[0].min(time), times[1].max(time)];
            let receipt: Receipt = serde_json::from_str(line)?;
            // Most receipts differ from the one before in their target alone.
            let kind = |it: &Receipt| (it.session.clone(), ShownLane::of(it), it.reason);
            if last.as_ref().is_none_or(|last| kind(last) != kind(&receipt)) {
                for_each_kind(&receipt, &names, &mut add);
            }
            word_runs(&receipt.target).map(Key::Words).for_each(&mut add);
            last = Some(receipt);
        }
        Ok(())
    })?;
    let filter = shrink(filter);
    let (segment_len, filter_len) = (segment.metadata()?.len(), filter.len() as u64);
    let head = Head { version: VERSION, segment_len, filter_len, times };
    // The head comes last, so that what a crash leaves is not taken for an index.
    let mut file = File::create(segment_path(directory, start, EXTENSION))?;
    file.write_all_at(&filter, size_of::<Head>() as u64)?;
    file.sync_data()?;
    Ok(file.write_all(bytemuck::bytes_of(&head))?)
}

fn for_each_kind(receipt: &Receipt, names: &Names, mut add: impl FnMut(Key)) {
    let (id, reason) = (receipt.session.as_deref(), receipt.reason.to_string());
    for session in [Some(""), id, names.of(receipt)].into_iter().flatten() {
        for lane in ["", ShownLane::of(receipt).word()] {
            add(Key::Receipt([session, lane, ""]));
            add(Key::Receipt([session, lane, &reason]));
        }
    }
}

/// A place is an offset modulo the length, so laying one half over the other keeps every key.
/// With a third of the bits set, one lookup in 6,000 is a false yes.
fn shrink(mut filter: Vec<u8>) -> Vec<u8> {
    while filter.len() > MIN_BYTES {
        let (low, high) = filter.split_at(filter.len() / 2);
        let half: Vec<u8> = low.iter().zip(high).map(|(low, high)| low | high).collect();
        if 3 * half.iter().map(|byte| byte.count_ones() as usize).sum::<usize>() > 8 * half.len() {
            break;
        }
        filter = half;
    }
    filter
}

#[cfg(test)]
mod tests {
    use pass_common::reason::Reason;

    use super::*;
    use crate::log::sample::{Sample, receipt};

    #[test]
    fn an_index_stops_at_a_mebibyte_and_then_spares_fewer_reads() {
        let false_yeses = |words: usize| {
            let mut log = Sample::new();
            let target: String = (0..words).map(|word| format!("{word} ")).collect();
            log.receipt("work", receipt("open", &target, Reason::NoPass));
            log.rotate();
            let index = Index::open(log.path(), 1).unwrap();
            let holds = |word: &usize| index.may_hold(Key::Words(&word.to_string()));
            assert_eq!(index.head.filter_len, 1 << 20);
            assert!((0..words).step_by(1000).all(|word| holds(&word)));
            (words..words + 2000).filter(holds).count()
        };
        // A word gives two keys.
        let counts = [150_000, 600_000].map(false_yeses);
        assert!(matches!(counts, [..5, 40..400]), "{counts:?}");
    }
}
