//! The end-to-end tests, the demo and their probe clients, in one binary that `cargo xtask`
//! starts inside a guest.

mod demo;
mod suites;

use std::env;
use std::process::ExitCode;

use pass_tests::runner::{self, Phase};
use pass_tests::{guest, probe};

const USAGE: &str = "usage: pass-tests list | run AGENT TEST... | resume AGENT TEST | demo AGENT
       pass-tests hooks AGENT [PROGRAM...]
Use `cargo xtask test`, `demo` or `hooks`, which boot the guest that these need.";

fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    let args: Vec<&str> = args.iter().map(String::as_str).collect();
    match args.as_slice() {
        ["list"] => runner::list(&suites::all()),
        ["run", agent, names @ ..] => {
            return runner::run(&suites::all(), agent, names, Phase::First);
        }
        ["resume", agent, name] => {
            return runner::run(&suites::all(), agent, &[name], Phase::AfterPowerCut);
        }
        ["demo", agent] => {
            guest::prepare(agent);
            demo::run();
        }
        ["hooks", agent, only @ ..] => {
            guest::prepare(agent);
            return suites::hooks::check(&suites::all(), only);
        }
        // The binary runs itself for the rest.
        ["body", name] => runner::run_body(&suites::all(), name, Phase::First),
        ["resumed-body", name] => runner::run_body(&suites::all(), name, Phase::AfterPowerCut),
        ["probe"] => probe::serve(),
        ["files"] => suites::files::serve(),
        ["names", argument] => suites::names::helper(argument),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}
