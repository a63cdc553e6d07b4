//! Finding receipts and sessions, in as few segments as the indexes allow.

use std::{collections::HashSet, path::Path};

use anyhow::{Result, bail};
use jiff::Timestamp;
use memchr::memmem::Finder;
use pass_common::{
    chain::SNAPSHOT,
    reason::Reason,
    record::{Receipt, Text},
};

use serde::{Deserialize, Serialize};

use super::{
    index::{Index, Key},
    reader::Reader,
    terms::{Names, ShownLane, has_words, header, word_runs},
};

/// What a receipt must have. What is left empty allows any.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    /// A name or an id.
    pub session: Option<String>,
    pub lanes: Vec<ShownLane>,
    pub reasons: Vec<Reason>,
    pub target: Option<String>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
}

/// Picks a filter's receipts from the lines of [`Filter::reader`].
pub struct Search {
    filter: Filter,
    names: Names,
    /// The ids of the wanted sessions in the current segment.
    sessions: HashSet<Text>,
    /// A line that can match holds one of each list. Looking is far cheaper than parsing it.
    signs: Vec<Vec<Finder<'static>>>,
}

pub struct Found<'a> {
    pub time: &'a str,
    pub session_name: Option<&'a str>,
    pub receipt: Receipt,
}

/// Asks for a member's receipts after the one with that sequence.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Query {
    pub filter: Filter,
    pub after: u64,
}

/// Receipts as the log has them, each with the name of its session. An empty one is the last.
pub type Page = Vec<(Option<String>, String)>;

pub fn members_page(directory: &Path, uid: u32, Query { filter, after }: Query) -> Result<Page> {
    const LINES: usize = 20_000;
    let (mut reader, mut search, mut page) =
        (filter.reader(directory)?, Search::new(filter), Vec::new());
    let is_own = |id: &str| pass_common::state::is_members(id, uid);
    while let Some(line) = reader.next_line()?.filter(|_| page.len() < LINES) {
        if header(line)?.kind == "receipt" && !session_of(line).is_some_and(is_own) {
            continue;
        }
        let found = search.pick(line)?.filter(|found| found.receipt.receipt_sequence > after);
        page.extend(found.map(|found| (found.session_name.map(Into::into), line.into())));
    }
    Ok(page)
}

/// The id of the newest session of that name, or of the one with that id.
pub fn find_session(directory: &Path, wanted: &str) -> Result<Text> {
    let (mut reader, mut found) = (session_reader(directory, wanted)?.newest_first(), None);
    while let Some(line) = reader.next_line()? {
        let kind = header(line)?.kind;
        if kind == SNAPSHOT && found.is_some() {
            break;
        }
        let mut sessions = Names::default().note(kind, line)?.into_iter();
        found = sessions.rfind(|(id, name)| [&**id, name].contains(&wanted)).or(found);
    }
    let Some((id, _)) = found else {
        bail!("the log has no session {wanted:?}; `pass-agent receipts list` shows the names")
    };
    Ok(id)
}

/// Reads the segments in which a session of this name or id may have lived.
pub fn session_reader(directory: &Path, wanted: &str) -> Result<Reader> {
    let wanted = wanted.to_owned();
    Ok(Reader::open(directory)?.only(move |index| index.may_hold(Key::Session(&wanted))))
}

impl Filter {
    pub fn reader(&self, directory: &Path) -> Result<Reader> {
        let filter = self.clone();
        Ok(Reader::open(directory)?.only(move |index| filter.may_match(index)))
    }

    fn may_match(&self, index: &Index) -> bool {
        let or_any =
            |words: Vec<String>| if words.is_empty() { vec![String::new()] } else { words };
        let lanes = or_any(self.lanes.iter().map(|lane| lane.word().into()).collect());
        let reasons = or_any(self.reasons.iter().map(Reason::to_string).collect());
        let session = self.session.as_deref().unwrap_or_default();
        let has = |lane, reason| index.may_hold(Key::Receipt([session, lane, reason]));
        let (since, until) = self.period();
        index.has_receipts_between(since, until)
            && lanes.iter().any(|lane| reasons.iter().any(|reason| has(lane, reason)))
            && self.words().all(|words| index.may_hold(Key::Words(words)))
    }

