use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::{Cgroup, Probe, Reply, Run, guest};

/// A session on a cgroup that the test made. It stays valid across restarts of its node.
pub struct Session {
    pub name: String,
    pub cgroup: Cgroup,
    root_option: Vec<String>,
}

/// A pass in a file.
pub struct Pass {
    pub path: String,
}

/// Receipts, as `receipts list --json` prints them.
#[derive(Debug)]
pub struct Receipts(pub Vec<Value>);

impl Session {
    #[track_caller]
    pub(crate) fn open(root_option: &[String], name: &str, grants: &str) -> Self {
        let (name, cgroup) = (name.into(), Cgroup::create());
        let session = Self { name, cgroup, root_option: root_option.into() };
        let (name, path) = (&session.name, &session.cgroup.path);
        let mode = if guest::is_under_landlock() { "--network-only" } else { "" };
        session.cli(&format!("session open {name} --cgroup {path} {mode} {grants}")).ok();
        session
    }

    /// A probe client in this session.
    pub fn probe(&self) -> Probe {
        self.cgroup.probe()
    }

    /// Runs a shell script in this session.
    pub fn sh(&self, script: &str) -> Reply {
        self.cgroup.command("sh").args(["-c", script]).reply()
    }

    /// Issues a pass for this session, without presenting it.
    #[track_caller]
    pub fn issue(&self, flags: &str) -> Pass {
        Pass::new(self.cli(&format!("issue --session {} {flags}", self.name)).ok().stdout)
    }

    /// Presents a pass in this session's name. The reply holds the verdict as JSON.
    pub fn present(&self, pass: &Pass) -> Reply {
        self.cli(&format!("present {} --session {} --json", pass.path, self.name))
    }

    /// Issues a pass and presents it, which must succeed.
    #[track_caller]
    pub fn grant(&self, flags: &str) -> Pass {
        let pass = self.issue(flags);
        self.present(&pass).ok();
        pass
    }

    /// Revokes all of this session's passes.
    #[track_caller]
    pub fn revoke(&self) {
        self.cli(&format!("revoke --session {}", self.name)).ok();
    }

    #[track_caller]
    pub fn close(&self) {
        self.cli(&format!("session close {}", self.name)).ok();
    }

    /// This session's line of `session list`.
    #[track_caller]
    pub fn describe(&self) -> Value {
        let mut all = self.cli("session list --json").ok().json_lines().into_iter();
        all.find(|line| line["name"] == self.name).expect("the session is not listed")
    }

    /// This session's receipts so far.
    pub fn receipts(&self) -> Receipts {
        let args = format!("receipts list --session {} --json", self.name);
        Receipts(self.cli(&args).ok().json_lines())
    }

    fn cli(&self, args: &str) -> Reply {
        Command::new(guest::AGENT).args(&self.root_option).args(args.split_whitespace()).reply()
    }
}

impl Pass {
    /// Saves any bytes as a pass file.
    pub fn new(contents: impl AsRef<[u8]>) -> Self {
        Self { path: guest::file(contents) }
    }

    pub fn text(&self) -> String {
        fs::read_to_string(&self.path).unwrap()
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    pub fn id(&self) -> String {
        self.json()["pass"]["pass_id"].as_str().expect("a pass has an id").into()
    }

    /// A changed copy, neither hashed nor signed again.
    pub fn edited(&self, edit: impl FnOnce(&mut Value)) -> Self {
        let mut json = self.json();
        edit(&mut json);
        Self::new(json.to_string())
    }
}

impl Receipts {
    /// Those whose `field` is `value`.
    pub fn with(&self, field: &str, value: impl ToString) -> Self {
        let value = value.to_string();
        let number = value.parse::<u64>().ok();
        let matches = |receipt: &&Value| {
            receipt[field] == value || number.is_some_and(|number| receipt[field] == number)
        };
        Self(self.0.iter().filter(matches).cloned().collect())
    }

    /// Commits under the passes that the test asked for.
    pub fn committed(&self) -> Self {
        let Self(mut receipts) = self.with("commit_result", "committed");
        receipts.retain(|receipt| receipt["base"] != true);
        Self(receipts)
    }

    pub fn denied(&self) -> Self {
        self.with("commit_result", "denied")
    }

    /// How many events they stand for, since repeats of a denial are merged.
    pub fn count(&self) -> u64 {
        self.0.iter().map(|receipt| receipt["count"].as_u64().unwrap_or(1)).sum()
    }
}
