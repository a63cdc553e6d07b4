//! `cargo xtask demo`. The script itself is `tests/src/demo.rs`.

use std::process::ExitCode;

use anyhow::Result;

use crate::setup::{self, Kernel};
use crate::{build, vm::Vm};

#[derive(clap::Args)]
pub struct Args {
    /// The guest's kernel
    #[arg(long, default_value = "6.12")]
    kernel: Kernel,
    #[command(flatten)]
    agent: build::Agent,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    setup::run()?;
    let (agent, tests) = (args.agent.binary()?, args.agent.companion("pass-tests")?);
    eprintln!("Booting Linux {}", args.kernel);
    let mut vm = Vm::new(args.kernel, [tests, "demo".into(), agent]);
    vm.deadline = Some(std::time::Duration::from_secs(300));
    vm.run(|_| {})?.exit_code()
}
