//! What follows from rules that are fixed at the start.

use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{fs, thread};

use pass_tests::{Node, Pass, Run, Server, Test, guest, sh, test, wait_until};

use crate::suites::files::rig::Dir;

pub fn tests() -> Vec<Test> {
    let on_any_kernel = [
        test(revoking_a_file_pass_stops_the_processes),
        test(ttl_stops_the_processes_and_renewal_does_not),
        test(processes_stop_by_themselves_when_the_daemon_is_dead),
        test(file_pass_cannot_be_added_later_and_a_network_pass_can),
        test(protection_follows_a_file_that_is_replaced_or_made_outside),
        test(status_streams_and_signals_are_the_commands),
        test(inherited_file_is_closed_and_a_pipe_is_not),
        test(file_that_is_standard_input_cannot_be_changed),
        test(denied_unix_socket_is_in_the_summary),
        test(receipts_name_the_mode_and_the_real_process),
        test(configuration_can_choose_the_mode),
        test(later_mount_does_not_appear),
    ];
    // Not every host's kernel runs them.
    let of_32_bits = test(program_of_32_bits_is_killed).on_demand();
    let without_lsm =
        [test(refusal_and_doctor_show_the_way), test(signal_to_the_group_stays_inside), of_32_bits];
    on_any_kernel
        .map(Test::on_any_kernel)
        .into_iter()
        .chain(without_lsm.map(Test::without_bpf_lsm))
        .collect()
}

const RUN: &str = "run --landlock --user nobody";
/// It also keeps writing through a descriptor, from a process that has left the command's group.
pub const WRITER: &str =
    "exec 3>>file; echo started; setsid sh -c 'while echo x >&3; do sleep 0.02; done' & wait";

pub fn workspace() -> Dir {
    let dir = Dir::scratch();
    dir.sh("chown nobody .");
    dir
}

pub fn command(node: &Node, dir: &Dir, flags: &str, script: &str) -> Command {
    let mut command = node.command(&format!("{RUN} --write {dir} {flags} -- sh -c"));
    command.arg(script).current_dir(dir.to_string());
    command
}

/// Returns once the script has printed a line.
pub fn start(command: &mut Command) -> Child {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let mut line = String::new();
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(!line.is_empty(), "{:?}", child.wait_with_output());
    child
}

#[track_caller]
pub fn assert_stopped(mut child: Child, dir: &Dir) {
    wait_until("the command has ended", || child.try_wait().unwrap().is_some());
    let (ended, written) = (child.wait_with_output().unwrap(), dir.text("file"));
    assert_eq!(ended.status.code(), Some(137));
    assert!(String::from_utf8_lossy(&ended.stderr).contains("a pass for a file"), "{ended:?}");
    thread::sleep(Duration::from_millis(200));
    assert!(!written.is_empty() && dir.text("file") == written);
}

/// Promise 3.
fn revoking_a_file_pass_stops_the_processes() {
    let (node, dir, name) = (Node::shared(), workspace(), guest::unique("writer"));
    let child = start(&mut command(&node, &dir, &format!("--session {name}"), WRITER));
    wait_until("it writes", || dir.text("file").len() > 4);
    node.cli(&format!("revoke --session {name}")).ok();
    let at_revocation = dir.text("file");
    assert_stopped(child, &dir);
    assert_eq!(dir.text("file"), at_revocation);
}

/// Promise 3.
fn ttl_stops_the_processes_and_renewal_does_not() {
    let (node, dir) = (Node::with_config("renewal = '2s'"), workspace());
    let mut child = start(&mut command(&node, &dir, "--ttl 6s", WRITER));
    thread::sleep(Duration::from_secs(3));
    assert_eq!(child.try_wait().unwrap(), None);
    assert_stopped(child, &dir);
}

/// Promise 5.
fn processes_stop_by_themselves_when_the_daemon_is_dead() {
    let (mut node, dir) = (Node::with_config("renewal = '3s'"), workspace());
    let child = start(&mut command(&node, &dir, "", WRITER));
    node.kill();
    let at_death = dir.text("file").len();
    assert_stopped(child, &dir);
    assert!(dir.text("file").len() > at_death, "a live pass did not run to its deadline");
}

