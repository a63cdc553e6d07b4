//! What each of the six panels lists.

use std::{cmp::Reverse, rc::Rc};

use indicatif::{DecimalBytes, HumanCount};
use jiff::Timestamp;
use pass_common::{
    decision::Now,
    pass::UNLIMITED,
    reason::Reason,
    record::{Receipt, Text},
    review::{Item, Status},
    state::{Grant, Session, State},
};
use serde::Serialize;

use super::traffic::{Activity, RATE_SECONDS, Seen, Traffic};
use crate::{
    log::ShownLane,
    views::words::{self, NOT_ENFORCING, counted},
};

/// More than anyone scrolls through. The filter leads to the rest.
const MAX_ROWS: usize = 200;

#[derive(Serialize)]
pub struct Board {
    pub(super) sessions: usize,
    pub(super) observing: usize,
    pub(super) panels: [Panel; 6],
    /// For each lane, from the last whole second backwards.
    #[serde(skip)]
    pub(super) rates: [Vec<u64>; 4],
}

#[derive(Serialize)]
pub(super) struct Panel {
    pub title: &'static str,
    /// A figure for the whole panel.
    pub summary: String,
    pub rows: Vec<Row>,
}

/// Its texts are as the agent chose them, not yet escaped.
#[derive(Clone, Serialize)]
pub(super) struct Row {
    pub session: String,
    pub session_id: Text,
    /// What the narrow column calls its session.
    #[serde(skip)]
    pub label: String,
    pub what: String,
    pub tag: String,
    /// All that fits on one line.
    pub line: String,
    #[serde(skip)]
    pub tone: Option<ShownLane>,
    /// Stays the same while the row moves.
    #[serde(skip)]
    pub key: String,
    #[serde(skip)]
    pub subject: Subject,
}

#[derive(Clone)]
pub(super) enum Subject {
    /// Its id, and facts about it.
    Pass(Text, Vec<(&'static str, String)>),
    Review(Box<Item>),
    Receipt(Timestamp, Rc<Receipt>),
    Note,
}

/// One session as the panels see it. One that has ended has no `live` part.
struct Source<'a> {
    id: &'a Text,
    activity: &'a Activity,
    live: Option<&'a Session>,
}

impl Board {
    pub(super) fn new(
        Traffic { state, sessions }: &Traffic,
        wanted: Option<&str>,
        now: Now,
    ) -> Self {
        let sources = sessions.iter().filter(|(id, activity)| {
            wanted.is_none_or(|wanted| [&***id, &activity.name].contains(&wanted))
        });
        let mut sources: Vec<_> = sources
            .map(|(id, activity)| Source {
                id,
                activity,
                live: state.session(id).map(|(_, session)| session),
            })
            .collect();
        sources.sort_by_key(|source| (&source.activity.name, source.id));
        let open =
            || sources.iter().filter_map(|source| source.live).filter(|session| session.open);
        let mut rates = ShownLane::ALL.map(|_| vec![0; RATE_SECONDS]);
        for (second, counts) in sources.iter().flat_map(|source| &source.activity.rates) {
            if let Ok(age @ ..RATE_SECONDS) = usize::try_from(now.wall.as_second() - 1 - second) {
                rates.iter_mut().zip(counts).for_each(|(rate, count)| rate[age] += count);
            }
        }
        let passing = recent(&sources, &[ShownLane::Fast, ShownLane::Observed], |_, _| true);
        Self {
            sessions: open().count(),
            observing: open().filter(|session| session.opening.observing).count(),
            panels: [
                valid(&sources, state, now),
                Panel { title: "Passing locally", summary: String::new(), rows: passing },
                slowed(&sources, now.wall),
                consumed(&sources, state, now),
                awaiting(&sources),
                failed(&sources),
            ],
            rates,
        }
    }
}

impl Source<'_> {
    fn name(&self) -> &str {
        if self.activity.name.is_empty() { "-" } else { &self.activity.name }
    }

    /// The name that `run` makes up says less than the agent's.
    fn label(&self) -> &str {
        let number = self.name().strip_prefix("run-").filter(|number| number.len() == 8);
        let is_made_up = number.is_some_and(|number| u32::from_str_radix(number, 16).is_ok());
        self.activity.agent.rsplit('/').next().filter(|_| is_made_up).unwrap_or(self.name())
    }

    fn row(&self, what: String, tag: String, tone: Option<ShownLane>) -> Row {
        let (session, session_id) = (self.name().to_owned(), self.id.clone());
        let (line, key) = (format!("{session}  {what}  {tag}"), format!("{session_id} {what}"));
        Row {
            session,
            session_id,
            label: self.label().into(),
            what,
            tag,
            line,
            tone,
            key,
            subject: Subject::Note,
        }
    }

    fn receipt_row(&self, Seen { time, receipt, .. }: &Seen, tag: String) -> Row {
        let row = self.row(words::deed(receipt), tag, Some(ShownLane::of(receipt)));
        let line =
            words::receipt(&time.strftime("%H:%M:%S").to_string(), Some(self.name()), receipt);
        Row { line, subject: Subject::Receipt(*time, receipt.clone()), ..row }
    }

