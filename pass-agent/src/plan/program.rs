//! Passes for programs, which may bind a program's content and its arguments.

use std::{fs::File, os::unix::fs::MetadataExt as _, time::Duration};

use anyhow::{Result, ensure};
use pass_common::{abi::*, canonical::Digest, path::Program};

use super::{Located, marker::Marker};
use crate::kernel::{Kernel, Marks};

/// Longer than one tick of the clock that stamps changes to files.
const TICK: Duration = Duration::from_millis(20);

pub fn scope(
    marker: &mut Marker,
    session: Handle,
    program: &Program,
    place: &Located,
) -> Result<Scope> {
    let Program { path, sha256, args } = program;
    if place.prefix.is_some() || place.path.is_dir() {
        ensure!(
            sha256.is_none() && args.is_none(),
            "a hash or arguments bind one program, and {path} is not one"
        );
        return Ok(Scope::object(Handle::NONE, ScopeKind::Exec, marker.grant(place, 0)?, 0));
    }
    ensure!(place.path.is_file(), "{path} is not a program");
    // By its inode, so that another file put in its place is not covered.
    let (kernel, mut bound_to) = (marker.kernel, 0);
    let key = kernel.identify(&place.path)?.key;
    marker.flag(key, Mark::GRANTED);
    if let Some(expected) = sha256 {
        marker.flag(key, Mark::SEALED);
        bound_to ^= checked_version(kernel, session, place, expected)?;
    }
    if let Some(args) = args {
        let name = path.as_str().rsplit('/').next().unwrap_or_default();
        let line: Vec<u8> = [name]
            .into_iter()
            .chain(args.iter().map(String::as_str))
            .flat_map(|word| word.bytes().chain([0]))
            .collect();
        ensure!(!args.iter().any(|word| word.contains('\0')), "an argument cannot hold a NUL");
        ensure!(
            line.len() <= MAX_ARGUMENT_BYTES / 2,
            "a pass can bind {} bytes of arguments at most",
            MAX_ARGUMENT_BYTES / 2
        );
        marker.flag(key, Mark::EXACT_ARGUMENTS);
        bound_to ^= line.into_iter().fold(0, |hash, byte| kernel.control().mix(hash, byte.into()));
    }
    Ok(Scope::object(Handle::NONE, ScopeKind::Exec, key, bound_to))
}

/// Hashes the program, and returns the version of it that had that hash.
///
/// The kernel cannot hash, so it compares versions. A write through a mapping need not change the
/// version, so the session loses the right to write the file first, and none may have it open.
fn checked_version(
    kernel: &Kernel,
    session: Handle,
    place: &Located,
    expected: &Digest,
) -> Result<u64> {
    let (file, shown) = (File::open(&place.path)?, place.path.display());
    ensure!(
        file.metadata()?.len() <= 4 << 30,
        "a pass can bind the content of a program of 4 GiB at most"
    );
    let key = kernel.identify_open(&file)?.key;
    let verify = || -> Result<u64> {
        let changed =
            jiff::Timestamp::new(file.metadata()?.ctime(), file.metadata()?.ctime_nsec() as i32)?;
        if jiff::Timestamp::now().duration_since(changed).unsigned_abs() < TICK {
            std::thread::sleep(TICK);
        }
        let before = kernel.identify_open(&file)?;
        ensure!(!before.has_writers, "{shown} is open for writing; try again once it is closed");
        let found = crate::sys::hash(&file)?;
        ensure!(
            found == *expected,
            "{shown} has the SHA-256 {found}, and the pass is for {expected}"
        );
        ensure!(
            kernel.identify_open(&file)?.version == before.version,
            "{shown} changed while it was read; try again"
        );
        Ok(before.version)
    };
    if session == Handle::NONE {
        return verify();
    }
    let mut seal = Marks::default();
    seal.merge(key, Mark { flags: Mark::SEALED, ..Mark::default() });
    // Checked first as well, so that a pass which will be refused seals nothing.
    verify()?;
    kernel.marks().add(kernel, session, &seal)?;
    verify()
}
