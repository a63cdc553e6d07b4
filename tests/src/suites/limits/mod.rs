//! The rows of `docs/limits.md`, each tried at its limit and past it, under a cap on memory.

mod api;
mod gateway;
mod group;
mod mandates;
mod mcp;
mod network;
mod reviews;
mod rig;
mod rows;
mod sessions;
mod upstream;
mod webhooks;
mod wire;

use pass_tests::Test;

pub fn tests() -> Vec<Test> {
    // Those that wait for timeouts first, so that the others fill in beside them.
    let groups = [
        webhooks::tests(),
        upstream::tests(),
        api::tests(),
        mcp::tests(),
        gateway::tests(),
        group::tests(),
        mandates::tests(),
        reviews::tests(),
        network::tests(),
        sessions::tests(),
    ];
    groups.into_iter().flatten().map(|test| test.on_any_kernel().on_demand()).collect()
}
