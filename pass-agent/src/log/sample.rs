//! Logs for unit tests, written without a daemon.

use std::{fs, io::Write as _, path::Path, sync::Arc};

use ed25519_dalek::SigningKey;
use flate2::{Compression, write::GzEncoder};
use jiff::Timestamp;
use pass_common::{
    abi::Handle,
    action::Action,
    canonical::Digest,
    chain::{SNAPSHOT, Tip},
    mandate::Mandate,
    pass::{SignedPass, UNLIMITED},
    reason::Reason,
    record::*,
    state::{self, State},
    statement::PublicKey,
};
use proptest::test_runner::{Config, RngSeed};

use super::{CLOSED, OPEN, index, segment_path, segments};

pub const HOME: &str = "/home/user";
pub const WORKSPACE: &str = "/home/user/code/app";

pub struct Sample {
    pub now: Timestamp,
    directory: tempfile::TempDir,
    start: u64,
    lines: Vec<u8>,
    tip: Tip,
    state: State,
}

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_800_000_000 + second).unwrap()
}

pub fn key() -> SigningKey {
    SigningKey::from_bytes(&[7; 32])
}

pub fn receipt(operation: &'static str, target: &str, reason: Reason) -> Receipt {
    Receipt::new(Gate::Kernel, operation, target.into(), reason)
}

impl Sample {
    pub fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let (lines, tip, state) = Default::default();
        let mut log = Self { now: at(0), directory, start: 1, lines, tip, state };
        log.begin_segment();
        log
    }

    pub fn path(&self) -> &Path {
        self.directory.path()
    }

    /// Opens the session, if this is the first mention of its name.
    pub fn session(&mut self, name: &str) -> (Handle, Text) {
        if self.state.session(name).is_none() {
            let mut opening = Opening { name: name.into(), ..Opening::default() };
            opening.protected.homes.push(HOME.into());
            opening.binding.holder.agent_id = Some(format!("{name}-agent"));
            opening.binding.holder.workspace_id = Some(WORKSPACE.into());
            let (handle, change) = (self.next_handle(), Change::Opened(Box::new(opening)));
            let session = state::session_id("node", None, 0, handle);
            self.record(Record::Session(Box::new(SessionChange { session, handle, change })));
        }
        self.state.session(name).map(|(handle, session)| (handle, session.id.clone())).unwrap()
    }

    pub fn mandate(&mut self, name: &str, text: &str) {
        let mandate = Arc::new(Mandate::parse(text).unwrap().try_into().unwrap());
        let session = self.session(name).1;
        self.record(Record::Mandate(Attachment {
            session,
            mandate,
            boot_ns: 0,
            reinstates: false,
        }));
    }

    pub fn grant(&mut self, name: &str, action: Action, uses: Option<u64>) -> Handle {
        let ((handle, session), grant) = (self.session(name), self.next_handle());
        let id = Text::from(format!("ps_{}", grant.serial()));
        let lease = Lease {
            fleet_limit: None,
            share: None,
            session: handle,
            action_hash: action.fingerprint(),
            action,
            key_id: "key".into(),
            uses: uses.unwrap_or(UNLIMITED),
            bytes: None,
            shared: None,
            rule: None,
            ceiling_rule: None,
            review: None,
            renew_until_boot_ns: None,
            base: false,
            tool: None,
        };
        self.record(Record::Pass(Box::new(Admission {
            session,
            grant,
            nonce_key: Digest::of(&*id),
            pass: PassRef { pass_id: id.clone(), nonce: id, expires_at: at(300) },
            key: PublicKey(key().verifying_key().to_bytes()),
            credentials: Vec::new(),
            expires_boot_ns: u64::MAX,
            deadline_boot_ns: u64::MAX,
            lease: Some(lease),
            signed: SignedPass(serde_json::from_str("{}").unwrap()),
        })));
        grant
    }

    pub fn receipt(&mut self, name: &str, mut receipt: Receipt) -> Receipt {
        let (session, grant) = (self.session(name).0, receipt.grant.unwrap_or_default());
        self.state.complete(&mut receipt, session, grant, 0);
        self.record(Record::Receipt(receipt.clone()));
        receipt
    }

    pub fn end(&mut self, name: &str) {
        let (handle, session) = self.session(name);
        self.record(Record::Session(Box::new(SessionChange {
            session,
            handle,
            change: Change::Ended,
        })));
    }

    pub fn record(&mut self, record: Record) {
        self.tip.append(&mut self.lines, self.now, record.kind(), &record);
        self.state.apply(self.now, &record);
        self.save();
    }

    /// Closes, compresses and indexes the segment.
    pub fn rotate(&mut self) {
        let file = fs::File::create(segment_path(self.path(), self.start, CLOSED)).unwrap();
        GzEncoder::new(file, Compression::fast()).write_all(&self.lines).unwrap();
        fs::remove_file(segment_path(self.path(), self.start, OPEN)).unwrap();
        self.begin_segment();
        index::update(self.path());
    }

    pub fn prune_first(&self) {
        let first = segments(self.path()).unwrap()[0];
        super::remove(self.path(), first).unwrap();
    }

    /// Ends the log as a daemon that stops does.
    pub fn close(&mut self) {
        self.tip.append_checkpoint(&mut self.lines, self.now, &key(), true);
        self.save();
    }

    fn next_handle(&self) -> Handle {
        Handle::new(self.state.serial + 1, 0)
    }

    fn begin_segment(&mut self) {
        (self.start, self.lines) = (self.tip.seq + 1, Vec::new());
        let snapshot = std::collections::BTreeMap::from([("state", &self.state)]);
        self.tip.append(&mut self.lines, self.now, SNAPSHOT, &snapshot);
        self.save();
    }

    fn save(&self) {
        let path = segment_path(self.path(), self.start, OPEN);
        let mut file = fs::File::options().create(true).append(true).open(path).unwrap();
        let saved = file.metadata().unwrap().len() as usize;
        file.write_all(&self.lines[saved..]).unwrap();
    }
}
