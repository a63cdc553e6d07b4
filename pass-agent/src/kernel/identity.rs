//! Asking the LSM programs what they call a file. `stat` can say something else.

use std::{fs::File, os::fd::AsRawFd as _, path::Path};

use anyhow::{Context as _, Result, ensure};
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use pass_common::abi::{Handle, MAX_DEPTH, Mark, NameWords};

use super::Kernel;

pub struct FileIdentity {
    pub key: u64,
    pub entry: u64,
    /// The key of the directory that holds the entry.
    pub parent: u64,
    pub version: u64,
    pub has_writers: bool,
    /// For the session that it was asked for.
    pub is_protected: bool,
}

impl Kernel {
    pub fn identify(&self, path: &Path) -> Result<FileIdentity> {
        self.identify_for(Handle::NONE, path)
    }

    /// `path` must hold no symlink, so that none can be swapped in since it was resolved.
    pub fn identify_for(&self, session: Handle, path: &Path) -> Result<FileIdentity> {
        let how = OpenHow::new()
            .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
            .resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
        let file = openat2(AT_FDCWD, path, how).map_err(|error| std::io::Error::from(error).into());
        file.and_then(|file| self.ask(session, &file.into()))
            .with_context(|| format!("cannot mark {}", path.display()))
    }

    pub fn identify_open(&self, file: &File) -> Result<FileIdentity> {
        self.ask(Handle::NONE, file)
    }

    fn ask(&self, session: Handle, file: &File) -> Result<FileIdentity> {
        let (_turn, control) = (self.asking_identity.lock(), self.control());
        let answer = &control.identity;
        answer.key.set(0);
        answer.session.set(session.0);
        // SAFETY: `F_GETFD` ignores its argument, which only our LSM program reads.
        unsafe {
            libc::syscall(libc::SYS_fcntl, file.as_raw_fd(), libc::F_GETFD, control.seed.get())
        };
        ensure!(
            answer.key.get() != 0,
            "it is more than {MAX_DEPTH} levels deep in its file system"
        );
        Ok(FileIdentity {
            key: answer.key.get(),
            entry: answer.entry.get(),
            parent: answer.parent.get(),
            version: answer.version.get(),
            is_protected: answer.flags.get() & Mark::PROTECTIONS != 0,
            has_writers: answer.has_writers.get() != 0,
        })
    }

    pub fn hash_name(&self, name: &[u8]) -> u64 {
        let (mut words, name) = (NameWords::default(), &name[..name.len().min(255)]);
        bytemuck::bytes_of_mut(&mut words)[..name.len()].copy_from_slice(name);
        self.control().hash_name(&words, name.len())
    }
}
