//! `cargo xtask test`.

mod end_to_end;
pub mod model;
mod needs;
pub mod soak;
mod unit;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, ensure};

use crate::build;
use crate::setup::{self, Kernel};

#[derive(clap::Args)]
pub struct Args {
    /// Only this suite: `unit`, or a module of tests/src/suites
    #[arg(long, value_name = "NAME")]
    suite: Option<String>,
    /// Run every test in a guest with this kernel [default: each where it needs to run]
    #[arg(long)]
    kernel: Option<Kernel>,
    /// Also the long tests, and both kernels for each test, as when a suite is named
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    agent: build::Agent,
    /// Only tests whose name holds this text
    filter: Option<String>,
    /// Variables for the tests.
    #[arg(skip)]
    environment: Environment,
}

type Environment = Vec<(&'static str, OsString)>;

#[derive(Default)]
struct Tally {
    passed: usize,
    failed: Vec<String>,
}

pub fn run(args: &Args) -> ExitCode {
    let mut tally = Tally::default();
    if let Err(error) = run_suites(args, &mut tally) {
        tally.failed.push(format!("{error:#}"));
    }
    for failure in &tally.failed {
        println!("FAILED: {failure}");
    }
    println!("{} passed, {} failed", tally.passed, tally.failed.len());
    if tally.failed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run_suites(args: &Args, tally: &mut Tally) -> Result<()> {
    setup::run()?;
    let suite = args.suite.as_deref();
    if matches!(suite, None | Some("unit")) {
        unit::run(args.filter.as_deref(), tally)?;
    }
    if suite != Some("unit") {
        end_to_end::run(args, tally)?;
    }
    ensure!(tally.passed + tally.failed.len() > 0, "no test matches");
    Ok(())
}