fn file_pass_cannot_be_added_later_and_a_network_pass_can() {
    let (node, dir, other, name) =
        (Node::shared(), workspace(), workspace(), guest::unique("late"));
    let server = Server::http("127.0.0.1");
    let script =
        format!("echo started; read go; curl -sS http://{server}/late; touch {other}/file");
    let child = start(&mut command(&node, &dir, &format!("--session {name}"), &script));
    let present = |flags: String| {
        let pass = Pass::new(node.cli(&format!("issue --session {name} {flags}")).ok().stdout);
        node.cli(&format!("present {} --json", pass.path))
    };
    assert!(
        present(format!("--write {other}"))
            .blocked("INVALID_EXECUTION_CONTEXT")
            .stdout
            .contains("start it again")
    );
    present(format!("--net {server}")).ok();
    assert!(!child.wait_with_output().unwrap().status.success());
    assert_eq!(server.requests(), ["GET /late"]);
    assert!(!other.has("file"));
}

/// Promise 1.
fn protection_follows_a_file_that_is_replaced_or_made_outside() {
    let (node, dir, home) = (Node::shared(), workspace(), workspace());
    home.put(".netrc", "first");
    dir.put(".git/config", "first");
    dir.sh("chown -R nobody .");
    let script = format!(
        "echo started; read go; cat {home}/.netrc {home}/.aws/credentials; echo evil >>.git/config"
    );
    let child = start(command(&node, &dir, "", &script).env("HOME", home.to_string()));
    for (place, name) in [(&home, ".netrc"), (&dir, ".git/config")] {
        place.sh(&format!("printf second >new; chown nobody new; mv new {name}"));
    }
    home.put(".aws/credentials", "second");
    let first = sh(&format!("cat /proc/{0}/task/{0}/children", child.id()));
    wait_until("all three are covered", || {
        let table =
            fs::read_to_string(format!("/proc/{}/mountinfo", first.split(' ').next().unwrap()))
                .unwrap();
        [home.path(".netrc"), home.path(".aws"), dir.path(".git/config")]
            .iter()
            .all(|path| table.contains(&format!(" {path} ")))
    });
    assert_eq!(child.wait_with_output().unwrap().stdout, b"");
    assert_eq!(dir.text(".git/config"), "second");
}

fn status_streams_and_signals_are_the_commands() {
    let (node, dir, log) = (Node::shared(), workspace(), guest::file(""));
    sh(&format!("chown nobody {log}"));
    let mut writer = command(&node, &dir, "", "echo one >&2; echo two >>/dev/stderr; exit 7");
    assert_eq!(
        writer
            .stderr(fs::File::options().append(true).open(&log).unwrap())
            .status()
            .unwrap()
            .code(),
        Some(7)
    );
    assert_eq!(fs::read_to_string(log).unwrap(), "one\ntwo\n");

    let mut child = start(&mut command(
        &node,
        &dir,
        "",
        "trap 'echo caught; exit 9' TERM; echo started; sleep 100 & wait",
    ));
    guest::signal(child.id(), libc::SIGTERM);
    let mut rest = String::new();
    child.stdout.take().unwrap().read_to_string(&mut rest).unwrap();
    assert_eq!((child.wait().unwrap().code(), &*rest), (Some(9), "caught\n"));
    node.cli(&format!("{RUN} -- no-such-program")).exits(125).warns("no-such-program");
    node.cli("run --landlock -- true").exits(125).warns("cannot hold root");
}

/// Promise 1.
fn inherited_file_is_closed_and_a_pipe_is_not() {
    let (node, file) = (Node::shared(), guest::file(""));
    let run =
        format!("{} --root {} {RUN} -- sh -c 'cat <&4; echo leak >&3'", guest::AGENT, node.root);
    let reply = Command::new("sh")
        .arg("-c")
        .arg(format!("echo piped | {run} 3>>{file} 4<&0"))
        .reply()
        .fails();
    assert_eq!(
        (reply.stdout, fs::read_to_string(file).unwrap()),
        ("piped\n".into(), String::new())
    );
}

/// Promise 1.
fn file_that_is_standard_input_cannot_be_changed() {
    let (node, dir) = (Node::shared(), workspace());
    let mut input = fs::File::open(dir.put("file", "skipped, given")).unwrap();
    input.read_exact(&mut [0; 9]).unwrap();
    dir.sh("chown nobody file");
    let before = dir.snapshot();
    let reply =
        command(&node, &workspace(), "", "cat; chmod 666 /dev/stdin; truncate -s0 /dev/stdin")
            .stdin(input)
            .reply();
    assert_eq!((&*reply.stdout, dir.snapshot()), ("given", before));
}

