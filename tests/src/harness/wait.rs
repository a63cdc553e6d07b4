use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long any one thing may take. Generous, because guests are emulated on busy machines.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `done`. Fails after [`PATIENCE`], saying `what` did not happen.
#[track_caller]
pub fn wait_until(what: &str, mut done: impl FnMut() -> bool) {
    let started = Instant::now();
    while !done() {
        assert!(started.elapsed() < PATIENCE, "timed out waiting until {what}");
        // Backs off, so that an expensive check does not starve what it waits for.
        sleep((started.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(250)));
    }
}
