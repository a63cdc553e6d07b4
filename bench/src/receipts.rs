//! Filtered lists and the report, on a generated log.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead as _, BufReader},
    path::{Path, PathBuf},
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use ed25519_dalek::{SigningKey, pkcs8::DecodePrivateKey as _};
use jiff::{SignedDuration, Timestamp};
use nix::sys::resource::{UsageWho, getrusage};
use pass_common::{
    abi::Handle,
    action::Action,
    canonical::Digest,
    chain::{SNAPSHOT, Tip},
    mandate::{Mandate, Policy},
    pass::{Binding, Pass, Terms, UNLIMITED, Validity},
    reason::Reason,
    record::*,
    state::{self, State},
    statement::PublicKey,
};

use crate::{host, node::Node};

const SESSION_RECEIPTS: u64 = 5000;
const SEGMENT_SIZE: usize = 64_000_000;
const MANDATE: &str =
    "name = 'build'\nallow = { net = 'api.example.com:443', write = '/srv/work' }";

#[derive(clap::Args)]
pub struct Args {
    agent: PathBuf,
    /// The log takes 700 bytes for each in TMPDIR, until it is compressed
    #[arg(default_value_t = 10_000_000)]
    receipts: u64,
}

pub fn run(Args { agent, receipts }: &Args) -> Result<()> {
    host::catch_interrupts()?;
    let scratch = tempfile::tempdir()?;
    let (root, sessions) =
        (scratch.path().join("node"), receipts.div_ceil(SESSION_RECEIPTS).max(1));
    host::output(std::process::Command::new(agent).arg("--root").arg(&root).arg("keygen"))?;
    let (directory, key) = (
        root.join("lib/log"),
        SigningKey::from_pkcs8_pem(&fs::read_to_string(root.join("lib/node.key"))?)?,
    );
    let late = generate(&directory, key, sessions)?;

    // The daemon compresses and indexes it, as it does its own segments.
    let node = Node::start(agent, &root, &["--network-only"])?;
    let count = |end: &str| {
        anyhow::Ok(
            fs::read_dir(&directory)?
                .flatten()
                .filter(|file| file.path().extension() == Some(end.as_ref()))
                .count(),
        )
    };
    while count("jsonl")? > 1 || count("index")? < count("gz")? {
        host::check_interrupt()?;
        std::thread::sleep(Duration::from_secs(1));
    }
    host::describe(&directory)?;
    println!(
        "{} receipts of {sessions} sessions, in {} segments",
        sessions * SESSION_RECEIPTS,
        count("gz")? + 1
    );

    // Each is first met far into the log, in a compressed segment unless the log is short.
    let wanted = sessions * 9 / 10;
    let filters = [
        "--lane block".into(),
        format!("--session build-{wanted}"),
        format!("--session build-{wanted} --lane slow"),
        "--reason STATE_DRIFT".into(),
        format!("--target /srv/work/target/part-{}.o", wanted * SESSION_RECEIPTS + 4001),
        format!("--since {late}"),
        "--target nowhere.example.com".into(),
    ];
    for filter in filters {
        let mut times = (0..5).map(|_| first_line(&node, &filter)).collect::<Result<Vec<_>>>()?;
        times.sort();
        println!(
            "receipts list {filter}: {:.0?} to the first line or the end (worst of 5: {:.0?})",
            times[2], times[4]
        );
    }
    println!("peak memory of any list: {} MB", children()?.1);

    let (started, (cpu_before, _)) = (Instant::now(), children()?);
    host::output(node.command("receipts report --out").arg(scratch.path().join("report.html")))?;
    let (cpu, memory) = children()?;
    println!(
        "receipts report: {:.1?}, {:.1?} of CPU, {memory} MB at most",
        started.elapsed(),
        cpu - cpu_before
    );
    Ok(())
}

fn first_line(node: &Node, filter: &str) -> Result<Duration> {
    let started = Instant::now();
    let mut list =
        node.command(&format!("receipts list {filter}")).stdout(Stdio::piped()).spawn()?;
    let line = BufReader::new(list.stdout.take().expect("it is piped")).lines().next();
    let elapsed = started.elapsed();
    list.wait()?;
    ensure!(line.is_some() != filter.contains("nowhere"), "{filter} found {line:?}");
    Ok(elapsed)
}

/// The CPU time of the commands that have ended, and the most megabytes that any of them held.
fn children() -> Result<(Duration, i64)> {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
    let cpu = usage.user_time() + usage.system_time();
    Ok((
        Duration::new(cpu.tv_sec() as u64, cpu.tv_usec() as u32 * 1000),
        usage.max_rss() * 1024 / 1_000_000,
    ))
}

