//! Guests: a test kernel over this machine's files, with no network. Nothing that a guest
//! writes reaches the host, except on the disk that it may be given.

mod accelerator;
mod initramfs;
mod qemu;
pub mod virtiofs;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use crate::arch::Arch;
use crate::setup::{self, Kernel, on_demand};

#[derive(clap::Args)]
pub struct Args {
    /// The guest's kernel
    #[arg(long, default_value = "6.12")]
    kernel: Kernel,
    /// Boot without `bpf` in `lsm=`
    #[arg(long)]
    no_bpf_lsm: bool,
    /// Boot with systemd as the first process
    #[arg(long, conflicts_with = "arch")]
    systemd: bool,
    /// The guest's processor. On arm64 its only programs are those of busybox
    #[arg(long, default_value = "x86-64")]
    arch: Arch,
    /// What to run as root, with no standard input [default: a shell]
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    setup::for_guests()?;
    let mut vm = Vm::new(args.kernel, args.command);
    (vm.bpf_lsm, vm.systemd, vm.arch) = (!args.no_bpf_lsm, args.systemd, args.arch);
    vm.run(|_| {})?.exit_code()
}

/// One boot.
pub struct Vm {
    pub kernel: Kernel,
    pub arch: Arch,
    /// Empty for an interactive shell.
    pub command: Vec<OsString>,
    /// Variables for the command. The guest sees any path among them, as among the command's words.
    pub environment: Vec<(&'static str, OsString)>,
    pub bpf_lsm: bool,
    /// Makes systemd the first process, with the command as a service.
    pub systemd: bool,
    /// An ext4 image, mounted at `/run/disk`.
    pub disk: Option<PathBuf>,
    /// A raw image beside `disk`, at `/dev/vdb`. Writing to it flushes nothing on the other.
    pub notebook: Option<PathBuf>,
    pub deadline: Option<Duration>,
    /// Emulates the CPUs in turns, for a guest that attaches and detaches programs often. Each time
    /// the kernel patches its own code, and a CPU emulated in parallel can panic on a stale `int3`.
    pub serial_cpus: bool,
    /// Goes before each line of output, to tell guests apart that run side by side.
    pub prefix: String,
}

/// How a boot ended.
pub enum Outcome {
    /// The command finished with this status.
    Exited(u8),
    /// The guest stopped first, and its kernel did not panic.
    PoweredOff,
}

impl Vm {
    pub fn new(kernel: Kernel, command: impl IntoIterator<Item: Into<OsString>>) -> Self {
        let command = command.into_iter().map(Into::into).collect();
        Self {
            kernel,
            arch: Arch::X86_64,
            command,
            environment: Vec::new(),
            bpf_lsm: true,
            systemd: false,
            disk: None,
            notebook: None,
            deadline: None,
            serial_cpus: false,
            prefix: String::new(),
        }
    }

    /// Boots, copies the command's output to ours, and shows `on_line` each line of its stdout.
    pub fn run(&self, on_line: impl FnMut(&str) + Send) -> Result<Outcome> {
        if self.arch == Arch::Arm64 {
            on_demand::arm64_guest(self.kernel)?;
        }
        let has_systemd = Path::new("/lib/systemd/systemd").exists();
        ensure!(
            has_systemd || !self.systemd,
            "this guest runs the host's systemd: install it, with dbus"
        );
        qemu::boot(self, accelerator::choose()?, on_line)
    }

    fn is_interactive(&self) -> bool {
        self.command.is_empty()
    }
}

impl Outcome {
    pub fn exit_code(self) -> Result<ExitCode> {
        match self {
            Self::Exited(status) => Ok(status.into()),
            Self::PoweredOff => bail!("the guest stopped before its command finished"),
        }
    }
}
