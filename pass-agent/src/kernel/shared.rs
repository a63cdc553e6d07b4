//! Arrays that the daemon and the kernel programs change at the same time.

use std::{marker::PhantomData, ops::Deref, os::fd::AsFd as _, path::Path};

use anyhow::{Result, ensure};
use memmap2::{MmapOptions, MmapRaw};
use pass_common::abi::{Control, Grant, Session};

/// A structure of nothing but atomic words.
///
/// # Safety
///
/// Any bytes must be a valid value, and may change behind a shared reference.
pub unsafe trait Words: Sync {}

// SAFETY: all of its fields are words.
unsafe impl Words for Control {}
// SAFETY: all of its fields are words.
unsafe impl Words for Session {}
// SAFETY: all of its fields are words.
unsafe impl Words for Grant {}

pub struct Shared<T> {
    memory: MmapRaw,
    entries: PhantomData<T>,
}

impl<T: Words> Shared<T> {
    pub fn open(pins: &Path, name: &str) -> Result<Self> {
        let map = super::open_map(pins, name)?;
        let info = map.info()?;
        ensure!(
            info.value_size() as usize == size_of::<T>(),
            "the map {name} has another version's layout"
        );
        let len = info.max_entries() as usize * size_of::<T>();
        Ok(Self {
            memory: MmapOptions::new().len(len).map_raw(&map.fd().as_fd())?,
            entries: PhantomData,
        })
    }
}

impl<T: Words> Deref for Shared<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is page-aligned, holds this many entries, and lives as long as `self`.
        unsafe {
            std::slice::from_raw_parts(
                self.memory.as_ptr().cast(),
                self.memory.len() / size_of::<T>(),
            )
        }
    }
}
