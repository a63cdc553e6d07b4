//! The machine that is measured, and its programs.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    sys::signal::{self, SigHandler, Signal},
    unistd::Pid,
};

/// Keeps the calling thread on one core until it is dropped.
pub struct Core {
    allowed: CpuSet,
}

impl Core {
    pub fn first() -> nix::Result<Self> {
        Self::take(0..CpuSet::count())
    }

    pub fn last() -> nix::Result<Self> {
        Self::take((0..CpuSet::count()).rev())
    }

    fn take(mut cores: impl Iterator<Item = usize>) -> nix::Result<Self> {
        let (allowed, mut one) = (sched_getaffinity(THIS_THREAD)?, CpuSet::new());
        one.set(cores.find(|core| allowed.is_set(*core) == Ok(true)).unwrap_or(0))?;
        sched_setaffinity(THIS_THREAD, &one).map(|()| Self { allowed })
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        let _ = sched_setaffinity(THIS_THREAD, &self.allowed);
    }
}

const THIS_THREAD: Pid = Pid::from_raw(0);

static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Prints what the figures depend on. `disk` is where the log goes.
pub fn describe(disk: &Path) -> Result<()> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let model = cpus.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let load = fs::read_to_string("/proc/loadavg")?;
    println!(
        "{} x {}; Linux {}; log on {}; load {} at the start",
        thread::available_parallelism()?,
        model.map_or(std::env::consts::ARCH, |(_, name)| name),
        fs::read_to_string("/proc/sys/kernel/osrelease")?.trim(),
        output(Command::new("findmnt").args(["-no", "FSTYPE", "--target"]).arg(disk))?.trim(),
        load.split(' ').next().unwrap_or_default(),
    );
    Ok(())
}

/// Runs a command to its end, and gives what it printed.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot start {command:?}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed ({}): {}", output.status, said.trim());
    Ok(String::from_utf8(output.stdout)?)
}

pub fn wait_until(what: &str, mut is_so: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !is_so()? {
        check_interrupt()?;
        ensure!(Instant::now() < deadline, "waited a minute for {what}");
        thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}

/// Turns Ctrl-C into an error at the next round, so that everything is unloaded on the way out.
pub fn catch_interrupts() -> Result<()> {
    extern "C" fn note(_: i32) {
        INTERRUPTED.store(true, Relaxed);
    }
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { signal::signal(signal, SigHandler::Handler(note)) }?;
    }
    Ok(())
}

pub fn check_interrupt() -> Result<()> {
    ensure!(!INTERRUPTED.load(Relaxed), "interrupted");
    Ok(())
}
