//! The rows of `docs/limits.md`, each tried at its limit and past it, under a cap on memory.

mod api;
mod files;
mod gateway;
mod group;
mod mandates;
mod mcp;
mod names;
mod network;
mod reviews;
mod rig;
mod rings;
mod rows;
mod sessions;
mod upstream;
mod webhooks;
mod wire;

use pass_tests::Test;

pub fn tests() -> Vec<Test> {
    // Those that wait for timeouts first, so that the others fill in beside them.
    let groups = [
        sessions::tests(),
        webhooks::tests(),
        upstream::tests(),
        api::tests(),
        mcp::tests(),
        gateway::tests(),
        group::tests(),
        mandates::tests(),
        reviews::tests(),
        network::tests(),
        names::tests(),
        rings::tests(),
    ];
    let anywhere = groups.into_iter().flatten().map(Test::on_any_kernel);
    let in_a_guest = files::tests().into_iter().map(Test::on_one_kernel);
    anywhere.chain(in_a_guest).map(Test::on_demand).collect()
}
