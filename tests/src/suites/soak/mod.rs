//! Kills, upgrades and power cuts under load. The default run is short; `cargo xtask soak` sets
//! the numbers.

mod load;

use std::process::Stdio;
use std::time::Duration;
use std::{env, fs, thread};

use pass_tests::guest::{self, DISK, Programs};
use pass_tests::{Node, Test, sh, test};

use self::load::{Load, Tally};

/// Uses in the budget that is being spent as the daemon is killed, or replaced. An upgrade takes
/// longer, and the budget must outlast it.
const KILL_BUDGET: u64 = 60;
const UPGRADE_BUDGET: u64 = 500;

#[derive(Clone, Copy)]
struct Plan {
    kills: u32,
    upgrades: u32,
    power_cuts: u32,
}

pub fn tests() -> Vec<Test> {
    let Plan { kills, upgrades, power_cuts } = Plan::chosen();
    let seconds = 200 + (30 * kills + 150 * upgrades).div_ceil(power_cuts + 1);
    let soak = test(nothing_leaks_or_is_overspent_through_kills_upgrades_and_power_cuts);
    vec![soak.on_one_kernel().deadline(seconds.into()).after_power_cuts(power_cuts, boot_again)]
}

impl Plan {
    fn chosen() -> Self {
        let numbers = env::var("PASS_TESTS_SOAK").unwrap_or("2 1 1".into());
        let numbers: Vec<_> = numbers.split(' ').map(|number| number.parse().unwrap()).collect();
        let [kills, upgrades, power_cuts] = numbers.try_into().unwrap();
        Self { kills, upgrades, power_cuts }
    }

    /// How many of `total` are due by the end of the boot that follows `cuts` power cuts.
    fn due(self, total: u32, cuts: u32) -> u32 {
        (total * (cuts + 1)).div_ceil(self.power_cuts + 1)
    }
}

/// Promises 1 to 5.
fn nothing_leaks_or_is_overspent_through_kills_upgrades_and_power_cuts() {
    let node = node_on_disk();
    node.cli(&format!("keygen --out {}", load::ISSUER)).ok();
    // Small segments, so that some of the blows fall near a change of segment.
    node.configure(&format!(
        "segment_size = '500kB'\n\
         [[issuer]]\nkey = '{}.pub.pem'\nunbound = true\ntrust = ['passes', 'approvals']\n",
        load::ISSUER
    ));
    // From here on, only the daemon's own syncs keep anything.
    sh("sync");
    live_through_one_boot(node, Tally::default());
}

fn boot_again() {
    live_through_one_boot(node_on_disk(), guest::recall());
}

fn node_on_disk() -> Node {
    Node::at(&format!("{DISK}/node"))
}

fn live_through_one_boot(mut node: Node, tally: Tally) {
    let plan = Plan::chosen();
    let [kills, upgrades] = [plan.kills, plan.upgrades].map(|all| plan.due(all, tally.power_cuts));
    node.program = guest::other_build(tally.upgrades);
    node.start();
    let mut load = Load::start(&node, tally);

    if (load.tally.kills, load.tally.upgrades) == (kills, upgrades) {
        // A boot with no blow due must still show that the last cut refilled nothing.
        load.begin_round(KILL_BUDGET);
        load.end_round();
    }
    while load.tally.kills < kills || load.tally.upgrades < upgrades {
        // The two kinds take turns, in the proportion of the plan.
        let Tally { kills: killed, upgrades: upgraded, .. } = load.tally;
        if upgraded < upgrades && (killed == kills || upgraded * kills < killed * upgrades) {
            load.begin_round(UPGRADE_BUDGET);
            load.tally.upgrades += 1;
            upgrade(&mut node, load.tally.upgrades);
        } else {
            load.begin_round(KILL_BUDGET);
            load.tally.kills += 1;
            kill(&mut node, load.tally.kills);
        }
        load.end_round();
    }
    load.check_log(&node);
    guest::announce(&load.tally.to_string());

    if load.tally.power_cuts < plan.power_cuts {
        load.begin_round(KILL_BUDGET);
        // The servers lose power too. So that they miss nothing, all else ends a moment before them.
        node.kill();
        guest::remember(&load.end_with_the_power());
        guest::power_cut();
    }
}

fn kill(node: &mut Node, number: u32) {
    node.kill();
    // Now and then the next daemon dies as well, at some point of its recovery.
    if number.is_multiple_of(3) {
        let mut daemon = node.command("daemon").stderr(Stdio::null()).spawn().unwrap();
        thread::sleep(Duration::from_millis((number * 137 % 1000).into()));
        daemon.kill().unwrap();
        daemon.wait().unwrap();
    }
    node.start();
}

fn upgrade(node: &mut Node, number: u32) {
    let (programs, next) = (Programs::now(), guest::other_build(number));
    if number.is_multiple_of(2) {
        node.kill();
    } else {
        node.stop();
    }
    fs::remove_file(std::mem::replace(&mut node.program, next)).unwrap();
    node.start();
    programs.assert_replaced();
}
