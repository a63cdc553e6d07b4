//! A daemon with a root of its own, which is unloaded however the benchmark ends.

use std::{
    fmt,
    fs::{self, File},
    os::unix::net::UnixStream,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use serde_json::Value;

use crate::host;

pub struct Node {
    pub root: PathBuf,
    pub agent: PathBuf,
    daemon: Child,
}

/// In MB.
pub struct Memory {
    /// The most that the daemon has had resident.
    peak: f64,
    /// How much of that is kernel maps which it has mapped. A ring counts twice.
    mapped: f64,
}

impl Memory {
    pub fn own(&self) -> f64 {
        self.peak - self.mapped
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "peak RSS {:.1} MB, of which {:.1} MB are kernel maps", self.peak, self.mapped)
    }
}

impl Node {
    pub fn start(agent: &Path, root: &Path, flags: &[&str]) -> Result<Self> {
        let log = root.with_extension("log");
        let mut command = Command::new(agent);
        command.arg("--root").arg(root).arg("daemon").args(flags);
        let daemon = command.stdin(Stdio::null()).stderr(File::create(&log)?).spawn();
        let daemon = daemon.with_context(|| format!("cannot start {}", agent.display()))?;
        let mut node = Self { root: root.into(), agent: agent.into(), daemon };
        host::wait_until("the daemon", || {
            let is_running = node.daemon.try_wait()?.is_none();
            ensure!(is_running, "the daemon did not start: {}", fs::read_to_string(&log)?.trim());
            Ok(node.admin_socket().is_ok() && host::output(&mut node.command("status")).is_ok())
        })?;
        Ok(node)
    }

    /// `pass-agent` for this node, with the words of `args`.
    pub fn command(&self, args: &str) -> Command {
        let mut command = Command::new(&self.agent);
        command.arg("--root").arg(&self.root).args(args.split_whitespace());
        command
    }

    pub fn admin_socket(&self) -> Result<UnixStream> {
        Ok(UnixStream::connect(self.root.join("run/admin.sock"))?)
    }

    /// The operation of each commit that the log holds for a session.
    pub fn commits(&self, session: &str) -> Result<Vec<String>> {
        let list = host::output(self.command("receipts list --json --session").arg(session))?;
        let mut operations = Vec::new();
        for line in list.lines() {
            let receipt: Value = serde_json::from_str(line)?;
            if receipt["commit_result"] == "committed" {
                operations.extend(receipt["operation"].as_str().map(String::from));
            }
        }
        Ok(operations)
    }

    pub fn memory(&self) -> Result<Memory> {
        let read = |name| fs::read_to_string(format!("/proc/{}/{name}", self.daemon.id()));
        let megabytes = |text: &str, key: &str| {
            let kib: f64 = text.split_once(key)?.1.split_whitespace().next()?.parse().ok()?;
            Some(kib * 1024.0 / 1e6)
        };
        let mapped =
            read("smaps")?.split("bpf-map").skip(1).filter_map(|map| megabytes(map, "Rss:")).sum();
        Ok(Memory {
            peak: megabytes(&read("status")?, "VmHWM:").context("the daemon is gone")?,
            mapped,
        })
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        let daemon = nix::unistd::Pid::from_raw(self.daemon.id() as i32);
        Ok(nix::time::clock_getcpuclockid(daemon)?.now()?.into())
    }

    /// Lowers the peak to what is resident now.
    pub fn forget_peak_memory(&self) -> Result<()> {
        Ok(fs::write(format!("/proc/{}/clear_refs", self.daemon.id()), "5")?)
    }

    /// For when the next measurement depends on nothing being loaded.
    pub fn unload(&self) -> Result<()> {
        host::output(&mut self.command("unload")).map(drop)
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if let Err(error) = self.unload() {
            eprintln!("pass-bench: {error:#}");
        }
        let _ = self.daemon.kill();
        let _ = self.daemon.wait();
    }
}
