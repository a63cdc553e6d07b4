//! `receipts export`, and `receipts verify` on a bundle.

use std::{
    collections::HashSet,
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
    process::ExitCode,
};

use anyhow::{Context as _, Result, ensure};
use ed25519_dalek::VerifyingKey;
use pass_common::{
    chain::{Audit, Header},
    proof::{Check, Lines, Report},
    record::{Change, Record, Revocation, Revoked, SessionChange, Text},
    statement::Statement,
};
use serde::Deserialize;

use super::Context;
use crate::{keys, log, text::word, views::verification::Evidence};

/// Writes the newest session of that name, or the one with that id. The manifest vouches that no
/// record of it is missing, so the whole log is verified on the way. This node signs it, whichever wrote that log.
pub fn export(
    context: &Context,
    logs: Vec<Evidence>,
    wanted: &str,
    out: Option<&Path>,
) -> Result<ExitCode> {
    let key = keys::read_private(&context.paths.node_key())?;
    let mut found = Vec::new();
    for evidence in logs {
        let mut selection = None;
        log::for_each_line(&evidence.directory, |line| {
            if let Some(Header { kind: kind @ ("session" | "pass" | "mandate"), time, .. }) =
                Header::parse(line)
            {
                let record = Record::parse(kind, line).context("a record's kind is unknown")??;
                Selection::note(&mut selection, record, time, wanted);
            }
            Ok(())
        })?;
        found.extend(selection.map(|selection| (selection, evidence)));
    }
    let newest = found.into_iter().max_by(|(one, _), (other, _)| one.opened.cmp(&other.opened));
    let (mut selection, evidence) = newest.with_context(|| {
        format!("the log has no session {wanted:?}; `pass-agent receipts list` shows the names")
    })?;
    let Evidence { directory, key: writer, mut kept } = evidence;
    kept.extend(log::saved_head(&directory)?);

    let mut sink: BufWriter<Box<dyn Write>> = BufWriter::new(match out {
        Some(path) => Box::new(
            File::create(path).with_context(|| format!("cannot write {}", path.display()))?,
        ),
        None => Box::new(io::stdout().lock()),
    });
    let (mut audit, mut lines) = (Audit::new(writer, &kept)?, Lines::default());
    log::for_each_line(&directory, |line| {
        audit.line(line)?;
        if selection.holds(line)? {
            // What a terminal would act on is escaped, which means the same in JSON.
            let line = super::output::escape_json(line);
            lines.add(&line);
            writeln!(sink, "{line}")?;
        }
        Ok(())
    })?;
    let manifest = lines.manifest(selection.session, audit.tip());
    audit.finish()?;
    writeln!(sink, "{}", serde_json::to_string(&Statement::sign(&manifest, &key)?)?)?;
    sink.flush()?;
    Ok(ExitCode::SUCCESS)
}

pub fn verify(context: &Context, bundle: &Path, key: VerifyingKey) -> Result<ExitCode> {
    let (mut check, source) =
        (Check::new(key), if bundle == "-" { Path::new("/dev/stdin") } else { bundle });
    let file = File::open(source).with_context(|| format!("cannot read {}", bundle.display()))?;
    let torn = log::read_lines(file, |line| Ok(check.line(line)?))?;
    ensure!(!torn, "the bundle is cut off in the middle of a line");
    context.output.show(&check.finish()?, |report| {
        let Report { name, session, records, passes, commits, denials, outcomes, gaps, .. } = report;
        let extent = if report.closed { "the whole session" } else { "the session up to the export; it was still open" };
        let mut lines = vec![
            format!("The proof of {name} ({session}) verifies: {records} records, {extent}."),
            format!("{passes} passes, {commits} commits, {outcomes} outcomes, {denials} denials, {gaps} gaps."),
        ];
        lines.extend((report.observed > 0).then(|| format!("The session was NOT ENFORCED: {} of the commits had no pass of their own.", report.observed)));
        for approval in &report.approvals {
            let (who, what) = (format!("{} ({})", approval.approver, approval.key_id), &approval.action);
            lines.push(format!("{:.0}  {who} decided {} on {}: {what}", approval.time, word(&approval.decision), approval.review_id));
        }
        lines
    })
}

/// One session, and the ids by which the node's other records bear on it.
struct Selection {
    session: Text,
    opened: String,
    ids: HashSet<String>,
}

impl Selection {
    fn note(found: &mut Option<Self>, record: Record, time: &str, wanted: &str) {
        match (record, found.as_mut()) {
            (Record::Session(change), _) => {
                if let SessionChange { session, change: Change::Opened(opening), .. } = *change
                    && (opening.name == wanted || &*session == wanted)
                {
                    let holder = opening.binding.holder;
                    *found = Some(Self {
                        ids: [holder.agent_id, holder.principal_id].into_iter().flatten().collect(),
                        opened: time.into(),
                        session,
                    });
                }
            }
            (Record::Mandate(attached), Some(found)) if attached.session == found.session => {
                found.ids.extend(attached.mandate.mandate.id())
            }
            (Record::Pass(admission), Some(found)) if admission.session == found.session => {
                let fingerprint = admission.lease.map(|lease| lease.action_hash.to_string());
                found.ids.extend(
                    admission
                        .credentials
                        .into_iter()
                        .chain(fingerprint)
                        .chain([admission.pass.pass_id.to_string()]),
                );
            }
            _ => {}
        }
    }

    fn holds(&mut self, line: &str) -> Result<bool> {
        #[derive(Deserialize)]
        struct Owned {
            session: Option<Text>,
        }
        let Some(Header { kind, .. }) = Header::parse(line) else { return Ok(false) };
        Ok(match kind {
            "snapshot" | "checkpoint" | "start" | "fleet" => false,
            "price" => true,
            "credential" | "resumption" | "revocation" => {
                match Record::parse(kind, line).context("a record's kind is unknown")?? {
                    Record::Credential(held) => {
                        let is_ours = self.ids.contains(&held.credential.subject);
                        self.ids.extend(is_ours.then_some(held.credential.id));
                        is_ours
                    }
                    Record::Resumption(resumption) => self.ids.contains(&resumption.mandate),
                    Record::Revocation(Revocation { revoked }) => self.is_touched_by(revoked),
                    _ => false,
                }
            }
            // A gap that names no session may be any session's.
            _ if kind == "gap" || line.contains(&*self.session) => {
                match serde_json::from_str::<Owned>(line)?.session {
                    Some(session) => session == self.session,
                    None => kind == "gap",
                }
            }
            _ => false,
        })
    }

    fn is_touched_by(&self, revoked: Revoked) -> bool {
        match revoked {
            Revoked::Session(id) | Revoked::Epoch(Some(id)) => id == self.session,
            Revoked::Epoch(None) | Revoked::Approver(_) => true,
            Revoked::Fingerprint(hash) => self.ids.contains(&hash.to_string()),
            Revoked::Pass(id)
            | Revoked::Identity(id)
            | Revoked::Credential(id)
            | Revoked::Suspension(id)
            | Revoked::Withdrawal(id) => self.ids.contains(&id),
        }
    }
}
