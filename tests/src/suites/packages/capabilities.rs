//! The unit's capabilities are enough, and none is spare.

use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use nix::sched::{CloneFlags, unshare};
use pass_tests::{Engine, Node, Run, Server, Session, Test, guest, sh, test, wait_until};

use super::service::{LOCAL, Service, amend_unit, program, property, systemctl};

const NOBODY: u32 = 65534;
/// Long enough for any of the duties, which the first test shows.
const WAIT: Duration = Duration::from_secs(10);

type Duty = fn(&Node) -> bool;

/// Each capability, with something that the daemon cannot do without it.
const DUTIES: [(&str, Duty); 8] = [
    ("cap_dac_override", marks_a_private_directory),
    ("cap_kill", kills_the_holder_of_a_mapping),
    ("cap_setgid", starts_a_members_session),
    ("cap_setuid", starts_a_members_session),
    ("cap_net_admin", destroys_a_dead_socket),
    ("cap_sys_chroot", grants_a_path_in_a_container),
    ("cap_sys_ptrace", serves_in_another_network_namespace),
    ("cap_sys_admin", serves_in_another_network_namespace),
];

pub fn tests() -> Vec<Test> {
    let tests = [test(unit_lets_the_daemon_do_its_duties), test(unit_has_no_spare_capability)];
    tests.map(Test::with_containers).into()
}

fn unit_lets_the_daemon_do_its_duties() {
    let service = Service::from_deb();
    for (capability, duty) in DUTIES {
        assert!(duty(&service.node), "the duty that needs {capability} was not done");
    }
    // The daemon marks a new mount in a granted tree only if it sees the host's mounts.
    let tree = guest::scratch("tree");
    fs::create_dir_all(format!("{tree}/later")).unwrap();
    let session = service.node.session(&format!("--write {tree}"));
    sh(&format!("mount -t tmpfs tmpfs {tree}/later"));
    let write = format!("echo written >{tree}/later/file");
    wait_until("the new mount is granted", || session.sh(&write).code == 0);
    assert_eq!(sh(&format!("cat {tree}/later/file; umount {tree}/later")), "written\n");
}

fn unit_has_no_spare_capability() {
    let service = Service::from_deb();
    assert_eq!(property("CapabilityBoundingSet"), DUTIES.map(|(name, _)| name).join(" "));
    for (capability, duty) in DUTIES {
        // The narrower two stand in for SYS_ADMIN as far as they can.
        amend_unit(&format!(
            "CapabilityBoundingSet=CAP_BPF CAP_PERFMON\nCapabilityBoundingSet=~{capability}"
        ));
        systemctl("reset-failed").ok();
        if ["cap_net_admin", "cap_sys_admin"].contains(&capability) {
            systemctl("restart").fails();
            let journal = program("journalctl", "--lines 20 --unit pass-agent").stdout;
            assert!(journal.contains("lacks CAP_SYS_ADMIN or CAP_NET_ADMIN"), "{journal}");
        } else {
            systemctl("restart").ok();
            assert!(!duty(&service.node), "the daemon can do without {capability}");
        }
    }
}

fn marks_a_private_directory(node: &Node) -> bool {
    let home = guest::scratch("home");
    sh(&format!("mkdir -p {home}/work; chown -R {NOBODY} {home}; chmod 700 {home}"));
    node.run(&format!("--user nobody --write {home}/work"), &format!("echo >{home}/work/file"));
    fs::exists(format!("{home}/work/file")).unwrap()
}

fn starts_a_members_session(_: &Node) -> bool {
    let work = guest::scratch("work");
    sh(&format!("mkdir {work}; chown {NOBODY} {work}"));
    let run = format!(
        "--reuid nobody --regid nogroup --groups pass-agent pass-agent run --write {work} -- touch {work}/file"
    );
    eprintln!("{:#?}", program("setpriv", &run));
    fs::exists(format!("{work}/file")).unwrap()
}

fn kills_the_holder_of_a_mapping(node: &Node) -> bool {
    let file = guest::file("old");
    sh(&format!("chown {NOBODY} {file}"));
    let session = node.session(&format!("--write {file}"));
    let script = "import mmap, sys; file = open(sys.argv[1], 'r+b'); \
        held = mmap.mmap(file.fileno(), 0); print(flush=True); input()";
    let mut holder = as_nobody(&session, "/usr/bin/python3");
    holder.args(["-ISc", script, &file]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut holder = holder.spawn().unwrap();
    BufReader::new(holder.stdout.take().unwrap()).lines().next().expect("no mapping").unwrap();
    session.revoke();
    let was_killed = soon(|| holder.try_wait().unwrap().is_some());
    holder.kill().unwrap();
    holder.wait().unwrap();
    was_killed
}

fn destroys_a_dead_socket(node: &Node) -> bool {
    let server = Server::tcp(LOCAL);
    let session = node.session(&format!("--net {server}"));
    let mut probe = session.probe();
    probe.connect(server.address).unwrap();
    probe.start_blocked_read();
    session.revoke();
    soon(|| probe.poll().is_some())
}

fn grants_a_path_in_a_container(node: &Node) -> bool {
    fs::write(node.path("etc/mandates/writer.toml"), "allow = [{ write = '/work' }]").unwrap();
    let volume = guest::scratch("volume");
    fs::create_dir(&volume).unwrap();
    let flags = "--rm --network none --runtime pass --annotation pass-agent.mandate=writer";
    let podman = Engine::podman(&[("pass", "/usr/bin/pass-agent-crun")]);
    let script = "echo >/etc/other || echo >/work/file";
    eprintln!("{:#?}", podman.run(&format!("{flags} --volume {volume}:/work"), script));
    fs::exists(format!("{volume}/file")).unwrap()
}

fn serves_in_another_network_namespace(node: &Node) -> bool {
    let session = node.session("");
    let ask = || {
        unshare(CloneFlags::CLONE_NEWNET).unwrap();
        sh("ip link set lo up");
        let mut curl = as_nobody(&session, "curl");
        curl.args(["--retry", "2", "--retry-all-errors", "-m5", "http://pass.internal/v1/passes"]);
        curl.reply().code == 0
    };
    thread::scope(|scope| scope.spawn(ask).join()).unwrap()
}

fn as_nobody(session: &Session, program: &str) -> Command {
    let mut command = session.cgroup.command(program);
    command.uid(NOBODY).gid(NOBODY);
    command
}

fn soon(mut done: impl FnMut() -> bool) -> bool {
    let (started, mut is_done) = (Instant::now(), false);
    wait_until("the time is up", || {
        is_done = done();
        is_done || started.elapsed() > WAIT
    });
    is_done
}
