//! `cargo xtask lint`.

use std::fs;
use std::process::Command;

use anyhow::Result;

use crate::build::QUICK;
use crate::host::{self, Run, cargo};
use crate::setup::python;

pub fn run() -> Result<()> {
    cargo("fmt --all --check").run()?;
    cargo("fmt --check --manifest-path fuzz/Cargo.toml").run()?;
    // In the tests' profile, whose macros and build scripts are then built once for both.
    let all = format!("--workspace --all-targets --release {QUICK}");
    cargo(&format!("check {all} --locked")).run()?;
    cargo(&format!("clippy {all} --features pass-bench/biscuit -- -D warnings")).run()?;
    cargo("clippy --locked --manifest-path fuzz/Cargo.toml --target-dir")
        .arg(host::target_dir().join("fuzz"))
        .args(["--", "-D", "warnings"])
        .run()?;
    cargo("clippy -p pass-ebpf --target bpfel-unknown-none -Zbuild-std=core --profile bpf")
        .env("RUSTC_BOOTSTRAP", "1")
        .arg("--target-dir")
        .arg(host::target_dir().join("bpf-lint"))
        .args(["--", "-D", "warnings"])
        .run()?;
    python::module("ruff format --no-cache --check examples tests/src")?.run()?;
    python::module("ruff check --no-cache examples tests/src")?.run()?;
    python::module("mypy --strict --cache-dir /dev/null examples tests/src")?.run()?;
    Command::new("shellcheck").current_dir(host::workspace()).args(shell_scripts()?).run()
}

fn shell_scripts() -> Result<Vec<String>> {
    let root = host::workspace();
    let files = Command::new("git")
        .current_dir(&root)
        .args(["ls-files", "--cached", "--others", "--exclude-standard"])
        .read()?;
    let is_script = |file: &&str| {
        let text = fs::read_to_string(root.join(file)).unwrap_or_default();
        let first = text.lines().next().unwrap_or_default();
        file.ends_with(".sh") || first.starts_with("#!/") && first.ends_with("sh")
    };
    Ok(files.lines().filter(is_script).map(str::to_owned).collect())
}
