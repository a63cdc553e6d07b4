//! `cargo xtask model`: the long run of the suite `model`.

use std::process::ExitCode;

use crate::build;
use crate::setup::Kernel;

#[derive(clap::Args)]
pub struct Args {
    /// The least number of operations
    #[arg(long, value_name = "N", default_value_t = 100_000)]
    operations: u64,
    /// The first episode's seed [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The guest's kernel
    #[arg(long, default_value = "6.12")]
    kernel: Kernel,
    #[command(flatten)]
    agent: build::Agent,
}

pub fn run(Args { operations, seed, kernel, agent }: Args) -> ExitCode {
    let numbers =
        [("PASS_TESTS_MODEL_OPERATIONS", Some(operations)), ("PASS_TESTS_MODEL_SEED", seed)];
    super::run(&super::Args {
        suite: Some("model".into()),
        kernel: Some(kernel),
        all: false,
        agent,
        filter: Some("long_sequence".into()),
        environment: numbers
            .into_iter()
            .filter_map(|(name, number)| Some((name, number?.to_string().into())))
            .collect(),
    })
}
