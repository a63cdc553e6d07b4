//! The kernel gate for addresses, and the daemon and log behind it.

mod admission;
mod budgets;
mod crashes;
mod destinations;
mod endings;
mod issuers;
mod log;
mod pressure;
mod run;
mod start_up;

use pass_tests::Test;

/// Every mock listens here unless its address is the point.
const LOCAL: &str = "127.0.0.1";

pub fn tests() -> Vec<Test> {
    let groups = [
        destinations::tests(),
        budgets::tests(),
        endings::tests(),
        admission::tests(),
        issuers::tests(),
        run::tests(),
        log::tests(),
        crashes::tests(),
        pressure::tests(),
        start_up::tests(),
    ];
    groups.into_iter().flatten().collect()
}
