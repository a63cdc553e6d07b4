//! The session's mount namespace. Landlock does not see a change of mode, owner, times or
//! attributes, nor before Linux 6.2 a truncation, so all that is not granted is mounted read-only.

use std::{
    fs,
    io::{self, IsTerminal as _, Seek as _},
    os::fd::AsFd as _,
    os::unix::fs::{DirBuilderExt as _, MetadataExt as _, OpenOptionsExt as _, symlink},
    path::Path,
};

use anyhow::{Context as _, Result};
use nix::{
    fcntl::{FcntlArg, fcntl},
    mount::{MsFlags, mount},
    sys::stat::{Mode, umask},
};

use super::layers::{Access, Layer, Layers};
use crate::sys::{
    self,
    subtree::{self, NO_DEVICES, NO_PROGRAMS, NO_SET_ID, READ_ONLY, Subtree},
};

pub const DEVICES: [&str; 6] =
    ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty"];
/// The caller's terminal, where `ttyname` looks once it has not found it in /dev/pts.
pub const TERMINAL: &str = "/dev/console";
/// What hides a path is kept here.
const COVERS: &str = "/dev/.covers";
const LINKS: [(&str, &str); 5] = [
    ("/dev/ptmx", "pts/ptmx"),
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "fd/0"),
    ("/dev/stdout", "fd/1"),
    ("/dev/stderr", "fd/2"),
];
const SEALED: u64 = READ_ONLY | NO_SET_ID | NO_DEVICES;

pub fn build(Layers { layers, pinned, without_programs }: &Layers) -> Result<()> {
    let (here, callers_mask) = (std::env::current_dir()?, umask(Mode::empty()));
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
    seal_input().context("cannot take standard input over; pipe it through cat")?;
    let present = || layers.iter().filter(|(_, layer)| layer.absent_from.is_none());
    let at = |path: &Path| format!("at {}", path.display());

    // What is to show through is copied while it is still as the host has it.
    let copy = |(path, layer): (&std::path::PathBuf, &Layer)| {
        let writing = if layer.access == Access::Writable { 0 } else { READ_ONLY };
        let devices = if path.starts_with("/dev") { 0 } else { NO_DEVICES };
        let shows_more = layer.access == Access::Writable || layer.above == Access::Hidden;
        shows_more
            .then(|| Subtree::copy(path, writing | devices | NO_SET_ID))
            .transpose()
            .with_context(|| at(path))
    };
    let copies = present().map(copy).collect::<Result<Vec<_>>>()?;
    let is_terminal =
        [io::stdin().is_terminal(), io::stdout().is_terminal(), io::stderr().is_terminal()];
    let terminal = is_terminal
        .iter()
        .position(|is| *is)
        .and_then(|stream| fs::read_link(format!("/proc/self/fd/{stream}")).ok());
    let devices = DEVICES.iter().map(|device| (Path::new(device), *device));
    let devices = devices.chain(terminal.as_deref().map(|terminal| (terminal, TERMINAL)));
    let devices: Vec<_> =
        devices.filter_map(|(from, to)| Some((Subtree::copy(from, READ_ONLY).ok()?, to))).collect();
    subtree::restrict_all(SEALED)?;

    // No name can be moved while it is a mount point, even in a mount that another covers. So these
    // hold their names in place, and leave a granted tree one mount within which files can move.
    for path in pinned {
        Subtree::copy(path, 0).and_then(|copy| copy.attach(path)).with_context(|| at(path))?;
    }
    mount_new("proc", "/proc", "")?;
    make_devices(devices).context("in /dev")?;

    let mut covers = vec![Path::new("/dev")];
    for (index, ((path, layer), copy)) in present().zip(copies).enumerate() {
        let leads_further = || present().any(|(inner, _)| inner != path && inner.starts_with(path));
        match copy {
            Some(copy) => attach(copy, path),
            None if layer.access == Access::Hidden && leads_further() => {
                covers.push(path);
                make_cover(&index.to_string())
                    .and_then(|cover| Subtree::copy(&cover, 0)?.attach(path))
            }
            None => cover(path, layer.access),
        }
        .with_context(|| at(path))?;
    }
    covers.into_iter().try_for_each(|cover| subtree::restrict(cover, READ_ONLY))?;
    for path in without_programs.iter().filter(|path| path.exists()) {
        Subtree::copy(path, NO_PROGRAMS)
            .and_then(|copy| copy.attach(path))
            .with_context(|| at(path))?;
    }

    umask(callers_mask);
    std::env::set_current_dir(&here)
        .with_context(|| format!("{} is protected; start somewhere else", here.display()))
}

/// A file that is standard input lies on the host's own mount, where its owner could change it.
fn seal_input() -> io::Result<()> {
    let mut given = fs::File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (file, path) = (given.metadata()?, sys::by_descriptor(&given).read_link()?);
    let is_only_read = fcntl(&given, FcntlArg::F_GETFL)? & libc::O_ACCMODE == libc::O_RDONLY;
    if file.is_file()
        && is_only_read
        && path.metadata().is_ok_and(|named| (named.dev(), named.ino()) == (file.dev(), file.ino()))
    {
        let mut sealed = Subtree::copy(&path, SEALED)?.open()?;
        sealed.seek(io::SeekFrom::Start(given.stream_position()?))?;
        nix::unistd::dup2_stdin(sealed)?;
    }
    Ok(())
}

/// Makes a path read-only or hides it, if it exists.
pub fn cover(path: &Path, access: Access) -> io::Result<()> {
    let cover = || {
        let kind = if path.symlink_metadata()?.is_dir() { "directory" } else { "file" };
        let source = if access == Access::Hidden { &Path::new(COVERS).join(kind) } else { path };
        Subtree::copy(source, SEALED)?.attach(path)
    };
    cover()
        .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn make_devices(devices: Vec<(Subtree, &str)>) -> io::Result<()> {
    mount_new("tmpfs", "/dev", "mode=755")?;
    for (device, path) in devices {
        attach(device, Path::new(path))?;
    }
    for (kind, point, options) in [
        ("devpts", "/dev/pts", "newinstance,ptmxmode=666,mode=600"),
        ("tmpfs", "/dev/shm", "mode=1777"),
    ] {
        fs::create_dir(point).and_then(|()| mount_new(kind, point, options))?;
    }
    LINKS.into_iter().try_for_each(|(link, target)| symlink(target, link))?;
    make_cover("directory")?;
    make_file(&Path::new(COVERS).join("file"))
}

/// A directory that can be passed through, and not listed.
fn make_cover(name: &str) -> io::Result<std::path::PathBuf> {
    let path = Path::new(COVERS).join(name);
    fs::DirBuilder::new().recursive(true).mode(0o111).create(&path).map(|()| path)
}

fn make_file(path: &Path) -> io::Result<()> {
    fs::File::options().write(true).create_new(true).mode(0o0).open(path).map(drop)
}

/// Under a cover, the mount point has to be made first.
fn attach(copy: Subtree, path: &Path) -> io::Result<()> {
    if copy.is_directory() {
        sys::make_readable_directory(path)?;
    } else if path.symlink_metadata().is_err() {
        sys::make_readable_directory(&path.with_file_name("")).and_then(|()| make_file(path))?;
    }
    copy.attach(path)
}

fn mount_new(kind: &str, point: &str, options: &str) -> io::Result<()> {
    let flags =
        if kind == "proc" { MsFlags::MS_NODEV | MsFlags::MS_NOEXEC } else { MsFlags::empty() };
    Ok(mount(Some(kind), point, Some(kind), flags | MsFlags::MS_NOSUID, Some(options))?)
}
