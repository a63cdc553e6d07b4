//! Guests: a test kernel over this machine's files, with no network. Nothing that a guest
//! writes reaches the host, except on the disk that it may be given.

mod accelerator;
mod initramfs;
mod qemu;
pub mod virtiofs;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};

use crate::setup::{self, Kernel};

#[derive(clap::Args)]
pub struct Args {
    /// The guest's kernel
    #[arg(long, default_value = "6.12")]
    kernel: Kernel,
    /// Boot without `bpf` in `lsm=`
    #[arg(long)]
    no_bpf_lsm: bool,
    /// What to run as root, with no standard input [default: a shell]
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    setup::for_guests()?;
    let mut vm = Vm::new(args.kernel, args.command);
    vm.bpf_lsm = !args.no_bpf_lsm;
    vm.run(|_| {})?.exit_code()
}

/// One boot.
pub struct Vm {
    pub kernel: Kernel,
    /// Empty for an interactive shell.
    pub command: Vec<OsString>,
    pub bpf_lsm: bool,
    /// An ext4 image, mounted at `/run/disk`.
    pub disk: Option<PathBuf>,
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
            command,
            bpf_lsm: true,
            disk: None,
            deadline: None,
            serial_cpus: false,
            prefix: String::new(),
        }
    }

    /// Boots, copies the command's output to ours, and shows `on_line` each line of its stdout.
    pub fn run(&self, on_line: impl FnMut(&str) + Send) -> Result<Outcome> {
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
