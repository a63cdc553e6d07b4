//! `cargo xtask soak`: the suite `soak`, for as long as is asked.

use std::process::ExitCode;

use crate::build;
use crate::setup::Kernel;

#[derive(clap::Args)]
pub struct Args {
    /// How often the daemon gets `kill -9`
    #[arg(long, value_name = "N", default_value_t = 200)]
    kills: u32,
    /// How often another build takes over
    #[arg(long, value_name = "N", default_value_t = 20)]
    upgrades: u32,
    /// How often the guest loses power
    #[arg(long, value_name = "N", default_value_t = 20)]
    power_cuts: u32,
    /// The guest's kernel
    #[arg(long, default_value = "6.12")]
    kernel: Kernel,
    #[command(flatten)]
    agent: build::Agent,
}

pub fn run(Args { kills, upgrades, power_cuts, kernel, agent }: Args) -> ExitCode {
    super::run(&super::Args {
        suite: Some("soak".into()),
        kernel: Some(kernel),
        all: false,
        agent,
        filter: None,
        environment: vec![("PASS_TESTS_SOAK", format!("{kills} {upgrades} {power_cuts}").into())],
    })
}
