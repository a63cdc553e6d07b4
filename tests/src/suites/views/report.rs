//! `receipts report`, opened in Chromium.

use std::fs;
use std::process::Command;

use pass_tests::{DENIED, Node, Run, Server, Test, guest, test};

use super::rig::{LOCAL, awkward_session, commit, rule};

pub fn tests() -> Vec<Test> {
    vec![
        test(report_opens_in_a_browser_and_shows_markup_as_text).on_any_kernel().deadline(600),
        test(report_of_an_edited_log_says_so).on_any_kernel(),
    ]
}

/// The document as Chromium holds it once it has loaded.
fn open(page: &str) -> String {
    let mut browser = Command::new("chromium");
    browser.args([
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--no-proxy-server",
    ]);
    browser.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]);
    // Chromium refuses to start as root with its sandbox on.
    browser.args(nix::unistd::geteuid().is_root().then_some("--no-sandbox"));
    let profile = guest::scratch("profile");
    browser.env("HOME", &profile).arg(format!("--user-data-dir={profile}"));
    browser.args(["--dump-dom", &format!("file://{page}")]).reply().ok().stdout
}

/// The text from the element with this id up to the next `end`, with each tag as a space.
#[track_caller]
fn text(document: &str, id: &str, end: &str) -> String {
    let part = document
        .split_once(&format!("id=\"{id}\""))
        .unwrap_or_else(|| panic!("no {id}: {document}"))
        .1;
    let pieces =
        part.split(end).next().unwrap().split('<').filter_map(|piece| piece.split_once('>'));
    let pieces: Vec<_> =
        pieces.map(|(_, text)| text.trim()).filter(|text| !text.is_empty()).collect();
    pieces.join(" ").replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&")
}

fn report_opens_in_a_browser_and_shows_markup_as_text() {
    let (node, [used, unused, reviewed, beacon]) = (Node::running(), [LOCAL; 4].map(Server::http));
    let mandate = format!(
        "name = 'shop'\nreview = {{ net = '{reviewed}' }}\nallow = [{{ net = '{used}', uses = 4 }}, {{ net = '{unused}' }},
        {{ action = 'refund', limits = {{ unit = 'USD', daily = 200 }} }}]"
    );
    let session = node.session(&format!("--agent clerk --mandate {}", guest::file(mandate)));
    let mut probe = session.probe();
    (0..3).for_each(|_| _ = probe.tcp(used.address, "fast").unwrap());
    assert_eq!(probe.tcp(reviewed.address, "slow"), DENIED);
    rule(&node, &session.name, "deny");
    commit(&node, &session, r#"{"action": "refund", "value": 150}"#).ok();
    commit(&node, &session, r#"{"action": "refund", "value": 60}"#).blocked("DAILY_LIMIT_EXCEEDED");
    node.session("--observe").probe().tcp(reviewed.address, "observed").unwrap();

    let markup = format!("\"'><img src=http:{beacon}><script>document.title=1</script>");
    let awkward = awkward_session(&node, &format!("{markup}\x1b\u{202e}"));
    // Approved, it is authority, and so reaches the graph.
    let tool = serde_json::json!({"action": format!("tool{markup}")}).to_string();
    let lenient = node.session("");
    commit(&node, &lenient, &tool).exits(4);
    rule(&node, &lenient.name, "approve");
    commit(&node, &lenient, &tool).ok();

    let page = guest::scratch("report") + ".html";
    let written = node.cli(&format!("receipts report --out {page}")).ok();
    assert_eq!((&*written.stdout, &*written.stderr), ("", ""));
    let document = open(&page);
    let shown = format!(r"{markup}\u{{1b}}\u{{202e}}");
    let expected = [
        ("verification", "</p>", vec!["The log verifies".into()]),
        ("observing", "</p>", vec!["1 session was observing, not enforcing".into()]),
        (
            "totals",
            "<section",
            vec!["6 passed locally 3 slowed for review 3 blocked 1 observed".into()],
        ),
        (
            "timeline",
            "</svg>",
            ["fast", "slow", "block", "observed"].map(|lane| format!("{lane} peak")).into(),
        ),
        (
            "exposure",
            "</svg>",
            vec![
                "clerk".into(),
                "shop".into(),
                format!("net {used} 3 uses"),
                format!("net {unused} never used"),
                format!("tool{markup}"),
            ],
        ),
        (
            "slow",
            "</section>",
            vec![
                "REVIEW_REQUIRED 3".into(),
                format!("connect {reviewed} 1"),
                format!("ask tool{markup}"),
            ],
        ),
        (
            "blocked",
            "</section>",
            vec![
                "DAILY_LIMIT_EXCEEDED 1".into(),
                format!("connect host{shown}"),
                format!("ask /path{shown}"),
            ],
        ),
        ("budgets", "</section>", vec!["3 of 4 uses".into(), "150 of 200 USD".into()]),
        ("sessions", "</section>", vec![awkward.name.clone(), "observing, not enforcing".into()]),
    ];
    for (id, end, parts) in expected {
        let text = text(&document, id, end);
        assert!(
            parts.iter().all(|part| text.contains(part)),
            "{id} lacks one of {parts:?}: {text}"
        );
    }
    assert!(!text(&document, "unused", "</details>").contains(&used.to_string()));
    assert!(
        document.contains("<title>pass-agent report</title>")
            && document.contains("default-src 'none'")
    );
    for sign in ["<img", "<script", "<link", "<a ", "url(", "\x1b", "\u{202e}"] {
        assert!(!document.contains(sign), "the page holds {sign:?}");
    }
    assert_eq!(beacon.arrivals(), 0);

    // As markup, the same text does call the beacon.
    fs::write(&page, &markup).unwrap();
    open(&page);
    assert_eq!(beacon.requests(), ["GET /"]);
}

fn report_of_an_edited_log_says_so() {
    let (mut node, server) = (Node::running(), Server::tcp(LOCAL));
    let session = node.session(&format!("--net {server}"));
    session.probe().tcp(server.address, "sent").unwrap();
    assert_eq!(
        node.json(&format!("receipts report --session {}", session.name))["session_count"],
        1
    );
    node.cli("receipts report --session mistyped").exits(1).warns("no session \"mistyped\"");
    node.cli("receipts report --out /absent/report.html").exits(1).warns("cannot write /absent");
    node.stop();

    let segment = node.path(&format!("lib/log/{:020}.jsonl", 1));
    let edited = fs::read_to_string(&segment)
        .unwrap()
        .replace(r#""target":"127.0.0.1"#, r#""target":"127.0.0.9"#);
    fs::write(segment, edited).unwrap();
    let page = node.cli("receipts report").exits(1).warns("was edited").stdout;
    assert!(text(&page, "verification", "</p>").starts_with("The log does not verify"), "{page}");
}