/// One build after another. Nine receipts in ten are for a file of their own, and one in a hundred
/// is a denial. Returns the time at which nine tenths were written.
fn generate(directory: &Path, key: SigningKey, sessions: u64) -> Result<Timestamp> {
    fs::create_dir_all(directory)?;
    let policy = Mandate::parse(MANDATE).and_then(Policy::try_from).map_err(|why| anyhow!(why))?;
    let now = Timestamp::now() - SignedDuration::from_hours(24 * 30);
    let mut log = Writer {
        directory,
        key,
        now,
        file: None,
        len: 0,
        lines: Vec::new(),
        tip: Tip::default(),
        state: State::default(),
    };
    let (mut late, wanted) = (now, sessions * 9 / 10);
    for number in 0..sessions {
        host::check_interrupt()?;
        let handle = Handle::new(log.state.serial + 1, 0);
        let session = state::session_id(
            "0123456789ab",
            None,
            u128::from(Digest::of(number.to_string()).short()) << 64,
            handle,
        );
        let change = |change| {
            Record::Session(Box::new(SessionChange { session: session.clone(), handle, change }))
        };
        let mut opening = Opening { name: format!("build-{number}"), ..Opening::default() };
        (opening.binding.holder.agent_id, opening.binding.state_digest) =
            (Some("builder".into()), Some("active".into()));
        log.append(change(Change::Opened(Box::new(opening))))?;
        let attachment = serde_json::json!({"session": session, "mandate": policy, "boot_ns": 0});
        log.append(Record::Mandate(serde_json::from_value(attachment)?))?;
        let grants = policy
            .standing()
            .map(|(_, action)| log.admit(handle, action))
            .collect::<Result<Vec<_>>>()?;

        for index in 0..SESSION_RECEIPTS {
            let serial = number * SESSION_RECEIPTS + index;
            let (operation, target, reason, grant) = match index % 100 {
                50 if number == wanted && index > 4000 => {
                    ("commit", "deploy".into(), Reason::StateDrift, None)
                }
                0 => (
                    "connect",
                    format!("host{}.example.com:443", serial % 977),
                    Reason::NoPass,
                    None,
                ),
                1..90 => (
                    "create",
                    format!("/srv/work/target/part-{serial}.o"),
                    Reason::Authorized,
                    Some(grants[1]),
                ),
                _ => ("connect", "api.example.com:443".into(), Reason::Authorized, Some(grants[0])),
            };
            let (pid, process, ring_position) =
                (Some(1000 + serial / 20 % 30_000), Some("cc".into()), Some(serial * 200));
            let mut receipt = Receipt {
                grant,
                pid,
                process,
                ring_position,
                ..Receipt::new(Gate::Kernel, operation, target, reason)
            };
            log.state.complete(&mut receipt, handle, grant.unwrap_or_default(), 0);
            log.append(Record::Receipt(receipt))?;
        }
        log.append(change(Change::Ended))?;
        late = if number == wanted { log.now - SignedDuration::from_secs(1) } else { late };
    }
    log.tip.append_checkpoint(&mut log.lines, log.now, &log.key, true);
    log.flush().map(|()| late)
}

struct Writer<'a> {
    directory: &'a Path,
    key: SigningKey,
    now: Timestamp,
    file: Option<fs::File>,
    len: usize,
    lines: Vec<u8>,
    tip: Tip,
    state: State,
}

impl Writer<'_> {
    fn append(&mut self, record: Record) -> Result<()> {
        if self.file.is_none() || self.len >= SEGMENT_SIZE {
            self.flush()?;
            let path = self.directory.join(format!("{:020}.jsonl", self.tip.seq + 1));
            (self.file, self.len) = (Some(fs::File::create(path)?), 0);
            self.tip.append(
                &mut self.lines,
                self.now,
                SNAPSHOT,
                &BTreeMap::from([("state", &self.state)]),
            );
        }
        self.now += SignedDuration::from_millis(1);
        self.tip.append(&mut self.lines, self.now, record.kind(), &record);
        self.state.apply(self.now, &record);
        // A busy daemon signs once a second.
        if self.tip.seq.is_multiple_of(1000) {
            self.tip.append_checkpoint(&mut self.lines, self.now, &self.key, false);
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        if let Some(file) = &mut self.file {
            std::io::Write::write_all(file, &self.lines)?;
        }
        self.len += self.lines.len();
        self.lines.clear();
        Ok(())
    }

    fn admit(&mut self, session: Handle, action: Action) -> Result<Handle> {
        let (grant, public) = (Handle::new(self.state.serial + 1, 0), self.key.verifying_key());
        let nonce_key = Digest::of(grant.0.to_string());
        let (id, expires_at) = (
            Text::from(format!("ps_{}", &nonce_key.hex().as_str()[..32])),
            self.now + SignedDuration::from_mins(5),
        );
        let terms = Terms { grant: action.clone(), uses: None, bytes: None, aggregate_key: None };
        let validity = Validity { issued_at: self.now, not_before: self.now, expires_at };
        let signed = Pass::new(id.to_string(), &public, Binding::default(), &terms, validity)
            .sign(&self.key)?;
        let lease = serde_json::json!({
            "session": session, "action": action, "action_hash": action.fingerprint(), "key_id": "node", "uses": UNLIMITED, "base": false,
        });
        self.append(Record::Pass(Box::new(Admission {
            session: self.state.sessions[&session].id.clone(),
            grant,
            pass: PassRef { pass_id: id.clone(), nonce: id, expires_at },
            nonce_key,
            key: PublicKey(public.to_bytes()),
            credentials: Vec::new(),
            expires_boot_ns: 0,
            deadline_boot_ns: 0,
            lease: Some(serde_json::from_str(&lease.to_string())?),
            signed,
        })))?;
        Ok(grant)
    }
}
