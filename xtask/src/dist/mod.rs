//! `cargo xtask dist`: a Debian package and a tarball for each processor, around one static binary.

mod archives;
mod binary;
mod notices;
mod tree;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::arch::Arch;
use crate::host::{self, Run};
use crate::setup;

const VERSION: &str = env!("CARGO_PKG_VERSION");

#[derive(clap::Args)]
pub struct Args {
    /// Only for this processor [default: both]
    #[arg(long)]
    arch: Option<Arch>,
}

pub struct Packages {
    pub deb: PathBuf,
    pub tarball: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    setup::for_building()?;
    let out = host::target_dir().join("dist");
    if out.exists() {
        fs::remove_dir_all(&out)?;
    }
    let mut files = Vec::new();
    for arch in args.arch.map_or(Arch::ALL.to_vec(), |arch| vec![arch]) {
        let Packages { deb, tarball } = build(arch, None, &out)?;
        files.extend([deb, tarball]);
    }
    let names = files.iter().flat_map(|file| file.file_name());
    let sums = Command::new("sha256sum").current_dir(&out).args(names).read()?;
    files.push(out.join("SHA256SUMS"));
    fs::write(out.join("SHA256SUMS"), sums + "\n")?;
    files.iter().for_each(|file| println!("{}", file.display()));
    Ok(())
}

/// Writes the packages for `arch` into `out`. `given` stands in for the x86-64 build.
pub fn build(arch: Arch, given: Option<&Path>, out: &Path) -> Result<Packages> {
    // It writes the manual, whichever processor the packages are for.
    let native = given.map_or_else(|| binary::build(Arch::X86_64), |given| Ok(given.into()))?;
    let binary = if arch == Arch::X86_64 { native.clone() } else { binary::build(arch)? };
    let scratch = tempfile::tempdir()?;
    let usr = scratch.path().join("usr");
    tree::fill(&usr, arch, &binary, &native)?;
    fs::create_dir_all(out)?;
    Ok(Packages {
        deb: archives::deb(&usr, arch, out)?,
        tarball: archives::tarball(&usr, arch, out)?,
    })
}
