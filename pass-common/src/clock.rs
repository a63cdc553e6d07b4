//! Time, as decisions take it.

use jiff::Timestamp;

/// One moment on both clocks.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub wall: Timestamp,
    /// Counts suspend, and never jumps. Deadlines are kept on it.
    pub boot_ns: u64,
}

impl Now {
    pub fn boot_ns_at(self, time: Timestamp) -> u64 {
        let ahead = time.duration_since(self.wall).as_nanos();
        (i128::from(self.boot_ns) + ahead).clamp(1, u64::MAX.into()) as u64
    }
}
