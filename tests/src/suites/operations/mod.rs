//! The daemon as a service on a host: containers, upgrades, retention and monitoring.

mod adoption;
mod containers;
mod hosts;
mod monitoring;
mod retention;
pub mod runtime;
mod upgrades;

use pass_tests::Test;

const LOCAL: &str = "127.0.0.1";

pub fn tests() -> Vec<Test> {
    let groups = [
        adoption::tests(),
        containers::tests(),
        hosts::tests(),
        monitoring::tests(),
        retention::tests(),
        runtime::tests(),
        upgrades::tests(),
    ];
    groups.into_iter().flatten().collect()
}
