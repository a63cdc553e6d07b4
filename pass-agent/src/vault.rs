//! What only the daemon may know of a session: the values of its secrets, and its CA's key.
//!
//! They are files in the run directory, so that they outlast the daemon and not the boot.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::DirBuilderExt as _,
    path::PathBuf,
};

use anyhow::{Context as _, Result, ensure};
use pass_common::canonical::Digest;

use crate::config::Paths;

pub struct Vault(PathBuf);

impl Vault {
    pub fn of(paths: &Paths, session_id: &str) -> Self {
        Self(paths.run.join("vault").join(Digest::of(session_id).hex().as_str()))
    }

    /// Removes the vaults of all other sessions.
    pub fn keep_only<'a>(paths: &Paths, session_ids: impl Iterator<Item = &'a str>) {
        let kept: Vec<_> = session_ids.map(|id| Self::of(paths, id).0).collect();
        let all = fs::read_dir(paths.run.join("vault")).into_iter().flatten().flatten();
        all.map(|entry| entry.path())
            .filter(|path| !kept.contains(path))
            .for_each(|path| Self(path).remove());
    }

    pub fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.0.join(name)).ok()
    }

    pub fn write(&self, name: &str, value: &str) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0)?;
        let staged = self.0.join(".new");
        fs::write(&staged, value).and_then(|()| fs::rename(staged, self.0.join(name)))
    }

    pub fn remove(&self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// The value that the caller gave, or else the one that is installed on the node.
pub fn secret_value(paths: &Paths, name: &str, given: Option<&String>) -> Result<String> {
    let file = paths.config.with_file_name("secrets").join(name);
    let value = given.cloned().or_else(|| fs::read_to_string(&file).ok()).with_context(|| {
        format!("the secret {name} has no value; set that variable and use `sudo --preserve-env={name}`, or save it as {}", file.display())
    })?;
    let value = value.trim_start_matches('\u{feff}').trim();
    ensure!(
        (4..=16 << 10).contains(&value.len())
            && value.bytes().all(|byte| matches!(byte, b' '..=b'~')),
        "the secret {name} must be one line of 4 to 16,384 ASCII characters, because it goes into a header"
    );
    Ok(value.into())
}
