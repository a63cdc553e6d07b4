//! The cost of the file hooks. They are global LSM programs, so they run only in a guest, and the
//! baseline needs them unloaded: rounds with and without them take turns within one boot.

mod work;

use std::{
    collections::BTreeMap,
    env, fs,
    path::Path,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};

use crate::{
    host,
    node::Node,
    rounds::Samples,
    table::{Bound::AtMost, Table},
    worker::{self, Worker},
};
pub use work::Job;
use work::{BATCH, DISK, TREE};

const UNLOADED: &str = "nothing loaded";
const INSIDE: &str = "in a session";
const OUTSIDE: &str = "outside every session";

/// With the target for a process in a session.
const MEASURES: [(Job, &str, f64); 4] = [
    (Job::OpenForWriting, "open for writing and close, receipt included", 1.25),
    (Job::OpenForReading, "open for reading and close", 1.10),
    (Job::Build, "make with gcc", 1.05),
    (Job::Checkout, "git checkout", 1.05),
];
const OUTSIDE_TARGET: f64 = 1.03;
const MAX_ROUNDS: usize = 20;
/// No round starts that would end later than this.
const BUDGET: Duration = Duration::from_secs(180);

#[derive(Default)]
struct Results(BTreeMap<(Job, &'static str), Samples>);

pub fn run(agent: &Path) -> Result<()> {
    let is_guest = fs::read_to_string("/proc/cmdline")?.contains("pass_agent.guest");
    ensure!(is_guest, "this loads LSM programs, so it runs only under `cargo xtask bench files`");
    let start = Instant::now();
    host::describe(Path::new(DISK))?;
    work::prepare()?;

    let (mut results, mut longest) = (Results::default(), Duration::ZERO);
    for round in 0..MAX_ROUNDS {
        if round > 0 && start.elapsed() + longest > BUDGET {
            break;
        }
        let began = Instant::now();
        // Either order in turn, so that steady drift cancels.
        if round % 2 == 0 {
            results.unloaded()?;
            results.loaded(agent, round)?;
        } else {
            results.loaded(agent, round)?;
            results.unloaded()?;
        }
        longest = longest.max(began.elapsed());
        eprintln!("round {} ended after {} s", round + 1, start.elapsed().as_secs());
    }
    results.print();
    Ok(())
}

impl Results {
    fn unloaded(&mut self) -> Result<()> {
        self.take(&mut Worker::start(UNLOADED, &mut Command::new(env::current_exe()?))?).map(drop)
    }

    fn loaded(&mut self, agent: &Path, round: usize) -> Result<()> {
        // A new root each time, so that no round reads the log of those before.
        let node = Node::start(agent, &Path::new(DISK).join(format!("root-{round}")), &[])?;
        let mut run = node.command(&format!("run --session files --write {TREE} --"));
        let mut inside = Worker::start(INSIDE, run.arg(env::current_exe()?))?;
        let mut outside = Worker::start(OUTSIDE, &mut Command::new(env::current_exe()?))?;

        let trespass = worker::Job::Files(Job::WriteElsewhere);
        outside.run(&trespass)?;
        ensure!(inside.run(&trespass).is_err(), "the session wrote outside its tree");
        // Outside first, while the daemon has no receipts to write.
        self.take(&mut outside)?;
        let opens = self.take(&mut inside)?;
        let logged = node.commits("files")?.len();
        ensure!(logged >= opens, "{opens} opens for writing left {logged} receipts");

        drop(inside);
        node.unload()
    }

    /// Gives a worker its turn, and returns how many of its opens for writing were timed.
    fn take(&mut self, worker: &mut Worker) -> Result<usize> {
        let mut opens = 0;
        // The writes come last, so that logging them does not slow the other measures.
        for (job, ..) in MEASURES.into_iter().rev() {
            if worker.name != OUTSIDE || job.is_open() {
                let samples = worker.run(&worker::Job::Files(job))?;
                opens += if job == Job::OpenForWriting { samples.len() * BATCH } else { 0 };
                self.0.entry((job, worker.name)).or_default().extend(samples);
            }
        }
        Ok(opens)
    }

    fn print(mut self) {
        for (job, title, target) in MEASURES {
            let rows = [UNLOADED, INSIDE, OUTSIDE].into_iter();
            let rows = rows.filter_map(|name| Some((name, self.0.remove(&(job, name))?)));
            let table = Table::print(title, None, rows);
            table.ratio_target(INSIDE, UNLOADED, AtMost(target));
            if job.is_open() {
                table.ratio_target(OUTSIDE, UNLOADED, AtMost(OUTSIDE_TARGET));
                println!("  each sample is the mean of {BATCH} opens");
            }
        }
    }
}
