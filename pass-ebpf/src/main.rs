//! The cgroup and LSM programs: they look up, decide and report.
//!
//! `pass-agent`'s build script compiles this crate for the BPF target and embeds it. On any other
//! target it is empty, so that workspace-wide commands work.

#![cfg_attr(target_arch = "bpf", no_std, no_main)]

#[cfg(target_arch = "bpf")]
mod programs;

#[cfg(not(target_arch = "bpf"))]
fn main() {}
