//! What the user is told: summaries, receipts and refusals of bad paths.

use pass_tests::{Node, Run, Test, test};

use super::rig::{Actor, Dir, assert_recorded};

pub fn tests() -> Vec<Test> {
    vec![
        test(summary_names_flags_that_allow_each_denial),
        test(odd_bytes_in_names_stay_text),
        test(bad_path_is_named_and_nothing_runs),
        test(file_flags_are_refused_without_file_enforcement),
        test(base_passes_are_listed_and_end_with_the_session),
    ]
}

fn summary_names_flags_that_allow_each_denial() {
    let dir = Dir::scratch();
    for name in ["file", "secret"] {
        dir.put(name, "old");
    }
    dir.sub("tree");
    dir.program("tool", std::fs::read("/bin/true").unwrap());
    let attempt = |flags: &str| {
        let run = format!("run --exec false --deny-read {dir}/secret {flags}");
        let mut actor = Actor::under(&mut Node::shared().command(&run)).at(&dir);
        let requests = ["append file", "create tree/new", "read secret", "run ./tool"];
        (requests.map(|request| actor.tries(request).is_ok()), actor.exit())
    };
    let suggested = |summary: &str| {
        let words: Vec<_> =
            summary.split_whitespace().map(|word| word.trim_matches(['\'', '`'])).collect();
        let flags =
            words.windows(2).filter(|pair| ["--write", "--read", "--exec"].contains(&pair[0]));
        flags.map(|pair| pair.join(" ")).collect::<Vec<_>>().join(" ")
    };
    let (allowed, summary) = attempt("");
    assert_eq!(allowed, [false; 4]);
    let (allowed, summary) = attempt(&suggested(&summary));
    assert_eq!(allowed, [true; 4]);
    assert_eq!(suggested(&summary), "");
    assert_eq!([dir.text("file"), dir.text("tree/new")], ["old+", "new"]);
}

/// Promise 8.
fn odd_bytes_in_names_stay_text() {
    const NAME: &str = r"a\xff\x1b[2J\x07\x0d\x0a\x22\xc2\x9bz";
    let (node, top, name) = (Node::shared(), Dir::scratch(), pass_tests::guest::unique("odd"));
    let granted = top.sub("granted");
    let mut run = node.command(&format!("run --session {name} --write {granted}"));
    let mut actor = Actor::under(&mut run).at(&top);
    actor.does(format!("create granted/{NAME}"));
    actor.does(format!("create granted/{}", "n".repeat(255)));
    actor.is_denied(format!("create {NAME}"));
    let list = format!("receipts list --session {name}");
    let receipts = pass_tests::Receipts(node.cli(&format!("{list} --json")).ok().json_lines());
    for text in [node.cli(&list).ok().stdout, actor.exit()] {
        assert!(text.contains(r"a\xff"), "{text:?}");
        assert!(!text.contains(|c: char| c.is_control() && c != '\n'), "{text:?}");
        assert!(!text.contains("\n\""), "a name broke a line: {text:?}");
    }
    assert_recorded(&receipts.committed(), "create", &granted.path(&"n".repeat(255)));
    let start = format!(r"{granted}/a\xff");
    let is_odd = |receipt: &serde_json::Value| {
        receipt["target"]
            .as_str()
            .is_some_and(|path| path.starts_with(&start) && path.ends_with('z'))
    };
    assert!(receipts.committed().0.iter().any(is_odd), "{receipts:#?}");
}

fn bad_path_is_named_and_nothing_runs() {
    let (node, dir) = (Node::shared(), Dir::scratch());
    let (absent, deep) = (dir.path("absent"), dir.sub(&["d"; 130].join("/")).to_string());
    let mistakes = [
        ("--write", absent.clone()),
        ("--read", absent.clone()),
        ("--exec", absent.clone()),
        ("--exec", "no-such-program".into()),
        ("--write", format!("{absent}/prefix*")),
        ("--write", format!("{dir}/{}*", "p".repeat(64))),
        ("--write", deep),
        ("--exec", "/bin/true@sha256:short".into()),
    ];
    for (flag, value) in mistakes {
        let named =
            value.split('@').next().unwrap().trim_end_matches("/prefix*").trim_end_matches('*');
        let reply = node.cli(&format!("run {flag} {value} -- echo ran")).fails().warns(named);
        assert_eq!(reply.stdout, "");
    }
    let mut good = node.command("run --write . -- echo ran");
    assert_eq!(good.current_dir(dir.sub("fine").to_string()).reply().ok().stdout, "ran\n");
}

/// Promise 7.
fn file_flags_are_refused_without_file_enforcement() {
    let (node, dir) = (Node::stopped(), Dir::scratch());
    for flag in ["--write", "--read", "--exec", "--deny-read", "--deny-write"] {
        let reply = node.cli(&format!("run --network-only --user nobody {flag} {dir} -- echo ran"));
        assert_eq!(reply.fails().warns("network-only").stdout, "");
    }
}

/// Promise 3.
fn base_passes_are_listed_and_end_with_the_session() {
    let session = Node::shared().session("");
    let listed = session.describe();
    assert_eq!(listed["grants"], serde_json::json!([]));
    assert!(listed["base"].to_string().contains("devices"), "{listed}");
    let mut actor = Actor::inside(&session);
    session.revoke();
    actor.does("append /dev/null");
    actor.runs("/bin/true");
    session.close();
    actor.is_denied("append /dev/null");
    actor.is_denied("run /bin/true");
}
