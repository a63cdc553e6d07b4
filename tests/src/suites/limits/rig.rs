//! A node under a cap on memory, and ways for the test's own process to be each of its callers.

use std::net::{TcpStream, ToSocketAddrs};
use std::os::unix::net::UnixStream;
use std::{fs, process, thread};

use pass_tests::{Cgroup, Node, Session, guest, sh, wait_until};
use serde_json::Value;

use super::rows::Outcome;
use super::wire::Wire;

pub const NOBODY: u32 = 65534;
/// Allows [`refund`].
pub const REFUNDS: &str = "actions = 'refund'";
/// On what a process can allocate, in MiB. A limit on the process needs no memory controller.
const CAP: usize = 256;

pub fn capped(config: &str) -> Node {
    start(Node::stopped(), config, "--network-only")
}

/// Every user is a member who has [`NOBODY`] as their group.
pub fn capped_for_members(config: &str) -> Node {
    let node = Node::stopped();
    node.configure("");
    let ceiling = "allow = ['refund', { net = '127.0.0.0/8:8080' }]";
    fs::write(node.path("etc/ceiling.toml"), ceiling).unwrap();
    let group = sh(&format!("getent group {NOBODY} | cut -d: -f1"));
    start(node, &format!("group = '{}'\n{config}", group.trim()), "--landlock")
}

/// The node's commands get the cap too.
pub fn start(mut node: Node, config: &str, mode: &str) -> Node {
    node.program = program(CAP);
    node.configure(config);
    node.start_with(mode);
    node
}

/// `pass-agent`, unable to allocate more than this.
pub fn program(mebibytes: usize) -> String {
    let (bytes, agent) = (mebibytes << 20, guest::AGENT);
    let script = guest::file(format!("#!/bin/sh\nexec prlimit --data={bytes} {agent} \"$@\"\n"));
    sh(&format!("chmod 755 {script}"));
    script
}

/// Whatever the daemon let into its log must verify, and be read back: first as records, and then
/// as a snapshot.
#[track_caller]
pub fn assert_recovers(node: &mut Node) {
    let mode = format!("--{}", node.json("status")["mode"].as_str().unwrap());
    let log = node.path("lib/log");
    let newest = || sh(&format!("ls {log}/*.jsonl | tail -1"));
    node.kill();
    let (before, config) = (newest(), fs::read_to_string(node.path("etc/config.toml")).unwrap());
    node.configure(&format!("segment_size = 1\n{config}"));
    node.start_with(&mode);
    wait_until("a segment opens with a snapshot", || newest() != before);
    node.kill();
    node.configure(&config);
    node.start_with(&mode);
    node.json("receipts verify");
}

#[track_caller]
pub fn under(node: &Node, mandate: &str) -> Session {
    node.session(&format!("--network-only --mandate {}", guest::file(mandate)))
}

pub fn refund() -> Value {
    serde_json::json!({"action": "refund"})
}

/// Has the whole of this process in `cgroup` during `work`. A socket stays where it was made.
pub fn inside<T>(cgroup: &Cgroup, work: impl FnOnce() -> T) -> T {
    let enter = |path: &str| {
        fs::write(format!("{path}/cgroup.procs"), process::id().to_string()).unwrap();
    };
    let own = fs::read_to_string("/proc/self/cgroup").unwrap();
    let own = own.lines().find_map(|line| line.strip_prefix("0::")).unwrap();
    enter(&cgroup.path);
    let result = work();
    enter(&format!("/sys/fs/cgroup{own}"));
    result
}

/// `count` connections of the session's.
pub fn dial(session: &Session, to: impl ToSocketAddrs, count: usize) -> Vec<Wire> {
    inside(&session.cgroup, || {
        let to = to.to_socket_addrs().unwrap().find(|address| address.is_ipv4()).unwrap();
        (0..count).map(|_| Wire::new(TcpStream::connect(to).unwrap())).collect()
    })
}

pub fn api(session: &Session) -> Wire {
    dial(session, "pass.internal:80", 1).remove(0)
}

pub fn root(node: &Node) -> Wire {
    let wire = admin(node, 0, 0);
    // The daemon looks at a caller's cgroup as it accepts, which must be before a move `inside`.
    wire.get("/v1/status").unwrap();
    wire
}

pub fn member(node: &Node) -> Wire {
    admin(node, NOBODY, NOBODY)
}

/// A connection to the admin socket, from this user and group.
pub fn admin(node: &Node, uid: u32, gid: u32) -> Wire {
    let path = node.path("run/admin.sock");
    let connect = move || {
        for (call, id) in [(libc::SYS_setresgid, gid), (libc::SYS_setresuid, uid)] {
            // SAFETY: neither takes a pointer. Unlike libc's functions, they change one thread.
            assert_eq!(unsafe { libc::syscall(call, id, id, id) }, 0);
        }
        Wire::new(UnixStream::connect(path).unwrap())
    };
    thread::spawn(connect).join().unwrap()
}

/// The body of a commit that can be made this many times.
pub fn commit_for(root: &Wire, session: &str, uses: usize) -> Outcome<String> {
    let request =
        serde_json::json!({"session": session, "grant": {"tool": refund()}, "uses": uses});
    let pass = root.post("/v1/passes/issue", request)?;
    Ok(serde_json::json!({"pass": pass, "action": refund()}).to_string())
}
