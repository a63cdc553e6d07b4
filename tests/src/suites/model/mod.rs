//! Random operations, given both to a small model and to the real daemon and kernel, which must
//! agree on every answer, on what each target got, and on the commits in the log.

mod daemon;
mod driver;
mod episode;
mod expectation;
mod generator;
mod operation;
mod tally;
mod targets;

use std::env;
use std::time::{Duration, Instant};

use pass_tests::{Test, guest, test};

use self::daemon::Daemon;
use self::episode::Episode;
use self::operation::Kind;
use self::tally::Tally;

const ALL: &[Kind] = &[Kind::Tcp, Kind::Udp, Kind::File, Kind::Program];
const NETWORK: &[Kind] = &[Kind::Tcp, Kind::Udp];
/// The shortest life of a pass that is meant to expire.
const BRIEF: Duration = Duration::from_millis(200);

pub fn tests() -> Vec<Test> {
    let seconds = 300 + chosen("PASS_TESTS_MODEL_OPERATIONS").unwrap_or(100_000) / 25;
    vec![
        test(short_sequence_agrees_with_the_kernel).on_one_kernel(),
        test(network_only_sequence_agrees_with_the_kernel).on_any_kernel(),
        test(long_sequence_agrees_with_the_kernel).on_one_kernel().on_demand().deadline(seconds),
    ]
}

/// Promises 1 to 5.
fn short_sequence_agrees_with_the_kernel() {
    compare(1, 300, ALL);
}

/// Promises 1 to 5, for sockets.
fn network_only_sequence_agrees_with_the_kernel() {
    compare(1, 2000, NETWORK);
}

/// Promises 1 to 5.
fn long_sequence_agrees_with_the_kernel() {
    let seed = chosen("PASS_TESTS_MODEL_SEED").unwrap_or_else(|| fastrand::u32(..).into());
    let operations = chosen("PASS_TESTS_MODEL_OPERATIONS").unwrap_or(100_000);
    guest::announce(&compare(seed, operations as usize, ALL));
}

/// Runs episodes from `first_seed` up, until there have been enough operations and some of each.
fn compare(first_seed: u64, operations: usize, kinds: &'static [Kind]) -> String {
    let mut daemon = Daemon::start();
    let (mut tally, mut episodes, mut brief) = (Tally::new(operations, kinds), Vec::new(), BRIEF);
    let started = Instant::now();
    while !tally.is_enough() {
        let seed = first_seed + episodes.len() as u64;
        let episode = Episode::run(&mut daemon, seed, kinds, brief, &mut tally);
        // Passes must live longer on a busy machine, and waiting for them costs time on any.
        brief = if episode.was_late { brief * 2 } else { BRIEF.max(brief * 9 / 10) };
        episodes.push(episode);
    }
    let took = started.elapsed().as_secs_f32();

    let receipts = daemon.node.cli("receipts list --lane fast --json").ok().json_lines();
    let commits: usize = episodes.iter().map(|episode| episode.compare_commits(&receipts)).sum();
    daemon.node.json("receipts verify");
    let late = episodes.iter().filter(|episode| episode.was_late).count();
    format!(
        "{} operations and {commits} commits agree, in {took:.1} s. {} episodes from seed \
         {first_seed}, of which a stall cut {late} short.{tally}",
        tally.operations,
        episodes.len(),
    )
}

fn chosen(variable: &str) -> Option<u64> {
    env::var(variable).ok().map(|number| number.parse().unwrap())
}
