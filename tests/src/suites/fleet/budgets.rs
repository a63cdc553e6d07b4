//! Promise 2 across nodes: a shared budget is never overspent, and all of it can be spent.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
    time::Duration,
};

use pass_tests::{Pass, Server, Session, Test, guest, sh, test, wait_until};

use super::rig::{Fleet, LOCAL, commit, mandate, wait_for_contact};

const LIMIT: usize = 300;
const REFUND: &str = r#"{"action":"refund"}"#;
const PAYMENT: &str = r#"{"action":"pay","value":2.5}"#;

pub fn tests() -> Vec<Test> {
    vec![
        test(budgets_hold_through_leader_loss_a_partition_and_a_kill),
        test(unspent_slices_return_and_a_dead_nodes_stay_spent),
    ]
}

/// Three budgets of [`LIMIT`] uses: the kernel's, the API gate's, and a daily total.
struct Budgets {
    server: Server,
    sessions: [Session; 3],
    refunds: [Pass; 3],
    payments: [Pass; 3],
    roots: [String; 3],
}

impl Budgets {
    fn open(fleet: &Fleet) -> Self {
        let server = Server::tcp(LOCAL);
        // A zone where it is about noon, so that the day cannot end during the test.
        let zone = sh("date -u +%H").trim().parse::<i32>().unwrap() - 12;
        let sessions = fleet.sessions(&mandate(&format!(
            "name = 'desk'\ntimezone = 'Etc/GMT{zone:+}'\nallow = [{{ net = '{server}', onRequest = true }}, \
             {{ action = 'refund' }}, {{ action = 'pay', limits = {{ daily = {} }} }}]",
            LIMIT * 5 / 2
        )));
        let passes = |flags: String| [(); 3].map(|()| fleet.unbound(&format!("{flags} --ttl 30m")));
        let refunds = passes(format!(
            "--action {} --uses {LIMIT} --aggregate-key refunds",
            guest::file(REFUND)
        ));
        let payments = passes(format!("--action {} --uses 100000", guest::file(PAYMENT)));
        Self {
            server,
            sessions,
            refunds,
            payments,
            roots: fleet.nodes.each_ref().map(|node| node.root.clone()),
        }
    }

    fn present_connections(&self, fleet: &Fleet, node: usize) -> Pass {
        let pass = fleet.unbound(&format!(
            "--net {} --uses {LIMIT} --aggregate-key dials --ttl 30m",
            self.server
        ));
        self.sessions[node].present(&pass).ok();
        pass
    }

    /// Tries a refund and a payment, and says which the node acknowledged.
    fn commit(&self, node: usize) -> [usize; 2] {
        [(&self.refunds[node], REFUND), (&self.payments[node], PAYMENT)].map(|(pass, action)| {
            let verdict = commit(&self.roots[node], &self.sessions[node].name, pass, action);
            verdict.is_some_and(|verdict| verdict["lane"] == "fast").into()
        })
    }

    fn logged(&self, action: &str) -> usize {
        let count =
            |session: &Session| session.receipts().committed().with("target", action).count();
        self.sessions.iter().map(count).sum::<u64>() as usize
    }
}

