//! The built-in profiles against the real tools, and what CI uses.

/// For functions that take a [`desk::Mode`]: the modules `landlock` and `full`, and their tests.
macro_rules! in_both_modes {
    ($($name:ident),* $(,)?) => {
        mod landlock {
            $(pub fn $name() { super::$name(super::Mode::Landlock) })*
        }
        mod full {
            $(pub fn $name() { super::$name(super::Mode::Full) })*
        }
        fn in_both_modes() -> impl Iterator<Item = Test> {
            [$(
                pass_tests::test(landlock::$name).on_any_kernel(),
                pass_tests::test(full::$name).on_one_kernel(),
            )*]
            .into_iter()
            .map(|test| test.on_demand().deadline(600))
        }
    };
}

mod action;
mod agents;
mod browser;
mod commands;
mod desk;
mod git;
mod model;
mod toolchains;

use pass_tests::Test;

pub fn tests() -> Vec<Test> {
    [
        commands::tests(),
        toolchains::tests(),
        git::tests(),
        browser::tests(),
        agents::tests(),
        action::tests(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
