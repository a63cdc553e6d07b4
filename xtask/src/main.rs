//! Automation for pass-agent: `cargo xtask --help`.

mod arch;
mod bench;
mod build;
mod demo;
mod dist;
mod fuzz;
mod hooks;
mod host;
mod lint;
mod sandbox;
mod setup;
mod test;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Set-up, VMs, tests and benchmarks of pass-agent")]
enum Task {
    /// Install the build tools and download the test kernels
    Setup,
    /// Run a shell or a command in a guest that sees this machine's files
    Vm(vm::Args),
    /// Run the unit tests, then the end-to-end tests in VMs
    Test(test::Args),
    /// Kill, upgrade and cut the power of a node under load, in a VM
    Soak(test::soak::Args),
    /// Check random operations against a model, in a VM
    Model(test::model::Args),
    /// Switch each kernel program off in turn, in a VM, and show that its test fails
    Hooks(hooks::Args),
    /// Show the gate at work in a VM, with curl and mock servers
    Demo(demo::Args),
    /// Measure against no enforcement: the network natively, or `files` in a VM
    Bench(bench::Args),
    /// Fuzz the parsers, one after another
    Fuzz(fuzz::Args),
    /// Build the Debian packages and static tarballs into target/dist
    Dist(dist::Args),
    /// Check formatting, types, clippy lints and shell scripts
    Lint,
}

fn main() -> ExitCode {
    run(Task::parse()).unwrap_or_else(|error| {
        eprintln!("xtask: {error:#}");
        ExitCode::FAILURE
    })
}

fn run(task: Task) -> Result<ExitCode> {
    match task {
        Task::Setup => setup::run().map(|()| ExitCode::SUCCESS),
        Task::Vm(args) => vm::run(args),
        Task::Test(args) => Ok(test::run(&args)),
        Task::Soak(args) => Ok(test::soak::run(args)),
        Task::Model(args) => Ok(test::model::run(args)),
        Task::Hooks(args) => hooks::run(args),
        Task::Demo(args) => demo::run(&args),
        Task::Bench(args) => bench::run(&args),
        Task::Fuzz(args) => fuzz::run(&args),
        Task::Dist(args) => dist::run(&args).map(|()| ExitCode::SUCCESS),
        Task::Lint => lint::run().map(|()| ExitCode::SUCCESS),
    }
}
