use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};

use crate::{Probe, guest};

const TOP: &str = "/sys/fs/cgroup/pass-tests";

/// A cgroup v2 directory.
pub struct Cgroup {
    pub path: String,
}

impl Cgroup {
    /// A new cgroup below the test's own, so that its processes end with the test.
    pub fn create() -> Self {
        Self::for_process(process::id()).child()
    }

    /// A new cgroup below this one.
    pub fn child(&self) -> Self {
        Self::at(format!("{}/{}", self.path, guest::unique("group")))
    }

    /// A command that will be in this cgroup from its first instruction.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        self.place(&mut command);
        command
    }

    /// A probe client in this cgroup.
    pub fn probe(&self) -> Probe {
        Probe::spawn(self.command(guest::TESTS).arg("probe"))
    }

    /// Kills every process in this cgroup and below.
    pub fn kill(&self) {
        fs::write(format!("{}/cgroup.kill", self.path), "1").unwrap();
    }

    pub(crate) fn for_process(pid: u32) -> Self {
        Self::at(format!("{TOP}/{pid}"))
    }

    /// Where processes that outlive a test go.
    pub(crate) fn lasting() -> Self {
        Self::at(format!("{TOP}/lasting"))
    }

    pub(crate) fn enter(&self) {
        fs::write(format!("{}/cgroup.procs", self.path), "0").unwrap();
    }

    /// Makes a command start in this cgroup.
    pub fn place(&self, command: &mut Command) {
        let procs = File::create(format!("{}/cgroup.procs", self.path)).unwrap();
        // SAFETY: the hook makes one write system call, which is safe between fork and exec.
        unsafe { command.pre_exec(move || (&procs).write_all(b"0")) };
    }

    fn at(path: String) -> Self {
        fs::create_dir_all(&path).unwrap();
        Self { path }
    }
}
