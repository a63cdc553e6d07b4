//! `cargo xtask fuzz`. The targets themselves are in `fuzz/`.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, ExitCode};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::host::{self, Run, cargo};

/// Coverage for libFuzzer. The parsers are safe Rust, so no sanitizer goes with it.
const RUSTFLAGS: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=3 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";
const OPTIONS: [&str; 4] =
    ["-timeout=10", "-rss_limit_mb=1024", "-dict=fuzz/tokens.dict", "-print_final_stats=1"];

#[derive(clap::Args)]
pub struct Args {
    /// Only this target
    target: Option<String>,
    /// CPU time, over all targets
    #[arg(long, default_value_t = 10.0)]
    minutes: f64,
}

#[derive(Default)]
struct Tally {
    cpu_seconds: f64,
    executions: u64,
    findings: u32,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let directory = host::target_dir().join("fuzz");
    // With a target named, build scripts and macros are spared the flags.
    let triple = Command::new("rustc").args(["--print", "host-tuple"]).read()?;
    cargo("build --release --manifest-path fuzz/Cargo.toml")
        .args(["--target", &triple, "--target-dir"])
        .arg(&directory)
        .env("RUSTFLAGS", RUSTFLAGS)
        .run()?;
    let binary = directory.join(triple).join("release/pass-fuzz");

    let listing = Command::new(&binary).env_remove("PASS_FUZZ_TARGET").read()?;
    let targets: Vec<(&str, f64)> = (listing.lines().filter_map(|line| line.split_once(' ')))
        .filter(|(name, _)| args.target.as_deref().is_none_or(|wanted| wanted == *name))
        .filter_map(|(name, share)| Some((name, share.parse().ok()?)))
        .collect();
    ensure!(!targets.is_empty(), "there is no such target; these are, with shares:\n{listing}");
    let shares: f64 = targets.iter().map(|(_, share)| share).sum();

    let mut total = Tally::default();
    println!("{:<10} {:>12} {:>12} {:>9}", "target", "CPU minutes", "executions", "findings");
    for (name, share) in targets {
        let place = directory.join("runs").join(name);
        let tally = fuzz(&binary, name, &place, 60.0 * args.minutes * share / shares)?;
        tally.print(name);
        total.cpu_seconds += tally.cpu_seconds;
        total.executions += tally.executions;
        total.findings += tally.findings;
    }
    total.print("all");
    Ok(if total.findings == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// libFuzzer's own limit goes by the wall clock, which says little on a busy machine.
fn fuzz(binary: &Path, name: &str, place: &Path, wanted_seconds: f64) -> Result<Tally> {
    let (corpus, log) = (place.join("corpus"), place.join("log"));
    fs::create_dir_all(&corpus)?;
    let scratch = tempfile::tempdir()?;
    let stop = scratch.path().join("stop");
    let mut fuzzer = Command::new(binary)
        .current_dir(host::workspace())
        .env("PASS_FUZZ_TARGET", name)
        .env("PASS_FUZZ_SEEDS", &corpus)
        .args(OPTIONS)
        .arg(format!("-stop_file={}", stop.display()))
        .arg(format!("-artifact_prefix={}/", place.display()))
        .arg(&corpus)
        .stderr(File::create(&log)?)
        .spawn()?;
    let (status, cpu_seconds) = loop {
        thread::sleep(Duration::from_millis(250));
        let used = cpu_seconds(fuzzer.id())?;
        match fuzzer.try_wait()? {
            Some(status) => break (status, used),
            // An empty file does not stop it.
            None if used >= wanted_seconds => fs::write(&stop, "stop")?,
            None => {}
        }
    };
    if !status.success() {
        eprintln!("{name} failed ({status}); see {}", log.display());
    }
    let count =
        |line: &str| line.strip_prefix("stat::number_of_executed_units:")?.trim().parse().ok();
    let executions = String::from_utf8_lossy(&fs::read(&log)?).lines().find_map(count).unwrap_or(0);
    Ok(Tally { cpu_seconds, executions, findings: (!status.success()).into() })
}

/// `utime` and `stime` of proc_pid_stat(5), which count hundredths.
fn cpu_seconds(pid: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = stat.rsplit_once(") ").context("a process's stat has no name")?.1.split(' ');
    Ok(fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? / 100.0)
}

impl Tally {
    fn print(&self, name: &str) {
        let Self { cpu_seconds, executions, findings } = self;
        println!("{name:<10} {:>12.2} {executions:>12} {findings:>9}", cpu_seconds / 60.0);
    }
}
