//! Mandates, actions, and what else is stated to the daemon.

use pass_tests::{Test, guest, test};
use serde_json::{Value, json};

use super::rig::{REFUNDS, api, assert_recovers, capped, commit_for, root, under};
use super::rows::{assert_fills, assert_refused, assert_sizes, outcome, padded, stretched};

pub fn tests() -> Vec<Test> {
    vec![
        test(a_mandate_past_a_limit_does_not_load),
        test(a_start_of_any_length_allows_and_prohibits),
        test(a_tool_action_is_measured_as_the_log_holds_it),
        test(fields_that_cannot_be_hashed_are_refused),
        test(an_action_too_large_for_a_pass_opens_no_review),
        test(statements_and_names_have_their_sizes),
        test(updates_are_bounded_in_size_depth_and_sum),
        test(a_deep_predicate_cannot_make_the_log_unreadable),
        test(a_wide_ask_is_narrowed_to_64_scopes),
        test(the_latest_10000_commits_take_an_outcome).deadline(600),
    ]
}

fn a_mandate_past_a_limit_does_not_load() {
    let node = capped("");
    let check = |text: String| outcome(node.cli(&format!("mandate check {}", guest::file(text))));
    let including = |text: String| format!("include = '{}'\n", guest::file(text));
    let in_two_files = |len: usize| check(padded(including(stretched("# ~", len - 1000)), 1000));
    let nested = |depth| check((0..depth).fold("allow = []".into(), |text, _| including(text)));
    let rule = |key: &str, value: String| check(format!("prohibited = {{ {key} = '{value}' }}"));
    let path = format!("{}/~", "/directory".repeat(100));
    assert_sizes(&[
        ("a mandate", 4 << 20, "4 MiB", &in_two_files),
        ("includes", 8, "nested more than 8", &nested),
        ("approvals", 255, "256", &|count| check(format!("approvals = {count}"))),
        ("a path", 4096, "4096 bytes", &|len| rule("write", stretched(&path, len))),
        ("a socket", 107, "Unix socket", &|len| rule("unix", stretched("@~", len + 1))),
    ]);
    node.cli("mandate check /dev/zero").fails().warns("4 MiB");
}

fn a_start_of_any_length_allows_and_prohibits() {
    let node = capped("");
    for len in [511, 512, 10_000] {
        let start = "x".repeat(len);
        let session = under(
            &node,
            &format!(
                "allow = [{{ action = 'read', assets = '{start}*' }}, {{ action = 'erase', assets = '*' }}]
                prohibited = {{ action = 'erase', assets = '{start}*' }}"
            ),
        );
        let (wire, [within, beside]) =
            (api(&session), [0, 1].map(|cut| format!("{}y", &start[cut..])));
        let ask = |action, asset| wire.ask(json!({"tool": {"action": action, "asset": asset}}));
        assert_refused(ask("erase", &within), "block");
        ask("erase", &beside).unwrap();
        ask("read", &within).unwrap();
        assert_refused(ask("read", &beside), "ASSET_NOT_ALLOWED");
    }
}

