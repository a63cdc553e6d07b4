//! Kernels without BPF LSM. The cases of full mode run again, and what only this mode has.

pub mod fixed;

use pass_tests::Test;

use super::{
    everyday::{cases, group},
    names,
};

pub fn tests() -> Vec<Test> {
    let by_name = [
        names::clients::tests,
        names::addresses::tests,
        names::lookups::tests,
        names::hellos::tests,
    ];
    // These take root's files, or a file pass in an opened session. `profiles` runs those tools here.
    let needs_root = ["::cargo_", "::git_clones_over_ssh", "::pip_", "::retransmitted_"];
    let by_name = by_name.into_iter().flat_map(|tests| tests()).map(Test::on_demand);
    let by_name = by_name.filter(|test| !needs_root.iter().any(|part| test.name.contains(part)));
    let again = cases::tests().into_iter().chain(group::tests()).chain(by_name);
    again.map(Test::under_landlock).chain(fixed::tests()).collect()
}