fn budgets_hold_through_leader_loss_a_partition_and_a_kill() {
    let mut fleet = Fleet::start();
    let budgets = Budgets::open(&fleet);
    (0..3).for_each(|node| drop(budgets.present_connections(&fleet, node)));
    let (acknowledged, is_over) = ([0, 0].map(AtomicUsize::new), AtomicBool::new(false));
    // The spenders wait for the faults, so that each fault meets budgets that are not spent yet.
    let allowed = AtomicUsize::new(0);
    let spend = |node: usize| {
        let mut probe = budgets.sessions[node].probe();
        while !is_over.load(Relaxed) {
            if acknowledged[0].load(Relaxed) < allowed.load(Relaxed) {
                let _ = probe.tcp(budgets.server.address, "x");
                acknowledged
                    .iter()
                    .zip(budgets.commit(node))
                    .for_each(|(sum, one)| _ = sum.fetch_add(one, Relaxed));
            }
            thread::sleep(Duration::from_millis(5));
        }
    };
    let reach = |count: usize| {
        wait_until(&format!("{count} refunds are made"), || acknowledged[0].load(Relaxed) >= count)
    };
    let amid = |count: usize| {
        allowed.store(count + 40, Relaxed);
        reach(count);
    };
    thread::scope(|scope| {
        struct Ending<'a>(&'a AtomicBool);
        impl Drop for Ending<'_> {
            fn drop(&mut self) {
                self.0.store(true, Relaxed);
            }
        }
        let _ending = Ending(&is_over);
        (0..3).for_each(|node| drop(scope.spawn(move || spend(node))));

        let leader = fleet.etcd.leader();
        amid(10);
        fleet.etcd.kill_member(leader);
        amid(60);
        fleet.wires[1].cut();
        fleet.etcd.start_member(leader);
        wait_for_contact(&fleet.nodes[1], false);
        amid(110);
        fleet.wires[1].mend();
        fleet.nodes[2].kill();
        amid(160);
        fleet.nodes[2].start();
        let leader = fleet.etcd.leader();
        amid(210);
        fleet.etcd.kill_member(leader);
        fleet.nodes[0].kill();
        fleet.nodes[0].start();
        fleet.nodes.iter().for_each(|node| wait_for_contact(node, true));

        // A kill can strand the slice that was on its way, which is an eighth at most.
        allowed.store(usize::MAX, Relaxed);
        let spent = || {
            [
                acknowledged[0].load(Relaxed),
                acknowledged[1].load(Relaxed),
                budgets.server.arrivals(),
            ]
        };
        wait_until("the budgets are all but spent", || {
            spent().iter().all(|spent| *spent >= LIMIT * 3 / 4)
        });
        // Idle slices come back after two seconds, and would be spent twice by then.
        let mut last = [0; 3];
        while std::mem::replace(&mut last, spent()) != spent() {
            thread::sleep(Duration::from_secs(4));
        }
    });
    let [refunds, payments] = acknowledged.map(AtomicUsize::into_inner);
    let (logged, arrived) =
        (["refund", "pay"].map(|action| budgets.logged(action)), budgets.server.arrivals());
    assert!(
        refunds <= logged[0] && payments <= logged[1],
        "{refunds} and {payments} against {logged:?}"
    );
    assert!(
        logged[0].max(logged[1]).max(arrived) <= LIMIT,
        "{logged:?} in the logs, {arrived} connections"
    );
    fleet.nodes.iter().for_each(|node| drop(node.verify_log()));
}

fn unspent_slices_return_and_a_dead_nodes_stay_spent() {
    let mut fleet = Fleet::start();
    let budgets = Budgets::open(&fleet);
    for node in [0, 1] {
        (0..20).for_each(|_| assert_eq!(budgets.commit(node), [1, 1]));
    }
    let mut acknowledged = [40, 40];
    wait_until("one node has spent all the rest", || {
        let mut more = [1, 1];
        while more != [0, 0] {
            more = budgets.commit(2);
            acknowledged = [acknowledged[0] + more[0], acknowledged[1] + more[1]];
        }
        acknowledged.iter().all(|count| *count >= LIMIT)
    });
    let refusal = |node: usize, passes: &[Pass; 3], action| {
        commit(&budgets.roots[node], &budgets.sessions[node].name, &passes[node], action).unwrap()["reason"].clone()
    };
    assert_eq!(refusal(0, &budgets.refunds, REFUND), "BUDGET_EXHAUSTED");
    assert_eq!(refusal(1, &budgets.payments, PAYMENT), "DAILY_LIMIT_EXCEEDED");
    assert_eq!(
        (acknowledged, budgets.logged("refund"), budgets.logged("pay")),
        ([LIMIT; 2], LIMIT, LIMIT)
    );

    // The first node's pass is revoked unspent, and the second node dies with its share.
    let unspent = budgets.present_connections(&fleet, 0);
    budgets.present_connections(&fleet, 1);
    let held = budgets.sessions[1].describe()["grants"]
        .as_array()
        .unwrap()
        .iter()
        .find(|grant| grant["grant"]["net"].is_string())
        .unwrap()["uses_left"]
        .as_u64()
        .unwrap() as usize;
    assert!((1..LIMIT / 4).contains(&held), "one grant took {held}");
    fleet.everywhere(2, &format!("revoke {}", unspent.id()));
    let totals =
        || fleet.etcd.control("get /pass-agent/budgets/uses/ --prefix --print-value-only").stdout;
    wait_until("the budget's sum is that share alone", || {
        totals().matches(&format!("\"{held}\"")).count() == 2
    });
    budgets.present_connections(&fleet, 2);
    fleet.nodes[1].kill();
    let mut probe = budgets.sessions[2].probe();
    wait_until("the third node has spent the rest", || {
        while probe.tcp(budgets.server.address, "x").is_ok() {}
        budgets.server.arrivals() >= LIMIT - held
    });
    thread::sleep(Duration::from_secs(4));
    assert!(probe.tcp(budgets.server.address, "x").is_err());
    assert_eq!(budgets.server.arrivals(), LIMIT - held);
}
