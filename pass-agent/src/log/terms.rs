//! What a receipt is found by: its session's name, its lane and the words of its target.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context as _, Result};
use pass_common::{
    abi::Handle,
    chain::{Header, SNAPSHOT},
    reason::Lane,
    record::{Change, CommitResult, Receipt, SessionChange, Text},
};
use serde::{Deserialize, Serialize};

/// The lane that a receipt is shown in. What was only observed belongs in none of the three.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    serde::Deserialize,
    clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum ShownLane {
    /// Committed under a pass
    Fast,
    /// Denied, and a person may approve it
    Slow,
    /// Denied
    Block,
    /// Would have been denied, but its session was not enforcing
    Observed,
}

/// The names of the sessions that live at a point of the log.
#[derive(Default)]
pub struct Names(HashMap<Text, Text>);

impl ShownLane {
    pub const ALL: [Self; 4] = [Self::Fast, Self::Slow, Self::Block, Self::Observed];

    /// A kernel denial that opened a review is in the slow lane, though its reason is `NO_PASS`.
    pub fn of(receipt: &Receipt) -> Self {
        match receipt.commit_result {
            _ if receipt.observed => Self::Observed,
            CommitResult::Committed => Self::Fast,
            _ if receipt.review_id.is_some() || receipt.reason.lane() == Lane::Slow => Self::Slow,
            _ => Self::Block,
        }
    }

    pub fn word(self) -> &'static str {
        ["fast", "slow", "block", "observed"][self as usize]
    }
}

impl Names {
    /// Takes in a line, and returns the id and name of each session that it brings, oldest first.
    pub fn note(&mut self, kind: &str, line: &str) -> Result<Vec<(Text, Text)>> {
        let mut found = Vec::new();
        if kind == SNAPSHOT {
            let sessions = serde_json::from_str::<Snapshot>(line)?.state.sessions.into_values();
            found.extend(sessions.map(|session| (session.id, session.opening.name)));
            self.0.clear();
        } else if kind == "session"
            && let SessionChange { session, change: Change::Opened(opening), .. } =
                serde_json::from_str(line)?
        {
            found.push((session, opening.name.into()));
        }
        self.0.extend(found.iter().cloned());
        Ok(found)
    }

    pub fn of(&self, receipt: &Receipt) -> Option<&str> {
        self.0.get(receipt.session.as_ref()?).map(|name| &**name)
    }
}

pub fn header(line: &str) -> Result<Header<'_>> {
    Header::parse(line).context("a line is not a record; run `pass-agent receipts verify`")
}

/// Each run of ASCII letters and digits, and each two such words with what is between them.
pub fn word_runs(text: &str) -> impl Iterator<Item = &str> {
    let (mut at, mut previous) = (0, None);
    let runs = text.as_bytes().chunk_by(|a, b| is_in_word(*a) == is_in_word(*b));
    runs.flat_map(move |run| {
        let (start, end) = (at, at + run.len());
        at = end;
        let starts = is_in_word(run[0]).then(|| [Some(start), previous.replace(start)]);
        starts.into_iter().flatten().flatten().map(move |start| &text[start..end])
    })
}

/// Whether `wanted` is in `text` without starting or ending in the middle of a word.
pub fn has_words(text: &str, wanted: &str) -> bool {
    let (text, wanted) = (text.as_bytes(), wanted.as_bytes());
    let splits_word = |at: usize| {
        (1..text.len()).contains(&at) && is_in_word(text[at - 1]) && is_in_word(text[at])
    };
    (0..=text.len()).any(|start| {
        text[start..].starts_with(wanted)
            && !splits_word(start)
            && !splits_word(start + wanted.len())
    })
}

fn is_in_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric()
}

/// The little of a snapshot that names need. The rest can be large, and is skipped.
#[derive(Deserialize)]
struct Snapshot {
    state: Sessions,
}

#[derive(Deserialize)]
struct Sessions {
    sessions: BTreeMap<Handle, Session>,
}

#[derive(Deserialize)]
struct Session {
    id: Text,
    opening: Opening,
}

#[derive(Deserialize)]
struct Opening {
    name: Text,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_matches_by_whole_words() {
        for wanted in ["example", "api.example.com", ".com:443", ":", "api.example.com:443"] {
            assert!(has_words("api.example.com:443", wanted), "{wanted}");
        }
        assert!(
            !has_words("127.0.0.10:80", "127.0.0.1") && !has_words("/srv/workspace", "/srv/work")
        );
        assert_eq!(word_runs("/é/a.bc").collect::<Vec<_>>(), ["a", "bc", "a.bc"]);
    }
}
