//! Kernel receipts on their way into the log, and verifying that log.

use std::{fs, io::Read as _};

use anyhow::{Result, ensure};
use pass_common::canonical::Digest;
use serde_json::Value;

use super::{
    Bench,
    api::Api,
    client::{self, Work},
    server::PLAIN_PORT,
};
use crate::{
    host,
    rounds::{interleave, repeat, time},
    table::{self, Bound::*, OURS, Table},
    worker::Job,
};

const HASHING: &str = "SHA-256 of its lines";

/// At a usual size, and at ten times that.
pub fn receipts(bench: &Bench) -> Result<()> {
    let node = bench.another_node("log", "")?;
    // It never reads, and spares each datagram an ICMP error.
    let _sink = std::net::UdpSocket::bind(("0.0.0.0", PLAIN_PORT))?;
    let mut worker =
        bench.confined_by(&node, "log", &format!("--net udp://127.0.0.0/24:{PLAIN_PORT}"))?;
    let mut api = Api::connect(&node, "log")?;
    let verify = || {
        anyhow::Ok(serde_json::from_str::<Value>(&host::output(
            &mut node.command("receipts verify --json"),
        )?)?)
    };
    for count in [100_000, 1_000_000] {
        let before = verify()?["receipts"].as_u64().unwrap_or(0);
        node.forget_peak_memory()?;
        let (seconds, _) = time(|| {
            worker.run(&Job::Net(client::Job::new(Work::Scatter, count, "", PLAIN_PORT)))?;
            api.post("/v1/log/sync", "null")
        })?;
        let summary = verify()?;
        let logged = summary["receipts"].as_u64().unwrap_or(0) - before;
        ensure!(
            logged == count as u64 && summary["gaps"] == 0,
            "{count} commits left {logged} receipts"
        );
        println!(
            "\nlog: {count} commits in the kernel, until all receipts are on disk\n  none is lost; {}",
            node.memory()?
        );
        table::judge(
            "at least 200,000 a second",
            AtLeast(2e5),
            Some(count as f64 / seconds),
            |rate| format!("{rate:.0}"),
        );

        let lines = read_segments(&node.root.join("lib/log"))?;
        let samples = interleave(2, |row| match row {
            0 => repeat(1, || anyhow::Ok(lines.iter().map(Digest::of).collect::<Vec<_>>())),
            _ => repeat(1, verify),
        })?;
        let title = format!(
            "log: `receipts verify` of {} MB",
            lines.iter().map(Vec::len).sum::<usize>() / 1_000_000
        );
        Table::print(&title, None, [HASHING, OURS].into_iter().zip(samples)).ratio_target(
            OURS,
            HASHING,
            AtMost(2.0),
        );
    }
    Ok(())
}

/// Into memory and inflated, once the daemon has compressed all that it will.
fn read_segments(directory: &std::path::Path) -> Result<Vec<Vec<u8>>> {
    let ending = |end: &str| {
        let paths = fs::read_dir(directory)?.flatten().map(|entry| entry.path());
        anyhow::Ok(
            paths.filter(|path| path.extension().is_some_and(|own| own == end)).collect::<Vec<_>>(),
        )
    };
    host::wait_until("the log to be compressed", || Ok(ending("jsonl")?.len() == 1))?;
    let mut segments = vec![fs::read(&ending("jsonl")?[0])?];
    for path in ending("gz")? {
        let mut lines = Vec::new();
        flate2::read::GzDecoder::new(fs::File::open(path)?).read_to_end(&mut lines)?;
        segments.push(lines);
    }
    Ok(segments)
}
