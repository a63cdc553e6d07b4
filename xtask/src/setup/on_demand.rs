//! What only `dist`, `bench` and the long suites need. Each part is fetched when it is first asked for.

use std::path::PathBuf;

use anyhow::Result;

use super::{Kernel, apt, kernel, rust, take_turn};
use crate::arch::Arch;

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

/// Docker and Podman.
pub fn container_engines() -> Result<PathBuf> {
    let _turn = take_turn()?;
    apt::unpack("container-engines", &ENGINES)
}

/// Unless an engine has brought its own runc.
pub fn bench_tools() -> Result<()> {
    let _turn = take_turn()?;
    let is_missing = |name: &&str| crate::host::tool(name).arg("--version").output().is_err();
    apt::install(["bpftool", "runc"].into_iter().filter(is_missing))
}
