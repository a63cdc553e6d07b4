//! The guest's side of `cargo xtask hooks`.

use std::collections::BTreeSet;
use std::process::ExitCode;

use pass_tests::runner::{self, Failure, Phase};
use pass_tests::{SwitchedOff, Test, guest};

use super::table::{NEEDS, TOO_NEW};

/// Runs each program's test without the program, and then with it. That order shows that neither
/// an earlier run nor the switch itself made the test fail.
pub fn check(tests: &[Test], only: &[&str]) -> ExitCode {
    super::table_has_every_program_once();
    let is_chosen = |program: &&&str| only.is_empty() || only.contains(program);
    let (mut needed, mut faults, mut absent) = (0, 0, Vec::new());
    let mut report = |fault: String| {
        println!("FAILED: {fault}");
        faults += 1;
    };
    let embedded = guest::embedded_programs();
    for unknown in only.iter().filter(|program| !embedded.contains(**program)) {
        report(format!("there is no program {unknown}"));
    }
    let mut suites = BTreeSet::new();
    for (function, programs) in NEEDS {
        let test = super::find(tests, function);
        let programs: Vec<_> = programs.iter().filter(is_chosen).collect();
        if programs.is_empty() {
            continue;
        }
        if suites.insert(test.name.split("::").next()) {
            start_node(test);
        }
        let mut missed = 0;
        for program in programs {
            let Some(_off) = SwitchedOff::new(program) else {
                absent.push(*program);
                continue;
            };
            match must_fail(test, program) {
                Ok(()) => missed += 1,
                Err(fault) => report(fault),
            }
        }
        match must_pass(test) {
            Ok(()) => needed += missed,
            Err(fault) => report(fault),
        }
    }
    for program in TOO_NEW.iter().filter(is_chosen) {
        if SwitchedOff::is_loaded(program) {
            report(format!("{program} is loaded on this kernel, so it needs a test"));
        } else {
            absent.push(program);
        }
    }
    println!("{needed} needed, {faults} failed, and not tried for want of the hook: {absent:?}");
    if faults == 0 && needed > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// A suite's first test starts its node, whose self-test needs every program. On a busy machine the
/// verifier can outlast that test's patience, but the node goes on loading.
fn start_node(test: &Test) {
    let result = must_pass(test).or_else(|_| must_pass(test)).or_else(|_| must_pass(test));
    result.unwrap_or_else(|fault| panic!("{fault}"));
}

fn must_fail(test: &Test, program: &str) -> Result<(), String> {
    match runner::attempt(test, Phase::First) {
        Ok(()) => Err(format!("{} passes without {program}", test.name)),
        Err(Failure { is_overdue: true, .. }) => {
            Err(format!("{} hangs without {program}, which shows nothing", test.name))
        }
        Err(Failure { output, .. }) => {
            let mut panic = output.lines().skip_while(|line| !line.contains("panicked at"));
            let cause: String = panic.nth(1).unwrap_or_default().chars().take(120).collect();
            println!("without {program}, {} fails: {cause}", test.name);
            Ok(())
        }
    }
}

fn must_pass(test: &Test) -> Result<(), String> {
    runner::attempt(test, Phase::First).map_err(|Failure { output, .. }| {
        format!("{} fails with every program:\n{output}", test.name)
    })
}
