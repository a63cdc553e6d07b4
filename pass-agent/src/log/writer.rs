//! Appending to the log, and reading the state back from it.

use std::{
    fs::{self, DirBuilder, File},
    io::{self, Write as _},
    os::unix::fs::{DirBuilderExt as _, FileExt as _},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use ed25519_dalek::SigningKey;
use flate2::{Compression, write::GzEncoder};
use jiff::Timestamp;
use nix::{
    errno::Errno,
    fcntl::{FallocateFlags, fallocate},
};
use pass_common::{
    chain::{self, Header, Tip},
    record::Record,
    state::State,
};
use serde::{Deserialize, Serialize};

use super::{CLOSED, HEAD, OPEN, reader, saved_head, segment_path, segments};
use crate::sys::publish;

/// Disk space that only revocations, settlements and checkpoints may use.
const RESERVE: u64 = 1 << 20;
/// More than any one record takes, but for a snapshot or a mandate.
const RECORD_ROOM: u64 = 256 << 10;

pub struct Log {
    directory: PathBuf,
    key: SigningKey,
    segment_size: u64,
    segment: Segment,
    tip: Tip,
    /// Lines that the next flush writes.
    buffer: Vec<u8>,
    last_checkpoint: Tip,
    head_is_saved: bool,
    /// Whether the next flush must reach the disk. Each append sets it.
    pub is_urgent: bool,
}

struct Segment {
    file: File,
    len: u64,
    /// Blocks are ours up to here, so a write below it cannot fail for lack of space.
    allocated: u64,
    rotate_at: u64,
}

#[derive(Serialize, Deserialize)]
struct Snapshot<S> {
    state: S,
}

impl Log {
    /// Opens the log, or starts one. Only the last segment is read.
    pub fn open(
        directory: &Path,
        key: SigningKey,
        segment_size: u64,
        now: Timestamp,
    ) -> Result<(Self, State)> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let head =
            saved_head(directory)?.map(|head| head.verify(&key.verifying_key())).transpose()?;
        let (segment, tip, state) = match segments(directory)?.last() {
            Some(start) => recover(&segment_path(directory, *start, OPEN), head, segment_size)?,
            None => {
                ensure!(head.is_none(), "its segments are gone, and with them the spent nonces");
                let (mut tip, state) = (Tip::default(), State::default());
                (Segment::create(directory, &mut tip, &state, segment_size, now)?, tip, state)
            }
        };
        let (directory, buffer, last_checkpoint) =
            (directory.to_owned(), Vec::new(), Tip::default());
        let log = Self {
            directory,
            key,
            segment_size,
            segment,
            tip,
            buffer,
            last_checkpoint,
            head_is_saved: true,
            is_urgent: false,
        };
        Ok((log, state))
    }

    pub fn sequence(&self) -> u64 {
        self.tip.seq
    }

    /// The last checkpoint, as others can keep it.
    pub fn head(&self) -> chain::Head {
        self.last_checkpoint.head(&self.key)
    }

    /// Whether one more record fits without touching the reserve.
    pub fn has_room(&mut self) -> bool {
        self.has_room_beside(0)
    }

    /// The same, after a long record of `more` bytes.
    pub fn has_room_beside(&mut self, more: usize) -> bool {
        let Segment { file, len, allocated, .. } = &mut self.segment;
        let needed = *len + (self.buffer.len() + more) as u64 + RECORD_ROOM + RESERVE;
        if *allocated < needed {
            let wanted = needed + RESERVE;
            let claim = fallocate(
                &*file,
                FallocateFlags::FALLOC_FL_KEEP_SIZE,
                *len as i64,
                (wanted - *len) as i64,
            );
            // Where space cannot be claimed ahead, the best we have is how much is free.
            let looks_free = || {
                nix::sys::statvfs::fstatvfs(&*file)
                    .is_ok_and(|disk| disk.blocks_available() * disk.fragment_size() > 16 * RESERVE)
            };
            if claim.is_ok() || claim == Err(Errno::EOPNOTSUPP) && looks_free() {
                *allocated = wanted;
            }
        }
        *allocated >= needed
    }

    pub fn append(&mut self, time: Timestamp, record: &Record) {
        self.tip.append(&mut self.buffer, time, record.kind(), record);
        self.is_urgent = true;
    }

    pub fn is_signed(&self) -> bool {
        self.last_checkpoint == self.tip
    }

    pub fn checkpoint(&mut self, time: Timestamp, closed: bool) {
        if closed || !self.is_signed() {
            self.tip.append_checkpoint(&mut self.buffer, time, &self.key, closed);
            (self.last_checkpoint, self.head_is_saved, self.is_urgent) = (self.tip, false, true);
        }
    }

    /// Returns once everything appended is written and, if any of it is urgent, on disk.
    pub fn flush(&mut self) -> Result<()> {
        if !self.buffer.is_empty() {
            let Segment { file, len, .. } = &mut self.segment;
            file.write_all_at(&self.buffer, *len)
                .and_then(|()| {
                    if std::mem::take(&mut self.is_urgent) { file.sync_data() } else { Ok(()) }
                })
                .context("cannot write the log")?;
            *len += self.buffer.len() as u64;
            self.buffer.clear();
        }
        if !self.head_is_saved {
            self.save_head().context("cannot write the log's head")?;
            self.head_is_saved = true;
        }
        Ok(())
    }

    pub fn is_due_for_rotation(&self) -> bool {
        self.segment.len >= self.segment.rotate_at
    }

    /// Whether the open segment is. Only a closed one can be removed.
    pub fn is_older_than(&self, age: std::time::Duration, now: Timestamp) -> bool {
        let opened = segments(&self.directory)
            .ok()
            .and_then(|starts| super::retention::before(&self.directory, *starts.last()?).ok());
        opened.is_some_and(|opened| opened.until + age < now)
    }

    /// Starts a segment with a snapshot of `state`. If that fails, the old segment carries on.
    pub fn rotate(&mut self, state: &State, now: Timestamp) -> Result<()> {
        self.checkpoint(now, false);
        self.flush()?;
        let mut tip = self.tip;
        match Segment::create(&self.directory, &mut tip, state, self.segment_size, now) {
            Ok(segment) => {
                (self.segment, self.tip) = (segment, tip);
                self.compress_closed();
            }
            // Once the new segment has its name, going on in the old one would fork the chain.
            Err(error) if segment_path(&self.directory, self.tip.seq + 1, OPEN).exists() => {
                return Err(error);
            }
            Err(error) => {
                tracing::warn!("cannot start a log segment: {error:#}");
                self.segment.rotate_at += RESERVE;
            }
        }
        Ok(())
    }

    /// Compresses the closed segments that are not yet, in the background.
    pub fn compress_closed(&self) {
        let directory = self.directory.clone();
        std::thread::spawn(move || {
            let _turn = super::CLOSED_SEGMENTS.lock();
            let starts = segments(&directory).unwrap_or_default();
            for start in starts
                .iter()
                .rev()
                .skip(1)
                .filter(|start| segment_path(&directory, **start, OPEN).exists())
            {
                if let Err(error) = compress(&directory, *start) {
                    tracing::warn!("cannot compress log segment {start}: {error}");
                }
            }
            super::index::update(&directory);
        });
    }

    /// One small write in place, so it works on a full disk and is never half done. It is not
    /// flushed: an older head is as true as the new one.
    fn save_head(&self) -> io::Result<()> {
        let line = format!("{:255}\n", serde_json::to_string(&self.head())?);
        let path = self.directory.join(HEAD);
        match File::options().write(true).open(&path) {
            Ok(file) => file.write_all_at(line.as_bytes(), 0),
            Err(_) => publish(&path, |file| file.write_all(line.as_bytes())).map(drop),
        }
    }
}