    fn pass_row(
        &self,
        grant: &Grant,
        uses_spent: u64,
        tag: String,
        tone: Option<ShownLane>,
    ) -> Row {
        let (lease, id) = (&grant.lease, &grant.first_pass_id);

        let of = if lease.uses == UNLIMITED {
            String::new()
        } else {
            format!(" of {}", HumanCount(lease.uses))
        };
        let renewed =
            if lease.renew_until_boot_ns.is_some() { ", unless it is renewed" } else { "" };
        let facts = [
            ("allows", Some(lease.action.to_string())),
            ("session", Some(self.name().into())),
            ("agent", Some(self.activity.agent.clone())),
            ("mandate", self.live.and_then(|session| session.policy.as_ref()?.mandate.id())),
            ("uses spent", Some(format!("{}{of}", HumanCount(uses_spent)))),
            ("may send", lease.bytes.map(|bytes| DecimalBytes(bytes).to_string())),
            ("expires", Some(format!("{:.0}{renewed}", grant.pass.expires_at))),
            ("approved in", lease.review.clone()),
            ("pass", Some(id.to_string())),
        ];
        let facts = facts.into_iter().filter_map(|(label, value)| Some((label, value?))).collect();
        let row = self.row(words::brief(&lease.action), tag, tone);
        let line = format!("{}  agent {}", row.line.trim_end(), self.activity.agent);
        Row { line, key: id.to_string(), subject: Subject::Pass(id.clone(), facts), ..row }
    }

    fn grants<'a>(&'a self, state: &'a State) -> impl Iterator<Item = &'a Grant> {
        let handles = self.live.into_iter().flat_map(|session| &session.grants);
        handles.filter_map(|handle| state.grants.get(handle)).filter(|grant| !grant.lease.base)
    }
}

fn is_valid(grant: &Grant, state: &State, now: Now) -> bool {
    let is_in_time = now.boot_ns < grant.deadline_boot_ns && now.wall < grant.pass.expires_at;
    is_in_time && grant.uses_spent < grant.lease.uses && state.stands(grant)
}

fn valid(sources: &[Source], state: &State, now: Now) -> Panel {
    let (mut rows, mut count) = (Vec::new(), 0);
    for source in sources {
        let Some(session) = source.live.filter(|session| session.open) else { continue };
        let grants: Vec<_> =
            source.grants(state).filter(|grant| is_valid(grant, state, now)).collect();
        count += grants.len() as u64;
        let note = match session.drift {
            _ if session.opening.observing => {
                Some((NOT_ENFORCING.into(), Some(ShownLane::Observed)))
            }
            Some(drift) if grants.is_empty() => {
                Some((format!("no passes: {}", short(drift)), Some(ShownLane::Slow)))
            }
            _ => grants.is_empty().then(|| ("no passes".into(), None)),
        };

        rows.extend(note.map(|(what, tone)| source.row(what, String::new(), tone)));
        rows.extend(grants.into_iter().take(MAX_ROWS.saturating_sub(rows.len())).map(|grant| {
            let tag = match grant.lease.uses {
                UNLIMITED => String::new(),
                uses => format!("{} left", HumanCount(uses - grant.uses_spent)),
            };
            source.pass_row(grant, grant.uses_spent, tag, Some(ShownLane::Fast))
        }));
    }
    Panel { title: "Valid passes", summary: counted(count, "pass"), rows }
}

fn slowed(sources: &[Source], now: Timestamp) -> Panel {
    let reviews = sources.iter().flat_map(|source| {
        source
            .live
            .into_iter()
            .flat_map(|session| session.reviews.values())
            .map(move |review| (source, review))
    });
    let mut open: Vec<_> =
        reviews.filter(|(_, review)| review.status(now) == Status::Open).collect();
    open.sort_by_key(|(_, review)| (review.item.expires_at, &review.item.id));
    let waiting = open.iter().take(MAX_ROWS).map(|(source, review)| {
        let Item { id, action, reason, detail, approvals_needed, .. } = &review.item;
        let row = source.row(words::brief(action), short(*reason), Some(ShownLane::Slow));
        let so_far = (*approvals_needed > 1)
            .then(|| format!(" ({} of {approvals_needed} approvals)", review.approvers.len()));
        let line = format!("{}  {}{}: {detail}", row.session, row.what, so_far.unwrap_or_default());
        Row {
            line,
            key: id.clone(),
            subject: Subject::Review(Box::new(review.item.clone())),
            ..row
        }
    });
    let status = |source: &Source, receipt: &Receipt| {
        Some(source.live?.reviews.get(receipt.review_id.as_ref()?)?.status(now))
    };
    let mut over = recent(sources, &[ShownLane::Slow], |source, seen| {
        status(source, &seen.receipt) != Some(Status::Open)
    });
    for row in &mut over {
        let source = sources.iter().find(|source| *source.id == row.session_id);
        if let (Subject::Receipt(_, receipt), Some(source)) = (&row.subject, source) {
            row.tag = status(source, receipt)
                .map_or(std::mem::take(&mut row.tag), |over| crate::text::word(&over));
        }
        row.tone = None;
    }
    let summary = if open.is_empty() { String::new() } else { format!("{} waiting", open.len()) };
    Panel { title: "Slowed, and why", summary, rows: waiting.chain(over).collect() }
}

