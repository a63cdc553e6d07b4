//! The report: for each measure a row per contender, then the targets. A miss is not an error.

use crate::chart::{PANELS, Panel};

/// The contenders of one measure. The first is the baseline of the ratios.
pub struct Table {
    medians: Vec<(String, f64)>,
    /// The 99th percentiles, in the same order.
    tails: Vec<f64>,
    /// For a measure of throughput: how much each sample does, and the unit of the rate.
    rate: Option<(f64, &'static str)>,
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtMost(f64),
    AtLeast(f64),
}

pub const BASELINE: &str = "no enforcement";
pub const OURS: &str = "pass-agent";

impl Table {
    pub fn print<'a>(
        title: &str,
        bytes: Option<u64>,
        rows: impl IntoIterator<Item = (&'a str, Vec<f64>)>,
    ) -> Self {
        Self::print_as(title, bytes.map(|bytes| (bytes as f64 / 1e6, " MB/s")), rows)
    }

    /// Each sample is the time of a turn, divided by how many things it did.
    pub fn print_rates<'a>(
        title: &str,
        rows: impl IntoIterator<Item = (&'a str, Vec<f64>)>,
    ) -> Self {
        Self::print_as(title, Some((1.0, "/s")), rows)
    }

    fn print_as<'a>(
        title: &str,
        rate: Option<(f64, &'static str)>,
        rows: impl IntoIterator<Item = (&'a str, Vec<f64>)>,
    ) -> Self {
        println!(
            "\n{title}\n  {:<26}{:>12}{:>12}{:>9}{:>9}",
            "", "median", "p99", "ratio", "samples"
        );
        let mut table = Self { medians: Vec::new(), tails: Vec::new(), rate };
        for (name, mut samples) in rows {
            samples.sort_by(f64::total_cmp);
            let [median, p99] = [50, 99].map(|percent| percentile(&samples, percent));
            table.medians.push((name.into(), median));
            table.tails.push(p99);
            let ratio = table.ratio(name, &table.medians[0].0).expect("both rows are there");
            let [median, p99] = [median, p99].map(|seconds| table.figure(seconds));
            println!("  {name:<26}{median:>12}{p99:>12}{ratio:>8.2}x{:>9}", samples.len());
        }
        table
    }

    /// Holds the ratio of two rows to a target.
    pub fn ratio_target(&self, name: &str, other: &str, bound: Bound) {
        let (Bound::AtMost(limit) | Bound::AtLeast(limit)) = bound;
        let target = format!("{name} {} {limit:.2}x {other}", bound.words());
        judge(&target, bound, self.ratio(name, other), |ratio| format!("{ratio:.3}x"));
    }

    pub fn median_target(&self, name: &str, seconds: f64) {
        let target = format!("{name} median at most {}", duration(seconds));
        judge(&target, Bound::AtMost(seconds), self.median(name), duration);
    }

    pub fn tail_target(&self, name: &str, seconds: f64) {
        let tail = self.medians.iter().position(|(row, _)| row == name).map(|row| self.tails[row]);
        judge(
            &format!("{name} p99 at most {}", duration(seconds)),
            Bound::AtMost(seconds),
            tail,
            duration,
        );
    }

    pub fn chart(&self, title: &str) {
        let length = |seconds: f64| if self.rate.is_some() { seconds.recip() } else { seconds };
        let bars = self
            .medians
            .iter()
            .map(|(name, median)| (name.clone(), length(*median), self.figure(*median)));
        let panel = Panel {
            title: title.into(),
            more_is_better: self.rate.is_some(),
            bars: bars.collect(),
        };
        PANELS.lock().expect("no measure has panicked").push(panel);
    }

    /// Holds the time that we add to the baseline to a share of what `peer` adds.
    pub fn added_target(&self, peer: &str, divisor: f64) {
        let added = |name| self.added(name);
        let theirs = added(peer).unwrap_or_default();
        let target = format!("{OURS} adds at most 1/{divisor} of what {peer} adds");
        judge(&target, Bound::AtMost(theirs / divisor), added(peer).and(added(OURS)), |ours| {
            format!("{} against {}", duration(ours), duration(theirs))
        });
    }

    pub fn added_at_most(&self, seconds: f64) {
        let target = format!("{OURS} adds at most {} at the median", duration(seconds));
        judge(&target, Bound::AtMost(seconds), self.added(OURS), duration);
    }

    /// The fastest row besides the baseline and ours.
    pub fn best_peer(&self) -> Option<&str> {
        let peers = self.medians.iter().filter(|(name, _)| name != BASELINE && name != OURS);
        peers.min_by(|(_, a), (_, b)| a.total_cmp(b)).map(|(name, _)| &**name)
    }

    fn added(&self, name: &str) -> Option<f64> {
        Some(self.median(name)? - self.median(BASELINE)?)
    }

    fn median(&self, name: &str) -> Option<f64> {
        self.medians.iter().find(|(row, _)| row == name).map(|(_, median)| *median)
    }

    /// Of speeds for throughput, and otherwise of times.
    fn ratio(&self, name: &str, other: &str) -> Option<f64> {
        let times = self.median(name)? / self.median(other)?;
        Some(if self.rate.is_some() { times.recip() } else { times })
    }

    fn figure(&self, seconds: f64) -> String {
        match self.rate {
            Some((amount, unit)) => format!("{:.0}{unit}", amount / seconds),
            None => duration(seconds),
        }
    }
}

impl Bound {
    fn words(self) -> &'static str {
        match self {
            Self::AtMost(_) => "at most",
            Self::AtLeast(_) => "at least",
        }
    }

    fn holds(self, value: f64) -> bool {
        match self {
            Self::AtMost(limit) => value <= limit,
            Self::AtLeast(limit) => value >= limit,
        }
    }
}

pub fn judge(target: &str, bound: Bound, found: Option<f64>, show: impl Fn(f64) -> String) {
    match found {
        Some(found) if bound.holds(found) => println!("  target: {target}: met ({})", show(found)),
        Some(found) => println!("  target: {target}: MISSED ({})", show(found)),
        None => println!("  target: {target}: not measured"),
    }
}

/// By nearest rank, so it is always a time that was seen.
fn percentile(sorted: &[f64], percent: usize) -> f64 {
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

fn duration(seconds: f64) -> String {
    match seconds.abs() {
        ..1e-3 => format!("{:.1} µs", seconds * 1e6),
        _ => format!("{:.2} ms", seconds * 1e3),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let samples: Vec<_> = (1..=200).map(f64::from).collect();
        assert_eq!([percentile(&samples, 50), percentile(&samples, 99)], [100.0, 198.0]);
        assert_eq!(percentile(&[7.0], 50), 7.0);
    }

    #[test]
    fn taking_twice_as_long_is_half_the_throughput() {
        let rows = || [(BASELINE, vec![1.0]), (OURS, vec![9.0, 2.0, 1.0])];
        assert_eq!(Table::print("time", None, rows()).ratio(OURS, BASELINE), Some(2.0));
        assert_eq!(Table::print("speed", Some(1), rows()).ratio(OURS, BASELINE), Some(0.5));
    }

    #[test]
    fn the_best_peer_has_the_highest_rate() {
        let rows = [(BASELINE, 1.0), (OURS, 2.0), ("slow", 8.0), ("fast", 6.0)];
        let table = Table::print_rates("rate", rows.map(|(name, time)| (name, vec![time])));
        assert_eq!((table.best_peer(), table.ratio(OURS, "fast")), (Some("fast"), Some(3.0)));
    }
}
