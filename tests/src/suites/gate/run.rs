//! `pass-agent run`, and mistakes on the command line.

use std::fs::{self, File};
use std::path::Path;
use std::process::Stdio;

use pass_tests::{DENIED, Node, Op, Run, Server, Test, guest, test, wait_until};

use super::LOCAL;

pub fn tests() -> Vec<Test> {
    vec![
        test(first_run_starts_a_daemon_and_leaves_a_verified_log),
        test(exit_status_and_streams_pass_through),
        test(command_that_cannot_start_gives_125),
        test(signals_reach_the_command),
        test(command_runs_as_the_named_user_or_the_caller_of_sudo),
        test(command_cannot_gain_privileges),
        test(summary_names_the_flags_that_would_allow_each_denial),
        test(data_written_just_before_exit_arrives_whole),
        test(process_left_behind_stays_alive_and_denied),
        test(ttl_is_a_hard_end),
        test(bad_flag_is_named_and_nothing_runs),
    ]
}

/// Promises 1 and 8.
fn first_run_starts_a_daemon_and_leaves_a_verified_log() {
    let (node, server, other) = (Node::stopped(), Server::http(LOCAL), Server::http(LOCAL));
    node.cli("status").exits(1);
    let script = format!("curl -s http://{other}/0 http://{server}/1 http://{server}/2");
    assert_eq!(node.run(&format!("--net {server} --uses 1"), &script).fails().stdout, "hello\n");
    assert_eq!(server.requests(), ["GET /1"]);
    assert_eq!(other.arrivals(), 0);
    assert_eq!(node.receipts().committed().with("target", &server).count(), 1);
    node.cli("unload").ok();
    assert_eq!(node.json("receipts verify")["closed"], true);
}

fn exit_status_and_streams_pass_through() {
    let input = File::open(guest::file("in\n")).unwrap();
    let mut run = Node::shared().command("run -- sh -c");
    let reply = run.arg("cat; echo err >&2; exit 42").stdin(input).reply().exits(42);
    assert_eq!((reply.stdout.as_str(), reply.stderr.as_str()), ("in\n", "err\n"));
}

fn command_that_cannot_start_gives_125() {
    let node = Node::shared();
    node.cli("run -- true").ok();
    node.cli("run -- /no/such/program").exits(125).warns("/no/such/program");
    node.cli(&format!("run -- {}", guest::file("not executable"))).exits(125);
}

fn signals_reach_the_command() {
    let node = Node::shared();
    for (signal, name) in [(libc::SIGTERM, "TERM"), (libc::SIGINT, "INT"), (libc::SIGHUP, "HUP")] {
        let ready = guest::scratch("ready");
        let script = format!("trap 'exit 7' {name}; echo ready; while :; do sleep 0.1; done");
        let mut command = node.command("run -- sh -c");
        let mut run = command.arg(script).stdout(File::create(&ready).unwrap()).spawn().unwrap();
        wait_until("the trap is set", || fs::read_to_string(&ready).unwrap() == "ready\n");
        guest::signal(run.id(), signal);
        wait_until("the command exits", || run.try_wait().unwrap().is_some());
        assert_eq!(run.wait().unwrap().code(), Some(7), "SIG{name}");
    }
    // A shell cannot tell these two apart.
    let killed = node.run("", "kill -TERM $$");
    assert!([128 + libc::SIGTERM, -libc::SIGTERM].contains(&killed.code), "{killed:#?}");
}

fn command_runs_as_the_named_user_or_the_caller_of_sudo() {
    let node = Node::shared();
    assert_eq!(node.run("--user nobody", "id -u; id -G").ok().stdout, "65534\n65534\n");
    let sudo = [("SUDO_USER", "nobody"), ("SUDO_UID", "65534"), ("SUDO_GID", "65534")];
    assert_eq!(node.command("run -- id -u").envs(sudo).reply().ok().stdout, "65534\n");
    let unknown = node.run("--user no-such-user", "echo ran").fails().warns("no-such-user");
    assert_eq!(unknown.stdout, "");
}

fn command_cannot_gain_privileges() {
    const NET_ADMIN: u64 = 1 << 12;
    const SYS_ADMIN: u64 = 1 << 21;
    const BPF: u64 = 1 << 39;
    let node = Node::shared();
    for (user, forbidden) in [("nobody", u64::MAX), ("root", NET_ADMIN | SYS_ADMIN | BPF)] {
        let status = node.cli(&format!("run --user {user} -- cat /proc/self/status")).ok().stdout;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
        assert_eq!(field("NoNewPrivs:"), "1", "{user}");
        assert_eq!(u64::from_str_radix(field("CapPrm:"), 16).unwrap() & forbidden, 0, "{user}");
    }
}

