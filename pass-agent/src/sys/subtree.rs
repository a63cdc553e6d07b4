//! Copying a part of the file tree, and mounting it somewhere.

use std::{
    io,
    os::fd::{AsRawFd as _, FromRawFd as _, OwnedFd},
    path::Path,
};

use nix::{Error, NixPath as _};

pub use libc::{
    MOUNT_ATTR_NODEV as NO_DEVICES, MOUNT_ATTR_NOEXEC as NO_PROGRAMS,
    MOUNT_ATTR_NOSUID as NO_SET_ID, MOUNT_ATTR_RDONLY as READ_ONLY,
};

/// A bind mount that is not attached anywhere yet.
pub struct Subtree(OwnedFd);

/// What the kernel says of a file and its mount.
pub struct Place {
    pub inode: u64,
    pub mount_id: u64,
    pub is_mount_root: bool,
}

impl Subtree {
    /// With the mounts below it, all under `restrictions`. Of a symlink it is the link itself.
    pub fn copy(path: &Path, restrictions: u64) -> io::Result<Self> {
        let flags = libc::OPEN_TREE_CLONE as i32
            | libc::AT_RECURSIVE
            | libc::O_CLOEXEC
            | libc::AT_SYMLINK_NOFOLLOW;
        // SAFETY: the path is a C string, and nothing else owns the descriptor that comes back.
        let copy = path.with_nix_path(|path| unsafe {
            Error::result(libc::syscall(libc::SYS_open_tree, libc::AT_FDCWD, path.as_ptr(), flags))
                .map(|copy| OwnedFd::from_raw_fd(copy as i32))
        })??;
        if restrictions != 0 {
            set(
                copy.as_raw_fd(),
                Path::new(""),
                libc::AT_EMPTY_PATH | libc::AT_RECURSIVE,
                restrictions,
            )?;
        }
        Ok(Self(copy))
    }

    pub fn is_directory(&self) -> bool {
        nix::sys::stat::fstat(&self.0)
            .is_ok_and(|file| file.st_mode & libc::S_IFMT == libc::S_IFDIR)
    }

    /// For reading.
    pub fn open(&self) -> io::Result<std::fs::File> {
        std::fs::File::open(super::by_descriptor(&self.0))
    }

    pub fn attach(self, point: &Path) -> io::Result<()> {
        // SAFETY: both paths are C strings.
        Error::result(point.with_nix_path(|point| unsafe {
            libc::syscall(
                libc::SYS_move_mount,
                self.0.as_raw_fd(),
                c"".as_ptr(),
                libc::AT_FDCWD,
                point.as_ptr(),
                libc::MOVE_MOUNT_F_EMPTY_PATH,
            )
        })?)?;
        Ok(())
    }
}

/// Restricts one mount.
pub fn restrict(point: &Path, restrictions: u64) -> io::Result<()> {
    set(libc::AT_FDCWD, point, 0, restrictions)
}

pub fn restrict_all(restrictions: u64) -> io::Result<()> {
    set(libc::AT_FDCWD, Path::new("/"), libc::AT_RECURSIVE, restrictions)
}

/// With `follows`, of what a symlink leads to.
pub fn place(path: &Path, follows: bool) -> io::Result<Place> {
    // `libc` has no `statx` for the musl that we link.
    const INODE_AND_MOUNT: u32 = 0x1100;
    const MOUNT_ROOT: u64 = 0x2000;
    let (mut words, flags) = ([0_u64; 32], if follows { 0 } else { libc::AT_SYMLINK_NOFOLLOW });
    // SAFETY: the path is a C string, and the buffer has the size of a `struct statx`.
    Error::result(path.with_nix_path(|path| unsafe {
        libc::syscall(
            libc::SYS_statx,
            libc::AT_FDCWD,
            path.as_ptr(),
            flags,
            INODE_AND_MOUNT,
            &mut words,
        )
    })?)?;
    Ok(Place { inode: words[4], mount_id: words[18], is_mount_root: words[1] & MOUNT_ROOT != 0 })
}

fn set(start: i32, path: &Path, flags: i32, restrictions: u64) -> io::Result<()> {
    let attributes =
        libc::mount_attr { attr_set: restrictions, attr_clr: 0, propagation: 0, userns_fd: 0 };
    // SAFETY: the path is a C string, and the attributes are as long as the kernel is told.
    Error::result(path.with_nix_path(|path| unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            start,
            path.as_ptr(),
            flags,
            &attributes,
            size_of_val(&attributes),
        )
    })?)?;
    Ok(())
}
