//! A ring-buffer reader that can read ahead of what it has released.
//!
//! aya frees each record as it is read. The log must have a record on disk first.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    path::Path,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
};

use anyhow::Result;
use aya::maps::MapData;
use memmap2::{MmapOptions, MmapRaw};
use pass_common::abi::Ring;

const BUSY: u32 = 1 << 31;
const DISCARDED: u32 = 1 << 30;
const HEADER: usize = 8;

pub struct RingReader {
    map: MapData,
    /// The page with the consumer's position.
    consumer: MmapRaw,
    /// The page with the producer's position, then the data twice, so that no record wraps.
    producer: MmapRaw,
    size: usize,
    position: u64,
}

impl RingReader {
    pub(super) fn open(pins: &Path, name: &str) -> Result<Self> {
        let map = super::open_map(pins, name)?;
        let page =
            nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE)?.unwrap_or(4096) as usize;
        let (size, fd) = (map.info()?.max_entries() as usize, map.fd().as_fd());
        let consumer = MmapOptions::new().len(page).map_raw(&fd)?;
        let producer =
            MmapOptions::new().offset(page as u64).len(page + 2 * size).map_raw_read_only(&fd)?;
        let position = position(&consumer).load(SeqCst);
        Ok(Self { map, consumer, producer, size, position })
    }

    /// How far this reader has read, in bytes since the ring was made.
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The end of the last record that a program has reserved.
    pub fn end(&self) -> u64 {
        position(&self.producer).load(SeqCst)
    }

    pub fn has_unread(&self) -> bool {
        self.position < self.end()
    }

    /// Goes to a position between what was released and the end.
    pub fn seek(&mut self, to: u64) {
        self.position = to.clamp(position(&self.consumer).load(SeqCst), self.end());
    }

    /// The next record, unless there is none or a program is still writing it.
    pub fn read(&mut self) -> Option<&[u8]> {
        while self.has_unread() {
            let offset = self.producer.len() - 2 * self.size + self.position as usize % self.size;
            // SAFETY: the kernel keeps a header here, aligned to 8, for each position below the end.
            let (header, word) = unsafe {
                let header = self.producer.as_ptr().add(offset);
                (header, (*header.cast::<AtomicU32>()).load(SeqCst))
            };
            if word & BUSY != 0 {
                return None;
            }
            let len = (word & !DISCARDED) as usize;
            self.position += Ring::footprint(len) as u64;
            if word & DISCARDED == 0 {
                // SAFETY: a submitted record is inside the mapping, and is not written again before
                // `release`, which this borrow rules out.
                return Some(unsafe { std::slice::from_raw_parts(header.add(HEADER), len) });
            }
        }
        None
    }

    /// Gives the room of all that was read back to the programs.
    pub fn release(&mut self) {
        position(&self.consumer).store(self.position, SeqCst);
    }
}

fn position(page: &MmapRaw) -> &AtomicU64 {
    // SAFETY: each mapping starts with a position, which the kernel accesses atomically.
    unsafe { &*page.as_ptr().cast() }
}

impl AsFd for RingReader {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.map.fd().as_fd()
    }
}

impl AsRawFd for RingReader {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
