//! bpf-linker, linked against rustc's own LLVM: the versions must match, and no LLVM package is
//! needed this way.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::rust;
use crate::host::{self, Run};

const VERSION: &str = "0.13.0";

pub fn install() -> Result<()> {
    let llvm = rust::version_field("LLVM version")?;
    let major = llvm.split('.').next().unwrap_or_default();
    let library = toolchain_llvm(major)?;

    // The prefix becomes the linker's rpath, so it has to last.
    let prefix = host::cache_dir()?.join(format!("llvm-{major}"));
    let stamp = prefix.join("linked-with");
    let wanted = format!("{VERSION} {}", library.display());
    if fs::read_to_string(&stamp).is_ok_and(|found| found == wanted) && runs() {
        return Ok(());
    }

    eprintln!("Building bpf-linker {VERSION}");
    let lib = prefix.join("lib");
    if lib.exists() {
        fs::remove_dir_all(&lib)?;
    }
    fs::create_dir_all(&lib)?;
    symlink(&library, lib.join("libLLVM.so"))?;
    symlink(&library, lib.join(library.file_name().expect("a directory entry has a name")))?;
    Command::new("cargo")
        .args(["install", &format!("bpf-linker@{VERSION}"), "--locked", "--force"])
        .args(["--no-default-features", "--features", &format!("llvm-{major}")])
        .env("LLVM_PREFIX", &prefix)
        .env_remove("CARGO_TARGET_DIR")
        .run()?;
    Ok(fs::write(stamp, wanted)?)
}

fn runs() -> bool {
    Command::new("bpf-linker").arg("--version").read().is_ok_and(|text| text.contains(VERSION))
}

fn toolchain_llvm(major: &str) -> Result<PathBuf> {
    let lib = rust::sysroot()?.join("lib");
    let name = format!("libLLVM.so.{major}.");
    fs::read_dir(&lib)?
        .flatten()
        .find(|entry| entry.file_name().to_string_lossy().starts_with(&name))
        .map(|entry| entry.path())
        .with_context(|| format!("{} holds no {name}*: use a rustup toolchain", lib.display()))
}
