//! One libFuzzer binary for every parser. `cargo xtask fuzz` drives it.
//!
//! `PASS_FUZZ_TARGET` names the target. Without it, the targets are listed with their shares of the
//! time. With `PASS_FUZZ_SEEDS`, the target's seeds are first written into that directory.

#![no_main]

mod agent;
mod check;
#[path = "../../pass-common/tests/rules/node.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod node;
#[path = "../../pass-common/tests/rules/support.rs"]
#[expect(dead_code, reason = "the tests use the rest")]
mod support;
mod targets;

use std::{env, fs, path::Path, process, sync::LazyLock};

// Where the daemon's files look for their neighbours.
use agent::{config, environment, profiles, protocol, sys, vault};
use nix::sys::resource::{Resource, setrlimit};
use targets::{TARGETS, Target};

/// libFuzzer sees allocations only through a sanitizer. This makes a huge one fail without.
const MAX_MEMORY: u64 = 2 << 30;

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = env::var("PASS_FUZZ_TARGET") else {
        TARGETS.iter().for_each(|target| println!("{} {}", target.name, target.share));
        process::exit(0)
    };
    TARGETS.iter().find(|target| target.name == name).expect("PASS_FUZZ_TARGET names a target")
});

fn prepare() {
    setrlimit(Resource::RLIMIT_DATA, MAX_MEMORY, MAX_MEMORY).expect("a limit can be lowered");
    let seeds = (TARGET.seeds)();
    if let Some(directory) = env::var_os("PASS_FUZZ_SEEDS") {
        for (index, seed) in seeds.iter().enumerate() {
            fs::write(Path::new(&directory).join(format!("seed-{index}")), seed)
                .expect("PASS_FUZZ_SEEDS names a directory");
        }
    }
}

libfuzzer_sys::fuzz_target!(init: prepare(), |input: &[u8]| {
    (TARGET.run)(input);
});
