//! Kernels without BPF LSM. The cases of full mode run again, and what only this mode has.

mod fixed;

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
    let by_name = by_name.into_iter().flat_map(|tests| tests()).map(Test::on_demand);
    let again = cases::tests().into_iter().chain(group::tests()).chain(by_name);
    again.map(Test::under_landlock).chain(fixed::tests()).collect()
}
