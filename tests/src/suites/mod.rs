//! Each module is a suite, chosen by `cargo xtask test --suite NAME`.

mod gate;
mod harness;

use pass_tests::Test;

pub fn all() -> Vec<Test> {
    [harness::tests(), gate::tests()].into_iter().flatten().collect()
}
