//! Builds what tests and benchmarks run. Optimised by default: emulation is slow enough already.

use std::path::{self, PathBuf};

use anyhow::Result;

use crate::host::{self, Run};

pub const QUICK: &str = "--config xtask/quick.toml";

/// Which `pass-agent` to drive.
#[derive(clap::Args)]
pub struct Agent {
    /// Use this pass-agent binary instead of building one
    #[arg(long, value_name = "PATH")]
    agent: Option<PathBuf>,
    /// Build our own crates without optimisation, which suits tests that run on this machine
    #[arg(long)]
    quick: bool,
}

impl Agent {
    pub fn binary(&self) -> Result<PathBuf> {
        self.given()?.map_or_else(|| self.companion("pass-agent"), Ok)
    }

    pub fn given(&self) -> Result<Option<PathBuf>> {
        Ok(self.agent.as_ref().map(path::absolute).transpose()?)
    }

    /// Builds one of the workspace's binaries and returns its path.
    pub fn companion(&self, name: &str) -> Result<PathBuf> {
        self.companion_with(name, "")
    }

    pub fn companion_with(&self, name: &str, flags: &str) -> Result<PathBuf> {
        // With the whole workspace selected, all binaries share one build of their dependencies.
        let quick = if self.quick { QUICK } else { "" };
        host::cargo(&format!("build --workspace --release --bin {name} {quick} {flags}")).run()?;
        Ok(host::target_dir().join("release").join(name))
    }
}
