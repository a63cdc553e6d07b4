//! The files that both kinds of package install, below `/usr` or `/usr/local`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::notices;
use crate::arch::Arch;
use crate::host::{self, Run};

pub const UNIT: &str = "lib/systemd/system/pass-agent.service";
pub const SLEEP_UNIT: &str = "lib/systemd/system/pass-agent-sleep.service";
pub const CEILING: &str = "share/doc/pass-agent/examples/ceiling.toml";
pub const CONFIG: &str = "share/doc/pass-agent/examples/config.toml";

/// From the workspace. The pages keep their places, so that their links work.
const COPIED: [(&str, &str); 12] = [
    ("packaging/pass-agent.service", UNIT),
    ("examples", "share/doc/pass-agent/examples"),
    ("packaging/config.toml", CONFIG),
    ("packaging/ceiling.toml", CEILING),
    ("packaging/pass-agent-sleep.service", SLEEP_UNIT),
    ("packaging/apparmor", "share/pass-agent/apparmor"),
    ("packaging/alerts.yml", "share/doc/pass-agent/examples/alerts.yml"),
    ("docs", "share/doc/pass-agent/docs"),
    ("README.md", "share/doc/pass-agent/README.md"),
    ("CHANGELOG.md", "share/doc/pass-agent/CHANGELOG.md"),
    ("LICENSE-APACHE", "share/doc/pass-agent/LICENSE-APACHE"),
    ("LICENSE-MIT", "share/doc/pass-agent/LICENSE-MIT"),
];

/// From what `pass-agent manual` writes.
const GENERATED: [(&str, &str); 4] = [
    ("man1", "share/man/man1"),
    ("completions/pass-agent.bash", "share/bash-completion/completions/pass-agent"),
    ("completions/pass-agent.fish", "share/fish/vendor_completions.d/pass-agent.fish"),
    ("completions/_pass-agent", "share/zsh/vendor-completions/_pass-agent"),
];

/// The names under which the binary wraps an OCI runtime.
const WRAPPERS: [&str; 2] = ["pass-agent-crun", "pass-agent-runc"];

/// `native` is the same program as `binary`, for this machine.
pub fn fill(prefix: &Path, arch: Arch, binary: &Path, native: &Path) -> Result<()> {
    copy(binary, &prefix.join("bin/pass-agent"))?;
    for name in WRAPPERS {
        symlink("pass-agent", prefix.join("bin").join(name))?;
    }
    let manual = tempfile::tempdir()?;
    Command::new(native).arg("manual").arg(manual.path()).run()?;
    Command::new("gzip").arg("-9nr").arg(manual.path().join("man1")).run()?;
    for (source, files) in [(&*host::workspace(), &COPIED[..]), (manual.path(), &GENERATED)] {
        for (from, to) in files {
            copy(&source.join(from), &prefix.join(to))?;
        }
    }
    notices::write(arch, &prefix.join("share/doc/pass-agent"))
}

/// Copies a file or a directory, and makes the directories above it.
pub fn copy(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to.parent().context("no parent directory")?)?;
    Command::new("cp").arg("-RT").args([from, to]).run()
}
