//! `top`, driven by keys in tmux.

use pass_tests::{DENIED, Node, Server, Test, guest, test, wait_until};

use super::rig::{LOCAL, awkward_session, commit};
use super::terminal::Terminal;

const TITLES: [&str; 6] = [
    "Valid passes",
    "Passing locally",
    "Slowed, and why",
    "Consumed",
    "Awaiting proof",
    "Failed closed",
];

pub fn tests() -> Vec<Test> {
    vec![
        test(top_approves_denies_and_revokes_by_key).on_any_kernel(),
        test(top_filters_by_session_and_outlasts_the_daemon).on_any_kernel(),
        test(top_shows_what_a_request_holds_before_it_is_approved).on_any_kernel(),
        test(top_shows_escapes_as_text).on_any_kernel(),
    ]
}

/// Cuts the panel with this number out of the screen.
fn panel(number: usize) -> impl Fn(&str) -> String {
    move |screen| {
        let half =
            |line: &str| line.chars().skip((number - 1) % 2 * 40).take(40).collect::<String>();
        let lines = screen.lines().map(half).skip_while(|line| !line.contains(TITLES[number - 1]));
        lines.take_while(|line| !line.starts_with(['╰', '┗'])).collect::<Vec<_>>().join("\n")
    }
}

fn top_approves_denies_and_revokes_by_key() {
    let (node, [allowed, approved, refused, unnamed]) =
        (Node::running(), [LOCAL; 4].map(Server::tcp));
    let port = |server: &Server| format!(":{}", server.port());
    let mandate = format!(
        "allow = [{{ net = '{allowed}' }}, 'refund']\nreview = {{ net = ['{approved}', '{refused}'] }}"
    );
    let session = node.session(&format!("--mandate {}", guest::file(mandate)));
    let (mut probe, top) = (session.probe(), Terminal::start(&node, "top"));
    top.wait_for(&TITLES);
    top.wait_in(panel(1), &[&port(&allowed)]);
    probe.tcp(allowed.address, "fast").unwrap();
    top.wait_in(panel(2), &[&port(&allowed)]);

    assert_eq!(probe.tcp(approved.address, "early"), DENIED);
    top.wait_in(panel(3), &[&port(&approved), "review", "1 waiting"]);
    top.press("a");
    top.wait_for(&[
        "Approve this?",
        &format!("net {approved}"),
        "the mandate sends this to review",
    ]);
    assert_eq!(probe.tcp(approved.address, "unconfirmed"), DENIED);
    top.press("y");
    top.wait_for(&[&format!("Approved net {approved}")]);
    probe.tcp(approved.address, "approved").unwrap();
    top.wait_in(panel(4), &[&port(&approved), "1/1"]);

    assert_eq!(probe.tcp(refused.address, "early"), DENIED);
    top.wait_in(panel(3), &[&port(&refused), "1 waiting"]);
    top.press("d y");
    top.wait_in(panel(3), &["denied"]);
    assert_eq!(probe.tcp(refused.address, "refused"), DENIED);

    assert_eq!(probe.tcp(unnamed.address, "unnamed"), DENIED);
    top.wait_in(panel(6), &[&port(&unnamed), "no pass"]);
    top.press("6 Enter");
    top.wait_for(&[
        "Receipt",
        &format!("connect {unnamed}"),
        "The session held no live pass for this.",
    ]);
    top.press("Enter");

    let receipt =
        commit(&node, &session, r#"{"action": "refund"}"#).ok().json()["receipt_sequence"].clone();
    top.wait_in(panel(5), &["commit refund", "no outcome"]);
    node.cli(&format!("outcome {receipt} succeeded --session {}", session.name)).ok();
    wait_until("the outcome is shown", || !panel(5)(&top.screen()).contains("refund"));

    top.press("1 r");
    top.wait_for(&["Revoke this pass?", &format!("net {allowed}")]);
    top.press("y");
    top.wait_in(panel(4), &["revoked"]);
    assert_eq!(probe.tcp(allowed.address, "revoked"), DENIED);
    top.press("q");
    top.wait_for(&["exit 0"]);
    assert_eq!(top.variable("alternate_on"), "0");
    allowed.assert_received(&["fast"]);
    approved.assert_received(&["approved"]);
    assert_eq!(refused.arrivals() + unnamed.arrivals(), 0);
}

fn top_filters_by_session_and_outlasts_the_daemon() {
    let (node, [held, watched]) = (Node::running(), [LOCAL; 2].map(Server::tcp));
    let (enforcing, observing) =
        (node.session(&format!("--net {held}")), node.session("--observe"));
    enforcing.probe().tcp(held.address, "held").unwrap();
    observing.probe().tcp(watched.address, "watched").unwrap();
    let [held, watched] = [held, watched].map(|server| format!(":{}", server.port()));
    node.cli("top").exits(2).warns("needs a terminal");
    assert_eq!(node.json("top")["observing"], 1);

    let top = Terminal::start(&node, "top");
    top.wait_in(panel(2), &[&held, &watched, "observed"]);
    top.wait_for(&["2 sessions", "1 observing, not enforcing"]);
    node.signal(libc::SIGSTOP);
    top.press(&format!("/ {} Enter", enforcing.name));
    let screen = top.wait_for(&["only session", &held]);
    assert!(!screen.contains(&watched) && !screen.contains("observ"), "{screen}");
    node.signal(libc::SIGKILL);
    top.press("s");
    top.wait_for(&["the daemon does not answer", &watched]);
}

fn top_shows_what_a_request_holds_before_it_is_approved() {
    let (node, server) = (Node::running(), Server::http(LOCAL));
    let mandate = guest::file(format!(
        "review = {{ http = 'GET http://{server}/search', query = {{ q = 'plans' }} }}"
    ));
    let session = node.session(&format!("--mandate {mandate}"));
    let search =
        || session.sh(&format!("curl -qsf --noproxy '*' 'http://{server}/search?q=plans'"));
    search().fails();
    let top = Terminal::start(&node, "top");
    top.wait_in(panel(3), &["1 waiting"]);
    top.press("a");
    top.wait_for(&["it holds  ?q=plans"]);
    top.press("y");
    top.wait_for(&["Approved http"]);
    search().ok();
    assert_eq!(server.requests(), ["GET /search?q=plans"]);
}

fn top_shows_escapes_as_text() {
    const TEXT: &str = "\x1b]2;taken\x07\x1b[8m<b>";
    const SHOWN: &str = r"\u{1b}]2;taken\u{7}\u{1b}[8m<b>";
    let node = Node::running();
    let _session = awkward_session(&node, TEXT);
    let top = Terminal::start(&node, "top");
    top.wait_in(panel(6), &["ask", "connect"]);
    top.wait_for(&[&format!("note{SHOWN}")]);
    top.press("Enter");
    top.wait_for(&[r"note\u001b]2;taken\u0007", r#"<b>"}"#]);
    top.press("Enter 6 Enter");
    top.wait_for(&[&format!("ask /path{SHOWN}")]);
    top.press("Enter Down Enter");
    top.wait_for(&[&format!("connect host{SHOWN}")]);
    top.press("Enter");
    top.wait_for(&TITLES);
    assert_ne!(top.variable("pane_title"), "taken");
    assert!(!top.written().contains("\x1b]"));
}
