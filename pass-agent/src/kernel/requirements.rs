//! What the host must offer, and what to do where it does not.

use std::{fs, path::Path};

use anyhow::{Result, bail};
use pass_common::record::Mode;
use serde::Serialize;

use super::{btf, distribution};
use crate::{
    config::{Config, Paths},
    sys::{cgroup::Hierarchy, diag::Diag},
};

const ACTIVE_LSMS: &str = "/sys/kernel/security/lsm";

pub const LSM_ADVICE: &str = "BPF LSM is not working on this kernel. Pass --landlock, which needs no reboot, or \
--network-only to enforce TCP and UDP alone. Full mode takes `bpf` in the `lsm=` list on the kernel's command line, \
and `pass-agent doctor` prints the steps";
pub const LANDLOCK_ADVICE: &str = "Landlock is not working on this kernel. Add `landlock` to the `lsm=` list on the \
kernel's command line and reboot, or pass --network-only to enforce TCP and UDP alone";

#[derive(Serialize)]
pub struct Check {
    pub check: &'static str,
    pub ok: bool,
    /// What was found, and for a failure the fix.
    pub detail: String,
    /// The commands that mend it on this distribution.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub steps: Vec<String>,
}

impl Check {
    /// Whether full mode does without it.
    pub fn is_optional(&self) -> bool {
        matches!(self.check, "landlock" | "userns")
    }

    fn is_needed_for(&self, mode: Mode) -> bool {
        match self.check {
            "bpf_lsm" => mode == Mode::Full,
            "landlock" => mode == Mode::Landlock,
            _ => !self.is_optional(),
        }
    }
}

/// Looks, and changes nothing. The daemon's self-test has the last word.
pub fn check(paths: &Paths) -> Vec<Check> {
    let diag = Diag::open().map_err(|e| {
        format!("{e}; boot a kernel with CONFIG_SOCK_DIAG and CONFIG_INET_DIAG_DESTROY")
    });
    let checks = [
        ("root", root().and_then(|found| capabilities().map(|()| found))),
        ("kernel", version()),
        ("btf", types()),
        (
            "cgroup2",
            Hierarchy::find()
                .map(|found| found.mount.display().to_string())
                .map_err(|e| e.to_string()),
        ),
        ("sock_diag", diag.map(|_| "available".into())),
        ("bpf_lsm", lsm()),
        ("landlock", landlock()),
        ("userns", user_namespaces()),
        (
            "config",
            Config::read(&paths.config)
                .map(|_| paths.config.display().to_string())
                .map_err(|e| format!("{e:#}")),
        ),
    ];
    let check = |(check, result): (_, Result<String, String>)| Check {
        check,
        ok: result.is_ok(),
        steps: if check == "bpf_lsm" && result.is_err() {
            distribution::steps_to_full_mode(&read(ACTIVE_LSMS))
        } else {
            Vec::new()
        },
        detail: result.unwrap_or_else(|fix| fix),
    };
    checks.map(check).into()
}

pub fn require(paths: &Paths, mode: Mode) -> Result<()> {
    match check(paths).into_iter().find(|check| !check.ok && check.is_needed_for(mode)) {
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

fn landlock() -> Result<String, String> {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the call reads nothing.
    let version = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0, 0, ASK_VERSION) };
    if version >= 2 {
        Ok(format!("version {version}, for --landlock"))
    } else {
        Err(LANDLOCK_ADVICE.into())
    }
}

/// Without sudo, `--landlock` makes one.
fn user_namespaces() -> Result<String, String> {
    let has_profile = read("/sys/kernel/security/apparmor/profiles")
        .lines()
        .any(|line| line.starts_with("pass-agent "));
    let is_set =
        |name: &str, value| read(&format!("/proc/sys/{}", name.replace('.', "/"))) == value;
    let off = ["user.max_user_namespaces", "kernel.unprivileged_userns_clone"]
        .into_iter()
        .find(|name| is_set(name, "0"));
    let why = "--landlock takes sudo here, because";
    match off {
        Some(name) => Err(format!("{why} {name} is 0; raise it with sysctl")),
        None if is_set("kernel.apparmor_restrict_unprivileged_userns", "1") && !has_profile => {
            Err(format!(
                "{why} AppArmor restricts user namespaces; copy the package's share/pass-agent/apparmor to /etc/apparmor.d/pass-agent, and load it with `apparmor_parser -r`"
            ))
        }
        None => Ok("available, for --landlock without sudo".into()),
    }
}

pub(super) fn read(path: &str) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}