    fn period(&self) -> (Timestamp, Timestamp) {
        (self.since.unwrap_or(Timestamp::MIN), self.until.unwrap_or(Timestamp::MAX))
    }

    fn words(&self) -> impl Iterator<Item = &str> {
        word_runs(self.target.as_deref().unwrap_or_default())
    }
}

impl Search {
    pub fn new(filter: Filter) -> Self {
        let by_lane = filter.lanes.iter().map(|lane| match lane {
            ShownLane::Fast => r#""committed""#,
            ShownLane::Slow | ShownLane::Block => r#""denied""#,
            ShownLane::Observed => r#""observed":true"#,
        });
        // JSON leaves a word as it is, but may escape what stands between two.
        let words =
            filter.words().filter(|run| run.bytes().all(|byte| byte.is_ascii_alphanumeric()));
        let mut signs: Vec<Vec<_>> = words.map(|word| vec![finder(word)]).collect();
        signs.push(by_lane.map(finder).collect());
        signs.push(filter.reasons.iter().map(|reason| finder(&reason.to_string())).collect());
        signs.retain(|list| !list.is_empty());
        Self { filter, names: Names::default(), sessions: HashSet::new(), signs }
    }

    pub fn pick<'a>(&'a mut self, line: &'a str) -> Result<Option<Found<'a>>> {
        let header = header(line)?;
        if header.kind != "receipt" {
            if header.kind == SNAPSHOT {
                self.sessions.clear();
            }
            let wanted = self.filter.session.as_deref().unwrap_or_default();
            let sessions = self.names.note(header.kind, line)?.into_iter();
            self.sessions.extend(
                sessions.filter(|(id, name)| [&**id, name].contains(&wanted)).map(|(id, _)| id),
            );
            return Ok(None);
        }
        if !self.is_worth_parsing(header.time, line)? {
            return Ok(None);
        }
        let (receipt, Filter { lanes, reasons, target, .. }): (Receipt, _) =
            (serde_json::from_str(line)?, &self.filter);
        let matches = (lanes.is_empty() || lanes.contains(&ShownLane::of(&receipt)))
            && (reasons.is_empty() || reasons.contains(&receipt.reason))
            && target.as_ref().is_none_or(|wanted| has_words(&receipt.target, wanted));
        Ok(matches.then(|| Found {
            time: header.time,
            session_name: self.names.of(&receipt),
            receipt,
        }))
    }

    /// Settles the session and the time. For the rest, yes means maybe.
    fn is_worth_parsing(&self, time: &str, line: &str) -> Result<bool> {
        let has_one =
            |list: &Vec<Finder>| list.iter().any(|sign| sign.find(line.as_bytes()).is_some());
        let Filter { session, since, until, .. } = &self.filter;
        let (first, last) = self.filter.period();
        Ok(self.signs.iter().all(has_one)
            && (session.is_none() || session_of(line).is_some_and(|id| self.sessions.contains(id)))
            && (since.or(*until).is_none() || (first..=last).contains(&time.parse()?)))
    }
}

