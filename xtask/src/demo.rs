//! `cargo xtask demo`. The script itself is `tests/src/demo.rs`.

use std::process::ExitCode;

use anyhow::Result;

use crate::setup::{self, Kernel};
use crate::{build, sandbox, vm::Vm};

#[derive(clap::Args)]
pub struct Args {
    /// Run in full mode, in a guest with this kernel [default: here, if this machine allows it]
    #[arg(long)]
    kernel: Option<Kernel>,
    #[command(flatten)]
    agent: build::Agent,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    setup::for_building()?;
    let (agent, tests) = (args.agent.binary()?, args.agent.companion("pass-tests")?);
    let command = [tests.into_os_string(), "demo".into(), agent.clone().into()];
    if args.kernel.is_none() && sandbox::works(&agent.into()) {
        eprintln!(
            "Running on this machine with --landlock, in namespaces that leave nothing behind"
        );
        let under_landlock = ["env".into(), "PASS_TESTS_LANDLOCK=1".into()];
        let succeeded = sandbox::run(&[&under_landlock[..], &command].concat(), "", |_| {})?;
        return Ok(if succeeded { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    setup::for_guests()?;
    let kernel = args.kernel.unwrap_or(Kernel::Newest);
    eprintln!("Booting Linux {kernel}");
    let mut vm = Vm::new(kernel, command);
    vm.deadline = Some(std::time::Duration::from_secs(300));
    vm.run(|_| {})?.exit_code()
}
