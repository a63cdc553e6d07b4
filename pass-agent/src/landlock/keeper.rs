//! Protected names that come or change while the session runs. A mount needs a file to lie on, and
//! goes when someone outside replaces that.

use std::{collections::HashSet, os::fd::AsFd as _, path::Path};

use anyhow::{Context as _, Result};
use nix::{
    fcntl::{AT_FDCWD, AtFlags},
    poll::{PollFd, PollFlags, PollTimeout, poll},
    sys::inotify::{AddWatchFlags, InitFlags, Inotify},
    unistd::{AccessFlags, faccessat},
};

use super::{
    Enclosure,
    layers::{Access, Layer},
    view,
};
use crate::sys::{self, subtree};

/// Between looks, if the user has no inotify instance or watch left.
const PAUSE_MS: u8 = 50;

pub fn keep(enclosure: &Enclosure) -> Result<()> {
    let protected: Vec<_> =
        enclosure.layers.layers.iter().filter(|(_, layer)| is_protection(layer)).collect();
    let names: HashSet<_> = protected.iter().flat_map(|(path, _)| path.iter()).collect();
    let directories: HashSet<_> = protected
        .iter()
        .flat_map(|(path, layer)| {
            let first = layer.absent_from.as_ref().unwrap_or(path);
            path.ancestors()
                .take_while(move |name| name.starts_with(first))
                .filter_map(Path::parent)
        })
        .collect();
    let inotify = Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK).ok();
    loop {
        // Watching comes before looking, so that nothing falls between the two.
        let watch = |inotify: &&Inotify| {
            let arrivals = AddWatchFlags::IN_CREATE | AddWatchFlags::IN_MOVED_TO;
            directories
                .iter()
                .all(|directory| inotify.add_watch(*directory, arrivals) != Err(nix::Error::ENOSPC))
        };
        let watching = inotify.as_ref().filter(watch);
        set_aside(enclosure)?;
        for (path, layer) in protected.iter().filter(|(_, layer)| !is_sessions_to_make(layer)) {
            if subtree::place(path, false).is_ok_and(|place| !place.is_mount_root) {
                view::cover(path, layer.access)
                    .with_context(|| format!("cannot protect {}", path.display()))?;
            }
        }

        let Some(inotify) = watching else {
            poll(&mut [], PAUSE_MS)?;
            continue;
        };
        let matters = |event: &nix::sys::inotify::InotifyEvent| {
            event.name.as_deref().is_none_or(|name| names.contains(name))
        };
        while !inotify.read_events().is_ok_and(|events| events.iter().any(matters)) {
            let _ = poll(&mut [PollFd::new(inotify.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        }
    }
}

/// Renames each protected name that has appeared where the session can write. Nothing tells who
/// made it, so nothing is deleted.
pub fn set_aside(enclosure: &Enclosure) -> Result<()> {
    let mut outcome = Ok(());
    for (path, layer) in &enclosure.layers.layers {
        let Some(first) = layer.absent_from.as_ref().filter(|_| is_sessions_to_make(layer)) else {
            continue;
        };
        let mut way: Vec<_> = path.ancestors().take_while(|name| name.starts_with(first)).collect();
        way.reverse();
        // A link could lead to the name, and a directory that is closed to us could hold it.
        let is_closed = |name: &Path| {
            faccessat(AT_FDCWD, name, AccessFlags::W_OK | AccessFlags::X_OK, AtFlags::AT_EACCESS)
                .is_err()
        };
        let is_suspect = |name: &&Path| {
            name.symlink_metadata().is_ok_and(|file| {
                name == path || file.is_symlink() || file.is_dir() && is_closed(name)
            })
        };
        let Some(name) = way.into_iter().find(is_suspect) else { continue };
        let aside = name
            .with_added_extension(format!("set-aside-{:08x}", u32::from_ne_bytes(sys::random())));
        match std::fs::rename(name, &aside) {
            Ok(()) => {
                let detail = format!(
                    "the name is protected, so it was renamed to {}",
                    aside.file_name().unwrap_or_default().display()
                );
                enclosure.refusals.note("create", name, Some(detail), None);
            }
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => {}
            Err(error) => {
                outcome = Err(error).with_context(|| format!("{} is protected, and cannot be set aside; look at it before anything runs it", name.display()));
            }
        }
    }
    outcome
}

fn is_protection(layer: &Layer) -> bool {
    layer.access == Access::Hidden || layer.above == Access::Writable
}

fn is_sessions_to_make(layer: &Layer) -> bool {
    layer.absent_from.is_some() && layer.above == Access::Writable
}
