//! Passes by host name, and the ways out of a session other than a plain connection.

pub mod addresses;
pub mod clients;
mod daemon;
pub mod hellos;
mod local;
pub mod lookups;
pub mod rig;

use pass_tests::Test;

pub use rig::helper;

pub fn tests() -> Vec<Test> {
    // The long ones first, so that the short ones fill in beside them.
    [daemon::tests, clients::tests, addresses::tests, lookups::tests, hellos::tests, local::tests]
        .into_iter()
        .flat_map(|tests| tests())
        .collect()
}
