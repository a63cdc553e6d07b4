//! `top`, `learn`, `mcp`, the report, filtered lists, and the agents in `examples/`.

mod examples;
mod learn;
mod list;
pub mod mcp;
mod report;
mod rig;
mod terminal;
mod top;

use pass_tests::Test;

pub fn tests() -> Vec<Test> {
    [learn::tests, report::tests, top::tests, mcp::tests, examples::tests, list::tests]
        .into_iter()
        .flat_map(|tests| tests())
        .collect()
}
