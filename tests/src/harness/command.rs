use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};

use nix::sys::memfd::{MFdFlags, memfd_create};
use serde_json::Value;

/// What a finished command said.
#[derive(Debug)]
pub struct Reply {
    pub command: String,
    /// The exit status, or minus the signal that killed it.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a [`Command`] to its end.
pub trait Run {
    fn reply(&mut self) -> Reply;
}

impl Run for Command {
    fn reply(&mut self) -> Reply {
        // A background process left behind would hold pipes open, and a file would need a pass.
        let [stdout, stderr] = [c"stdout", c"stderr"]
            .map(|name| File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC).unwrap()));
        self.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let status = self.status().unwrap_or_else(|error| panic!("cannot start {self:?}: {error}"));
        let read = |file: File| {
            String::from_utf8_lossy(
                &fs::read(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap(),
            )
            .into_owned()
        };
        let command = format!("{self:?}");
        Reply { command, code: code_of(status), stdout: read(stdout), stderr: read(stderr) }
    }
}

/// Runs a shell script that must succeed, outside every session, and returns its output.
#[track_caller]
pub fn sh(script: &str) -> String {
    Command::new("sh").args(["-ec", script]).reply().ok().stdout
}

impl Reply {
    /// Asserts success.
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    /// Asserts any failure.
    #[track_caller]
    pub fn fails(self) -> Self {
        assert_ne!(self.code, 0, "expected a failure: {self:#?}");
        self
    }

    /// Asserts the exit status.
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "wrong exit status: {self:#?}");
        self
    }

    /// Asserts that stderr holds `text`.
    #[track_caller]
    pub fn warns(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "expected {text:?} on stderr: {self:#?}");
        self
    }

    /// Asserts the block lane, for this `reason`.
    #[track_caller]
    pub fn blocked(self, reason: &str) -> Self {
        let verdict = self.json();
        assert!(
            verdict["lane"] == "block" && verdict["reason"] == reason,
            "not {reason}: {self:#?}"
        );
        self.exits(3)
    }

    /// Standard output as one JSON value.
    #[track_caller]
    pub fn json(&self) -> Value {
        self.parse(&self.stdout)
    }

    /// Standard output as one JSON value a line.
    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| self.parse(line)).collect()
    }

    #[track_caller]
    fn parse(&self, text: &str) -> Value {
        serde_json::from_str(text).unwrap_or_else(|error| panic!("bad JSON ({error}): {self:#?}"))
    }
}

pub(crate) fn code_of(status: ExitStatus) -> i32 {
    status.code().unwrap_or_else(|| -status.signal().expect("it either exited or was killed"))
}
