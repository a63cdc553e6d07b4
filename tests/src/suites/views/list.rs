//! `receipts list`, with its filters, and progress bars.

use std::fs;

use pass_tests::{DENIED, Node, Op, Server, Test, guest, sh, test, wait_until};

use super::rig::{Background, LOCAL};
use super::terminal::Terminal;

pub fn tests() -> Vec<Test> {
    vec![
        test(list_filters_and_follows_across_segments).on_any_kernel(),
        test(a_long_read_draws_a_bar_only_on_a_terminal).on_any_kernel(),
    ]
}

fn list_filters_and_follows_across_segments() {
    let node = Node::with_config(r#"segment_size = "32KB""#);
    let [busy, reviewed, unnamed] = ["127.8.0.1", "127.8.0.10", LOCAL].map(Server::tcp);
    let mandate =
        guest::file(format!("allow = {{ net = '{busy}' }}\nreview = {{ net = '{reviewed}' }}"));
    let (session, observing) =
        (node.session(&format!("--mandate {mandate}")), node.session("--observe"));
    let mut follower =
        Background::start(&mut node.command("receipts list --follow --json --target 127"));
    let mut probe = session.probe();
    assert_eq!(probe.tcp(reviewed.address, "slow"), DENIED);
    for _ in 0..3 {
        assert_eq!(
            probe.call(Op::Race { to: busy.address, threads: 1, tries: 70, pause_ms: 0 }),
            Ok(70)
        );
        session.receipts();
    }
    assert_eq!(probe.tcp(unnamed.address, "blocked"), DENIED);
    observing.probe().tcp(unnamed.address, "observed").unwrap();
    let log = node.path("lib/log");
    let indexes = || {
        fs::read_dir(&log)
            .unwrap()
            .filter(|file| file.as_ref().unwrap().path().extension().unwrap() == "index")
            .count()
    };
    wait_until("closed segments are indexed", || indexes() >= 2);

    let list = |flags: &str| {
        node.cli(&format!("receipts list --target 127 --json {flags}")).ok().json_lines()
    };
    let (all, name) = (list(""), &session.name);
    let turn = list("--lane block")[0]["time"].as_str().unwrap().to_owned();
    let expected = [
        (format!("--session {name}"), 212),
        ("--lane fast".into(), 210),
        ("--lane slow,block".into(), 2),
        ("--lane observed".into(), 1),
        ("--reason no_pass".into(), 3),
        (format!("--reason NO_PASS --session {name} --lane slow"), 1),
        (format!("--since {turn}"), 2),
        (format!("--until {turn} --since 1h"), 212),
        ("--until 2001-01-01".into(), 0),
    ];
    for (flags, count) in expected {
        assert_eq!(list(&flags).len(), count, "{flags}");
    }
    let lines = |flags: &str| node.cli(&format!("receipts list {flags}")).ok().stdout;
    assert_eq!(
        ["127.8.0.1", "127.8.0.10"].map(|host| lines(&format!("--target {host}")).lines().count()),
        [210, 1]
    );
    assert!(lines("--lane observed").ends_with("(observing, not enforcing)\n"));

    let text = node.cli("receipts list --json --target 127").ok().stdout;
    follower.wait_for(&text);
    assert_eq!((follower.output(), all.len()), (text, 213));
    // It ends once nobody reads it, though no receipt comes.
    sh(&format!(
        "{} --root {} receipts list --follow --lane slow | head -1",
        guest::AGENT,
        node.root
    ));

    node.cli("receipts list --session mistyped").exits(1).warns("no session \"mistyped\"");
    node.cli("receipts list --reason NOPE").exits(2).warns("NO_PASS");
    node.cli("receipts list --since yesterday").exits(2).warns("how long ago");
    node.cli("receipts list --since 1m --until 1h").exits(2).warns("swap them");
}

fn a_long_read_draws_a_bar_only_on_a_terminal() {
    let mut node = Node::running();
    node.stop();
    // A hole makes the log look long. Reading it ends at the first zero.
    let segment = node.path(&format!("lib/log/{:020}.jsonl", 1));
    fs::File::options().write(true).open(segment).unwrap().set_len(20 << 20).unwrap();
    assert_eq!(node.cli("receipts verify").ok().stderr, "");

    let terminal = Terminal::start(&node, "receipts verify");
    assert!(!terminal.wait_for(&["The log verifies", "exit 0"]).contains("Reading"));
    wait_until("the bar was drawn", || terminal.written().contains("Reading the log"));
}
