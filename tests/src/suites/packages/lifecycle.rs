//! Installing, reloading, stopping, upgrading and removing.

use std::time::Duration;
use std::{fs, thread};

use pass_tests::guest::{self, Programs};
use pass_tests::{DENIED, Op, Pass, Server, Test, sh, test, wait_until};

use super::service::{LOCAL, Service, UNIT, amend_unit, deb, dpkg, program, property, systemctl};

const CONFIG: &str = "/etc/pass-agent/config.toml";

pub fn tests() -> Vec<Test> {
    vec![
        test(deb_installs_and_runs_the_main_job),
        test(tarball_installs_and_runs_the_main_job),
        test(reload_with_a_bad_file_keeps_the_old_one),
        test(service_comes_back_after_a_crash_or_a_hang_and_enforces_meanwhile),
        test(run_starts_the_service_and_sleep_pauses_its_sessions),
        test(deb_upgrades_under_load),
        test(removal_lifts_enforcement_and_only_a_purge_deletes_the_log),
    ]
}

fn deb_installs_and_runs_the_main_job() {
    let service = Service::from_deb();
    service.assert_runs_the_main_job();
    assert_eq!(property("UnitFileState"), "enabled");
    assert!(property("Before").split(' ').any(|unit| unit == "docker.service"));
    assert_eq!(dpkg("--verify pass-agent").ok().stdout, "");
    program("systemd-analyze", &format!("verify --man=no {UNIT}")).ok();
    sh("test -d /etc/pass-agent/mandates
        for runtime in runc crun; do test /usr/bin/pass-agent-$runtime -ef /usr/bin/pass-agent; done
        zgrep -q -e '-uses' /usr/share/man/man1/pass-agent-run.1.gz
        bash -c '. /usr/share/bash-completion/completions/pass-agent; complete -p pass-agent'
        grep -q '^aya-.*: MIT' /usr/share/doc/pass-agent/licences/crates.txt");
}

fn tarball_installs_and_runs_the_main_job() {
    Service::from_tarball().assert_runs_the_main_job();
    assert!(!fs::exists("/usr/bin/pass-agent").unwrap());
}

fn reload_with_a_bad_file_keeps_the_old_one() {
    let (service, server) = (Service::from_deb(), Server::tcp(LOCAL));
    let (daemon, session) = (property("MainPID"), service.node.session(""));
    let present = |ttl| session.present(&session.issue(&format!("--net {server} --ttl {ttl}")));
    present("30m").ok();

    service.node.configure("max_lifetime = '10m'\n");
    systemctl("reload").ok();
    let is_refused = || {
        let issue = format!("issue --session {} --net {server} --ttl 30m", session.name);
        let issued = service.node.cli(&issue);
        issued.code != 0 || session.present(&Pass::new(issued.stdout)).code == 3
    };
    wait_until("the new limit is in force", is_refused);

    service.node.configure("max_lifetime = '1h'\nrenewel = '2m'\n");
    systemctl("reload").fails();
    assert!(program("journalctl", &format!("--unit {UNIT}")).stdout.contains("renewel"));
    // The unit's check has shielded the daemon, which must not need that.
    systemctl("kill --kill-who=main --signal=HUP").ok();
    wait_until("the daemon has seen the file", || {
        service.node.json("status")["config_ok"] == false
    });
    assert!(is_refused());
    present("5m").ok();
    session.probe().tcp(server.address, "granted").unwrap();
    server.assert_received(&["granted"]);
    assert_eq!((property("ActiveState"), property("MainPID")), ("active".into(), daemon));
}

/// Promise 5.
fn service_comes_back_after_a_crash_or_a_hang_and_enforces_meanwhile() {
    let (service, server, other) = (Service::from_deb(), Server::tcp(LOCAL), Server::tcp(LOCAL));
    let mut probe = service.node.session(&format!("--net {server}")).probe();
    systemctl("stop").ok();
    assert_eq!(property("Result"), "success");
    probe.tcp(server.address, "granted").unwrap();
    assert_eq!(probe.tcp(other.address, "stopped"), DENIED);

    amend_unit("WatchdogSec=8");
    systemctl("start").ok();
    // A daemon that never fed the watchdog would be gone by now.
    thread::sleep(Duration::from_secs(12));
    assert_eq!(property("NRestarts"), "0");
    for (signal, restarts) in [("KILL", "1"), ("STOP", "2")] {
        systemctl(&format!("kill --kill-who=main --signal={signal}")).ok();
        assert_eq!(probe.tcp(other.address, signal), DENIED);
        wait_until("the service is back", || {
            property("NRestarts") == restarts && property("ActiveState") == "active"
        });
    }
    service.assert_runs_the_main_job();
    server.assert_received(&["granted"]);
    assert_eq!(other.arrivals(), 0);
}

fn run_starts_the_service_and_sleep_pauses_its_sessions() {
    let service = Service::from_deb();
    systemctl("stop").ok();
    service.assert_runs_the_main_job();

    let session = service.node.session("");
    let is_frozen =
        || fs::read_to_string(format!("{}/cgroup.freeze", session.cgroup.path)).unwrap() == "1\n";
    // As systemd-suspend.service does, for as long as the machine sleeps.
    program(
        "systemd-run",
        "--unit asleep --property Requires=sleep.target --property After=sleep.target sleep 600",
    )
    .ok();
    wait_until("the session is paused", is_frozen);
    program("systemctl", "stop asleep").ok();
    wait_until("it goes on", || !is_frozen());
}

/// Promises 2, 4 and 5.
fn deb_upgrades_under_load() {
    const USES: usize = 5000;
    let (service, newer) = (Service::from_deb(), newer_deb());
    let [metered, stream, forbidden] = [(); 3].map(|()| Server::tcp(LOCAL));
    let session = service.node.session(&format!("--net {stream}"));
    let pass = session.grant(&format!("--net {metered} --uses {USES} --ttl 30m"));
    let [mut client, mut uploader] = [(); 2].map(|()| session.probe());
    uploader.start_upload(stream.address);
    let (tcp, file) = (vec![metered.address, forbidden.address], guest::file(""));
    client.start(Op::Pester { tcp, udp: None, file: Some(file.clone()), pause_ms: 40 });
    fs::write(CONFIG, "renewal = '4m'\n").unwrap();

    let (programs, daemon) = (Programs::now(), property("MainPID"));
    let upgrade = dpkg(&format!("--install {newer}")).ok();
    assert_eq!(property("ActiveState"), "active", "{upgrade:#?}");
    assert_ne!(property("MainPID"), daemon);
    programs.assert_replaced();
    assert!((1..USES).contains(&metered.arrivals()), "the load did not span the upgrade");

    let race = Op::Race { to: metered.address, threads: 4, tries: USES / 4, pause_ms: 0 };
    session.probe().call(race).unwrap();
    wait_until("the whole budget has arrived", || metered.arrivals() >= USES);
    session.present(&pass).blocked("NONCE_REPLAYED");
    assert_eq!(session.receipts().committed().with("pass_id", pass.id()).count(), USES as u64);
    assert_eq!((metered.arrivals(), forbidden.arrivals()), (USES, 0));
    assert_eq!(fs::read_to_string(file).unwrap(), "");
    assert_eq!(uploader.poll(), None, "the upgrade cut the stream");
    stream.wait_for_bytes(stream.bytes() + 1);
    assert_eq!(service.node.verify_log()["gaps"], 0);
    assert_eq!(fs::read_to_string(CONFIG).unwrap(), "renewal = '4m'\n");
}

fn newer_deb() -> String {
    let tree = guest::scratch("package");
    sh(&format!("dpkg-deb --raw-extract '{}' {tree}", deb()));
    guest::make_other_build(&format!("{tree}/usr/bin/pass-agent"), 1);
    sh(&format!(
        "sed -i 's/^Version: .*/&+next/' {tree}/DEBIAN/control; dpkg-deb -Znone --build {tree}"
    ));
    tree + ".deb"
}

fn removal_lifts_enforcement_and_only_a_purge_deletes_the_log() {
    let before = Programs::now();
    let (service, server) = (Service::from_deb(), Server::tcp(LOCAL));
    let files = dpkg("--listfiles pass-agent").ok().stdout;
    let mut probe = service.node.session("").probe();
    assert_eq!(probe.tcp(server.address, "confined"), DENIED);
    let loaded = Programs::now();
    assert_ne!(loaded.left_since(&before), 0);

    assert!(dpkg("--remove pass-agent").ok().stdout.contains("stay in /var/lib/pass-agent"));
    // It frees a link a moment after its pin has gone.
    wait_until("the kernel has none of our programs", || loaded.left_since(&before) == 0);
    probe.tcp(server.address, "free").unwrap();
    server.assert_received(&["free"]);
    assert_eq!(property("LoadState"), "not-found");
    assert_eq!(service.node.receipts().denied().with("target", &server).count(), 1);
    service.node.cli("receipts verify").ok();
    assert!(fs::exists(CONFIG).unwrap());

    dpkg("--purge pass-agent").ok();
    let made =
        ["/var/lib", "/run", "/sys/fs/bpf", "/sys/fs/cgroup"].map(|at| format!("{at}/pass-agent"));
    let enabled = format!("/etc/systemd/system/multi-user.target.wants/{UNIT}");
    let ours = files.lines().filter(|file| file.contains("pass-agent"));
    for path in ours.chain(made.iter().chain([&enabled]).map(String::as_str)) {
        assert!(fs::symlink_metadata(path).is_err(), "{path} is left");
    }
}