fn a_tool_action_is_measured_as_the_log_holds_it() {
    let mut node = capped("");
    let wire = api(&under(&node, &format!("{REFUNDS}\nreviewTheRest = true")));
    let ask = |action: &str| wire.post("/v1/ask", format!(r#"{{"grant":{{"tool":{action}}}}}"#));
    // In its canonical form each of these numbers has 16 digits.
    let grown = ask(&format!(r#"{{"action":"other","a":[{}1]}}"#, "1e15,".repeat(6000)));

    let action = |len| stretched(json!({"action": "refund", "note": "~"}), len);
    let pass = ask(&action(32 << 10)).unwrap()[0]["pass"].take();
    let commit = |len| wire.post("/v1/commit", json!({"pass": pass, "action": action(len)}));
    assert_sizes(&[
        ("to ask", 32 << 10, "32 KiB", &|len| ask(&action(len)).map(drop)),
        ("to commit", 32 << 10, "INVALID_EXECUTION_CONTEXT", &|len| commit(len).map(drop)),
    ]);
    assert_refused(ask(&json!({"action": "other", "a": nested(31)}).to_string()), "review_id");
    assert_recovers(&mut node);
    assert_refused(grown, "32 KiB");
}

fn fields_that_cannot_be_hashed_are_refused() {
    let mut node = capped("");
    let wire = api(&under(&node, "reviewTheRest = true"));
    for key in ["fields", "query"] {
        let is_reviewed = |value: Value| {
            let scope = json!({"request": "POST https://api.test/", key: {"a": value}});
            let refusal = wire.ask(json!({"http": scope})).unwrap_err();
            if refusal.contains("review_id") { Ok(()) } else { Err(refusal) }
        };
        assert_sizes(&[
            ("a number", (1 << 53) - 1, "400", &|number| is_reviewed(number.into())),
            ("nesting", 30, "400", &|depth| is_reviewed(nested(depth - 1))),
        ]);
    }
    assert_recovers(&mut node);
}

fn an_action_too_large_for_a_pass_opens_no_review() {
    let mut node = capped("");
    let wire = api(&under(&node, "reviewTheRest = true"));
    let ask = |grant: Value| wire.ask(grant).unwrap_err();
    let of_length = |len| {
        let grant = stretched(json!({"http": {"request": "GET https://api.test/~"}}), len);
        Some(ask(grant.parse().unwrap()))
            .filter(|said| !said.contains("review_id"))
            .map_or(Ok(()), Err)
    };
    assert_sizes(&[("an action", 64 << 10, "INVALID_EXECUTION_CONTEXT", &of_length)]);
    assert_eq!(node.json("status")["open_reviews"], 1);
    assert_recovers(&mut node);
}

fn statements_and_names_have_their_sizes() {
    let mut node = capped("");
    let (session, root) = (under(&node, REFUNDS), root(&node));
    let (wire, text) = (api(&session), |len| "X".repeat(len));
    let credential = node.cli("credential issue --subject shop --claim ELIGIBLE").ok().stdout;
    let add = |len| {
        outcome(node.cli(&format!("credential add {}", guest::file(padded(&credential, len)))))
    };
    let price = |asset, unit| {
        root.post("/v1/prices", json!({"asset": text(asset), "unit": text(unit), "price": 1}))
            .map(drop)
    };
    let report = |len| {
        let verdict = wire.post("/v1/commit", commit_for(&root, &session.name, 1)?)?;
        let report = json!({"receipt_sequence": verdict["receipt_sequence"], "status": text(len)});
        wire.post("/v1/outcomes", report).map(drop)
    };
    let revoke = |len| root.post("/v1/revocations", json!({"pass": text(len)})).map(drop);
    assert_sizes(&[
        ("a statement", 64 << 10, "64 KiB", &add),
        ("an asset", 256, "256 bytes", &|len| price(len, 1)),
        ("a unit", 256, "256 bytes", &|len| price(1, len)),
        ("a status", 64, "64 bytes", &report),
        ("a revoked id", 512, "512 bytes", &revoke),
    ]);
    let mut long: Value = credential.parse().unwrap();
    long["content"]["claim"] = text(64 << 10).into();
    assert_refused(root.post("/v1/credentials", long).map(drop), "64 KiB");
    assert_recovers(&mut node);
}

fn updates_are_bounded_in_size_depth_and_sum() {
    let mut node = capped("");
    let (session, root) = (under(&node, REFUNDS), root(&node));
    let update = |update: Value| {
        root.post("/v1/sessions/update", json!({"session": session.name, "update": update}))
            .map(drop)
    };
    let of_length = |len| {
        let whole =
            json!({"state_digest": "~", "predicates": {}, "epoch": null, "tool_schemas": {}});
        update(stretched(whole, len).parse().unwrap())
    };
    let predicate = |name: &str, value: Value| update(json!({"predicates": {name: value}}));
    assert_sizes(&[
        ("an update", 16 << 10, "16 KiB", &of_length),
        ("nesting", 32, "32 levels", &|depth| predicate("deep", nested(depth - 2))),
    ]);
    let large = |index: usize| predicate(&index.to_string(), "x".repeat(16_000).into());
    assert_fills(4, "64 KiB", large);
    large(0).unwrap();
    assert_recovers(&mut node);
}

/// A request can nest deeper than a snapshot that held the same could.
fn a_deep_predicate_cannot_make_the_log_unreadable() {
    let mut node = capped("");
    let update = json!({"predicates": {"deep": nested(123)}});
    let request = json!({"session": under(&node, REFUNDS).name, "update": update});
    let answer = root(&node).post("/v1/sessions/update", request);
    assert_recovers(&mut node);
    assert_refused(answer, "32 levels");
}

fn a_wide_ask_is_narrowed_to_64_scopes() {
    let node = capped("");
    for count in [64, 65] {
        let scopes: Vec<_> = (0..count).map(|host| format!("127.0.12.{host}:8080")).collect();
        let session = under(&node, &format!("allow = {{ net = {scopes:?}, onRequest = true }}"));
        api(&session).ask(json!({"net": "127.0.12.0/24:8080"})).unwrap();
        assert_eq!(session.describe()["grants"].as_array().unwrap().len(), 64);
    }
}

fn the_latest_10000_commits_take_an_outcome() {
    let mut node = capped("");
    let session = under(&node, REFUNDS);
    let (wire, body) = (api(&session), commit_for(&root(&node), &session.name, 10_001).unwrap());
    let commit = |_| wire.post("/v1/commit", &body).unwrap()["receipt_sequence"].take();
    let receipts: Vec<_> = (0..10_001).map(commit).collect();
    assert_recovers(&mut node);
    let report = |index: usize| {
        api(&session)
            .post("/v1/outcomes", json!({"receipt_sequence": receipts[index], "status": "ok"}))
    };
    assert_refused(report(0), "awaits an outcome");
    report(1).unwrap();
}

fn nested(depth: usize) -> Value {
    (0..depth).fold(json!(1), |inner, _| json!([inner]))
}
