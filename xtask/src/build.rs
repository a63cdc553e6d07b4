//! Builds what runs in a guest. Always optimised: emulation is slow enough already.

use std::path::{self, PathBuf};

use anyhow::Result;

use crate::host::{self, Run};

/// Which `pass-agent` to drive.
#[derive(clap::Args)]
pub struct Agent {
    /// Use this pass-agent binary instead of building one
    #[arg(long, value_name = "PATH")]
    agent: Option<PathBuf>,
}

impl Agent {
    pub fn binary(&self) -> Result<PathBuf> {
        match &self.agent {
            Some(given) => Ok(path::absolute(given)?),
            None => release("pass-agent"),
        }
    }
}

/// Builds the binary of `package` and returns its path.
pub fn release(package: &str) -> Result<PathBuf> {
    host::cargo("build --release --package").arg(package).run()?;
    Ok(host::target_dir().join("release").join(package))
}