/// A receipt's session comes before any text that an agent chose, and an id needs no escapes.
fn session_of(line: &str) -> Option<&str> {
    static MEMBER: std::sync::LazyLock<Finder> =
        std::sync::LazyLock::new(|| finder(r#","session":"#));
    let value = &line[MEMBER.find(line.as_bytes())? + MEMBER.needle().len()..];
    Some(value.strip_prefix('"')?.split_once('"')?.0)
}

fn finder(text: &str) -> Finder<'static> {
    Finder::new(text).into_owned()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::{
        collection::vec,
        option,
        prelude::*,
        sample::{select, subsequence},
    };

    use super::*;
    use crate::log::sample::{self, Sample};

    const SESSIONS: [&str; 3] = ["build", "support", "late"];
    const REASONS: [Reason; 3] = [Reason::Authorized, Reason::NoPass, Reason::StateDrift];
    const TEXT: &str = r#"[ab1/."\\é\x1b]{0,6}"#;

    fn list(directory: &Path, filter: &Filter) -> Vec<u64> {
        let (mut search, mut found) = (Search::new(filter.clone()), Vec::new());
        let each = |line: &str| {
            found.extend(search.pick(line)?.map(|found| found.receipt.receipt_sequence));
            Ok(())
        };
        filter.reader(directory).unwrap().for_each(each).unwrap();
        found
    }

    fn filters() -> impl Strategy<Value = Filter> {
        let time = || option::weighted(0.3, (0..50_i64).prop_map(sample::at));
        let session = option::of(select(&SESSIONS[..]).prop_map(String::from));
        let (lanes, reasons) =
            (subsequence(&ShownLane::ALL[..], 0..3), subsequence(&REASONS[..], 0..2));
        (session, lanes, reasons, option::of(r#"[ab1/."\\é]{1,3}"#), time(), time()).prop_map(
            |(session, lanes, reasons, target, since, until)| Filter {
                session,
                lanes,
                reasons,
                target,
                since,
                until,
            },
        )
    }

    proptest! {
        #![proptest_config(sample::seeded(12))]

        #[test]
        fn indexes_and_shortcuts_lose_no_receipt(
            made in vec((select(&SESSIONS[..]), select(&REASONS[..]), any::<bool>(), TEXT), 40),
            filters in vec(filters(), 60),
        ) {
            let (mut log, mut all) = (Sample::new(), Vec::new());
            for (second, (name, reason, observed, target)) in (0..).zip(made) {
                log.now = sample::at(second);
                let receipt = Receipt { observed: observed && reason == Reason::NoPass, ..sample::receipt("open", &target, reason) };
                all.push((log.now, name, log.receipt(name, receipt)));
                if second % 7 == 6 {
                    log.rotate();
                }
            }
            for filter in filters {
                let (since, until) = filter.period();
                let expected = all.iter().filter(|(time, name, receipt)| {
                    (since..=until).contains(time)
                        && filter.session.as_deref().is_none_or(|wanted| wanted == *name)
                        && (filter.lanes.is_empty() || filter.lanes.contains(&ShownLane::of(receipt)))
                        && (filter.reasons.is_empty() || filter.reasons.contains(&receipt.reason))
                        && filter.target.as_deref().is_none_or(|wanted| has_words(&receipt.target, wanted))
                });
                let expected: Vec<_> = expected.map(|(.., receipt)| receipt.receipt_sequence).collect();
                prop_assert_eq!(list(log.path(), &filter), expected, "{:?}", filter);
            }
        }
    }

    #[test]
    fn an_index_spares_its_segment_and_a_broken_one_is_ignored() {
        let mut log = Sample::new();
        log.receipt("early", sample::receipt("connect", "old.test:443", Reason::NoPass));
        log.rotate();
        log.receipt("late", sample::receipt("connect", "new.test:443", Reason::NoPass));
        let by = |target: &str| Filter { target: Some(target.into()), ..Filter::default() };
        let first_line = |target| {
            by(target)
                .reader(log.path())
                .unwrap()
                .next_line()
                .unwrap()
                .map(|line| header(line).unwrap().seq)
        };
        assert!(first_line("old.test") == Some(1) && first_line("new.test") > Some(1));

        let index = log.path().join(format!("{:020}.index", 1));
        fs::write(&index, &fs::read(&index).unwrap()[..500]).unwrap();
        assert_eq!((first_line("new.test"), list(log.path(), &by("old.test"))), (Some(1), vec![1]));

        log.prune_first();

        assert!(
            find_session(log.path(), "early").is_ok() && find_session(log.path(), "none").is_err()
        );
    }
}
