//! The suites of `pass-tests`. That binary lists its tests with the boot that each needs, and
//! runs those it is given. A test that never reports success has failed.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::{Args, Environment, Tally, needs};
use crate::arch::Arch;
use crate::host::{self, Run};
use crate::sandbox;
use crate::setup::Kernel;
use crate::vm::{Outcome, Vm};

const BOOT_ALLOWANCE: Duration = Duration::from_secs(90);
const BOOTS: [&str; 5] = ["standard", "no-bpf-lsm", "systemd", "power-cut", "arm64"];

pub fn run(args: &Args, tally: &mut Tally) -> Result<()> {
    let tests = args.agent.companion("pass-tests")?;
    let listing = Command::new(&tests).arg("list").envs(args.environment.clone()).read()?;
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
    let mut environment = args.environment.clone();
    for need in plan.iter().flat_map(|test| &test.needs).collect::<BTreeSet<_>>() {
        environment.extend(needs::provide(need, &args.agent)?);
    }
    let anywhere: Vec<_> = plan.iter().filter(|test| test.kernels == "any").collect();
    let is_on_host =
        args.kernel.is_none() && !anywhere.is_empty() && sandbox::works(&agent.clone().into());
    if is_on_host {
        println!("\nThis machine's kernel, without BPF LSM");
        let variables = environment
            .iter()
            .map(|(name, value)| [name.as_ref(), "=".as_ref(), &**value].into_iter().collect());
        let command: Vec<_> = ["env".into()]
            .into_iter()
            .chain(variables)
            .chain(command(&tests, "run", &agent, &anywhere))
            .collect();
        judge("this machine", &anywhere, tally, |on_line| {
            sandbox::run(&command, "[host] ", on_line).map(drop)
        });
    }

    // Tests that get only one kernel are dealt out in turn, by their place in the plan.
    let has_time_for_each = args.all || args.suite.is_some();
    let runs_on = |kernel: Kernel, index: usize, test: &Test| match test.kernels {
        // LSM programs need Linux 6.4 there.
        _ if test.boot == "arm64" => kernel == Kernel::Newest,
        "any" if is_on_host => false,
        "each" if has_time_for_each => true,
        _ => args.kernel.is_some() || Kernel::ALL[index % Kernel::ALL.len()] == kernel,
    };
    let run_on = |kernel| {
        let guest = Guest { kernel, tests: &tests, agent: &agent, environment: &environment };
        let mut tally = Tally::default();
        let own = plan.iter().enumerate().filter(|(index, test)| runs_on(kernel, *index, test));
        let needing = |boot| {
            own.clone().map(|(_, test)| test).filter(|test| test.boot == boot).collect::<Vec<_>>()
        };
        guest.run_together(&needing("standard"), "", |vm| vm, &mut tally);
        let without_lsm = |vm| Vm { bpf_lsm: false, ..vm };
        guest.run_together(&needing("no-bpf-lsm"), ", without BPF LSM", without_lsm, &mut tally);
        let with_systemd = |vm| Vm { systemd: true, ..vm };
        guest.run_together(&needing("systemd"), ", under systemd", with_systemd, &mut tally);
        for test in needing("power-cut") {
            guest.run_across_power_cuts(test, &mut tally)?;
        }
        for test in needing("arm64") {
            guest.run_script_on_arm64(test, &mut tally);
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
    /// For each boot.
    deadline: Duration,
    power_cuts: u32,
    needs: Vec<&'a str>,
}

impl<'a> Test<'a> {
    fn parse(line: &'a str) -> Result<Self> {
        let fields: Vec<_> = line.split(' ').collect();
        let [name, boot, kernels, when, seconds, power_cuts, ref needs @ ..] = fields[..] else {
            bail!("bad line in the test list: {line}");
        };
        ensure!(BOOTS.contains(&boot), "unknown boot {boot}");
        Ok(Self {
            name,
            boot,
            kernels,
            on_demand: when == "on-demand",
            deadline: Duration::from_secs(seconds.parse()?),
            power_cuts: power_cuts.parse()?,
            needs: needs.to_vec(),
        })
    }

    fn suite(&self) -> &'a str {
        self.name.split("::").next().unwrap_or_default()
    }
}

struct Guest<'a> {
    kernel: Kernel,
    tests: &'a Path,
    agent: &'a Path,
    environment: &'a Environment,
}

impl Guest<'_> {
    fn run_together(&self, tests: &[&Test], how: &str, adapt: fn(Vm) -> Vm, tally: &mut Tally) {
        if tests.is_empty() {
            return;
        }
        println!("\nLinux {}{how}", self.kernel);
        self.judge(&adapt(self.vm("run", tests)), tests, tally);
    }

    fn run_across_power_cuts(&self, test: &Test, tally: &mut Tally) -> Result<()> {
        println!("\nLinux {}, with power cuts", self.kernel);
        let (image, notebook) = (tempfile::NamedTempFile::new()?, tempfile::NamedTempFile::new()?);
        image.as_file().set_len(512 << 20)?;
        notebook.as_file().set_len(1 << 20)?;
        host::tool("mkfs.ext4").arg("-qF").arg(image.path()).run()?;
        let boot = |cuts| Vm {
            disk: Some(image.path().into()),
            notebook: Some(notebook.path().into()),
            ..self.vm(if cuts == 0 { "run" } else { "resume" }, &[test])
        };
        for cuts in 0..test.power_cuts {
            let failure = match boot(cuts).run(|_| {}) {
                Ok(Outcome::PoweredOff) => continue,
                Ok(Outcome::Exited(_)) => self.label(test.name),
                Err(error) => format!("{}: {error:#}", self.label(test.name)),
            };
            tally.failed.push(failure);
            return Ok(());
        }
        self.judge(&boot(test.power_cuts), &[test], tally);
        Ok(())
    }

    /// The script's place below `tests/src/suites` is the test's name.
    fn run_script_on_arm64(&self, test: &Test, tally: &mut Tally) {
        println!("\nLinux {}, on arm64", self.kernel);
        let script = format!("tests/src/suites/{}.sh", test.name.replace("::", "/"));
        let report = format!(r#"sh "$0" && echo 'test {} ... ok'"#, test.name);
        let command =
            vec!["sh".into(), "-c".into(), report.into(), host::workspace().join(script).into()];
        self.judge(&Vm { arch: Arch::Arm64, command, ..self.vm("run", &[test]) }, &[test], tally);
    }

    fn vm(&self, verb: &str, tests: &[&Test]) -> Vm {
        let command = command(self.tests, verb, self.agent, tests);
        let deadline = BOOT_ALLOWANCE + tests.iter().map(|test| test.deadline).sum();
        Vm {
            deadline: Some(deadline),
            environment: self.environment.clone(),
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
