//! What a member may ask for as base passes, which no mandate and no ceiling judges.

use std::{fs, os::unix::fs::MetadataExt as _, path::Path};

use anyhow::{Result, ensure};
use pass_common::{action::Action, record::Member};

/// How the name of a command's private directory starts.
pub const PRIVATE_STEM: &str = "pass-agent-";

/// Whether this is such a directory, as `run` has just made it.
pub fn is_private_directory(path: &Path) -> bool {
    path.file_name()
        .is_some_and(|name| name.as_encoded_bytes().starts_with(PRIVATE_STEM.as_bytes()))
        && fs::read_dir(path).is_ok_and(|mut entries| entries.next().is_none())
}

/// Only what `run` itself would ask for. Call it with the member's rights.
pub fn base(member: &Member, runner: u32, asked: &[Action]) -> Result<Vec<Action>> {
    let identity = |path: &str| fs::metadata(path).ok().map(|file| (file.dev(), file.ino()));
    let is_stream = |path: &str| {
        // The link's mode says whether the descriptor is open for writing.
        let links = (0..3).map(|number| format!("/proc/{runner}/fd/{number}"));
        let mut written = links
            .filter(|link| fs::symlink_metadata(link).is_ok_and(|link| link.mode() & 0o200 != 0));
        identity(path).is_some_and(|file| written.any(|link| identity(&link) == Some(file)))
    };
    ensure!(asked.len() <= 32, "a member's session asks for 32 base passes at most");
    for action in asked {
        let is_usual = match action {
            Action::Write(path) => {
                path.prefix().is_none()
                    && is_private_directory(Path::new(path.as_str()))
                    && fs::symlink_metadata(path.as_str())
                        .is_ok_and(|file| file.uid() == member.account.uid)
            }
            Action::Stream(path) => is_stream(path.as_str()),
            action => matches!(action, Action::Exec(_)),
        };
        ensure!(is_usual, "a member cannot have {action} as a base pass");
    }
    let ceiling = &member.ceiling;
    let may_run = |program: &Action| {
        let is_real = Path::new(&program.target())
            .canonicalize()
            .is_ok_and(|real| real == Path::new(&program.target()));
        // A bound on a rule would not hold for a base pass.
        let unbounded = ceiling
            .rule_for(program, !is_real)
            .filter(|found| found.rule.uses.is_none() && found.rule.ttl.is_none());
        ceiling.leaves_open(program) || unbounded.is_some()
    };
    Ok(asked
        .iter()
        .filter(|action| !matches!(action, Action::Exec(_)) || may_run(action))
        .cloned()
        .collect())
}
