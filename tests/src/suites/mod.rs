//! Each module is a suite, chosen by `cargo xtask test --suite NAME`.

mod authority;
mod everyday;
pub mod files;
mod fleet;
mod gate;
mod gateway;
mod harness;
pub mod hooks;
mod kubernetes;
mod landlock;
mod limits;
mod model;
pub mod names;
mod operations;
mod packages;
mod profiles;
mod soak;
mod views;

use pass_tests::Test;

pub fn all() -> Vec<Test> {
    [
        harness::tests(),
        gate::tests(),
        names::tests(),
        files::tests(),
        authority::tests(),
        gateway::tests(),
        operations::tests(),
        packages::tests(),
        everyday::tests(),
        landlock::tests(),
        limits::tests(),
        profiles::tests(),
        fleet::tests(),
        kubernetes::tests(),
        hooks::tests(),
        model::tests(),
        soak::tests(),
        views::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
