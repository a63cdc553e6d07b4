//! Hosts that are set up differently, and those that cannot enforce.

use std::process::Command;

use pass_tests::{Node, Reply, Run, Server, Test, guest, test};

use super::LOCAL;

pub fn tests() -> Vec<Test> {
    let tests = [
        test(hybrid_cgroup_hierarchy_works),
        test(private_cgroup_namespace_works),
        test(kernel_without_btf_is_refused_with_the_fix),
        test(daemon_that_cannot_attach_is_refused_with_the_fix),
    ];
    tests.map(Test::on_one_kernel).into()
}

/// Runs `pass-agent run` for one granted and one other server, in new namespaces, after `set_up`.
fn run_after(namespaces: &str, set_up: &str) -> (Reply, [Vec<String>; 2]) {
    let (node, servers) = (Node::stopped(), [LOCAL; 2].map(Server::http));
    let ([granted, other], agent, root) = (&servers, guest::AGENT, &node.root);
    let script = format!(
        "{set_up} {agent} --root {root} run --net {granted} -- sh -c 'curl -s {other}; curl -s {granted}'"
    );
    // The pins must be where the node's removal finds them.
    pass_tests::sh(&format!("mkdir {root}/bpf; mount -t bpf bpf {root}/bpf"));
    let reply = Command::new("unshare").args([namespaces, "sh", "-ec", &script]).reply();
    (reply, servers.map(|server| server.requests()))
}

#[track_caller]
fn assert_enforced((reply, [granted, other]): (Reply, [Vec<String>; 2])) {
    reply.ok().warns("denied connect");
    assert!(granted == ["GET /"] && other.is_empty(), "{granted:?} {other:?}");
}

#[track_caller]
fn assert_refused((reply, requests): (Reply, [Vec<String>; 2]), fix: &str) {
    reply.exits(125).warns(fix);
    assert!(requests.iter().all(Vec::is_empty), "{requests:?}");
}

fn hybrid_cgroup_hierarchy_works() {
    let set_up = "umount -l /sys/fs/cgroup; mount -t tmpfs tmpfs /sys/fs/cgroup; cd /sys/fs/cgroup
        mkdir named unified; mount -t cgroup -o none,name=hybrid cgroup named
        mount -t cgroup2 cgroup2 unified; cd /;";
    assert_enforced(run_after("-m", set_up));
}

fn private_cgroup_namespace_works() {
    let set_up = "umount -l /sys/fs/cgroup; mount -t cgroup2 cgroup2 /sys/fs/cgroup;";
    assert_enforced(run_after("-mC", set_up));
}

/// Promise 7.
fn kernel_without_btf_is_refused_with_the_fix() {
    let reply = run_after("-m", "mount -t tmpfs tmpfs /sys/kernel/btf;");
    assert_refused(reply, "CONFIG_DEBUG_INFO_BTF");
}

/// Promise 7.
fn daemon_that_cannot_attach_is_refused_with_the_fix() {
    let reply = run_after("-m", "setpriv --bounding-set -net_admin,-sys_admin");
    assert_refused(reply, "CAP_SYS_ADMIN");
}