impl Segment {
    fn create(
        directory: &Path,
        tip: &mut Tip,
        state: &State,
        segment_size: u64,
        now: Timestamp,
    ) -> Result<Self> {
        let mut line = Vec::new();
        tip.append(&mut line, now, chain::SNAPSHOT, &Snapshot { state });
        let len = line.len() as u64;
        let file = publish(&segment_path(directory, tip.seq, OPEN), |file| {
            file.write_all(&line)?;
            match fallocate(&*file, FallocateFlags::FALLOC_FL_KEEP_SIZE, len as i64, RESERVE as i64)
            {
                Err(Errno::EOPNOTSUPP) => Ok(()),
                result => Ok(result?),
            }
        })?;
        Ok(Self::new(file, len, len, segment_size))
    }

    /// A large state makes for longer segments, so that snapshots never take most of the log.
    fn new(file: File, len: u64, snapshot_len: u64, segment_size: u64) -> Self {
        Self { file, len, allocated: len, rotate_at: snapshot_len + segment_size.max(snapshot_len) }
    }
}

fn recover(path: &Path, head: Option<Tip>, segment_size: u64) -> Result<(Segment, Tip, State)> {
    let file = File::options()
        .read(true)
        .write(true)
        .open(path)
        .with_context(|| format!("cannot open {}", path.display()))?;
    let (mut tip, mut state, mut len, mut snapshot_len) = (Tip::default(), State::default(), 0, 0);
    let torn = reader::read_lines(&file, |line| {
        if len == 0 {
            let first = Header::parse(line).filter(|header| header.kind == chain::SNAPSHOT);
            tip = first
                .and_then(|header| header.before())
                .context("its last segment opens with no snapshot")?;
            state = serde_json::from_str::<Snapshot<State>>(line)?.state;
            snapshot_len = line.len() as u64;
        }
        let Header { seq, time, kind, .. } = tip.follow(line)?;
        ensure!(
            head.is_none_or(|head| head.seq != seq || head == tip),
            chain::ChainError::Rewritten(seq)
        );
        match Record::parse(kind, line) {
            Some(record) => state.apply(
                time.parse()?,
                &record.with_context(|| format!("cannot read record {seq}"))?,
            ),
            None => ensure!(
                matches!(kind, chain::SNAPSHOT | chain::CHECKPOINT),
                "record {seq} is of a newer version's kind, {kind:?}"
            ),
        }
        len += line.len() as u64 + 1;
        Ok(())
    })?;
    let signed = head.map_or(1, |head| head.seq);
    ensure!(len > 0 && signed <= tip.seq, chain::ChainError::CutOff { end: tip.seq, signed });
    if torn {
        // Nothing that was acknowledged is lost, because that had been flushed.
        file.set_len(len)?;
    }
    // A crash can leave lines in the cache alone, and the ring is about to forget them.
    file.sync_data()?;
    Ok((Segment::new(file, len, snapshot_len, segment_size), tip, state))
}

