//! What the host must offer, and what to do where it does not.

use std::{fs, path::Path};

use anyhow::{Result, bail};
use pass_common::record::Mode;
use serde::Serialize;

use super::btf;
use crate::{
    config::{Config, Paths},
    sys::{cgroup::Hierarchy, diag::Diag},
};

const ACTIVE_LSMS: &str = "/sys/kernel/security/lsm";

pub const LSM_ADVICE: &str = "BPF LSM is not working on this kernel. Add `bpf` to the `lsm=` list on the \
    kernel's command line and reboot, or pass --network-only to enforce TCP and UDP alone";

#[derive(Serialize)]
pub struct Check {
    pub check: &'static str,
    pub ok: bool,
    /// What was found, and for a failure the fix.
    pub detail: String,
    #[serde(skip)]
    only_for_full_mode: bool,
}

/// Looks, and changes nothing. The daemon's self-test has the last word.
pub fn check(paths: &Paths) -> Vec<Check> {
    let checks = [
        ("root", false, root().and_then(|found| capabilities().map(|()| found))),
        ("kernel", false, version()),
        ("btf", false, types()),
        (
            "cgroup2",
            false,
            Hierarchy::find()
                .map(|found| found.mount.display().to_string())
                .map_err(|e| e.to_string()),
        ),
        (
            "sock_diag",
            false,
            Diag::open().map(|_| "available".into()).map_err(|e| {
                format!("{e}; boot a kernel with CONFIG_SOCK_DIAG and CONFIG_INET_DIAG_DESTROY")
            }),
        ),
        ("bpf_lsm", true, lsm()),
        (
            "config",
            false,
            Config::load(&paths.config)
                .map(|_| paths.config.display().to_string())
                .map_err(|e| format!("{e:#}")),
        ),
    ];
    let check = |(check, only_for_full_mode, result): (_, _, Result<String, String>)| Check {
        check,
        ok: result.is_ok(),
        detail: result.unwrap_or_else(|fix| fix),
        only_for_full_mode,
    };
    checks.map(check).into()
}

pub fn require(paths: &Paths, mode: Mode) -> Result<()> {
    match check(paths)
        .into_iter()
        .find(|check| !check.ok && (mode == Mode::Full || !check.only_for_full_mode))
    {
        Some(failed) => bail!("cannot enforce: {}", failed.detail),
        None => Ok(()),
    }
}

pub fn root() -> Result<String, String> {
    let is_root = nix::unistd::geteuid().is_root();
    if is_root {
        Ok("running as root".into())
    } else {
        Err("this takes root; run it with sudo".into())
    }
}

/// Without these two no program can be attached. A container's root usually lacks them.
fn capabilities() -> Result<(), String> {
    const NET_AND_SYS_ADMIN: u64 = 1 << 12 | 1 << 21;
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let held = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:\t")?, 16).ok());
    if held.is_none_or(|held| held & NET_AND_SYS_ADMIN == NET_AND_SYS_ADMIN) {
        return Ok(());
    }
    Err("root lacks CAP_SYS_ADMIN or CAP_NET_ADMIN here; run it on the host, or give it both"
        .into())
}

fn version() -> Result<String, String> {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease")
        .map_err(|error| format!("{error}; mount /proc"))?;
    let numbers: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    let release = release.trim();
    if numbers[..] >= [6, 1][..] {
        Ok(release.into())
    } else {
        Err(format!("Linux {release} is too old; boot 6.1 or later"))
    }
}

fn types() -> Result<String, String> {
    let fix =
        || format!("{} is missing; boot a kernel built with CONFIG_DEBUG_INFO_BTF", btf::PATH);
    Path::new(btf::PATH).exists().then(|| btf::PATH.into()).ok_or_else(fix)
}

fn lsm() -> Result<String, String> {
    match fs::read_to_string(ACTIVE_LSMS).as_deref().map(str::trim) {
        Ok(active) if active.split(',').any(|name| name == "bpf") => Ok(active.into()),
        Ok(active) => Err(format!("{LSM_ADVICE}. For this host that is `lsm={active},bpf`")),
        Err(_) => Ok(format!(
            "unknown, because {ACTIVE_LSMS} is not mounted; the daemon tests it as it starts"
        )),
    }
}
