//! The three shapes that a limit has: a size, a count and a time.

use std::time::{Duration, Instant};
use std::{fmt::Debug, thread};

use pass_tests::Reply;

/// Accepted, or the words of the refusal.
pub type Outcome<T = ()> = Result<T, String>;

/// What is limited, the limit, words of the refusal, and an attempt at a given size.
pub type Size<'a> = (&'a str, usize, &'a str, &'a dyn Fn(usize) -> Outcome);

/// What is waited for, the limit in seconds, and something that returns once the wait is given up.
pub type Wait<'a> = (&'a str, u64, &'a (dyn Fn() + Sync));

/// How long something must stay unanswered to count as queued or dropped.
pub const MOMENT: Duration = Duration::from_secs(1);

/// Each is accepted at its limit, and refused at one more.
#[track_caller]
pub fn assert_sizes(rows: &[Size]) {
    let fault = |(what, limit, words, attempt): &Size| match (attempt(*limit), attempt(limit + 1)) {
        (Ok(()), Err(refusal)) if refusal.contains(words) => None,
        (at, past) => Some(format!("{what}: at {limit}, {}; past it, {}", brief(at), brief(past))),
    };
    let faults: Vec<_> = rows.iter().filter_map(fault).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

/// `limit` attempts are accepted, and the next is refused. Returns what they hold.
#[track_caller]
pub fn assert_fills<T>(
    limit: usize,
    words: &str,
    mut attempt: impl FnMut(usize) -> Outcome<T>,
) -> Vec<T> {
    let numbered = |index| attempt(index).map_err(|refusal| (index, refusal));
    let held = (0..limit).map(numbered).collect::<Result<_, _>>().expect("there was room");
    assert_refused(attempt(limit), words);
    held
}

#[track_caller]
pub fn assert_refused<T>(outcome: Outcome<T>, words: &str) {
    let outcome = outcome.map(drop);
    let is_refused = outcome.as_ref().is_err_and(|refusal| refusal.contains(words));
    assert!(is_refused, "expected {words:?}, and got {}", brief(outcome));
}

/// Each ends no sooner than its limit after `start`, and not much later. They run side by side.
#[track_caller]
pub fn assert_waits(start: Instant, rows: &[Wait]) {
    const SLACK: u64 = 20;
    let fault = |(what, limit, wait): &Wait| {
        wait();
        let took = start.elapsed().as_secs();
        (!(*limit..limit + SLACK).contains(&took)).then(|| format!("{what}: {took} s, not {limit}"))
    };
    let faults: Vec<_> = thread::scope(|scope| {
        let waits: Vec<_> = rows.iter().map(|row| scope.spawn(move || fault(row))).collect();
        waits.into_iter().filter_map(|wait| wait.join().unwrap()).collect()
    });
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

pub fn outcome(reply: Reply) -> Outcome {
    if reply.code == 0 { Ok(()) } else { Err(reply.stderr) }
}

/// `text`, with spaces after it up to `len` bytes.
pub fn padded(text: impl ToString, len: usize) -> String {
    let text = text.to_string();
    let spaces = " ".repeat(len - text.len());
    text + &spaces
}

/// `text`, with its `~` stretched into letters until the whole has `len` bytes.
pub fn stretched(text: impl ToString, len: usize) -> String {
    let text = text.to_string();
    text.replacen('~', &"x".repeat(len + 1 - text.len()), 1)
}

fn brief(outcome: impl Debug) -> String {
    format!("{outcome:?}").chars().take(300).collect()
}
