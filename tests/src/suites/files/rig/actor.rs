//! The test's end of the probe.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::thread::{self, JoinHandle};

use pass_tests::probe::Outcome;
use pass_tests::{Cgroup, Errno, Session, guest, wait_until};

use super::Dir;

/// A running probe. A request is a verb of [`super::probe`] and its arguments, split at spaces.
pub struct Actor {
    pub pid: u64,
    child: Child,
    answers: BufReader<ChildStdout>,
    stderr: Option<JoinHandle<String>>,
}

impl Actor {
    /// Outside every session.
    pub fn outside() -> Self {
        Self::spawn(&mut Command::new(guest::TESTS), Stdio::piped())
    }

    pub fn inside(session: &Session) -> Self {
        Self::spawn(&mut session.cgroup.command(guest::TESTS), Stdio::piped())
    }

    /// As the command of `run`, which is given with its flags.
    pub fn under(run: &mut Command) -> Self {
        Self::spawn(run.args(["--", guest::TESTS]), Stdio::piped())
    }

    /// Starts a command that ends in this binary. Its streams are pipes, which need no pass.
    pub fn spawn(command: &mut Command, stderr: Stdio) -> Self {
        command.arg("files").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(stderr);
        let mut child = command.spawn().unwrap();
        let answers = BufReader::new(child.stdout.take().expect("it is piped"));
        let stderr = child.stderr.take().map(|mut pipe| {
            thread::spawn(move || {
                let (mut text, mut chunk) = (Vec::new(), [0; 4096]);
                while let Ok(length @ 1..) = pipe.read(&mut chunk) {
                    eprint!("{}", String::from_utf8_lossy(&chunk[..length]));
                    text.extend(&chunk[..length]);
                }
                String::from_utf8(text).expect("stderr is not text")
            })
        });
        let mut actor = Self { pid: 0, child, answers, stderr };
        actor.pid = actor.does("pid");
        actor
    }

    /// Moves the probe, with all that it holds.
    pub fn move_to(&self, cgroup: &Cgroup) {
        fs::write(format!("{}/cgroup.procs", cgroup.path), self.pid.to_string()).unwrap();
    }

    /// A file in its directory of /proc.
    pub fn proc_file(&self, name: &str) -> String {
        fs::read_to_string(format!("/proc/{}/{name}", self.pid)).unwrap()
    }

    /// Moves to a working directory.
    pub fn at(mut self, dir: &Dir) -> Self {
        self.does(format!("cd {dir}"));
        self
    }

    #[track_caller]
    pub fn tries(&mut self, request: impl AsRef<str>) -> Outcome {
        let request = request.as_ref();
        self.ask(request).unwrap_or_else(|| panic!("the probe died at `{request}`"))
    }

    /// Asserts success.
    #[track_caller]
    pub fn does(&mut self, request: impl AsRef<str>) -> u64 {
        let outcome = self.tries(&request);
        assert!(outcome.is_ok(), "`{}`: {outcome:?}", request.as_ref());
        outcome.unwrap_or_default()
    }

    /// Asserts that a program runs and exits with 0.
    #[track_caller]
    pub fn runs(&mut self, command: impl AsRef<str>) {
        let command = command.as_ref();
        assert_eq!(self.tries(format!("run {command}")), Ok(0), "`{command}`");
    }

    /// Asserts that a program does not start, or does not succeed.
    #[track_caller]
    pub fn fails_to_run(&mut self, command: impl AsRef<str>) {
        let command = command.as_ref();
        assert_ne!(self.tries(format!("run {command}")), Ok(0), "`{command}`");
    }

    /// Asserts the denial of a file operation or an exec.
    #[track_caller]
    pub fn is_denied(&mut self, request: impl AsRef<str>) {
        assert_eq!(self.tries(&request), Err(Errno(libc::EACCES)), "`{}`", request.as_ref());
    }

    /// Asserts a refusal by either name, since the kernel turns one into the other in places.
    #[track_caller]
    pub fn is_refused(&mut self, request: impl AsRef<str>) {
        let outcome = self.tries(&request);
        let refused = matches!(outcome, Err(Errno(libc::EPERM | libc::EACCES)));
        assert!(refused, "`{}`: {outcome:?}", request.as_ref());
    }

    /// A fatal signal that was already sent acts before the probe can answer.
    pub fn is_alive(&mut self) -> bool {
        self.ask("pid").is_some()
    }

    /// Waits for the probe's death and returns the signal that caused it.
    pub fn fatal_signal(&mut self) -> Option<i32> {
        wait_until("the probe dies", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().signal()
    }

    /// Lets the probe exit, and returns what the spawned command wrote to stderr.
    pub fn exit(mut self) -> String {
        assert!(self.child.wait().unwrap().success());
        self.stderr.take().expect("it is piped").join().unwrap()
    }

    /// `None` if the probe dies first.
    pub fn ask(&mut self, request: &str) -> Option<Outcome> {
        self.child.stdin.as_mut()?.write_all(format!("{request}\n").as_bytes()).ok()?;
        let mut line = String::new();
        self.answers.read_line(&mut line).ok()?;
        serde_json::from_str(&line).ok()
    }
}

impl Drop for Actor {
    fn drop(&mut self) {
        // Waiting closes its input, which ends the probe, and lets `run` close its session.
        let _ = self.child.wait();
    }
}
