//! A virtual environment for running and checking the Python examples.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::host::{self, Run};

const REQUIREMENTS: &str = include_str!("requirements.txt");

pub fn install() -> Result<()> {
    // Written last, so that an interrupted installation starts again.
    let installed = directory()?.join("installed.txt");
    if fs::read_to_string(&installed).is_ok_and(|text| text == REQUIREMENTS)
        && interpreter()?.exists()
    {
        return Ok(());
    }
    Command::new("python3").args(["-m", "venv", "--clear"]).arg(directory()?).run()?;
    module("pip install --quiet --requirement xtask/src/setup/requirements.txt")?.run()?;
    Ok(fs::write(installed, REQUIREMENTS)?)
}

/// `python -m` in the workspace, with the words of `args` as arguments.
pub fn module(args: &str) -> Result<Command> {
    let interpreter = interpreter()?;
    ensure!(interpreter.exists(), "{} is missing; run `cargo xtask setup`", interpreter.display());
    let mut python = Command::new(interpreter);
    python.current_dir(host::workspace()).arg("-m").args(args.split_whitespace());
    Ok(python)
}

fn interpreter() -> Result<PathBuf> {
    Ok(directory()?.join("bin/python"))
}

fn directory() -> Result<PathBuf> {
    Ok(host::cache_dir()?.join("python"))
}
