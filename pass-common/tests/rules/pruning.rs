//! The audit of a log that has lost its start: pruned by the node, or cut by someone else.

use pass_common::{
    chain::{Audit, CHECKPOINT, ChainError, Head, Header, SNAPSHOT, Summary, Tip},
    record::Pruning,
};
use serde_json::json;

use crate::support::{START, key};

/// Where the second and the third segment start.
const SEGMENTS: [usize; 2] = [3, 6];

/// Three segments, and then the record of pruning through the tip that `through` picks.
fn write(through: impl Fn(&[Tip]) -> Tip, is_signed: bool) -> (Vec<String>, Vec<Tip>) {
    let (mut tip, mut bytes, mut tips) = (Tip::default(), Vec::new(), vec![Tip::default()]);
    for kind in [SNAPSHOT, "receipt", CHECKPOINT].repeat(3) {
        match kind {
            CHECKPOINT => tip.append_checkpoint(&mut bytes, START, &key(1), false),
            _ => tip.append(&mut bytes, START, kind, &json!({"n": 1})),
        }
        tips.push(tip);
    }
    tip.append(&mut bytes, START, "pruning", &Pruning { through: through(&tips), until: START });
    if is_signed {
        tip.append_checkpoint(&mut bytes, START, &key(1), true);
    }
    (String::from_utf8(bytes).unwrap().lines().map(String::from).collect(), tips)
}

fn audit(lines: &[String], heads: &[Head]) -> Result<Summary, ChainError> {
    let mut audit = Audit::new(key(1).verifying_key(), heads)?;
    lines.iter().try_for_each(|line| audit.line(line))?;
    audit.finish()
}

#[test]
fn a_log_may_start_only_where_the_node_pruned_it() {
    for pruned in SEGMENTS {
        let (lines, _) = write(|tips| tips[pruned], true);
        for start in 0..lines.len() {
            let found =
                audit(&lines[start..], &[]).map(|summary| (summary.pruned, summary.records));
            // The record is written first, so a crash can leave the whole log.
            if start == pruned || start == 0 {
                assert_eq!(found, Ok((start as u64, 11)));
            } else if Header::parse(&lines[start]).unwrap().kind == SNAPSHOT {
                assert_eq!(found, Err(ChainError::Headless(start as u64)));
            } else {
                assert!(matches!(found, Err(ChainError::Sequence { expected: 1, .. })), "{start}");
            }
        }
    }
}

#[test]
fn a_pruning_counts_only_if_it_is_signed_and_names_the_hash() {
    let (unsigned, tips) = write(|tips| tips[3], false);
    assert_eq!(audit(&unsigned[3..], &[tips[9].head(&key(1))]), Err(ChainError::Headless(3)));
    let (misnamed, _) = write(|tips| Tip { seq: 3, ..tips[2] }, true);
    assert_eq!(audit(&misnamed[3..], &[]), Err(ChainError::Headless(3)));
}

#[test]
fn a_pruned_log_still_shows_each_missing_record() {
    let lines = write(|tips| tips[3], true).0.split_off(3);
    for index in 0..lines.len() {
        let fewer = [&lines[..index], &lines[index + 1..]].concat();
        assert!(audit(&fewer, &[]).is_err() && audit(&lines[..index], &[]).is_err(), "{index}");
    }
}

#[test]
fn a_saved_head_is_held_to_every_hash_that_remains() {
    let (lines, tips) = write(|tips| tips[3], true);
    for tip in &tips[1..] {
        assert!(audit(&lines[3..], &[tip.head(&key(1))]).is_ok(), "{tip:?}");
    }
    // The first line that remains holds the hash of the last that was pruned.
    for seq in 3..=9 {
        let other = Tip { seq, ..tips[1] }.head(&key(1));
        assert_eq!(audit(&lines[3..], &[other]), Err(ChainError::Rewritten(seq)));
    }
}
