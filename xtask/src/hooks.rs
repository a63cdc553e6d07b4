//! `cargo xtask hooks`. The test binary does the switching, so the product under test is the
//! shipped one.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::build;
use crate::setup::{self, Kernel};
use crate::vm::Vm;

#[derive(clap::Args)]
pub struct Args {
    /// The guest's kernel
    #[arg(long, default_value = "6.12")]
    kernel: Kernel,
    #[command(flatten)]
    agent: build::Agent,
    /// Only these programs, such as `path_mkdir` [default: each in turn]
    programs: Vec<OsString>,
}

pub fn run(Args { kernel, agent, programs }: Args) -> Result<ExitCode> {
    setup::run()?;
    let start: [OsString; 3] =
        [agent.companion("pass-tests")?.into(), "hooks".into(), agent.binary()?.into()];
    let vm = Vm::new(kernel, start.into_iter().chain(programs));
    Vm { deadline: Some(Duration::from_hours(1)), serial_cpus: true, ..vm }.run(|_| {})?.exit_code()
}
