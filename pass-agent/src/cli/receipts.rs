//! `receipts list` and `receipts verify`.

use std::{
    collections::HashMap,
    io::{self, BufWriter, Write as _},
    path::PathBuf,
    process::ExitCode,
};

use anyhow::{Context as _, Result, ensure};
use clap::Subcommand;
use pass_common::{
    chain::{Audit, Header},
    record::{Change, Receipt, SessionChange, Text},
};

use super::{Context, output, proof};
use crate::{client::Client, keys, log, protocol, text};

#[derive(Subcommand)]
pub enum Command {
    /// Show commits and denials, oldest first
    #[command(after_help = "Example:\n  sudo pass-agent receipts list --session build")]
    List {
        /// Only those of sessions with this name or id
        #[arg(long, value_name = "NAME")]
        session: Option<String>,
    },
    /// Write a session's proof bundle: its receipts, passes, mandate, approvals and outcomes
    #[command(
        after_help = "Example:\n  sudo pass-agent receipts export --session build --out proof.jsonl"
    )]
    Export {
        /// The newest session of this name, or the one with this id
        #[arg(long, value_name = "NAME")]
        session: String,
        /// Write to this file, and not to standard output
        #[arg(long, value_name = "FILE")]
        out: Option<PathBuf>,
    },
    /// Check that no record was edited, removed, moved or cut off. Needs no daemon
    #[command(
        after_help = "Examples:\n  sudo pass-agent receipts verify\n  pass-agent receipts verify proof.jsonl --key node.pub.pem"
    )]
    Verify {
        /// A proof bundle, or a log's directory if it is not this node's
        #[arg(value_name = "BUNDLE|DIR")]
        log: Option<PathBuf>,
        /// The public key of the node that wrote it
        #[arg(long, value_name = "PEM")]
        key: Option<PathBuf>,
        /// A copy of head.json that was kept elsewhere, to detect a rollback
        #[arg(long, value_name = "FILE")]
        checkpoint: Option<PathBuf>,
    },
}

impl Command {
    pub fn execute(self, context: &Context) -> Result<ExitCode> {
        if !matches!(self, Self::Verify { log: Some(_), .. })
            && let Ok(Some(mut client)) = Client::connect_if_running(&context.paths)
        {
            client.post::<()>(protocol::SYNC, &())?;
        }
        match self {
            Self::List { session } => list(context, session.as_deref()),
            Self::Export { session, out } => proof::export(context, &session, out.as_deref()),
            Self::Verify { log, key, checkpoint } => verify(context, log, key, checkpoint),
        }
    }
}

fn list(context: &Context, wanted: Option<&str>) -> Result<ExitCode> {
    let (mut names, mut out) =
        (HashMap::<Text, String>::new(), BufWriter::new(io::stdout().lock()));
    log::for_each_line(&context.paths.log(), |line| {
        let header = Header::parse(line)
            .context("a line is not a record; run `pass-agent receipts verify`")?;
        if header.kind == "session"
            && let SessionChange { session, change: Change::Opened(opening), .. } =
                serde_json::from_str(line)?
        {
            names.insert(session, opening.name);
        }
        if header.kind != "receipt" {
            return Ok(());
        }
        let receipt: Receipt = serde_json::from_str(line)?;
        let name = receipt.session.as_ref().and_then(|id| names.get(id)).map(String::as_str);
        if wanted.is_some() && wanted != name && wanted != receipt.session.as_deref() {
            Ok(())
        } else if context.output.json {
            Ok(output::write_json(&mut out, line)?)
        } else {
            Ok(writeln!(out, "{}", text::for_terminal(&describe(header.time, name, &receipt)))?)
        }
    })?;
    out.flush()?;
    let is_known = |wanted: &str| names.iter().any(|(id, name)| [&**id, name].contains(&wanted));
    ensure!(
        wanted.is_none_or(is_known),
        "the log has no session {:?}; leave out --session to see them all",
        wanted.unwrap_or_default()
    );
    Ok(ExitCode::SUCCESS)
}

fn describe(time: &str, session: Option<&str>, receipt: &Receipt) -> String {
    let Receipt { operation, target, reason, count, .. } = receipt;
    let mut line = format!("{time}  {}  {reason}  {operation} {target}", session.unwrap_or("-"));
    line.extend((*count > 1).then(|| format!(" ({count} times)")));
    line.extend(
        receipt
            .process
            .as_ref()
            .zip(receipt.pid)
            .map(|(process, pid)| format!("  by {process}[{pid}]")),
    );
    line.extend(receipt.pass_id.as_ref().map(|id| format!("  {id}")));
    line.extend(receipt.review_id.as_ref().map(|id| format!("  {id}")));
    line.extend(receipt.detail.as_ref().map(|detail| format!("  {detail}")));
    line
}

fn verify(
    context: &Context,
    log: Option<PathBuf>,
    key: Option<PathBuf>,
    checkpoint: Option<PathBuf>,
) -> Result<ExitCode> {
    let directory = log.unwrap_or_else(|| context.paths.log());
    let key = keys::read_public(&key.unwrap_or_else(|| context.paths.node_public_key()))?;
    if directory.is_file() || directory == std::path::Path::new("-") {
        return proof::verify(context, &directory, key);
    }
    // The head first: the daemon may be writing, and the log is never behind its head.
    let heads: Vec<_> = log::saved_head(&directory)?
        .into_iter()
        .chain(checkpoint.as_deref().map(log::read_head).transpose()?)
        .collect();
    let mut audit = Audit::new(key, &heads)?;
    let torn = log::for_each_line(&directory, |line| Ok(audit.line(line)?))?;
    let summary = audit.finish()?;
    ensure!(!(torn && heads.is_empty()), "the log is cut off in the middle of a record");

    context.output.show(&summary, |summary| {
        let (records, unsigned) = (summary.records, summary.records - summary.signed_through);
        let state = if summary.closed { "closed" } else { "open" };
        let mut lines = vec![format!(
            "The log verifies: {records} records, {} of them receipts. It is {state}.",
            summary.receipts
        )];
        lines.extend((summary.pruned > 0).then(|| {
            format!(
                "Its first {} records were removed for their age or size, as it says itself.",
                summary.pruned
            )
        }));
        lines.extend((unsigned > 0).then(|| {
            format!(
                "Its last {unsigned} records are under no checkpoint yet, so they prove nothing."
            )
        }));
        lines
            .extend((summary.gaps > 0).then(|| {
                format!("It marks {} gaps, where receipts may be missing.", summary.gaps)
            }));
        lines
    })
}
