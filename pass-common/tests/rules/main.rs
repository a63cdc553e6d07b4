//! The I/O-free core, through its public interface. One binary, so that it links once.

mod adapters;
mod canonical;
mod chain;
mod conformance;
mod decision;
mod evm;
mod fields;
mod fuzzed;
mod http;
mod ledger;
mod limits;
mod mandates;
mod narrowing;
mod node;
mod order;
mod proof;
mod pruning;
mod published;
mod requests;
mod review;
mod slices;
mod spellings;
mod support;
mod tamper;
mod verifier;

use proptest::test_runner::{Config, RngSeed};

/// The same cases on every run, unless `PROPTEST_RNG_SEED` asks for others.
fn seeded(cases: u32) -> Config {
    let mut config = Config { cases, failure_persistence: None, ..Config::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}