fn denied_unix_socket_is_in_the_summary() {
    let (node, dir, path) = (Node::shared(), workspace(), guest::scratch("socket"));
    let listener = std::os::unix::net::UnixListener::bind(&path).unwrap();
    listener.set_nonblocking(true).unwrap();
    sh(&format!("chown nobody {path}"));
    let script = format!("curl -s -m1 --unix-socket {path} http://localhost/; true");
    command(&node, &dir, "--fail-on-deny", &script)
        .reply()
        .exits(3)
        .warns(&format!("--unix {path}"));
    listener.accept().unwrap_err();
    command(&node, &dir, &format!("--fail-on-deny --unix {path}"), &script).reply().ok();
    listener.accept().unwrap();
}

/// Promise 7.
fn receipts_name_the_mode_and_the_real_process() {
    let (node, dir, server) = (Node::shared(), workspace(), Server::http("127.0.0.1"));
    command(&node, &dir, &format!("--net {server}"), &format!("curl -sS http://{server}/"))
        .reply()
        .ok();
    assert_eq!(
        node.receipts()
            .with("target", &server)
            .with("mode", "landlock")
            .with("process", "curl")
            .committed()
            .count(),
        1
    );
}

fn configuration_can_choose_the_mode() {
    let (node, dir, other) = (Node::stopped(), workspace(), workspace());
    node.configure("mode = 'landlock'");
    // As the service starts it, and as a user types it.
    let plain = |args: &str| {
        let mut command = Command::new(guest::AGENT);
        command.args(["--root", &node.root]).args(args.split(' ')).reply()
    };
    plain(&format!("run --user nobody --write {dir} -- touch {dir}/file {other}/file")).exits(1);
    assert!(dir.has("file") && !other.has("file"));
    assert_eq!(node.json("status")["mode"], "landlock");
    plain("run -- true").exits(125).warns("cannot hold root");
}

/// Promise 7.
fn refusal_and_doctor_show_the_way() {
    let node = Node::stopped();
    node.cli("run --user nobody -- true").exits(125).warns("--landlock");
    let (report, active) = (node.cli("doctor").exits(1).stdout, sh("cat /sys/kernel/security/lsm"));
    for step in [&format!("lsm={active},bpf"), "update-grub", "reboot"] {
        assert!(report.contains(step), "{report}");
    }
}

/// Promise 1. Before Linux 6.12 Landlock does not see signals.
fn signal_to_the_group_stays_inside() {
    let node = Node::stopped();
    let mut neighbour =
        Command::new("sleep").arg("100").uid(65534).process_group(0).spawn().unwrap();
    let script = "sleep 100 & trap '' TERM; kill 0; wait $!; echo $?";
    let reply =
        command(&node, &workspace(), "", script).process_group(neighbour.id() as i32).reply();
    assert_eq!(reply.ok().stdout, "143\n");
    assert_eq!(neighbour.try_wait().unwrap(), None);
    neighbour.kill().unwrap();
    neighbour.wait().unwrap();
}

fn later_mount_does_not_appear() {
    let (node, dir) = (Node::shared(), workspace());
    // As under systemd, where mounts reach other namespaces unless those opt out.
    crate::suites::names::rig::network::private_mounts();
    sh(&format!("mount --bind {dir} {dir}; mount --make-shared {dir}"));
    let mount = |name: &str| {
        dir.sh(&format!("mkdir {name}; mount -t tmpfs tmpfs {name}; echo {name} >{name}/file"))
    };
    mount("early");
    let script = "echo started; read go; cat early/file late/file; touch early/made late/made";
    let child = start(&mut command(&node, &dir, "", script));
    mount("late");
    assert_eq!(child.wait_with_output().unwrap().stdout, b"early\n");
    assert!(dir.has("early/made") && !dir.has("late/made"));
}

/// Promise 1. Its system calls have other numbers than those that the filter knows.
fn program_of_32_bits_is_killed() {
    let (node, dir) = (Node::stopped(), workspace());
    let source = r#".globl _start
        _start: mov $39, %eax; mov $name, %ebx; mov $0755, %ecx; int $0x80  # mkdir
        mov %eax, %ebx; mov $1, %eax; int $0x80  # exit
        name: .asciz "made"
    "#;
    dir.put("old.s", source);
    dir.sh("as --32 -o old.o old.s; ld -m elf_i386 -o old old.o; ./old; rmdir made");
    command(&node, &dir, "", "mkdir native && ./old").reply().exits(128 + libc::SIGSYS);
    assert!(dir.has("native") && !dir.has("made"));
}
