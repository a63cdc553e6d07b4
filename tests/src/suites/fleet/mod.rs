//! Several daemons on a real etcd of three members, with mutual TLS.

mod budgets;
mod commands;
mod etcd;
mod evidence;
mod nonces;
mod partitions;
mod rig;
mod wire;

use pass_tests::Test;

pub fn tests() -> Vec<Test> {
    let all = [
        nonces::tests(),
        budgets::tests(),
        partitions::tests(),
        commands::tests(),
        evidence::tests(),
    ];
    all.into_iter().flatten().map(|test| test.on_any_kernel().deadline(900)).collect()
}
