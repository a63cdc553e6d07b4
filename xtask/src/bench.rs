//! `cargo xtask bench`. The measures themselves are in `bench/`.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::Result;

use crate::host::{self, Run};
use crate::setup::{self, Kernel};
use crate::{build, vm::Vm};

const SANDLOCK_VERSION: &str = "0.9.0";

#[derive(clap::Args)]
pub struct Args {
    /// Only the measures whose name holds this, or `files` for the file measures in a VM
    filter: Option<String>,
    /// The guest's kernel, for `files`
    #[arg(long, default_value = "6.12")]
    kernel: Kernel,
    #[command(flatten)]
    agent: build::Agent,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    setup::run()?;
    let (agent, bench) = (args.agent.binary()?, args.agent.companion("pass-bench")?);
    match args.filter.as_deref().unwrap_or_default() {
        "files" => in_guest(args.kernel, bench, agent),
        filter => natively(&bench, &agent, filter),
    }
}

fn natively(bench: &Path, agent: &Path, filter: &str) -> Result<ExitCode> {
    let mut command = host::as_root(bench);
    command.env("PATH", host::search_path()).arg("native").arg(agent).arg(filter);
    match install_sandlock() {
        Ok(package) => _ = command.arg("--sandlock").arg(package),
        Err(error) => eprintln!("warning: cannot install Sandlock: {error:#}"),
    }
    Ok(if command.status()?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn in_guest(kernel: Kernel, bench: PathBuf, agent: PathBuf) -> Result<ExitCode> {
    let image = tempfile::NamedTempFile::new()?;
    image.as_file().set_len(4 << 30)?;
    // Initialised now, or the guest's kernel would do it during the first rounds.
    host::tool("mkfs.ext4").args(["-qF", "-E", "lazy_itable_init=0"]).arg(image.path()).run()?;
    eprintln!("Booting Linux {kernel}");
    let mut vm = Vm::new(kernel, [bench, "files".into(), agent]);
    vm.disk = Some(image.path().into());
    vm.serial_cpus = true;
    vm.deadline = Some(Duration::from_secs(600));
    vm.run(|_| {})?.exit_code()
}

/// Its makers' Python package, which comes with the library built.
fn install_sandlock() -> Result<PathBuf> {
    let cache = host::cache_dir()?;
    let package = cache.join(format!("sandlock-{SANDLOCK_VERSION}"));
    if !package.exists() {
        eprintln!("Installing Sandlock {SANDLOCK_VERSION}");
        let staged = tempfile::tempdir_in(cache)?;
        Command::new("python3")
            .args(["-m", "pip", "install", "--only-binary=:all:", "--target"])
            .arg(staged.path().join("package"))
            .arg(format!("sandlock=={SANDLOCK_VERSION}"))
            .read()?;
        std::fs::rename(staged.path().join("package"), &package)?;
    }
    Ok(package)
}
