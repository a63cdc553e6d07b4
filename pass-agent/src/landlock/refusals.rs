//! What the session's first process has refused, for `run`'s summary. These have no receipts.

use std::{
    collections::HashSet,
    fs::File,
    io::Write as _,
    os::unix::{ffi::OsStrExt as _, fs::FileExt as _},
    path::Path,
    sync::Mutex,
};

use anyhow::Result;
use nix::sys::memfd::{MFdFlags, memfd_create};
use pass_common::{
    action::Action,
    reason::Reason,
    state::{Denial, Session},
};

use crate::text;

pub struct Refusals {
    /// One a line. `run` shares it, so that they outlast a first process that is killed.
    file: File,
    seen: Mutex<HashSet<String>>,
}

impl Refusals {
    pub fn new() -> Result<Self> {
        Ok(Self {
            file: memfd_create(c"refusals", MFdFlags::MFD_CLOEXEC)?.into(),
            seen: Mutex::default(),
        })
    }

    pub fn note(
        &self,
        operation: &str,
        target: &Path,
        detail: Option<String>,
        needs: Option<Action>,
    ) {
        let target = text::from_bytes(target.as_os_str().as_bytes());
        let mut seen = self.seen.lock().expect("no holder panics");
        if seen.len() < Session::DENIALS && seen.insert(target.clone()) {
            let denial = Denial {
                operation: operation.into(),
                target,
                reason: Reason::NoPass,
                detail,
                needs,
                review_id: None,
                count: 1,
            };
            let line = serde_json::to_string(&denial).expect("a denial is plain JSON") + "\n";
            let _ = (&self.file).write_all(line.as_bytes());
        }
    }

    pub fn all(&self) -> Result<Vec<Denial>> {
        let mut lines = vec![0; self.file.metadata()?.len() as usize];
        self.file.read_exact_at(&mut lines, 0)?;
        Ok(serde_json::Deserializer::from_slice(&lines).into_iter().map_while(Result::ok).collect())
    }
}
