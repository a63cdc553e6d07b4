//! Taking samples in turns, so that the machine's drift falls on every contender alike.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::host;

/// Times, in seconds.
pub type Samples = Vec<f64>;

const MIN_ROUNDS: usize = 5;
const MAX_ROUNDS: usize = 200;
const BUDGET: Duration = Duration::from_secs(4);

/// Gives each of `count` contenders one short turn a round. The first round only warms up.
pub fn interleave(
    count: usize,
    mut turn: impl FnMut(usize) -> Result<Samples>,
) -> Result<Vec<Samples>> {
    let (mut all, start) = (vec![Samples::new(); count], Instant::now());
    for round in (0..=MAX_ROUNDS).take_while(|n| *n <= MIN_ROUNDS || start.elapsed() < BUDGET) {
        host::check_interrupt()?;
        // A turn can leave work behind, such as a flush, so nobody always follows the same one.
        let mut order: Vec<_> = (0..count).collect();
        order.rotate_left(round / 2 % count);
        if round % 2 == 1 {
            order.reverse();
        }
        for contender in order {
            let samples = turn(contender)?;
            if round > 0 {
                all[contender].extend(samples);
            }
        }
    }
    Ok(all)
}

/// How long `work` takes, without dropping its result.
pub fn time<T, E: Into<anyhow::Error>>(work: impl FnOnce() -> Result<T, E>) -> Result<(f64, T)> {
    let start = Instant::now();
    let result = work().map_err(Into::into)?;
    Ok((start.elapsed().as_secs_f64(), result))
}

/// Times each of `count` runs of `work`.
pub fn repeat<T, E: Into<anyhow::Error>>(
    count: usize,
    mut work: impl FnMut() -> Result<T, E>,
) -> Result<Samples> {
    (0..count).map(|_| Ok(time(&mut work)?.0)).collect()
}
