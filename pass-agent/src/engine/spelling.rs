//! Paths as the user would spell them. The kernel gives them from the root of their file system.

use std::{
    ffi::OsStr,
    fs::File,
    os::{fd::AsFd as _, unix::ffi::OsStrExt as _},
    path::Path,
};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{
    sys::mounts::{self, Mount},
    text,
};

pub struct Spelling {
    /// Signals each change of the table.
    watch: File,
    table: Vec<Mount>,
}

impl Spelling {
    pub fn new() -> std::io::Result<Self> {
        Ok(Self { watch: File::open(mounts::TABLE)?, table: mounts::table()? })
    }

    pub fn follow_mounts(&mut self) {
        if poll(&mut [PollFd::new(self.watch.as_fd(), PollFlags::POLLPRI)], PollTimeout::ZERO)
            == Ok(1)
        {
            self.table = mounts::table().unwrap_or_default();
        }
    }

    /// Goes through the mount that was used, or else through the first that shows the file.
    pub fn path(&self, [device, mount_id]: [u64; 2], inside: &[u8]) -> String {
        let inside = Path::new(OsStr::from_bytes(if inside.is_empty() { b"/" } else { inside }));
        let showing = self
            .table
            .iter()
            .filter(|mount| mount.device == device && inside.starts_with(&mount.root));
        let Some(mount) = showing.min_by_key(|mount| mount.id != mount_id) else {
            return text::from_bytes(inside.as_os_str().as_bytes());
        };
        let mut path = mount.point.clone();
        path.extend(inside.strip_prefix(&mount.root).unwrap_or(inside));
        text::from_bytes(path.as_os_str().as_bytes())
    }
}
