//! The Landlock rules, and the descriptors that would get round them.

use std::{
    fs, io,
    os::{
        fd::{AsFd as _, BorrowedFd},
        unix::fs::FileTypeExt as _,
    },
    path::Path,
};

use ::landlock::{
    ABI, AccessFs, BitFlags, CompatLevel, Compatible as _, PathBeneath, Ruleset, RulesetAttr as _,
    RulesetCreatedAttr as _, RulesetStatus, Scope, path_beneath_rules,
};
use anyhow::{Context as _, Result, ensure};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use pass_common::{action::Action, path::Program};
use socket2::{Domain, SockRef, Type};

use super::view;
use crate::{kernel::requirements::LANDLOCK_ADVICE, sys::by_descriptor};

/// A program that is linked dynamically starts only if its loader may.
const LOADERS: [&str; 4] = [
    "/lib64/ld-linux-x86-64.so.2",
    "/lib/ld-linux-aarch64.so.1",
    "/lib/ld-musl-x86_64.so.1",
    "/lib/ld-musl-aarch64.so.1",
];

/// What Landlock does on this kernel, beyond what it does on all that we run on.
pub struct Coverage {
    pub has_signals: bool,
}

/// Confines the calling process.
pub fn restrict(actions: &[Action]) -> Result<Coverage> {
    let names_programs = !actions.contains(&Action::Exec(Program::any()));
    let executing = if names_programs { AccessFs::Execute.into() } else { BitFlags::EMPTY };
    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_write(ABI::V2) | executing)
        .context(LANDLOCK_ADVICE)?
        // Read-only mounts and the seccomp filter stand in for these.
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::Truncate)?
        .scope(Scope::Signal)?
        .create()?;

    let content = AccessFs::WriteFile | AccessFs::Truncate;
    let changing = AccessFs::from_write(ABI::V3) & !(AccessFs::MakeChar | AccessFs::MakeBlock);
    // The session's /proc has only its own processes, and the rest of it is root's.
    let own = view::DEVICES.into_iter().chain([view::TERMINAL, "/dev/pts", "/proc"]);
    ruleset = ruleset
        .add_rules(path_beneath_rules(own, content))?
        .add_rules(path_beneath_rules(["/dev/shm"], changing))?;
    if names_programs {
        ruleset = ruleset.add_rules(path_beneath_rules(LOADERS, executing))?;
    }
    for action in actions {
        ruleset = match action {
            Action::Write(path) => {
                ruleset.add_rules(path_beneath_rules([path.as_str()], changing))?
            }
            Action::Exec(program) if names_programs => {
                ruleset.add_rules(path_beneath_rules([program.path.as_str()], executing))?
            }
            _ => ruleset,
        };
    }
    // For /dev/stdout and its kind, which open a stream anew.
    for stream in [io::stdout().as_fd(), io::stderr().as_fd()] {
        let name = by_descriptor(&stream).read_link().unwrap_or_default();
        if actions.iter().any(
            |action| matches!(action, Action::Stream(path) if name == Path::new(path.as_str())),
        ) {
            ruleset = ruleset.add_rule(PathBeneath::new(stream, content))?;
        }
    }

    close_inherited()?;
    Ok(Coverage { has_signals: ruleset.restrict_self()?.ruleset == RulesetStatus::FullyEnforced })
}

/// A directory leads back to the host's mounts, and a socket from outside could dial anywhere.
pub fn check_streams() -> Result<()> {
    for stream in [io::stdin().as_fd(), io::stdout().as_fd(), io::stderr().as_fd()] {
        let (socket, kind) =
            (SockRef::from(&stream), by_descriptor(&stream).metadata()?.file_type());
        let is_bound = || {
            socket.domain().ok() == Some(Domain::UNIX) && socket.r#type().ok() == Some(Type::STREAM)
        };
        ensure!(
            !kind.is_dir() && (!kind.is_socket() || is_bound()),
            "under --landlock a standard stream cannot be a directory, or a socket other than a Unix stream; pipe it through cat"
        );
    }
    Ok(())
}

/// Landlock judges a file as it is opened, so of the caller's other descriptors only pipes stay.
fn close_inherited() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")?.flatten() {
        let number = entry
            .file_name()
            .to_str()
            .and_then(|name| name.parse().ok())
            .filter(|number| *number > 2);
        if let Some(number) =
            number.filter(|_| !entry.path().metadata().is_ok_and(|file| file.file_type().is_fifo()))
        {
            // SAFETY: it is open, since this process has one thread and has just listed it.
            let inherited = unsafe { BorrowedFd::borrow_raw(number) };
            fcntl(inherited, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        }
    }
    Ok(())
}
