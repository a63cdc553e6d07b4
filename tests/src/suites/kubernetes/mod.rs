//! The Helm chart, and pods under the runtime wrapper.

mod chart;
mod control;
mod pods;
mod worker;

use pass_tests::Test;

pub fn tests() -> Vec<Test> {
    let tests = chart::tests().into_iter().chain(pods::tests());
    tests.map(|test| test.needing("kubernetes").alone().on_demand()).collect()
}