fn compress(directory: &Path, start: u64) -> io::Result<()> {
    let plain = segment_path(directory, start, OPEN);
    publish(&segment_path(directory, start, CLOSED), |file| {
        let mut encoder = GzEncoder::new(file, Compression::fast());
        io::copy(&mut io::BufReader::with_capacity(256 << 10, File::open(&plain)?), &mut encoder)?;
        encoder.try_finish()
    })?;
    fs::remove_file(plain)
}

#[cfg(test)]
mod tests {
    use pass_common::record::{Revocation, Revoked};

    use super::*;

    fn open(directory: &Path) -> Result<(Log, State)> {
        Log::open(directory, SigningKey::from_bytes(&[7; 32]), 2000, Timestamp::UNIX_EPOCH)
    }

    fn revoke(log: &mut Log, state: &mut State, id: usize) {
        let record = Record::Revocation(Revocation { revoked: Revoked::Pass(format!("ps_{id}")) });
        log.append(Timestamp::UNIX_EPOCH, &record);
        state.apply(Timestamp::UNIX_EPOCH, &record);
        log.flush().unwrap();
    }

    #[test]
    fn the_state_comes_back_through_rotations() {
        let directory = tempfile::tempdir().unwrap();
        let (mut log, mut state) = open(directory.path()).unwrap();
        for id in 0..60 {
            revoke(&mut log, &mut state, id);
            if log.is_due_for_rotation() {
                log.rotate(&state, Timestamp::UNIX_EPOCH).unwrap();
            }
        }
        assert!(segments(directory.path()).unwrap().len() > 3);
        assert_eq!(open(directory.path()).unwrap().1, state);
        let mut tip = Tip::default();
        crate::log::for_each_line(directory.path(), |line| Ok(tip.follow(line).map(drop)?))
            .unwrap();
        assert_eq!(tip, log.tip);
    }

    #[test]
    fn a_crash_at_any_byte_of_an_append_loses_only_that_record() {
        let directory = tempfile::tempdir().unwrap();
        let (mut log, mut state) = open(directory.path()).unwrap();
        revoke(&mut log, &mut state, 1);
        let (before, whole) = (state.clone(), log.segment.len as usize);
        revoke(&mut log, &mut state, 2);
        let path = segment_path(directory.path(), 1, OPEN);
        let bytes = fs::read(&path).unwrap();
        for (cut, zeroes) in (whole..bytes.len()).step_by(7).zip([0, 300].into_iter().cycle()) {
            fs::write(&path, [&bytes[..cut], &vec![0; zeroes]].concat()).unwrap();
            assert_eq!(open(directory.path()).unwrap().1, before);
            assert_eq!(fs::read(&path).unwrap(), bytes[..whole]);
        }
    }

    #[test]
    fn a_log_that_was_rolled_back_is_not_continued() {
        let directory = tempfile::tempdir().unwrap();
        let (mut log, mut state) = open(directory.path()).unwrap();
        let len = log.segment.len;
        log.checkpoint(Timestamp::UNIX_EPOCH, false);
        revoke(&mut log, &mut state, 1);
        log.segment.file.set_len(len).unwrap();
        assert!(open(directory.path()).err().unwrap().to_string().contains("cut off"));
    }
}
