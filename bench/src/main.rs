//! Benchmarks of pass-agent. `cargo xtask bench` builds and starts them.

mod chart;
mod files;
mod host;
mod native;
mod node;
mod receipts;
mod rounds;
mod table;
mod worker;

use std::{path::PathBuf, process::ExitCode};

use clap::Parser;

#[derive(Parser)]
enum Task {
    /// Measure the network, the gateway and the passes on this machine, as root
    Native(native::Args),
    /// Measure files and builds, in a guest
    Files { agent: PathBuf },
    /// Measure filtered lists and the report on a generated log, as root
    Receipts(receipts::Args),
    /// Do the jobs that come on standard input
    Worker,
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Native(args) => native::run(&args),
        Task::Files { agent } => files::run(&agent),
        Task::Receipts(args) => receipts::run(&args),
        Task::Worker => worker::serve(),
    };
    if let Err(error) = &outcome {
        eprintln!("pass-bench: {error:#}");
    }
    u8::from(outcome.is_err()).into()
}