fn consumed(sources: &[Source], state: &State, now: Now) -> Panel {
    // A spent grant stays in the ledger while its connections may, and is settled later.
    let all = sources.iter().flat_map(|source| {
        let unsettled = source.grants(state).filter(|grant| !is_valid(grant, state, now));
        let settled = source
            .activity
            .consumed
            .iter()
            .map(|(time, grant, settled)| (*time, grant, settled.uses_spent));
        (unsettled.map(|grant| (now.wall, grant, grant.uses_spent)).chain(settled))
            .map(move |(time, grant, uses)| (time, (source, grant, uses)))
    });
    let rows = newest(all).map(|(source, grant, uses)| {
        let tag = match grant.deadline_boot_ns {
            _ if uses >= grant.lease.uses => format!("{0}/{0}", HumanCount(uses)),
            0 => "revoked".into(),
            _ if uses == 0 => "unused".into(),
            _ => counted(uses, "use"),
        };
        source.pass_row(grant, uses, tag, None)
    });
    Panel { title: "Consumed", summary: String::new(), rows: rows.collect() }
}

fn awaiting(sources: &[Source]) -> Panel {
    let live = || sources.iter().filter_map(|source| Some((source, source.live?)));
    let commits = live().flat_map(|(source, _)| {
        source.activity.awaiting.values().map(move |seen| (seen.time, (source, seen)))
    });
    let commits = newest(commits).map(|(source, seen)| Row {
        key: seen.receipt.receipt_sequence.to_string(),
        tone: None,
        ..source.receipt_row(seen, "no outcome".into())
    });
    let unsigned = sources.iter().filter(|source| source.activity.unsigned > 0).map(|source| Row {
        key: source.id.to_string(),
        ..source.row(counted(source.activity.unsigned, "receipt"), "not signed".into(), None)
    });
    let count = live().map(|(_, session)| session.awaited.len() as u64).sum();
    let summary = if count == 0 { String::new() } else { counted(count, "outcome") };
    Panel {
        title: "Awaiting proof",
        summary,
        rows: commits.chain(unsigned.take(MAX_ROWS)).collect(),
    }
}

fn failed(sources: &[Source]) -> Panel {
    let gaps = sources.iter().flat_map(|source| {
        source.activity.gaps.iter().map(move |(time, gap)| (*time, (source, gap)))
    });
    let gaps = newest(gaps).map(|(source, gap)| {
        source.row(gap.cause.clone(), "log gap".into(), Some(ShownLane::Block))
    });
    let mut rows = recent(sources, &[ShownLane::Block], |_, _| true);
    rows.extend(gaps);
    Panel { title: "Failed closed", summary: String::new(), rows }
}

fn recent(
    sources: &[Source],
    lanes: &[ShownLane],
    is_shown: impl Fn(&Source, &Seen) -> bool,
) -> Vec<Row> {
    let all = sources.iter().flat_map(|source| {
        let lists = lanes.iter().flat_map(|lane| &source.activity.recent[*lane as usize]);
        lists.filter(|seen| is_shown(source, seen)).map(move |seen| (seen.time, (source, seen)))
    });
    let row = |(source, seen): (&Source, &Seen)| {
        let times = (seen.count > 1).then(|| format!("×{}", HumanCount(seen.count)));
        let why = match ShownLane::of(&seen.receipt) {
            ShownLane::Fast => None,
            ShownLane::Observed => Some("observed".into()),
            _ => Some(short(seen.reason)),
        };
        let row =
            source.receipt_row(seen, why.into_iter().chain(times).collect::<Vec<_>>().join(" "));
        Row { key: format!("{} {}", row.key, seen.reason), ..row }
    };
    newest(all).map(row).collect()
}

fn newest<T>(items: impl Iterator<Item = (Timestamp, T)>) -> impl Iterator<Item = T> {
    let mut items: Vec<_> = items.collect();
    items.sort_by_key(|(time, _)| Reverse(*time));
    items.into_iter().take(MAX_ROWS).map(|(_, item)| item)
}

/// A reason for a narrow column: `review`, `daily limit`.
fn short(reason: Reason) -> String {
    let words = reason.to_string().to_lowercase().replace('_', " ");
    match words.split_once(' ') {
        Some((_, "not allowed")) => "not allowed".into(),
        Some(("invalid", _)) => "invalid".into(),
        _ => words.trim_end_matches(" required").trim_end_matches(" exceeded").into(),
    }
}
