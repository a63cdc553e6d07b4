//! Each module is a suite, chosen by `cargo xtask test --suite NAME`.

pub mod files;
mod gate;
mod harness;
pub mod names;

use pass_tests::Test;

pub fn all() -> Vec<Test> {
    [harness::tests(), gate::tests(), names::tests(), files::tests()]
        .into_iter()
        .flatten()
        .collect()
}