fn summary_names_the_flags_that_would_allow_each_denial() {
    let node = Node::shared();
    let (v4, v6, udp) = (Server::tcp(LOCAL), Server::tcp("::1"), Server::udp(LOCAL));
    let attempt = |flags: &str, text| {
        let mut probe = node.run_probe(flags);
        let sent = [
            probe.tcp(v4.address, text),
            probe.tcp(v6.address, text),
            probe.udp(udp.address, text),
        ];
        (sent, probe.exit().ok().stderr)
    };
    let flags = [format!("--net {v4}"), format!("--net {v6}"), format!("--net udp://{udp}")];

    let (sent, summary) = attempt("", "denied");
    assert_eq!(sent, [DENIED; 3]);
    // An IPv6 address is quoted for the shell, or may be.
    let unquoted = summary.replace('\'', "");
    assert!(flags.iter().all(|flag| unquoted.contains(flag)), "not all of {flags:?} in {summary}");

    let (_, summary) = attempt(&flags.join(" "), "allowed");
    assert!(!summary.contains("--net"), "{summary}");
    for server in [v4, v6, udp] {
        server.assert_received(&["allowed"]);
    }
}

fn data_written_just_before_exit_arrives_whole() {
    let server = Server::tcp(LOCAL).slow();
    let mut probe = Node::shared().run_probe(&format!("--net {server} --uses 1"));
    probe.connect(server.address).unwrap();
    probe.call(Op::Upload(1_000_000)).unwrap();
    probe.exit().ok();
    server.wait_for_bytes(1_000_000);
    assert_eq!(server.bytes(), 1_000_000);
}

/// Promise 1.
fn process_left_behind_stays_alive_and_denied() {
    let (server, go) = (Server::http(LOCAL), guest::scratch("go"));
    // The shell's own means, since no program starts after the session either.
    let dial = format!("echo 'GET /later HTTP/1.0' > /dev/tcp/{LOCAL}/{}", server.address.port());
    let later = format!("until [ -e {go} ]; do :; done; {dial}; echo $?; /bin/true; echo $?");
    let script = format!("curl -s {server}/during; ({later}) &");
    let mut command = Node::shared().command(&format!("run --net {server} -- bash -c"));
    let mut run = command.arg(script).stdout(Stdio::piped()).spawn().unwrap();
    let output = run.stdout.take().unwrap();
    assert!(run.wait().unwrap().success());

    fs::write(go, "").unwrap();
    assert_eq!(std::io::read_to_string(output).unwrap(), "hello\n1\n126\n");
    assert_eq!(server.arrivals(), 1);
    assert_eq!(server.requests(), ["GET /during"]);
}

/// Promise 3.
fn ttl_is_a_hard_end() {
    let server = Server::tcp(LOCAL);
    let mut probe = Node::shared().run_probe(&format!("--net {server} --ttl 8s"));
    probe.start_upload(server.address);
    probe.finish().unwrap_err();
    assert_eq!(probe.connect(server.address), DENIED);
    probe.exit().ok();
    assert_eq!(server.arrivals(), 1);
    assert!(server.bytes() > 0);
}

fn bad_flag_is_named_and_nothing_runs() {
    let (node, marker) = (Node::stopped(), guest::scratch("marker"));
    let mistakes = [
        ("--net", "127.0.0.1"),
        ("--net", "127.0.0.1:0"),
        ("--net", "127.0.0.1:65536"),
        ("--net", "127.0.0.1:53"),
        ("--net", "127.0.0.0/33:443"),
        ("--net", "::1:443"),
        ("--net", "ftp://127.0.0.1:21"),
        ("--ttl", "soon"),
        ("--ttl", "0s"),
        ("--uses", "0"),
        ("--uses", "many"),
        ("--bytes", "lots"),
    ];
    for (flag, value) in mistakes {
        let reply = node.cli(&format!("run --net 127.0.0.1:9 {flag} {value} -- touch {marker}"));
        reply.exits(2).warns(flag).warns(value);
    }
    assert!(!Path::new(&marker).exists());
    node.cli("status").exits(1);
}
