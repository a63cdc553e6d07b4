//! Mandates, credentials, review, the API gate and proof.

mod asking;
mod changes;
mod commits;
mod examples;
mod reviews;
pub mod rig;
mod webhooks;

use pass_tests::Test;

pub fn tests() -> Vec<Test> {
    let groups = [
        reviews::tests(),
        asking::tests(),
        changes::tests(),
        examples::tests(),
        webhooks::tests(),
        commits::tests(),
    ];
    groups.into_iter().flatten().collect()
}
