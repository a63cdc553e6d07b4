//! What a pass costs before its first use: verifying it, and admitting it.

use std::{
    fs::{self, File},
    hint::black_box,
    io::Write as _,
    thread,
    time::Instant,
};

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use ed25519_dalek::{Signature, VerifyingKey, pkcs8::DecodePublicKey as _};
use pass_common::{
    pass::{self, Envelope},
    verifier::{DEFAULT_MAX_LIFETIME, Issuer, Verifier},
};
use serde_json::{Value, json};

use super::{
    Bench,
    api::Api,
    client::{self, Work},
    server::{GRANTED, PLAIN_PORT},
};
use crate::{
    host,
    rounds::{interleave, repeat, time},
    table::{Bound::AtMost, Table},
    worker::Job,
};

pub fn present(bench: &Bench) -> Result<()> {
    const ROWS: [&str; 3] = ["append and fdatasync", "API, kept alive", "present command"];
    let mut worker = bench.confined("present", "")?;
    let mut api = Api::connect(&bench.node, "present")?;

    // The answer must mean that the grant is live, or the time would be of something less.
    let connect = Job::Net(client::Job::new(Work::Open, 1, GRANTED.address, PLAIN_PORT));
    let first = api.issue(PLAIN_PORT)?;
    ensure!(worker.run(&connect).is_err(), "a connection opened without a pass");
    api.present(&first)?;
    worker.run(&connect)?;

    let mut disk = File::options().create(true).append(true).open(bench.lab.dir().join("disk"))?;
    let (file, mut port) = (bench.lab.dir().join("pass.json"), PLAIN_PORT);
    let samples = interleave(ROWS.len(), |row| {
        let mut fresh = |api: &mut Api| {
            port += 1;
            api.issue(port)
        };
        match row {
            0 => repeat(10, || disk.write_all(first.as_bytes()).and_then(|()| disk.sync_data())),
            1 => {
                let passes = (0..10).map(|_| fresh(&mut api)).collect::<Result<Vec<_>>>()?;
                passes.iter().map(|pass| Ok(time(|| api.present(pass))?.0)).collect()
            }
            _ => {
                fs::write(&file, fresh(&mut api)?)?;
                repeat(1, || host::output(bench.node.command("present").arg(&file)))
            }
        }
    })?;
    let title = "present: pass presented to grant live, durable";
    Table::print(title, None, ROWS.into_iter().zip(samples)).median_target(ROWS[1], 500e-6);
    Ok(())
}

/// Times the verifier of this checkout, on a pass that the daemon issued.
pub fn verify(bench: &Bench) -> Result<()> {
    const ROWS: [&str; 2] = ["bare signature check", "whole verification"];
    let _session = bench.confined("verify", "")?;
    let file = Api::connect(&bench.node, "verify")?.issue(PLAIN_PORT)?;
    let key = fs::read_to_string(bench.node.root.join("lib/node.pub.pem"))?;
    let key = VerifyingKey::from_public_key_pem(&key)?;
    let verifier = Verifier { issuers: vec![Issuer::new(key)], max_lifetime: DEFAULT_MAX_LIFETIME };

    let envelope = serde_json::from_str::<Value>(&file)?["envelope"].take();
    let envelope: Envelope = serde_json::from_value(envelope)?;
    let signature = Signature::from_slice(&BASE64_STANDARD.decode(envelope.signature_b64)?)?;
    let (message, now) = (pass::signed_message(&envelope.pass_hash), jiff::Timestamp::now());
    let samples = interleave(ROWS.len(), |row| match row {
        0 => repeat(50, || key.verify_strict(black_box(&message), &signature)),
        _ => repeat(50, || verifier.verify(black_box(file.as_bytes()), now).map(drop)),
    })?;
    let title = format!("verify: parse, hash and signature of a pass of {} bytes", file.len());
    let table = Table::print(&title, None, ROWS.into_iter().zip(samples));
    table.ratio_target(ROWS[1], ROWS[0], AtMost(1.35));
    Ok(())
}

pub fn commit(bench: &Bench) -> Result<()> {
    const ROWS: [&str; 2] = ["append and fdatasync", "one client"];
    const CLIENTS: usize = 64;
    const EACH: usize = 200;
    let _session = bench.confined("commit", "")?;
    let mut api = Api::connect(&bench.node, "commit")?;
    let action = json!({ "action": "refund", "value": 20 });
    let request = json!({ "session": "commit", "grant": { "tool": action }, "uses": 1_000_000 });
    let pass = api.post("/v1/passes/issue", &request.to_string())?;
    let body = format!(r#"{{"pass":{pass},"action":{action}}}"#);

    let mut disk = File::options().create(true).append(true).open(bench.lab.dir().join("disk"))?;
    let samples = interleave(ROWS.len(), |row| match row {
        0 => repeat(25, || disk.write_all(&[b'.'; 800]).and_then(|()| disk.sync_data())),
        _ => repeat(25, || api.authorize("/v1/commit", &body)),
    })?;
    let title = "commit: a tool action through the API, durable";
    let table = Table::print(title, None, ROWS.into_iter().zip(samples));
    table.median_target(ROWS[1], 500e-6);
    table.ratio_target(ROWS[1], ROWS[0], AtMost(3.0));

    let clients =
        (0..CLIENTS).map(|_| Api::connect(&bench.node, "commit")).collect::<Result<Vec<_>>>()?;
    let (start, body) = (Instant::now(), &body);
    thread::scope(|scope| {
        let work = |mut api: Api| {
            scope.spawn(move || (0..EACH).try_for_each(|_| api.authorize("/v1/commit", body)))
        };
        let threads: Vec<_> = clients.into_iter().map(work).collect();
        threads.into_iter().try_for_each(|thread| thread.join().expect("a client panicked"))
    })?;
    let rate = (CLIENTS * EACH) as f64 / start.elapsed().as_secs_f64();
    let verdict = if rate >= 20_000.0 { "met" } else { "MISSED" };
    println!("  {CLIENTS} clients: {rate:.0} commits a second; target at least 20000: {verdict}");
    Ok(())
}
