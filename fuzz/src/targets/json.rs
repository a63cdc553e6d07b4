//! Strict JSON, and what rules say of its members.

use pass_common::{canonical::Json, fields::Fields, tool::ToolAction};
use serde_json::{Map, Value};

use super::Target;
use crate::check::{self, lines, seeds};

pub const JSON: Target = Target {
    name: "json",
    share: 4,
    run: json,
    seeds: || {
        let odd = r#"{"\ud83d\ude00":[1e-7,-0.0,9007199254740991],"\ufb33":{"\u0000":4.50}}"#;
        let reserved = r#"{"a":{"$serde_json::private::RawValu":"1"}}"#;
        seeds(CASES.lines().chain([odd, reserved, include_str!("../../../examples/refund.json")]))
    },
};

pub const FIELDS: Target = Target {
    name: "fields",
    share: 3,
    run: fields,
    seeds: || {
        seeds([
            concat!(r#"{"a":"docs/*","b":[1,true]}"#, "\n", r#"{"a":"docs/x","b":1}"#),
            concat!(r#"{"a":{"b":"0xAb"},"*":"*"}"#, "\n", r#"{"a":[{"b":"0xaB"}],"c":null}"#),
            concat!(r#"{"a":"é*","b":2.5}"#, "\n", r#"{"a":"éa","b":"2.5"}"#),
        ])
    },
};

pub const CASES: &str = include_str!("../../../pass-common/src/conformance.jsonl");

fn json(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    let parsed = Json::parse(text).ok()?;
    let canonical = String::from_utf8(parsed.canonical()).unwrap();
    let reference: Value = serde_json::from_str(text).unwrap();
    assert_eq!(canonical, serde_json_canonicalizer::to_string(&reference).unwrap());
    assert_eq!(Json::parse(&canonical).unwrap(), parsed);

    let tool = ToolAction::parse(text).ok()?;
    assert_eq!((tool.as_str(), tool.lacks(&tool)), (&*canonical, None));
    check::action(&pass_common::action::Action::Tool(tool));
    Some(())
}

fn fields(input: &[u8]) -> Option<()> {
    let [rule, given] = lines(input)?;
    let fields: Fields = serde_json::from_str(rule).ok()?;
    check::survives_the_log(&fields);
    let given = serde_json::to_value(Json::parse(given).ok()?).unwrap();
    let given: &Map<_, _> = given.as_object()?;
    let (as_json, as_text) = (fields.admits(given, false), fields.admits(given, true));
    assert!(as_text || !as_json);
    // A lone `*` admits a member that is absent, where there is nothing to catch.
    let may_be_absent = serde_json::to_string(&fields).unwrap().contains(r#":"*""#);
    assert!(fields.catches(given) || !as_text || may_be_absent, "admitted, and not caught");
    Some(())
}
