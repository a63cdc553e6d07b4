//! Several daemons on a real etcd of three members, with mutual TLS.

mod budgets;
mod commands;
mod etcd;
mod evidence;
mod nonces;
mod outages;
mod partitions;
mod rig;
mod sharing;
mod wire;

use pass_tests::Test;

pub fn tests() -> Vec<Test> {
    let all = [
        nonces::tests(),
        budgets::tests(),
        partitions::tests(),
        outages::tests(),
        commands::tests(),
        sharing::tests(),
        evidence::tests(),
    ];
    all.into_iter().flatten().map(|test| test.on_any_kernel().deadline(900)).collect()
}
