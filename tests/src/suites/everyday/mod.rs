//! A laptop and a company's network: no sudo, a proxy, sandboxes inside ours, and sleep.

pub mod cases;
pub mod group;
mod nested;
mod proxy;
mod sleep;
mod stage;
mod sudo;

use pass_tests::Test;

pub fn tests() -> Vec<Test> {
    [cases::tests(), group::tests(), nested::tests(), proxy::tests(), sleep::tests(), sudo::tests()]
        .into_iter()
        .flatten()
        .collect()
}
