//! What a pass costs before its first use: verifying it, admitting it, and opening a session.

use std::{
    fs::{self, File},
    hint::black_box,
    io::{BufRead as _, BufReader, Read as _, Write as _},
    os::unix::net::UnixStream,
    process::Command,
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
    client::{self, Work},
    server::{GRANTED, PATIENCE, PLAIN_PORT},
};
use crate::{
    host,
    rounds::{interleave, repeat, time},
    table::{BASELINE, Bound::AtMost, OURS, Table},
    worker::Job,
};

pub fn present(bench: &Bench) -> Result<()> {
    const ROWS: [&str; 3] = ["append and fdatasync", "API, kept alive", "present command"];
    let mut worker = bench.confined("present", "")?;
    let mut api = Api::connect(bench, "present")?;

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
    let file = Api::connect(bench, "verify")?.issue(PLAIN_PORT)?;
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
    const CLIENTS: usize = 64;
    const EACH: usize = 200;
    let _session = bench.confined("commit", "")?;
    let mut api = Api::connect(bench, "commit")?;
    let action = json!({ "action": "refund", "value": 20 });
    let request = json!({ "session": "commit", "grant": { "tool": action }, "uses": 1_000_000 });
    let pass = api.post("/v1/passes/issue", &request.to_string())?;
    let body = format!(r#"{{"pass":{pass},"action":{action}}}"#);

    let samples = interleave(1, |_| repeat(50, || api.authorize("/v1/commit", &body)))?;
    let title = "commit: a tool action through the API, durable";
    Table::print(title, None, ["one client"].into_iter().zip(samples))
        .median_target("one client", 500e-6);

    let clients =
        (0..CLIENTS).map(|_| Api::connect(bench, "commit")).collect::<Result<Vec<_>>>()?;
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

pub fn run_true(bench: &Bench) -> Result<()> {
    let samples = interleave(2, |row| match row {
        0 => repeat(2, || host::output(&mut Command::new("true"))),
        _ => repeat(2, || host::output(bench.run("").arg("true"))),
    })?;
    let title = "run: `run -- true`, with the daemon up";
    Table::print(title, None, [BASELINE, OURS].into_iter().zip(samples));
    Ok(())
}

/// One connection to the admin API, with so little of HTTP that the client adds almost nothing.
struct Api {
    stream: BufReader<UnixStream>,
    session: &'static str,
}

impl Api {
    fn connect(bench: &Bench, session: &'static str) -> Result<Self> {
        let stream = bench.node.admin_socket()?;
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self { stream: BufReader::new(stream), session })
    }

    fn issue(&mut self, port: u16) -> Result<String> {
        let grant = json!({ "net": format!("{}:{port}", GRANTED.address) });
        let request = json!({ "session": self.session, "grant": grant, "uses": 1 });
        self.post("/v1/passes/issue", &request.to_string())
    }

    fn present(&mut self, pass: &str) -> Result<()> {
        self.authorize("/v1/passes/present", pass)
    }

    fn authorize(&mut self, path: &str, body: &str) -> Result<()> {
        let verdict = self.post(path, body)?;
        ensure!(verdict.contains("\"AUTHORIZED\""), "the pass was refused: {verdict}");
        Ok(())
    }

    fn post(&mut self, path: &str, body: &str) -> Result<String> {
        let head = format!("POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length:");
        self.stream
            .get_mut()
            .write_all(format!("{head} {}\r\n\r\n{body}", body.len()).as_bytes())?;
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") && self.stream.read_line(&mut head)? > 0 {}
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut reply = String::new();
        (&mut self.stream).take(length.unwrap_or("0").parse()?).read_to_string(&mut reply)?;
        ensure!(head.starts_with("HTTP/1.1 200"), "{path} answered {head}{reply}");
        Ok(reply)
    }
}
