//! One seed's operations, on sessions and targets of their own, so that it can be repeated alone.

use std::thread;
use std::time::{Duration, Instant};

use pass_tests::{PATIENCE, guest};
use serde_json::Value;

use super::daemon::Daemon;
use super::driver::{Driver, Ids};
use super::expectation::Model;
use super::generator::Generator;
use super::operation::*;
use super::tally::Tally;

const LENGTH: usize = 2500;
const SHOWN: usize = 40;

/// What the log must hold of an episode.
pub struct Episode {
    seed: u64,
    ids: Ids,
    commits: [Vec<Commit>; PAIR],
    /// The machine stalled past a deadline, so the last operation could have gone either way. It
    /// was not judged, and the episode ended there.
    pub was_late: bool,
}

/// Tells how a failure came about.
struct Trace {
    seed: u64,
    model: Model,
    steps: Vec<(Operation, Answer)>,
}

impl Episode {
    pub fn run(
        daemon: &mut Daemon,
        seed: u64,
        kinds: &'static [Kind],
        brief: Duration,
        tally: &mut Tally,
    ) -> Self {
        let mut generator = Generator::new(seed, kinds);
        let mandates = [(); PAIR].map(|()| generator.mandate());
        let mut trace = Trace { seed, model: Model::new(&mandates), steps: Vec::new() };
        let is_network_only = !kinds.contains(&Kind::File);
        let mut driver = Driver::open(daemon, &mandates, is_network_only, brief);
        let (mut judged, mut was_late) = ([0; PAIR], false);

        while trace.steps.len() < LENGTH && !tally.is_enough() || !generator.is_at_rest() {
            let (operation, started) = (generator.next(&trace.model), Instant::now());
            let (kind, mut expected) = (reaches(&operation), trace.model.apply(&operation));
            // With no LSM program to fail the call, it is the packet that is stopped.
            let is_send = matches!(operation, Operation::Act { act: Act::Send(_), .. });
            if is_network_only && is_send && expected == Answer::Denied {
                expected = Answer::Dropped;
            }
            trace.steps.push((operation.clone(), expected.clone()));

            let answer = driver.perform(&operation);
            let agrees = answer == expected
                || expected == Answer::Dropped && matches!(answer, Answer::Done | Answer::Denied);
            let unexpected =
                agrees.then(|| compare_arrivals(&driver, &trace.model, kind.as_slice()));
            let needs_pass = matches!(operation, Operation::Act { .. } | Operation::Present { .. });
            was_late = needs_pass && driver.is_late();
            if was_late {
                break;
            }
            assert!(agrees, "the model expects {expected:?}, and the product answered {answer:?}");
            unexpected.unwrap_or(Ok(())).unwrap();
            tally.add(&operation, &expected, started.elapsed());
            judged = trace.model.sessions.each_ref().map(|session| session.commits.len());
        }
        if !was_late {
            compare_arrivals(&driver, &trace.model, kinds).unwrap();
        }
        let commits = std::array::from_fn(|index| {
            trace.model.sessions[index].commits[..judged[index]].into()
        });
        Self { seed, ids: driver.close(), commits, was_late }
    }

    /// Asserts that the log has exactly the model's commits, in order and paid by the same passes.
    /// Returns how many there are.
    pub fn compare_commits(&self, receipts: &[Value]) -> usize {
        let commit = |receipt: &Value| {
            let kind = match receipt["operation"].as_str() {
                Some("connect") => Kind::Tcp,
                Some("send") => Kind::Udp,
                Some("open") => Kind::File,
                Some("exec") => Kind::Program,
                _ => panic!("seed {}: the model has no such commit: {receipt}", self.seed),
            };
            (kind, self.ids.passes.iter().position(|id| receipt["pass_id"] == *id))
        };
        for (session, (id, expected)) in self.ids.sessions.iter().zip(&self.commits).enumerate() {
            let own = receipts.iter().filter(|receipt| receipt["session"] == *id);
            let mut logged: Vec<_> =
                own.filter(|receipt| receipt["target"] != guest::TESTS).map(commit).collect();
            if self.was_late && logged.len() == expected.len() + 1 {
                logged.pop();
            }
            for index in 0..logged.len().max(expected.len()) {
                let (seed, [logged, expected]) =
                    (self.seed, [&logged, expected].map(|all| all.get(index)));
                assert_eq!(logged, expected, "seed {seed}: commit {index} of session {session}");
            }
        }
        self.commits.iter().map(Vec::len).sum()
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        if !thread::panicking() {
            return;
        }
        let first = self.steps.len().saturating_sub(SHOWN);
        eprintln!("seed {}. The last operations, with what the model expects:", self.seed);
        for (index, (operation, expected)) in self.steps.iter().enumerate().skip(first) {
            eprintln!("{index:4} {operation:?} => {expected:?}");
        }
        for (index, session) in self.model.sessions.iter().enumerate() {
            session.live_grants().for_each(|grant| eprintln!("session {index} holds {grant:?}"));
        }
        let (seed, operations) = (self.seed, self.steps.len());
        eprintln!(
            "In full mode, `cargo xtask model --seed {seed} --operations {operations}` repeats this."
        );
    }
}

/// The kind of target that an operation could reach.
fn reaches(operation: &Operation) -> Option<Kind> {
    let Operation::Act { act, .. } = operation else { return None };
    Some(match act {
        Act::Connect(_) | Act::Send(_) => Kind::Tcp,
        Act::Datagram { .. } => Kind::Udp,
        Act::Open(_) | Act::Write => Kind::File,
        Act::Execute(_) => Kind::Program,
    })
}

/// Waits while less has arrived than the model expects.
fn compare_arrivals(driver: &Driver, model: &Model, kinds: &[Kind]) -> Result<(), String> {
    let size = |arrivals: &[String]| arrivals.iter().map(|text| 1 + text.len()).sum::<usize>();
    let started = Instant::now();
    for target in kinds.iter().flat_map(|kind| (0..PAIR).map(|index| Target(*kind, index))) {
        let expected = model.arrived.get(&target).map_or(&[][..], Vec::as_slice);
        let mut arrived = driver.targets.arrived(target);
        while size(&arrived) < size(expected) && !driver.is_late() && started.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(1));
            arrived = driver.targets.arrived(target);
        }
        if arrived != expected {
            return Err(format!("{target:?} got {arrived:?}, and the model expects {expected:?}"));
        }
    }
    Ok(())
}
