//! Programs that Debian lacks, or has only in an old version.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::take_turn;
use crate::host::{self, Run};

/// Installs `packages` from conda-forge, once, and returns the directory that holds their `bin`.
pub fn environment(packages: &[&str]) -> Result<PathBuf> {
    let _turn = take_turn()?;
    let prefix = host::cache_dir()?.join(packages.join("+").replace('=', "-"));
    let done = prefix.join("installed");
    if !done.exists() {
        eprintln!("Downloading {}", packages.join(" "));
        let mut create = Command::new("micromamba");
        create.args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"]);
        create.arg(&prefix).args(packages).run().context("this takes micromamba on PATH")?;
        std::fs::write(done, "")?;
    }
    Ok(prefix)
}
