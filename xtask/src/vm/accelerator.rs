//! KVM where it works, emulation elsewhere. Under nested virtualisation `/dev/kvm` can open and
//! still hang or fault its guests, so only a boot tells.

use std::fs::{self, File};
use std::time::Duration;

use anyhow::Result;

use super::{Outcome, Vm, qemu};
use crate::arch::Arch;
use crate::host;
use crate::setup::Kernel;

#[derive(Clone, Copy)]
pub enum Accelerator {
    Kvm,
    Tcg,
}

impl Accelerator {
    pub fn qemu_args(self, vm: &Vm) -> [&'static str; 4] {
        let tcg = if vm.serial_cpus { "tcg,thread=single" } else { "tcg,thread=multi" };
        match (vm.arch, self) {
            (Arch::X86_64, Self::Kvm) => ["-accel", "kvm", "-cpu", "host"],
            // Emulated AVX is slower than the code that libraries fall back to without it.
            (Arch::X86_64, Self::Tcg) => ["-accel", tcg, "-cpu", "Nehalem,+rdrand"],
            (Arch::Arm64, _) => ["-accel", tcg, "-cpu", "neoverse-n1"],
        }
    }
}

pub fn choose() -> Result<Accelerator> {
    if File::options().read(true).write(true).open("/dev/kvm").is_err() {
        return Ok(Accelerator::Tcg);
    }
    let host_release = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    let cached = host::cache_dir()?.join(format!("kvm-works-{}", host_release.trim()));
    let works = match fs::read_to_string(&cached) {
        Ok(answer) => answer == "true",
        Err(_) => {
            eprintln!("Checking whether KVM works");
            let works = Kernel::ALL.into_iter().all(boots_under_kvm);
            fs::write(cached, works.to_string())?;
            works
        }
    };
    Ok(if works { Accelerator::Kvm } else { Accelerator::Tcg })
}

fn boots_under_kvm(kernel: Kernel) -> bool {
    let mut vm = Vm::new(kernel, ["sh", "-ec", "for _ in $(seq 200); do /bin/true; done"]);
    vm.deadline = Some(Duration::from_secs(8));
    matches!(qemu::boot(&vm, Accelerator::Kvm, |_| {}), Ok(Outcome::Exited(0)))
}
