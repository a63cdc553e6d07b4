//! Proves by real denials that the programs enforce: attaching can succeed and do nothing.

use std::{
    fs,
    net::{Ipv4Addr, TcpStream},
};

use anyhow::{Context as _, Result, bail, ensure};
use nix::sys::wait::{WaitStatus, waitpid};
use pass_common::{abi::*, record::Mode};

use super::{Kernel, requirements};
use crate::sys::{cgroup, process};

/// The probe's session. It has no room in any ring, so its denials are only counted.
const PROBE: Handle = Handle::new(u64::MAX >> 21, SESSION_SLOTS as u32 - 1);

pub fn run(kernel: &mut Kernel) -> Result<()> {
    let path = kernel.cgroup.join("self-test");
    cgroup::remove_empty(&path);
    fs::create_dir(&path).context("cannot create a cgroup for the self-test")?;
    let probe = kernel.hierarchy.describe(&path)?;
    let mut cgroups = kernel.table::<u64, Handle>("CGROUPS")?;
    let session = kernel.session(PROBE);
    session.handle.set(PROBE.0);
    session.pending.iter().for_each(|pending| pending.set(u32::MAX.into()));
    cgroups.insert(probe.id, PROBE)?;

    let levels = kernel.control().levels.get();
    let result = find_hidden_levels(kernel, &probe, levels);
    kernel.control().levels.set(levels);
    cgroups.remove(probe.id);
    cgroup::remove_empty(&path);
    kernel.hierarchy.hidden_levels = result?;
    Ok(())
}

/// In a cgroup namespace our root is not the kernel's, so the probe's true level must be found.
fn find_hidden_levels(
    kernel: &Kernel,
    probe: &pass_common::record::Cgroup,
    levels: u64,
) -> Result<u32> {
    let lost = &kernel.session(PROBE).lost;
    let denies = |attempt: fn() -> bool| -> Result<bool> {
        lost.set(0);
        let child = process::fork(Some(&probe.path), nix::sched::CloneFlags::empty(), || {
            i32::from(attempt())
        })
        .context("cannot start the self-test")?;
        Ok(waitpid(child, None)? == WaitStatus::Exited(child, 0) && lost.get() > 0)
    };
    for level in probe.level..32 {
        kernel.control().levels.set(levels << 8 | u64::from(level));
        if denies(connects)? {
            ensure!(
                kernel.mode != Mode::Full || denies(opens_netlink)?,
                "the self-test failed. {}",
                requirements::LSM_ADVICE
            );
            return Ok(level - probe.level);
        }
    }
    bail!(
        "the self-test failed: the cgroup programs did not deny a connection. Boot a kernel with CONFIG_CGROUP_BPF"
    )
}

/// Dials the port of TCP multiplexing, which nothing serves. Only our programs answer `EPERM`.
fn connects() -> bool {
    TcpStream::connect((Ipv4Addr::LOCALHOST, 1)).err().and_then(|error| error.raw_os_error())
        != Some(libc::EPERM)
}

/// Only the LSM programs see a netlink socket being made.
fn opens_netlink() -> bool {
    crate::sys::diag::Diag::open().is_ok()
}
