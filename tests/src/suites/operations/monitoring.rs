//! Metrics, health, structured logs, and a reload as a monitor sees it.

use std::{fs::File, net::TcpListener};

use pass_tests::{DENIED, Node, Server, Test, guest, sh, test, wait_until};
use serde_json::Value;

use super::LOCAL;

pub fn tests() -> Vec<Test> {
    vec![
        test(metrics_count_actions_and_health_follows_the_configuration).on_any_kernel(),
        test(json_log_has_one_object_on_each_line).on_any_kernel(),
    ]
}

fn metrics_count_actions_and_health_follows_the_configuration() {
    let address = TcpListener::bind((LOCAL, 0)).unwrap().local_addr().unwrap();
    let good = format!("metrics = '{address}'\nmax_sessions = 1\n");
    let (node, [granted, other]) = (Node::with_config(&good), [LOCAL; 2].map(Server::tcp));
    let get =
        |path: &str| sh(&format!("curl -s --noproxy '*' -w '%{{http_code}}' {address}/{path}"));
    let session = node.session(&format!("--net {granted}"));
    session.probe().tcp(granted.address, "counted").unwrap();
    assert_eq!(session.probe().connect(other.address), DENIED);
    session.receipts();
    let metrics = get("metrics");
    for sample in
        ["enforcing 1", "sessions 1", "commits_total 1", "slow_total{reason=\"REVIEW_REQUIRED\"} 1"]
    {
        assert!(metrics.contains(&format!("\npass_agent_{sample}\n")), "{sample}: {metrics}");
    }
    assert_eq!(get("healthz"), "ok\n200");
    node.cli("health").ok();

    let second =
        || node.cli(&format!("session open two --cgroup {}", pass_tests::Cgroup::create().path));
    node.configure("max_sessions = 2\nrenewal = 'soon'");
    node.cli("config check").fails().warns("renewal");
    node.signal(libc::SIGHUP);
    wait_until("the monitor sees the mistake", || {
        get("metrics").contains("\npass_agent_config_ok 0")
    });
    second().fails().warns("max_sessions");
    node.configure(&good.replace("= 1", "= 2"));
    node.cli("config check").ok();
    node.signal(libc::SIGHUP);
    wait_until("the good file is in force", || get("metrics").contains("\npass_agent_config_ok 1"));
    second().ok();
    node.cli("unload").ok();
    node.cli("health").fails();
}

fn json_log_has_one_object_on_each_line() {
    let (node, log) = (Node::stopped(), guest::scratch("log"));
    node.configure("log_format = 'json'");
    let mut daemon = node.command("daemon").stderr(File::create(&log).unwrap()).spawn().unwrap();
    wait_until("the daemon serves", || node.cli("status").code == 0);
    node.configure("\"two\\nlines\" = 1");
    guest::signal(daemon.id(), libc::SIGHUP);
    wait_until("the mistake is seen", || node.json("status")["config_ok"] == false);
    guest::signal(daemon.id(), libc::SIGTERM);
    assert!(daemon.wait().unwrap().success());
    let text = std::fs::read_to_string(log).unwrap();
    let lines: Vec<Value> =
        text.lines().map(|line| serde_json::from_str(line).expect(line)).collect();
    assert!(
        ["INFO", "ERROR"].iter().all(|level| lines.iter().any(|line| line["level"] == *level)),
        "{text}"
    );
}
