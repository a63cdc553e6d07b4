//! Places and programs on the machine that runs xtask.

use std::env;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

/// Running a command to its end, with failure as an error that names it.
pub trait Run {
    /// Runs with the output going to the terminal.
    fn run(&mut self) -> Result<()>;
    /// Runs and returns the trimmed standard output.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start {self:?}"))?;
        ensure!(status.success(), "{self:?} failed ({status})");
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format!("cannot start {self:?}"))?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{self:?} failed ({}): {stderr}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

/// The root of the checkout.
pub fn workspace() -> PathBuf {
    // `cargo run` sets the variable too, which stays right when checkouts share a target directory.
    let manifest = env::var_os("CARGO_MANIFEST_DIR").unwrap_or(env!("CARGO_MANIFEST_DIR").into());
    Path::new(&manifest).parent().expect("xtask is inside the workspace").to_owned()
}

pub fn target_dir() -> PathBuf {
    env::var_os("CARGO_TARGET_DIR")
        .and_then(|dir| path::absolute(dir).ok())
        .unwrap_or_else(|| workspace().join("target"))
}

/// Where downloads live. It outlasts `cargo clean` and serves every checkout.
pub fn cache_dir() -> Result<PathBuf> {
    let dir = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("neither XDG_CACHE_HOME nor HOME is set")?
        .join("pass-agent");
    fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
    Ok(dir)
}

/// `cargo` in the workspace, with the words of `args` as arguments.
pub fn cargo(args: &str) -> Command {
    let mut cargo = Command::new("cargo");
    cargo.args(args.split_whitespace());
    in_workspace(&mut cargo);
    cargo
}

/// Gives a command that runs cargo the directory and environment of a build typed by hand.
pub fn in_workspace(command: &mut Command) -> &mut Command {
    // Build scripts that watch these would rerun whenever xtask and the user take turns.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(name);
        }
    }
    command.current_dir(workspace()).env("CARGO_TARGET_DIR", target_dir())
}

/// `PATH` with the administrator's directories, which Debian leaves out for ordinary users.
pub fn search_path() -> String {
    format!("{}:/usr/sbin:/sbin", env::var("PATH").unwrap_or("/usr/bin:/bin".into()))
}

/// A program that may live in `sbin`.
pub fn tool(program: &str) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", search_path());
    command
}

pub fn is_root() -> bool {
    fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}

/// A program run as root, through sudo if need be.
pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program);
    sudo
}
