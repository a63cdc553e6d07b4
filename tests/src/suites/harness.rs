//! The guest, mocks and probes with no product involved. When these pass, a denial in another
//! suite comes from the gate and not from a broken rig.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::SystemTime;

use pass_tests::guest::{self, ClockJump, DISK, SmallDisk};
use pass_tests::probe::UNUSUAL_SOCKETS;
use pass_tests::{Cgroup, Op, Probe, Server, Test, sh, test};

pub fn tests() -> Vec<Test> {
    vec![
        test(mocks_record_what_probes_send),
        test(mapped_addresses_reach_ipv4_mocks),
        test(unusual_sockets_can_be_made),
        test(probe_runs_unprivileged_with_no_signal_ignored),
        test(curl_reaches_the_http_mock),
        test(racing_threads_all_connect),
        test(slow_server_gets_a_whole_upload),
        test(streams_run_until_their_cgroup_is_killed),
        test(kernel_offers_bpf_lsm_and_modules),
        test(small_disk_fills_and_frees),
        test(wall_clock_jumps_and_returns).alone(),
        test(kernel_can_lack_bpf_lsm).without_bpf_lsm(),
        test(power_cut_loses_only_unsynced_files).after_power_cut(only_the_synced_file_is_left),
    ]
}

fn mocks_record_what_probes_send() {
    guest::add_address("fd00:ffff::1");
    let mut probe = Probe::unconfined();
    for address in ["127.0.0.1", "::1", "fd00:ffff::1"] {
        let (tcp, udp) = (Server::tcp(address), Server::udp(address));
        assert_eq!(probe.tcp(tcp.address, "stream"), Ok(6));
        probe.open(tcp.address, libc::SOCK_STREAM).unwrap();
        assert_eq!(probe.call(Op::FastOpen(tcp.address, "fast".into())), Ok(4));
        assert_eq!(probe.udp(udp.address, "datagram"), Ok(8));
        tcp.assert_received(&["stream", "fast"]);
        udp.assert_received(&["datagram"]);
    }
}

fn mapped_addresses_reach_ipv4_mocks() {
    let (tcp, udp) = (Server::tcp("127.0.0.1"), Server::udp("127.0.0.1"));
    let (mut probe, mapped) = (Probe::unconfined(), Ipv4Addr::LOCALHOST.to_ipv6_mapped());
    probe.tcp((mapped, tcp.port()).into(), "stream").unwrap();
    probe.udp((mapped, udp.port()).into(), "datagram").unwrap();
    tcp.assert_received(&["stream"]);
    udp.assert_received(&["datagram"]);
}

fn unusual_sockets_can_be_made() {
    let mut probe = Probe::unconfined();
    for &(name, family, kind, protocol) in UNUSUAL_SOCKETS {
        assert_eq!(probe.call(Op::Socket { family, kind, protocol }), Ok(0), "{name}");
    }
}

fn probe_runs_unprivileged_with_no_signal_ignored() {
    Probe::spawn(Command::new(guest::TESTS).arg("probe").uid(65534).gid(65534)).exit().ok();
    // A shell cannot trap a signal that it inherits as ignored.
    let trapped = sh("for s in HUP INT TERM; do trap \"echo $s\" $s; kill -$s $$; done");
    assert_eq!(trapped, "HUP\nINT\nTERM\n");
}

fn curl_reaches_the_http_mock() {
    let server = Server::http("127.0.0.1");
    assert_eq!(sh(&format!("curl -sS http://{server}/path")), "hello\n");
    let upload = format!("-s -H Expect: --limit-rate 200k -T /dev/zero http://{server}/upload");
    let mut curl = Command::new("curl").args(upload.split(' ')).spawn().unwrap();
    server.wait_for_bytes(200_000);
    curl.kill().unwrap();
    curl.wait().unwrap();
    assert_eq!(server.requests(), ["GET /path", "PUT /upload"]);
}

fn racing_threads_all_connect() {
    let server = Server::tcp("127.0.0.1");
    let race = Op::Race { to: server.address, threads: 32, tries: 50, pause_ms: 0 };
    assert_eq!(Probe::unconfined().call(race), Ok(1600));
    assert_eq!(server.arrivals(), 1600);
}

fn slow_server_gets_a_whole_upload() {
    let server = Server::tcp("127.0.0.1").slow();
    let mut probe = Probe::unconfined();
    probe.connect(server.address).unwrap();
    assert_eq!(probe.call(Op::Upload(1_000_000)), Ok(1_000_000));
    probe.exit().ok();
    server.wait_for_bytes(1_000_000);
}

fn streams_run_until_their_cgroup_is_killed() {
    let (sink, talker, cgroup) = (Server::tcp("::1"), Server::tcp("::1"), Cgroup::create());
    let (mut writer, mut reader) = (cgroup.probe(), cgroup.child().probe());
    writer.start_upload(sink.address);
    sink.wait_for_bytes(10_000);
    assert_eq!(writer.poll(), None);

    reader.connect(talker.address).unwrap();
    reader.start_blocked_read();
    talker.send("wake");
    assert_eq!(reader.finish(), Ok(4));

    cgroup.kill();
    writer.exit().exits(-libc::SIGKILL);
    reader.exit().exits(-libc::SIGKILL);
}

fn kernel_offers_bpf_lsm_and_modules() {
    assert!(has_bpf_lsm());
    sh("test -s /sys/kernel/btf/vmlinux; modprobe -a tcp_diag udp_diag veth dummy sctp vsock");
}

fn kernel_can_lack_bpf_lsm() {
    assert!(!has_bpf_lsm());
}

fn has_bpf_lsm() -> bool {
    fs::read_to_string("/sys/kernel/security/lsm").unwrap().split(',').any(|name| name == "bpf")
}

fn small_disk_fills_and_frees() {
    let disk = SmallDisk::new(1);
    let write = || fs::write(format!("{}/file", disk.path), "data");
    disk.fill();
    assert!(write().is_err());
    disk.free();
    assert!(write().is_ok());
}

fn wall_clock_jumps_and_returns() {
    let before = SystemTime::now();
    let jump = ClockJump::by(3600);
    assert!(before.elapsed().unwrap().as_secs() >= 3600);
    drop(jump);
    assert!(before.elapsed().unwrap().as_secs() < 3600);
}

fn power_cut_loses_only_unsynced_files() {
    sh(&format!("cd {DISK}; echo kept >synced; sync -f .; echo lost >unsynced"));
    guest::power_cut();
}

fn only_the_synced_file_is_left() {
    assert_eq!(sh(&format!("cd {DISK}; cat synced unsynced || true")), "kept\n");
}
