//! A process that times jobs from inside whatever confines it. It lives through many rounds, so
//! its start is never timed. Jobs and answers are lines of JSON on its standard streams.

use std::{
    io::{self, BufRead as _, BufReader, Write as _},
    process::{Child, ChildStdout, Command, Stdio},
};

use anyhow::{Context as _, Result, anyhow};
use serde::{Deserialize, Serialize};

use crate::{
    files,
    native::{client, flood, gateway},
    rounds::Samples,
};

#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Answers at once, to show that the worker has started.
    Nothing,
    Net(client::Job),
    Https(gateway::client::Job),
    Flood(flood::Job),
    Files(files::Job),
}

pub struct Worker {
    pub name: &'static str,
    /// How many connections its finished jobs have made.
    pub connections: usize,
    child: Child,
    answers: BufReader<ChildStdout>,
}

impl Worker {
    /// `command` must end in the path of this program.
    pub fn start(name: &'static str, command: &mut Command) -> Result<Self> {
        let mut complaints = tempfile::tempfile()?;
        command.arg("worker").stdin(Stdio::piped()).stdout(Stdio::piped());
        let child = command.stderr(complaints.try_clone()?).spawn();
        let mut child = child.with_context(|| format!("cannot start {command:?}"))?;
        let answers = BufReader::new(child.stdout.take().expect("it is piped"));
        let mut worker = Self { name, connections: 0, child, answers };
        if worker.run(&Job::Nothing).is_ok() {
            return Ok(worker);
        }
        drop(worker);
        io::Seek::rewind(&mut complaints)?;
        Err(anyhow!("{name} did not start: {}", io::read_to_string(complaints)?.trim()))
    }

    pub fn run(&mut self, job: &Job) -> Result<Samples> {
        let jobs = self.child.stdin.as_mut().expect("it is piped");
        jobs.write_all(format!("{}\n", serde_json::to_string(job)?).as_bytes())?;
        let mut line = String::new();
        self.answers.read_line(&mut line)?;
        let answer: Result<Samples, String> = serde_json::from_str(&line)
            .with_context(|| format!("the worker under {} is gone", self.name))?;
        let samples = answer.map_err(|error| anyhow!("under {}: {error}", self.name))?;
        if matches!(job, Job::Net(job) if job.connects()) {
            self.connections += samples.len();
        }
        Ok(samples)
    }
}

impl Drop for Worker {
    /// Waiting closes the worker's input first, which ends it.
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}

/// The worker's side.
pub fn serve() -> Result<()> {
    for line in io::stdin().lines() {
        let answer = match serde_json::from_str(&line?)? {
            Job::Nothing => Ok(Samples::new()),
            Job::Net(job) => job.run(),
            Job::Https(job) => job.run(),
            Job::Flood(job) => job.run(),
            Job::Files(job) => job.run(),
        };
        let answer = serde_json::to_string(&answer.map_err(|error| format!("{error:#}")))?;
        writeln!(io::stdout(), "{answer}")?;
    }
    Ok(())
}
