//! `cargo xtask bench`. The measures themselves are in `bench/`.

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::Duration;

use anyhow::{Context as _, Result};

use crate::host::{self, Run};
use crate::setup::{self, Kernel};
use crate::{build, vm::Vm};

/// Their makers' Python packages. mitmproxy's is the last that runs on Debian 12's Python.
const PYTHON_PEERS: [(&str, &str); 2] = [("sandlock", "0.9.0"), ("mitmproxy", "11.0.2")];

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
    let agent = args.agent.binary()?;
    let bench = args.agent.companion_with("pass-bench", "--features pass-bench/biscuit")?;
    match args.filter.as_deref().unwrap_or_default() {
        "files" => in_guest(args.kernel, bench, agent),
        filter => natively(&bench, &agent, filter),
    }
}

fn natively(bench: &Path, agent: &Path, filter: &str) -> Result<ExitCode> {
    setup::on_demand::bench_tools()?;
    let mut command = host::as_root(bench);
    command.env("PATH", host::search_path()).arg("native").arg(agent).arg(filter);
    command.arg("--etcd").arg(setup::etcd()?.join("usr/bin/etcd")).arg("--sources").arg(ring()?);
    if filter.is_empty() {
        command.arg("--chart").arg(host::workspace().join("docs/images/benchmarks.svg"));
    }
    for (name, version) in PYTHON_PEERS {
        match install(name, version) {
            Ok(package) => _ = command.arg(format!("--{name}")).arg(package),
            Err(error) => eprintln!("warning: cannot install {name}: {error:#}"),
        }
    }
    Ok(if command.status()?.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// The sources of a dependency that is partly in C.
fn ring() -> Result<PathBuf> {
    let metadata =
        host::cargo("metadata --format-version 1 --filter-platform host-tuple").read()?;
    let metadata: serde_json::Value = serde_json::from_str(&metadata)?;
    let ring = metadata["packages"]
        .as_array()
        .into_iter()
        .flatten()
        .find(|package| package["name"] == "ring");
    let manifest =
        ring.and_then(|ring| ring["manifest_path"].as_str()).context("ring is no dependency")?;
    Ok(Path::new(manifest).with_file_name(""))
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

/// Into a directory of its own, since mitmproxy and the examples need different `cryptography`.
fn install(name: &str, version: &str) -> Result<PathBuf> {
    let cache = host::cache_dir()?;
    let package = cache.join(format!("{name}-{version}"));
    if !package.exists() {
        eprintln!("Installing {name} {version}");
        let staged = tempfile::tempdir_in(cache)?;
        Command::new("python3")
            .args(["-m", "pip", "install", "--only-binary=:all:"])
            // The version that mitmproxy pins has no wheel. It is plain Python.
            .args(["--no-binary=pyperclip", "--target"])
            .arg(staged.path().join("package"))
            .arg(format!("{name}=={version}"))
            .read()?;
        std::fs::rename(staged.path().join("package"), &package)?;
    }
    Ok(package)
}
