//! Packages installed on the host.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::host::{self, Run};
use crate::vm::virtiofs;

pub fn install_tools() -> Result<()> {
    let listed = include_str!("packages.txt").lines().map(str::trim);
    install(listed.filter(|line| !line.is_empty() && !line.starts_with('#')))?;
    // QEMU shipped a virtiofsd until 7.2. Later releases package it apart.
    if virtiofs::program().is_none() {
        install(["virtiofsd"])?;
    }
    // Other builds of Node bring their own npm, and conflict with the distribution's.
    if Command::new("sh").args(["-c", "command -v npm"]).read().is_err() {
        install(["npm"])?;
    }
    Ok(())
}

/// Installs those of `packages` that are missing.
pub fn install<'a>(packages: impl IntoIterator<Item = &'a str>) -> Result<()> {
    let known = Command::new("dpkg-query")
        .args(["--show", "--showformat", "${db:Status-Status} ${Package}\n"])
        .read()?;
    let installed: Vec<_> = known.lines().filter_map(|l| l.strip_prefix("installed ")).collect();
    let missing: Vec<_> = packages.into_iter().filter(|name| !installed.contains(name)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    eprintln!("Installing {}", missing.join(" "));
    update();
    apt_get().args(["install", "--yes", "--no-install-recommends"]).args(missing).run()
}

/// Unpacks `packages` into the cache, with whatever they need that this machine lacks. Installing
/// them would start their services here. Returns the directory that holds their `usr`.
pub fn unpack(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let (cache, unpacked) = (host::cache_dir()?, host::cache_dir()?.join(name));
    if unpacked.exists() {
        return Ok(unpacked);
    }
    eprintln!("Downloading {}", packages.join(" "));
    let scratch = tempfile::tempdir_in(cache)?;
    let staged = scratch.path().join("unpacked");
    for merged in ["bin", "lib", "sbin"] {
        fs::create_dir_all(staged.join("usr").join(merged))?;
        symlink(format!("usr/{merged}"), staged.join(merged))?;
    }
    download(packages, scratch.path())?;
    let unpack = r#"for package in *.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C unpacked
    done"#;
    Command::new("sh").current_dir(&scratch).args(["-ec", unpack]).run()?;
    fs::rename(staged, &unpacked)?;
    Ok(unpacked)
}

/// Downloads into `dir` what installing `packages` would, and those themselves in any case.
pub fn download(packages: &[&str], dir: &Path) -> Result<()> {
    update();
    let plan = Command::new("apt-get")
        .args(["install", "--simulate", "--reinstall", "--no-install-recommends"])
        .args(packages)
        .read()?;
    let names = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
    Command::new("apt-get").current_dir(dir).args(["-qq", "download"]).args(names).run()
}

fn update() {
    // One unreachable third-party source fails the update, yet rarely matters to the install.
    if let Err(error) = apt_get().arg("update").run() {
        eprintln!("warning: {error:#}");
    }
}

fn apt_get() -> Command {
    let mut command = host::as_root("env");
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq", "-oDPkg::Lock::Timeout=300"]);
    command
}
