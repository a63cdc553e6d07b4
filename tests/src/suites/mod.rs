//! Each module is a suite, chosen by `cargo xtask test --suite NAME`.

mod harness;

use pass_tests::Test;

pub fn all() -> Vec<Test> {
    [harness::tests()].into_iter().flatten().collect()
}
