//! What `cargo xtask dist` builds, installed as an operator would. All of it runs on demand.

mod capabilities;
mod configuration;
mod engines;
mod lifecycle;
mod service;

use pass_tests::{Test, arm64_script};

pub fn tests() -> Vec<Test> {
    let installed = [lifecycle::tests(), capabilities::tests()].into_iter().flatten();
    installed
        .map(|test| test.under_systemd().with_packages().alone())
        .chain(configuration::tests())
        .chain(engines::tests())
        .chain([arm64_script("packages::arm64_runs_the_main_job")])
        .map(|test| test.on_one_kernel().on_demand().deadline(600))
        .collect()
}
