//! Sessions on processes that were running already, and sessions that only observe.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use pass_tests::{Cgroup, DENIED, Node, Op, Probe, Server, Test, guest, sh, test, wait_until};

use super::LOCAL;
use crate::suites::files::rig::{Actor, Dir};

pub fn tests() -> Vec<Test> {
    vec![
        test(what_a_cgroup_has_open_already_needs_a_pass_too),
        test(adopted_listener_datagram_socket_and_mapping_need_a_pass).on_demand(),
        test(session_covers_a_running_unit).under_systemd().on_one_kernel(),
        test(observing_lets_files_change_and_still_contains).on_one_kernel(),
    ]
}

/// Promise 1.
fn what_a_cgroup_has_open_already_needs_a_pass_too() {
    let (node, cgroup, server) = (Node::shared(), Cgroup::create(), Server::tcp(LOCAL));
    let (granted, other, go) = (guest::file(""), guest::file(""), guest::scratch("go"));
    let mut stream = cgroup.probe();
    stream.connect(server.address).unwrap();
    stream.write("before").unwrap();
    let script = format!(
        "exec 3>>{granted} 4>>{other}; echo before >&4; until [ -e {go} ]; do sleep 0.2; done
         echo after >&4; echo after >&3"
    );
    let mut writer = cgroup.command("sh").args(["-c", &script]).spawn().unwrap();
    wait_until("the files are open", || fs::read_to_string(&other).unwrap() == "before\n");

    let name = guest::unique("adopted");
    node.cli(&format!("session open {name} --cgroup {} --write {granted}", cgroup.path)).ok();
    stream.write("after").unwrap_err();
    fs::write(go, "").unwrap();
    writer.wait().unwrap();
    server.assert_received(&["before"]);
    assert_eq!(sh(&format!("cat {other} {granted}")), "before\nafter\n");
}

/// Promise 1.
fn adopted_listener_datagram_socket_and_mapping_need_a_pass() {
    let (node, cgroup, server) = (Node::shared(), Cgroup::create(), Server::udp(LOCAL));
    let [granted, other] = [(); 2].map(|()| Dir::scratch());
    let [mut kept, mut killed] = [&granted, &other].map(|dir| {
        dir.put("file", "old");
        let mut actor =
            Actor::spawn(&mut cgroup.command(guest::TESTS), std::process::Stdio::piped()).at(dir);
        actor.does("hold file");
        actor.does("map");
        actor
    });
    let [open, shut] = [8181, 8182].map(|port| SocketAddr::from(([127, 0, 0, 21], port)));
    let _servers = [open, shut].map(|at| {
        let serve = format!("httpd -f -p {at} -h {granted}");
        let server = cgroup.command("busybox").args(serve.split(' ')).spawn().unwrap();
        wait_until("it listens", || TcpStream::connect(at).is_ok());
        server
    });
    let mut sender = cgroup.probe();
    sender.udp(server.address, "before").unwrap();

    let (name, path, port) = (guest::unique("adopted"), &cgroup.path, open.port());
    let grants = format!("--write {granted} --listen {port} --net udp://{server}");
    node.cli(&format!("session open {name} --cgroup {path} {grants}")).ok();
    assert_eq!(killed.fatal_signal(), Some(libc::SIGKILL));
    kept.does("store");
    assert_eq!([granted.text("file"), other.text("file")], ["!ld", "old"]);

    assert_eq!(sh(&format!("curl -sS -m 30 {open}/file")), "!ld");
    TcpStream::connect_timeout(&shut, Duration::from_secs(3)).unwrap_err();

    sender.call(Op::SendTo(server.address, "old socket".into())).unwrap_err();
    sender.udp(server.address, "new socket").unwrap();
    server.assert_received(&["before", "new socket"]);
}

/// Promise 1.
fn session_covers_a_running_unit() {
    let (node, [granted, other]) = (Node::running(), [LOCAL; 2].map(Server::http));
    let (unit, go) = (guest::unique("agent"), guest::scratch("go"));
    let script = guest::file(format!(
        "until [ -e {go} ]; do sleep 0.2; done; curl -s {other}; curl -s {granted}; sleep 600"
    ));
    let open = format!("session open {unit} --unit {unit} --net {granted}");
    node.cli(&open).fails().warns("start it first");
    sh(&format!("systemd-run --unit {unit} sh {script}"));
    node.cli(&open).ok();
    fs::write(go, "").unwrap();
    wait_until("the unit logs its reply", || {
        sh(&format!("journalctl --unit {unit}")).contains("hello")
    });
    assert_eq!((granted.arrivals(), other.arrivals()), (1, 0));
    sh(&format!("systemctl stop {unit}"));
    wait_until("the session has closed", || node.json("status")["sessions"] == 0);
}

fn observing_lets_files_change_and_still_contains() {
    let (node, file, server) = (Node::shared(), guest::scratch("file"), Server::tcp(LOCAL));
    let (observed, mut outsider) = (node.session("--observe"), Probe::unconfined());
    observed.sh(&format!("echo written >{file}")).ok();
    assert_eq!(fs::read_to_string(&file).unwrap(), "written\n");
    observed.probe().tcp(server.address, "observed").unwrap();
    for target in [file, server.to_string()] {
        let receipts = observed.receipts().with("target", target).0;
        assert!(receipts.iter().any(|receipt| receipt["observed"] == true), "{receipts:?}");
    }
    observed.sh(&format!("kill {}", outsider.pid())).fails();
    observed.sh(&format!("echo >>{}", node.path("etc/config.toml"))).fails();
    assert_eq!(node.session("").probe().connect(server.address), DENIED);
    server.assert_received(&["observed"]);
}
