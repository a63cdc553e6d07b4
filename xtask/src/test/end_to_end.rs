//! The suites of `pass-tests`. That binary lists its tests with the boot that each needs, and
//! runs those it is given. A test that never reports success has failed.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Args, Tally};
use crate::host::{self, Run};
use crate::sandbox;
use crate::setup::Kernel;
use crate::vm::{Outcome, Vm};

const BOOT_ALLOWANCE: Duration = Duration::from_secs(90);

pub fn run(args: &Args, tally: &mut Tally) -> Result<()> {
    let tests = args.agent.companion("pass-tests")?;
    let listing = Command::new(&tests).arg("list").read()?;
    let mut plan = listing.lines().map(Test::parse).collect::<Result<Vec<_>>>()?;
    if let Some(suite) = &args.suite {
        let suites: BTreeSet<_> = plan.iter().map(Test::suite).collect();
        ensure!(suites.contains(suite.as_str()), "no suite {suite}: try unit or one of {suites:?}");
        plan.retain(|test| test.suite() == suite);
    } else if !args.all {
        plan.retain(|test| !test.on_demand);
    }
    plan.retain(|test| test.name.contains(args.filter.as_deref().unwrap_or_default()));
    if plan.is_empty() {
        return Ok(());
    }

    let agent = args.agent.binary()?;
    let anywhere: Vec<_> = plan.iter().filter(|test| test.kernels == "any").collect();
    let is_on_host =
        args.kernel.is_none() && !anywhere.is_empty() && sandbox::works(&agent.clone().into());
    if is_on_host {
        println!("\nThis machine's kernel, with --network-only");
        let command = command(&tests, "run", &agent, &anywhere);
        judge("this machine", &anywhere, tally, |on_line| sandbox::run(&command, on_line));
    }

    // Tests that need only one kernel are dealt out in turn, by their place in the plan.
    let runs_on = |kernel: Kernel, index: usize, test: &Test| match test.kernels {
        "any" if is_on_host => false,
        "any" | "one" if args.kernel.is_none() => Kernel::ALL[index % Kernel::ALL.len()] == kernel,
        _ => true,
    };
    let run_on = |kernel| {
        let (guest, mut tally) =
            (Guest { kernel, tests: tests.clone(), agent: agent.clone() }, Tally::default());
        let own = plan.iter().enumerate().filter(|(index, test)| runs_on(kernel, *index, test));
        let needing = |boot| {
            own.clone().map(|(_, test)| test).filter(|test| test.boot == boot).collect::<Vec<_>>()
        };
        guest.run_together(&needing("standard"), true, &mut tally);
        guest.run_together(&needing("no-bpf-lsm"), false, &mut tally);
        for test in needing("power-cut") {
            guest.run_across_power_cut(test, &mut tally)?;
        }
        anyhow::Ok(tally)
    };
    // An emulated guest takes one of the host's CPUs, so the kernels run side by side.
    let kernels = args.kernel.map_or(Kernel::ALL.to_vec(), |kernel| vec![kernel]);
    std::thread::scope(|scope| {
        let guests: Vec<_> =
            kernels.into_iter().map(|kernel| scope.spawn(move || run_on(kernel))).collect();
        for guest in guests {
            let Tally { passed, failed } =
                guest.join().expect("the guest's thread does not panic")?;
            tally.passed += passed;
            tally.failed.extend(failed);
        }
        Ok(())
    })
}

struct Test<'a> {
    name: &'a str,
    boot: &'a str,
    /// `each`, `one`, or `any`, which includes this machine's.
    kernels: &'a str,
    on_demand: bool,
    deadline: Duration,
}

impl<'a> Test<'a> {
    fn parse(line: &'a str) -> Result<Self> {
        let fields: Vec<_> = line.split(' ').collect();
        let [name, boot, kernels, when, seconds] =
            fields.try_into().ok().context("bad line in the test list")?;
        ensure!(["standard", "no-bpf-lsm", "power-cut"].contains(&boot), "unknown boot {boot}");
        let deadline = Duration::from_secs(seconds.parse()?);
        Ok(Self { name, boot, kernels, on_demand: when == "on-demand", deadline })
    }

    fn suite(&self) -> &'a str {
        self.name.split("::").next().unwrap_or_default()
    }
}

struct Guest {
    kernel: Kernel,
    tests: PathBuf,
    agent: PathBuf,
}

impl Guest {
    fn run_together(&self, tests: &[&Test], bpf_lsm: bool, tally: &mut Tally) {
        if tests.is_empty() {
            return;
        }
        println!("\nLinux {}{}", self.kernel, if bpf_lsm { "" } else { ", without BPF LSM" });
        self.judge(&Vm { bpf_lsm, ..self.vm("run", tests) }, tests, tally);
    }

    fn run_across_power_cut(&self, test: &Test, tally: &mut Tally) -> Result<()> {
        println!("\nLinux {}, with a power cut", self.kernel);
        let image = tempfile::NamedTempFile::new()?;
        image.as_file().set_len(512 << 20)?;
        host::tool("mkfs.ext4").arg("-qF").arg(image.path()).run()?;
        let boot = |verb| Vm { disk: Some(image.path().into()), ..self.vm(verb, &[test]) };
        match boot("run").run(|_| {}) {
            Ok(Outcome::PoweredOff) => self.judge(&boot("resume"), &[test], tally),
            Ok(Outcome::Exited(_)) => tally.failed.push(self.label(test.name)),
            Err(error) => tally.failed.push(format!("{}: {error:#}", self.label(test.name))),
        }
        Ok(())
    }

    fn vm(&self, verb: &str, tests: &[&Test]) -> Vm {
        let command = command(&self.tests, verb, &self.agent, tests);
        let deadline = BOOT_ALLOWANCE + tests.iter().map(|test| test.deadline).sum();
        Vm {
            deadline: Some(deadline),
            serial_cpus: true,
            prefix: format!("[{}] ", self.kernel),
            ..Vm::new(self.kernel, command)
        }
    }

    fn judge(&self, vm: &Vm, tests: &[&Test], tally: &mut Tally) {
        judge(&format!("Linux {}", self.kernel), tests, tally, |on_line| vm.run(on_line).map(drop));
    }

    fn label(&self, what: &str) -> String {
        format!("{what} (Linux {})", self.kernel)
    }
}

fn command(binary: &Path, verb: &str, agent: &Path, tests: &[&Test]) -> Vec<OsString> {
    let start = [binary.into(), verb.into(), agent.into()];
    start.into_iter().chain(tests.iter().map(|test| test.name.into())).collect()
}

fn judge(
    place: &str,
    tests: &[&Test],
    tally: &mut Tally,
    run: impl FnOnce(&mut (dyn FnMut(&str) + Send)) -> Result<()>,
) {
    let mut passed = BTreeSet::new();
    let outcome = run(&mut |line| {
        let name = line.strip_prefix("test ").and_then(|line| line.split_once(" ... ok"));
        passed.extend(name.map(|(name, _)| name.to_owned()));
    });
    tally.failed.extend(outcome.err().map(|error| format!("{error:#} ({place})")));
    for test in tests {
        if passed.contains(test.name) {
            tally.passed += 1;
        } else {
            tally.failed.push(format!("{} ({place})", test.name));
        }
    }
}
