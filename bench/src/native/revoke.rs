//! From a revocation to the last byte that a receiver gets.

use std::{
    io::Read as _,
    net::TcpListener,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use serde_json::json;

use super::{
    Bench,
    api::Api,
    client::{self, Work},
    lab::NEAR,
};
use crate::{host, rounds::interleave, table::Table, worker::Job};

const ROWS: [&str; 2] = ["API, kept alive", "revoke command"];

pub fn revoke(bench: &Bench) -> Result<()> {
    let (mut worker, mut api) =
        (bench.confined("revoke", "")?, Api::connect(&bench.node, "revoke")?);
    let listener = TcpListener::bind((NEAR, 0))?;
    let address = listener.local_addr()?;
    let samples = interleave(ROWS.len(), |row| {
        let pass = api.issue_for(json!({"net": address}), 1)?;
        api.present(&pass)?;
        let id = serde_json::from_str::<serde_json::Value>(&pass)?["pass"]["pass_id"].take();
        thread::scope(|scope| {
            let flood = Job::Net(client::Job::new(Work::Flood, 1, address.ip(), address.port()));
            let worker = &mut worker;
            let sending = scope.spawn(move || worker.run(&flood));
            let (mut stream, mut chunk) = (listener.accept()?.0, vec![0; 1 << 20]);
            stream.set_read_timeout(Some(Duration::from_millis(100)))?;
            let receiving = scope.spawn(move || {
                let mut last = None;
                while stream.read(&mut chunk).is_ok_and(|len| len > 0) {
                    last = Some(Instant::now());
                }
                last
            });
            thread::sleep(Duration::from_millis(20));
            let start = Instant::now();
            match row {
                0 => api.post("/v1/revocations", &json!({"pass": id}).to_string())?,
                _ => host::output(bench.node.command("revoke").args(id.as_str()))?,
            };
            let last = receiving.join().expect("it does not panic");
            ensure!(
                sending.join().expect("it does not panic").is_err() && last.is_some(),
                "the upload did not run until it was cut"
            );
            Ok(last
                .into_iter()
                .map(|last| last.saturating_duration_since(start).as_secs_f64())
                .collect())
        })
    })?;
    let table = Table::print(
        "revoke: from the call to the last byte of a running upload",
        None,
        ROWS.into_iter().zip(samples),
    );
    ROWS.iter().for_each(|row| table.median_target(row, 0.010));
    Ok(())
}
