//! What `run` gives its command without being asked, as ordinary passes.

use std::{
    ffi::OsStr,
    fs::File,
    io::{self, BufRead as _, BufReader, Read as _},
    os::{
        fd::{AsFd as _, AsRawFd as _, BorrowedFd},
        unix::fs::{FileTypeExt as _, MetadataExt as _},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use nix::fcntl::{FcntlArg, fcntl};
use pass_common::{
    action::Action,
    mandate::IfAbsent,
    path::{PathScope, Program},
    record::Account,
};
use tempfile::TempDir;

use crate::{protocol::OpenSession, sys::process};

/// The command's own temporary directory, which is removed with this value.
pub fn temporary_directory(account: Option<&Account>) -> Result<TempDir> {
    use std::os::unix::fs::PermissionsExt as _;
    let directory = tempfile::Builder::new()
        .prefix(crate::plan::PRIVATE_STEM)
        .permissions(std::fs::Permissions::from_mode(0o700))
        .tempdir_in(std::env::temp_dir().canonicalize().unwrap_or_else(|_| std::env::temp_dir()));
    let directory = directory
        .context("cannot make a temporary directory; set TMPDIR to a place that has room")?;
    std::os::unix::fs::chown(
        &directory,
        account.map(|account| account.uid),
        account.map(|account| account.gid),
    )?;
    Ok(directory)
}

/// Makes the directories that the mandate wants made, such as a tool's cache, as their user.
pub fn make_directories(request: &OpenSession, account: Option<&Account>) -> Result<()> {
    let rules = request.mandate.iter().flat_map(|mandate| mandate.allow.iter());
    let wanted = rules
        .filter(|rule| rule.if_absent == Some(IfAbsent::Create))
        .flat_map(|rule| rule.write.iter());
    let absent: Vec<_> =
        wanted.map(|path| Path::new(path.as_str())).filter(|path| !path.exists()).collect();
    if !absent.is_empty() {
        // One that the user cannot make, the tool cannot either. The session then does without.
        crate::sys::account::act_as(account, || {
            absent.iter().for_each(|path| drop(std::fs::create_dir_all(path)))
        })?;
    }
    Ok(())
}

/// The daemon adds the devices, and every program if the request names none.
pub fn actions(temporary: &Path, command: &OsStr, request: &OpenSession) -> Vec<Action> {
    let mut actions: Vec<_> = scope(temporary).map(Action::Write).into_iter().collect();
    actions.extend(with_standard_streams(writable_file).into_iter().flatten().map(Action::Stream));
    let by_mandate = request
        .mandate
        .iter()
        .flat_map(|mandate| mandate.allow.iter())
        .flat_map(|rule| rule.kernel_actions());
    let all = request.grants.iter().map(|request| request.grant.clone()).chain(by_mandate);
    let programs = all.filter(|action| matches!(action, Action::Exec(_)));
    let named: Vec<_> = programs
        .map(|program| Path::new(&program.target()).canonicalize().unwrap_or_default())
        .collect();
    if !named.is_empty() {
        // A program that a flag names keeps that flag's bounds.
        let unnamed =
            with_interpreters(command).into_iter().filter(|program| !named.contains(program));
        actions.extend(
            unnamed
                .filter_map(|program| scope(&program))
                .map(|path| Action::Exec(Program::new(path))),
        );
    }
    actions.sort();
    actions.dedup();
    actions
}

fn with_standard_streams<T>(each: impl Fn(BorrowedFd) -> T) -> [T; 3] {
    [each(io::stdin().as_fd()), each(io::stdout().as_fd()), each(io::stderr().as_fd())]
}

/// Pipes and sockets have no name, and /dev/null is among the devices.
fn writable_file(stream: BorrowedFd) -> Option<PathScope> {
    let is_writable = fcntl(stream, FcntlArg::F_GETFL).ok()? & libc::O_ACCMODE != libc::O_RDONLY;
    let link = PathBuf::from(format!("/proc/{}/fd/{}", std::process::id(), stream.as_raw_fd()));
    let (file, name) = (link.metadata().ok()?, link.read_link().ok()?);
    if !is_writable
        || file.file_type().is_socket()
        || name.is_relative()
        || name == Path::new("/dev/null")
    {
        return None;
    }
    let has_that_name =
        name.metadata().is_ok_and(|named| (named.dev(), named.ino()) == (file.dev(), file.ino()));
    scope(&name).filter(|_| has_that_name).or_else(|| scope(&link))
}

/// The command, and what its `#!` lines start.
fn with_interpreters(command: &OsStr) -> Vec<PathBuf> {
    let (mut programs, mut wanted) = (Vec::new(), vec![command.to_owned()]);
    while let Some(name) = wanted.pop().filter(|_| programs.len() < 8) {
        let Some(program) =
            process::find_program(&name).and_then(|program| program.canonicalize().ok())
        else {
            continue;
        };
        let line = File::open(&program)
            .ok()
            .and_then(|file| BufReader::new(file.take(256)).lines().next()?.ok());
        let mut words = line
            .as_deref()
            .and_then(|line| line.strip_prefix("#!"))
            .unwrap_or_default()
            .split_whitespace();
        if let Some(interpreter) = words.next() {
            wanted.push(interpreter.into());
            let started_by_env = words.find(|word| !word.starts_with('-') && !word.contains('='));
            wanted.extend(started_by_env.filter(|_| interpreter.ends_with("/env")).map(Into::into));
        }
        programs.push(program);
    }
    programs
}

fn scope(path: &Path) -> Option<PathScope> {
    path.to_str().filter(|path| !path.ends_with('*'))?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::fs::PermissionsExt as _};

    use super::*;

    #[test]
    fn interpreters_are_followed_to_8_programs_and_256_bytes() {
        let directory = tempfile::tempdir().unwrap();
        let script = |name: &str, text: String| {
            let path = directory.path().join(name);
            fs::write(&path, text).unwrap();
            fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
            path.display().to_string()
        };
        let count = |program: String| with_interpreters(program.as_ref()).len();
        let last = script("last", String::new());
        let chain = |len| {
            (1..len).fold(last.clone(), |next, n: u8| script(&n.to_string(), format!("#!{next}")))
        };
        assert_eq!([8, 9].map(|len| count(chain(len))), [8, 8]);
        let line = |len: usize| count(script("long", format!("#!{last:>0$}", len - 2)));
        assert_eq!([256, 257].map(line), [2, 1]);
    }
}
