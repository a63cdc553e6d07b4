//! Verifying a log's directory, and saying what that showed.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use ed25519_dalek::VerifyingKey;
use pass_common::chain::{Audit, Head, Summary};

use crate::log;

/// A log, and what it is checked against.
pub struct Evidence {
    pub directory: PathBuf,
    pub key: VerifyingKey,
    /// Heads from somewhere else.
    pub kept: Vec<Head>,
}

/// `each` sees every line, also after one that fails.
pub fn verify(
    Evidence { directory, key, kept }: &Evidence,
    mut each: impl FnMut(&str) -> Result<()>,
) -> Result<Summary> {
    // The head first: the daemon may be writing, and the log is never behind its head.
    let heads = log::saved_head(directory)
        .map(|own| own.into_iter().chain(kept.clone()).collect::<Vec<_>>());
    let has_head = heads.as_ref().is_ok_and(|heads| !heads.is_empty());
    let mut audit = heads.and_then(|heads| Ok(Audit::new(*key, &heads)?));
    let torn = log::for_each_line(directory, |line| {
        if let Ok(Err(error)) = audit.as_mut().map(|audit| audit.line(line)) {
            audit = Err(error.into());
        }
        each(line)
    });
    let (audit, torn) = (audit?, torn?);
    let summary = audit.finish()?;
    ensure!(has_head || !torn, "the log is cut off in the middle of a record");
    Ok(summary)
}

pub fn describe(summary: &Summary) -> Vec<String> {
    let (records, unsigned) = (summary.records, summary.records - summary.signed_through);
    let state = if summary.closed { "closed" } else { "open" };
    let mut lines = vec![format!(
        "The log verifies: {records} records, {} of them receipts. It is {state}.",
        summary.receipts
    )];
    lines.extend((summary.pruned > 0).then(|| {
        format!("The first {} were pruned, and the node has signed that.", summary.pruned)
    }));
    lines.extend((unsigned > 0).then(|| {
        format!("Its last {unsigned} records are under no checkpoint yet, so they prove nothing.")
    }));
    lines.extend(
        (summary.gaps > 0)
            .then(|| format!("It marks {} gaps, where receipts may be missing.", summary.gaps)),
    );
    lines
}
