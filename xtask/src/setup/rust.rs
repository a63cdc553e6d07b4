//! Parts of the Rust toolchain that a default installation may lack.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::host::{self, Run};

const SOURCE: &str = "lib/rustlib/src/rust";

pub fn install_components() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if host::cargo(subcommand).arg("--version").read().is_err() {
            rustup_add(component)?;
        }
    }
    // The BPF target has no prebuilt `core`.
    let sysroot = sysroot()?;
    if sysroot.join(SOURCE).join("library/core/Cargo.toml").exists() {
        return Ok(());
    }
    rustup_add("rust-src").or_else(|error| {
        eprintln!("warning: {error:#}; trying conda-forge's rust-src");
        source_from_conda(&sysroot)
            .context("cannot install rust-src: run `rustup component add rust-src`")
    })
}

pub fn install_target(target: &str) -> Result<()> {
    if sysroot()?.join("lib/rustlib").join(target).exists() {
        return Ok(());
    }
    Command::new("rustup")
        .args(["target", "add", target])
        .run()
        .with_context(|| format!("cannot install Rust's standard library for {target}"))
}

pub fn sysroot() -> Result<PathBuf> {
    Ok(Command::new("rustc").args(["--print", "sysroot"]).read()?.into())
}

/// One field of `rustc -vV`.
pub fn version_field(name: &str) -> Result<String> {
    let text = Command::new("rustc").arg("-vV").read()?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    Ok(value.with_context(|| format!("`rustc -vV` shows no {name}"))?.to_owned())
}

fn rustup_add(component: &str) -> Result<()> {
    Command::new("rustup").args(["component", "add", component]).run()
}

fn source_from_conda(sysroot: &Path) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let prefix = scratch.path().join("env");
    Command::new("micromamba")
        .args(["create", "--yes", "--quiet", "--no-deps", "--channel", "conda-forge", "--prefix"])
        .arg(&prefix)
        .arg(format!("rust-src=={}", version_field("release")?))
        .run()?;
    let destination = sysroot.join(SOURCE);
    let writable = fs::create_dir_all(&destination).is_ok();
    let command = |name| if writable { Command::new(name) } else { host::as_root(name) };
    command("mkdir").arg("-p").arg(&destination).run()?;
    command("cp").arg("-RLT").arg(prefix.join(SOURCE)).arg(&destination).run()
}
