//! Performs operations on the real daemon and kernel.

use std::process::Stdio;
use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use libc::{EACCES, ECONNABORTED, EPERM, EPIPE, SOCK_DGRAM};
use pass_tests::{Cgroup, Errno, Op, Probe, guest};
use serde_json::{Value, json};

use super::daemon::Daemon;
use super::operation::*;
use super::targets::Targets;
use crate::suites::files::rig::Actor;

/// A pass's times are whole milliseconds.
const ROUNDING: Duration = Duration::from_millis(2);

pub struct Driver<'a> {
    pub targets: Targets,
    daemon: &'a mut Daemon,
    sessions: Vec<Session>,
    passes: Vec<Value>,
    /// The life of a brief pass.
    brief: Duration,
    /// The earliest and the latest moment at which the brief pass can end.
    deadline: Option<(Instant, Instant)>,
    has_endings: bool,
    is_network_only: bool,
}

struct Session {
    id: String,
    cgroup: Cgroup,
    stream: Probe,
    datagrams: Probe,
    files: Option<Actor>,
}

/// What the log calls an episode's sessions and passes.
pub struct Ids {
    pub sessions: Vec<String>,
    pub passes: Vec<String>,
}

impl<'a> Driver<'a> {
    pub fn open(
        daemon: &'a mut Daemon,
        mandates: &[Mandate; PAIR],
        is_network_only: bool,
        brief: Duration,
    ) -> Self {
        let (targets, sessions, passes) = (Targets::new(), Vec::new(), Vec::new());
        let mut driver = Self {
            targets,
            daemon,
            sessions,
            passes,
            brief,
            deadline: None,
            has_endings: false,
            is_network_only,
        };
        driver.sessions = mandates.iter().map(|mandate| driver.open_session(mandate)).collect();
        driver
    }

    /// Whether a brief pass may have ended before the sequence came to its expiry.
    pub fn is_late(&self) -> bool {
        self.deadline.is_some_and(|(earliest, _)| Instant::now() >= earliest)
    }

    pub fn perform(&mut self, operation: &Operation) -> Answer {
        self.await_settlements(operation);
        let id = |session: usize| &self.sessions[session].id;
        let (path, request) = match *operation {
            Operation::Issue { session, terms } => return self.issue(session, terms),
            Operation::Present { session, pass } => return self.present(session, pass),
            Operation::Act { session, ref act } => return self.act(session, act),
            Operation::Expire => return self.expire(),
            Operation::RevokePass { pass } => {
                ("revocations", json!({"pass": self.passes[pass]["pass"]["pass_id"]}))
            }
            Operation::RevokeSession { session } => {
                ("revocations", json!({"session": id(session)}))
            }
            Operation::RaiseEpoch { session } => ("revocations", json!({"epoch": id(session)})),
            Operation::Amend { session, ref mandate, reinstate } => (
                "sessions/update",
                json!({"session": id(session), "mandate": self.spell(mandate), "reinstate": reinstate}),
            ),
            Operation::Crash | Operation::Stop | Operation::Restart => {
                match operation {
                    Operation::Crash => self.daemon.node.kill(),
                    Operation::Stop => self.daemon.node.stop(),
                    _ => self.daemon.restart(),
                }
                return Answer::Done;
            }
        };
        self.daemon.post(path, &request);
        Answer::Done
    }

    pub fn close(self) -> Ids {
        if !self.daemon.is_up() {
            self.daemon.restart();
        }
        let close = |Session { id, cgroup, stream, datagrams, files }| {
            drop((stream, datagrams, files));
            self.daemon.post("sessions/close", &json!({"session": id}));
            // The daemon keeps a closed session for as long as its cgroup is there.
            let _ = fs::remove_dir(cgroup.path);
            id
        };
        Ids {
            sessions: self.sessions.into_iter().map(close).collect(),
            passes: self.passes.iter().map(|pass| text(&pass["pass"]["pass_id"])).collect(),
        }
    }

    fn open_session(&mut self, mandate: &Mandate) -> Session {
        let (cgroup, mandate) = (Cgroup::create(), self.spell(mandate));
        let mode = if self.is_network_only { "network-only" } else { "full" };
        let request = json!({"cgroup": cgroup.path, "mode": mode, "mandate": mandate});
        Session {
            id: text(&self.daemon.post("sessions", &request)["id"]),
            stream: cgroup.probe(),
            datagrams: {
                let mut probe = cgroup.probe();
                probe.open(self.targets.address(Target(Kind::Udp, 0)), SOCK_DGRAM).unwrap();
                probe
            },
            files: (!self.is_network_only)
                .then(|| Actor::spawn(&mut cgroup.command(guest::TESTS), Stdio::piped())),
            cgroup,
        }
    }

