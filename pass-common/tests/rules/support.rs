//! A node without a kernel or a disk.

use ed25519_dalek::SigningKey;
use jiff::{SignedDuration, Timestamp};
use pass_common::{
    abi::Handle,
    action::Action,
    decision::{Capacity, Now, Presentation, Role, decide},
    pass::{Binding, Holder, Pass, Terms, Validity},
    reason::Reason,
    record::*,
    state::{State, session_id},
    verifier::{DEFAULT_MAX_LIFETIME, Issuer, Verifier},
};
use serde_json::Value;

pub const START: Timestamp = Timestamp::constant(1_800_000_000, 0);
/// Of every pass that [`Node::pass`] makes, in seconds.
pub const LIFETIME: i64 = 300;
pub const SECOND_NS: u64 = 1_000_000_000;

pub fn at(seconds: i64) -> Timestamp {
    START + SignedDuration::from_secs(seconds)
}

pub fn key(seed: u8) -> SigningKey {
    SigningKey::from_bytes(&[seed; 32])
}

pub fn trusting(issuers: impl IntoIterator<Item = Issuer>) -> Verifier {
    Verifier { issuers: issuers.into_iter().collect(), max_lifetime: DEFAULT_MAX_LIFETIME }
}

/// Signs with `key(1)`, which a [`Node`] trusts.
pub fn signed(pass: &Pass) -> String {
    pass.sign(&key(1)).unwrap().as_str().into()
}

pub fn terms(grant: Action, uses: Option<u64>, bytes: Option<u64>) -> Terms {
    Terms { grant, uses, bytes, aggregate_key: None }
}

/// A node with one open session. It keeps each record as text, for replay.
pub struct Node {
    pub state: State,
    pub log: Vec<(Timestamp, &'static str, String)>,
    pub now: Now,
    pub verifier: Verifier,
    pub capacity: Capacity,
    pub role: Role,
    pub session: Text,
    pub handle: Handle,
    boots: u32,
}

impl Node {
    pub fn new() -> Self {
        let mut node = Self {
            state: State::default(),
            log: Vec::new(),
            now: Now { wall: START, boot_ns: SECOND_NS },
            verifier: trusting([Issuer::new(key(1).verifying_key())]),
            capacity: Capacity {
                max_passes: 1000,
                max_passes_per_session: 1000,
                free_slot: Some(1),
                log_has_room: true,
                session_quota: u64::MAX,
            },
            role: Role::Single,
            session: "".into(),
            handle: Handle::NONE,
            boots: 0,
        };
        node.reboot();
        node
    }

    /// A one-use pass for the session, valid from now. `id` is also its nonce.
    pub fn pass(&self, id: &str) -> Pass {
        let grant = Action::Net("api.example.com:443".parse().unwrap());
        self.pass_on(id, &terms(grant, Some(1), None))
    }

    pub fn pass_on(&self, id: &str, terms: &Terms) -> Pass {
        let binding = self.state.sessions[&self.handle].opening.binding.clone();
        let now = self.now.wall;
        let expires_at = now + SignedDuration::from_secs(LIFETIME);
        let validity = Validity { issued_at: now, not_before: now, expires_at };
        Pass::new(id.into(), &key(1).verifying_key(), binding, terms, validity)
    }

    /// A pass that any session may present, now and after a reboot.
    pub fn unbound_pass(&mut self, id: &str) -> Pass {
        self.verifier.issuers[0].unbound = true;
        let mut pass = self.pass(id);
        pass.holder = Holder::default();
        pass.revocation_binding.epoch = None;
        pass
    }

    /// Verifies and decides, and logs the admission if there is one.
    pub fn present(&mut self, pass: &Pass) -> Result<Handle, Reason> {
        let verified = self.verifier.verify(signed(pass).as_bytes(), self.now.wall);
        let pass = &verified.map_err(|refusal| refusal.reason)?;
        let presentation = Presentation {
            pass,
            session: Some(&self.session),
            role: self.role,
            is_indirect: false,
            now: self.now,
        };
        let admission =
            decide(&self.state, &presentation, &self.capacity).map_err(|refusal| refusal.reason)?;
        let grant = admission.grant;
        self.record(Record::Pass(admission.into()));
        Ok(grant)
    }

    pub fn settle(&mut self, grant: Handle, uses_spent: u64) {
        let (session, pass_id) = (self.session.clone(), "settled".into());
        let settlement = Settlement { session, grant, pass_id, uses_spent, bytes_spent: 0 };
        self.record(Record::Settlement(settlement));
    }

    pub fn revoke(&mut self, revoked: Revoked) {
        self.record(Record::Revocation(Revocation { revoked }));
    }

    pub fn deny(&mut self, target: &str) {
        let mut receipt = Receipt::new(Gate::Kernel, "connect", target.into(), Reason::NoPass);
        receipt.receipt_sequence = self.state.receipts + 1;
        receipt.session = Some(self.session.clone());
        self.record(Record::Receipt(receipt));
    }

    pub fn close_session(&mut self) {
        self.change_session(Change::Closed);
    }

    /// Moves both clocks.
    pub fn wait(&mut self, seconds: u32) {
        self.now.wall += SignedDuration::from_secs(seconds.into());
        self.now.boot_ns += u64::from(seconds) * SECOND_NS;
    }

    pub fn prune(&mut self) {
        self.state.nonces.prune(self.now.wall, self.now.boot_ns);
    }

    /// The daemon starts again from a snapshot, and finds its programs still loaded.
    pub fn restart(&mut self) {
        self.state = serde_json::from_str(&serde_json::to_string(&self.state).unwrap()).unwrap();
        self.record(Record::Start(Start {
            version: "0".into(),
            mode: Mode::Full,
            instance: format!("boot-{}", self.boots),
            horizon_boot_ns: self.now.boot_ns + DEFAULT_MAX_LIFETIME.as_secs() as u64 * SECOND_NS,
        }));
    }

    /// The boot clock starts again, every grant is lost unsettled, and a new session opens.
    pub fn reboot(&mut self) {
        self.boots += 1;
        self.now.boot_ns = SECOND_NS;
        self.restart();
        self.handle = Handle::new(self.state.serial + 1, 1);
        self.session = session_id("node", None, u128::MAX, self.handle);
        let holder = Holder {
            agent_id: Some("agent".into()),
            principal_id: Some("principal".into()),
            workspace_id: Some("workspace".into()),
            runtime_session_id: Some(self.session.to_string()),
        };
        self.change_session(Change::Opened(Box::new(Opening {
            name: "work".into(),
            mode: Mode::Full,
            cgroup: Cgroup { path: "/work".into(), id: 7, level: 1 },
            binding: Binding {
                holder,
                policy_digest: Some("policy".into()),
                state_digest: Some("state".into()),
                epoch: Some("1".into()),
            },
            predicates: [("branch".into(), Value::from("main"))].into(),
            ..Opening::default()
        })));
    }

    pub fn change_session(&mut self, change: Change) {
        let change = SessionChange { session: self.session.clone(), handle: self.handle, change };
        self.record(Record::Session(change.into()));
    }

    pub fn record(&mut self, record: Record) {
        self.log.push((self.now.wall, record.kind(), serde_json::to_string(&record).unwrap()));
        self.state.apply(self.now.wall, &record);
    }
}
