//! The harness's container engines, with no product involved.

use std::fs;

use pass_tests::{Engine, IMAGE, Server, Test, guest, sh, test};

pub fn tests() -> Vec<Test> {
    vec![
        test(docker_runs_a_container_with_an_added_runtime).with_containers(),
        test(podman_runs_a_container_with_an_added_runtime).with_containers(),
        test(engines_use_the_systemd_driver_under_systemd).with_containers().under_systemd(),
    ]
}

fn docker_runs_a_container_with_an_added_runtime() {
    check(Engine::docker, "runc");
}

fn podman_runs_a_container_with_an_added_runtime() {
    check(Engine::podman, "crun");
}

fn engines_use_the_systemd_driver_under_systemd() {
    for start in [Engine::docker, Engine::podman] {
        let cgroup = start(&[]).run("--rm --cgroupns host", "cat /proc/self/cgroup").ok().stdout;
        assert!(cgroup.contains(".slice/") && cgroup.contains(".scope"), "{cgroup}");
    }
}

fn check(start: fn(&[(&str, &str)]) -> Engine, real: &str) {
    let calls = guest::file("");
    let runtime = guest::file(format!("#!/bin/sh\necho \"$@\" >>{calls}\nexec {real} \"$@\"\n"));
    sh(&format!("chmod +x {runtime}"));
    let mut engine = start(&[("noted", &runtime)]);
    let server = Server::http(engine.host);

    engine.cli(&format!("run --detach --name one --runtime noted {IMAGE} sleep 600")).ok();
    assert!(fs::read_to_string(&calls).unwrap().contains("create "));
    assert_eq!(
        engine.exec("one", &format!("wget -qO- http://{server}/one")).ok().stdout,
        "hello\n"
    );
    engine.cli("kill one").ok();

    engine.restart();
    engine.run("--rm", &format!("wget -qO- http://{server}/two")).ok();
    assert_eq!(server.requests(), ["GET /one", "GET /two"]);
}