    fn spell(&self, mandate: &Mandate) -> Value {
        let rule = |(scope, rule): (&Scope, &Rule)| {
            let mut spelled = self.targets.spell(*scope);
            (spelled["uses"], spelled["onRequest"]) = (json!(rule.uses), json!(rule.on_request));
            spelled
        };
        // Naming the probes' program also keeps any other from running without a pass.
        let probes = (!self.is_network_only).then(|| json!({"exec": guest::TESTS}));
        json!({"allow": mandate.iter().map(rule).chain(probes).collect::<Vec<_>>()})
    }

    fn issue(&mut self, session: usize, Terms { scope, uses, bytes, is_brief }: Terms) -> Answer {
        let mut grant = self.targets.spell(scope);
        if let Some(program) = grant.get_mut("exec") {
            *program = json!({"path": program});
        }
        let request = json!({
            "session": self.sessions[session].id,
            "grant": grant,
            "uses": uses,
            "bytes": bytes,
            "ttl_ms": is_brief.then_some(self.brief.as_millis()),
        });
        let before = Instant::now();
        self.passes.push(self.daemon.post("passes/issue", &request));
        if is_brief {
            let ends = |issued| issued + self.brief;
            self.deadline = Some((ends(before) - ROUNDING, ends(Instant::now()) + ROUNDING));
        }
        Answer::Done
    }

    fn present(&mut self, session: usize, pass: usize) -> Answer {
        let (path, before) =
            (format!("passes/present?session={}", self.sessions[session].id), Instant::now());
        let reason = text(&self.daemon.post(&path, &self.passes[pass])["reason"]);
        // The daemon carries the deadline over to the boot clock by two readings within this call.
        if let Some((_, latest)) = &mut self.deadline {
            *latest += before.elapsed();
        }
        match &*reason {
            "AUTHORIZED" => Answer::Done,
            // The model does not tell what about a scope the mandate fails to name.
            _ if reason.ends_with("_NOT_ALLOWED") => Answer::Refused("NOT_ALLOWED".into()),
            _ => Answer::Refused(reason),
        }
    }

    fn expire(&mut self) -> Answer {
        let (_, latest) = self.deadline.take().expect("a brief pass was issued");
        thread::sleep(latest.saturating_duration_since(Instant::now()));
        Answer::Done
    }

    /// An ended grant stays on the books, and keeps its share of a budget, until the daemon has
    /// read its last receipt. The model knows no such delay. Acts are never held back for it.
    fn await_settlements(&mut self, next: &Operation) {
        use Operation::*;
        if matches!(next, Present { .. } | RevokePass { .. }) && mem::take(&mut self.has_endings) {
            self.daemon.post("log/sync", &Value::Null);
        }
        self.has_endings |=
            matches!(next, RevokePass { .. } | RevokeSession { .. } | RaiseEpoch { .. } | Expire);
    }

    fn act(&mut self, session: usize, act: &Act) -> Answer {
        let (Session { stream, datagrams, files, .. }, targets) =
            (&mut self.sessions[session], &self.targets);
        let mut on_files =
            |request: String| files.as_mut().expect("it is in full mode").tries(request);
        let (outcome, denials): (_, &[i32]) = match *act {
            Act::Connect(to) => (stream.connect(targets.address(to)), &[EPERM]),
            Act::Send(ref text) => (stream.write(text), &[EPIPE, ECONNABORTED]),
            Act::Datagram { to, ref text, from_new_socket: true } => {
                (datagrams.udp(targets.address(to), text), &[EPERM])
            }
            Act::Datagram { to, ref text, from_new_socket: false } => {
                (datagrams.call(Op::SendTo(targets.address(to), text.clone())), &[EPERM])
            }
            Act::Open(file) => (on_files(format!("hold {}", targets.path(file))), &[EACCES]),
            Act::Write => (on_files("pwrite".into()), &[EACCES]),
            Act::Execute(program) => {
                let status = on_files(format!("run {}", targets.path(program)));
                assert!(matches!(status, Ok(1) | Err(_)), "the program ended with {status:?}");
                (status, &[EACCES])
            }
        };
        match outcome {
            Ok(_) => Answer::Done,
            Err(Errno(errno)) if denials.contains(&errno) => Answer::Denied,
            Err(errno) => Answer::Refused(format!("{errno:?}")),
        }
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_else(|| panic!("{value} is no string")).into()
}
