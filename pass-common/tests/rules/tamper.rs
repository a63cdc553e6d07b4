//! Checks that hold for any pass file, ours or another issuer's.

use jiff::Timestamp;
use pass_common::{pass::JSON_SCHEMA, reason::Reason::*, verifier::Verifier};
use serde_json::{Value, json};

/// What the JSON Schema has against `file`, if anything.
pub fn schema_fault(file: &Value) -> Option<String> {
    const URL: &str = "https://example.com/pass.json";
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.enable_format_assertions();
    compiler.add_resource(URL, serde_json::from_str(JSON_SCHEMA).unwrap()).unwrap();
    let schema = compiler.compile(URL, &mut schemas).unwrap();
    schemas.validate(file, schema).err().map(|error| format!("{error:#}"))
}

/// Alters, retypes, removes and extends every member of `file`, each in a copy of its own.
pub fn assert_every_change_is_refused(verifier: &Verifier, file: &Value, now: Timestamp) {
    let verify = |file: &Value| verifier.verify(file.to_string().as_bytes(), now);
    verify(file).expect("the unchanged pass verifies");
    let changed = changes(file);
    assert!(changed.len() > 200, "only {} changes", changed.len());
    for (path, file) in changed {
        let reason = verify(&file).map(drop).expect_err(&path).reason;
        let is_right = match reason {
            MalformedPass | BadSignature => true,
            UntrustedIssuer => path.starts_with("/pass/issuer"),
            _ => false,
        };
        assert!(is_right, "{path}: {reason}");
    }
}

fn changes(value: &Value) -> Vec<(String, Value)> {
    let mut others = vec![json!(null), json!(true), json!(7), json!("x"), json!([]), json!({})];
    let mut inner = Vec::new();
    match value {
        Value::Null => {}
        Value::Bool(flag) => others.push(json!(!flag)),
        Value::Number(number) => others.push(json!(number.as_f64().unwrap() + 1.0)),
        Value::String(text) => {
            // A digit in place of a digit keeps hashes and times well formed.
            let other = |old: char| if old == '1' { "2" } else { "1" };
            others.extend(
                text.char_indices()
                    .rfind(|(_, c)| c.is_ascii_digit())
                    .map(|(at, old)| json!([&text[..at], other(old), &text[at + 1..]].concat())),
            );
            others.extend([json!(format!("{text} ")), json!(text.to_uppercase())]);
        }
        Value::Array(items) => {
            others.push([&items[..], &[json!("x")]].concat().into());
            others.push(items.iter().rev().cloned().collect());
            for (index, item) in items.iter().enumerate() {
                for (path, item) in changes(item) {
                    let mut items = items.clone();
                    items[index] = item;
                    inner.push((format!("/{index}{path}"), items.into()));
                }
            }
        }
        Value::Object(members) => {
            let with = |key: &str, member| {
                let mut value = value.clone();
                value[key] = member;
                value
            };
            others.push(with("extra", Value::Null));
            for (key, member) in members {
                let mut rest = members.clone();
                rest.remove(key);
                inner.push((format!("/{key} removed"), rest.into()));
                for (path, member) in changes(member) {
                    inner.push((format!("/{key}{path}"), with(key, member)));
                }
            }
        }
    }
    let others = others.into_iter().filter(|other| other != value);
    others.map(|other| (format!(" = {other}"), other)).chain(inner).collect()
}
