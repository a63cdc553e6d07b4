//! Foundry's local EVM node, from its makers' npm package, for the tests of the EVM adapter.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::host::{self, Run};

const PACKAGE: &str = "@foundry-rs/anvil-linux-amd64@1.7.1";

pub fn install() -> Result<()> {
    let directory = host::cache_dir()?.join("anvil");
    if !directory.exists() {
        let staged = tempfile::tempdir_in(host::cache_dir()?)?;
        let archive =
            Command::new("npm").args(["pack", "--silent", PACKAGE]).current_dir(&staged).read()?;
        Command::new("tar").args(["-xf", &archive]).current_dir(&staged).run()?;
        Command::new("chmod").args(["755", "package/bin/anvil"]).current_dir(&staged).run()?;
        fs::rename(staged.path().join("package/bin"), directory)?;
    }
    Ok(())
}
