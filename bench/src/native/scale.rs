//! Whether a connection costs more on a full node, and how time and memory grow as one fills.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context as _, Result, ensure};
use serde_json::{Value, json};

use super::{
    Bench,
    api::Api,
    client::{self, Work},
    server::{GRANTED, PLAIN_PORT},
};
use crate::{
    host,
    rounds::{interleave, time},
    table::{Bound::AtMost, Table},
    worker::Job,
};

const SESSIONS: usize = 1000;
const PASSES: usize = 100;
const ROWS: [&str; 2] = ["one session, one pass", "1,000 and 100,000"];

pub fn scale(bench: &Bench) -> Result<()> {
    let cgroups = Cgroups::create()?;
    let nodes = [bench.another_node("empty", "")?, bench.another_node("full", "")?];
    let grant = |port: u16| format!("{}:{port}", GRANTED.address);
    let ports = || (PLAIN_PORT..).take(PASSES);
    let all: String = ports().map(|port| format!(" --net {}", grant(port))).collect();
    let mut workers = [
        bench.confined_by(&nodes[0], "timed", &format!("--net {}", grant(PLAIN_PORT)))?,
        bench.confined_by(&nodes[1], "timed", &all)?,
    ];

    println!("\nscale: opening sessions of {PASSES} passes each");
    let grants: Vec<_> = ports().map(|port| json!({"grant": {"net": grant(port)}})).collect();
    let (mut api, mut seconds) = (Api::connect(&nodes[1], "")?, 0.0);
    for number in 2..=SESSIONS {
        let cgroup = cgroups.0.join(number.to_string());
        fs::create_dir(&cgroup)?;
        let request =
            json!({"cgroup": cgroup, "mode": "network-only", "grants": grants}).to_string();
        seconds += time(|| api.post("/v1/sessions", &request))?.0;
        if [SESSIONS / 10, SESSIONS].contains(&number) {
            println!(
                "  {number} sessions: {seconds:.2} s; the daemon's own memory {:.0} MB",
                nodes[1].memory()?.own()
            );
        }
        host::check_interrupt()?;
    }
    let status: Value =
        serde_json::from_str(&host::output(&mut nodes[1].command("status --json"))?)?;
    ensure!(
        status["sessions"] == SESSIONS && status["grants"] == SESSIONS * PASSES,
        "the node is not full: {status}"
    );

    let job = Job::Net(client::Job::new(Work::Open, 100, GRANTED.address, PLAIN_PORT));
    let samples = interleave(ROWS.len(), |row| workers[row].run(&job))?;
    let table =
        Table::print("scale: TCP connect, receipt included", None, ROWS.into_iter().zip(samples));
    table.ratio_target(ROWS[1], ROWS[0], AtMost(1.05));
    Ok(())
}

/// A cgroup of our own, with empty ones below it.
struct Cgroups(PathBuf);

impl Cgroups {
    fn create() -> Result<Self> {
        let mounts =
            host::output(Command::new("findmnt").args(["-nt", "cgroup2", "-o", "TARGET"]))?;
        let mount = mounts.lines().next().context("cgroup v2 is not mounted")?;
        let path = PathBuf::from(format!("{mount}/pass-bench-scale-{}", std::process::id()));
        fs::create_dir(&path)?;
        Ok(Self(path))
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        let below = fs::read_dir(&self.0).into_iter().flatten().flatten().map(|entry| entry.path());
        below.chain([self.0.clone()]).for_each(|path| _ = fs::remove_dir(path));
    }
}
