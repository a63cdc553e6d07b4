//! What only `dist` and the long suites need. Each part is fetched when it is first asked for.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use super::{Kernel, apt, kernel, rust, take_turn};
use crate::arch::Arch;
use crate::host::{self, Run};

const ENGINES: [&str; 5] = ["apparmor", "crun", "docker.io", "iptables", "podman"];

pub fn static_toolchain(arch: Arch) -> Result<()> {
    let _turn = take_turn()?;
    // Rust brings its own build of musl, but not its licence.
    apt::install(["musl"])?;
    if arch == Arch::Arm64 {
        apt::install(["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"])?;
    }
    rust::install_target(&arch.static_target())
}

pub fn arm64_guest(kernel: Kernel) -> Result<()> {
    let _turn = take_turn()?;
    apt::install(["qemu-system-arm"])?;
    kernel::download_missing(&[kernel], Arch::Arm64)
}

/// Docker and Podman, with whatever they need that this machine lacks. They are unpacked and never
/// installed, which would start their services here. Returns the directory that holds their `usr`.
pub fn container_engines() -> Result<PathBuf> {
    let _turn = take_turn()?;
    let (cache, unpacked) = (host::cache_dir()?, host::cache_dir()?.join("container-engines"));
    if unpacked.exists() {
        return Ok(unpacked);
    }
    eprintln!("Downloading {}", ENGINES.join(" "));
    let scratch = tempfile::tempdir_in(cache)?;
    let staged = scratch.path().join("unpacked");
    for merged in ["bin", "lib", "sbin"] {
        fs::create_dir_all(staged.join("usr").join(merged))?;
        symlink(format!("usr/{merged}"), staged.join(merged))?;
    }
    apt::download(&ENGINES, scratch.path())?;
    let unpack = r#"for package in *.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C unpacked
    done"#;
    Command::new("sh").current_dir(&scratch).args(["-ec", unpack]).run()?;
    fs::rename(staged, &unpacked)?;
    Ok(unpacked)
}
