//! The one binary: daemon and command line. A module imports only from the groups above it.

mod config;
mod protocol;
mod sys;
mod text;

mod client;
mod kernel;
mod keys;
mod log;

mod plan;

mod engine;

mod api;
mod resolver;

mod daemon;

mod cli;

fn main() -> std::process::ExitCode {
    cli::main()
}
