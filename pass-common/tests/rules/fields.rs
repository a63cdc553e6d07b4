//! What a rule says of members, and the bodies that have none to speak of.

use pass_common::fields::Fields;
use proptest::{collection::vec, prelude::*};
use serde_json::{Map, Value, json};

use crate::{
    http::{FORM, JSON, request},
    node::tool,
};

fn member(value: &Value) -> Map<String, Value> {
    [("k".to_owned(), value.clone())].into_iter().collect()
}

fn admits(wanted: &Value, given: &Value) -> bool {
    Fields::from(member(wanted)).admits(&member(given), false)
}

fn catches(wanted: &Value, given: &Value) -> bool {
    Fields::from(member(wanted)).catches(&member(given))
}

fn scalar() -> impl Strategy<Value = Value> {
    prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        (0..3).prop_map(Value::from),
        (1..9).prop_map(|places| format!("1e-{places}").parse().unwrap()),
        "[aA1]|true|null|0x[g-hG-H]".prop_map(Value::from),
    ]
}

fn value() -> impl Strategy<Value = Value> {
    scalar().prop_recursive(2, 6, 2, |inner| {
        prop_oneof![
            vec(inner.clone(), 1..3).prop_map(Value::from),
            inner.prop_map(|value| member(&value).into()),
        ]
    })
}

proptest! {
    #![proptest_config(crate::seeded(1024))]

    #[test]
    fn a_scalar_admits_itself_and_nothing_else(wanted in scalar(), given in scalar()) {
        prop_assert!(admits(&wanted, &wanted));
        prop_assert_eq!(admits(&wanted, &given), wanted == given);
    }

    #[test]
    fn no_object_passes_for_a_scalar(wanted in scalar(), key in "\\$ne|\\$__toml_private_datetime") {
        for inner in [wanted.clone(), wanted.to_string().into()] {
            let given = json!({&key: inner});
            prop_assert!(!admits(&wanted, &given) && catches(&wanted, &given));
        }
    }

    #[test]
    fn what_a_rule_would_allow_it_would_also_prohibit(wanted in value(), given in value()) {
        prop_assert!(catches(&wanted, &wanted));
        prop_assert!(!admits(&wanted, &given) || catches(&wanted, &given));
    }

    #[test]
    fn fields_survive_being_written(wanted in value()) {
        let fields = Fields::from(member(&wanted));
        let text = serde_json::to_string(&fields).unwrap();
        prop_assert_eq!(serde_json::from_str::<Fields>(&text).unwrap(), fields);
    }

    #[test]
    fn a_repeated_key_is_refused_at_any_depth(
        in_list in vec(any::<bool>(), 0..20),
        again in "a|\\\\u0061",
    ) {
        let is_read = |key: &str| {
            let wrap = |inner, in_list: &bool| match in_list {
                true => format!("[0,{inner}]"),
                false => format!(r#"{{"a":{inner}}}"#),
            };
            let inner = in_list.iter().fold(format!(r#"{{"a":1,"z":1,"{key}":1}}"#), wrap);
            request("POST https://a.test/", &[JSON], &wrap(inner, &false)).members().is_ok()
        };
        prop_assert!(is_read("b") && !is_read(&again));
    }
}

#[test]
fn a_rule_that_allows_names_every_member() {
    for (wanted, given, expected) in [
        (json!({"a": 1}), json!({"a": 1, "b": 1}), false),
        (json!({"a": 1, "*": "*"}), json!({"a": 1, "b": 1}), true),
        (json!({"a": 1, "*": "*"}), json!({"b": 1}), false),
        (json!({"a": "*"}), json!({}), true),
        (json!("docs/*"), json!("docs/a"), true),
        (json!("docs/*"), json!("docs/../a"), false),
        (json!(["a", "b"]), json!(["b", "a"]), true),
        (json!(["a", "b"]), json!(["a", "c"]), false),
        (json!("a"), json!([]), false),
        (json!("0xaB"), json!("0xAb"), true),
        (json!("0xab/key"), json!("0xab/KEY"), false),
    ] {
        assert_eq!(admits(&wanted, &given), expected, "{wanted} {given}");
    }
}

#[test]
fn a_rule_that_narrows_catches_what_a_service_could_take_for_it() {
    for (wanted, given, expected) in [
        (json!({"ref": "main"}), json!({"REF[]": " Main"}), true),
        (json!({"ref": "main"}), json!({"refs": "main"}), false),
        (json!("etc/*"), json!("docs/../etc/a"), true),
        (json!(10), json!("1e1"), true),
        (json!(true), json!("yes"), true),
        (json!(true), json!([]), true),
        (json!(true), json!([false]), true),
        (json!(true), json!(false), false),
    ] {
        assert_eq!(catches(&wanted, &given), expected, "{wanted} {given}");
    }
}

#[test]
fn an_object_is_no_amount() {
    let value = |given| tool(&json!({"arguments": {"amount": given}})).facts().unwrap().worth;
    assert_eq!(value(json!("5")).unwrap().value, Some(5.into()));
    assert!(value(json!({"$gt": "5"})).is_err());
}

#[test]
fn a_body_that_can_be_read_in_two_ways_has_no_members() {
    let is_read =
        |headers: &[_], body| request("POST https://a.test/", headers, body).members().is_ok();
    assert!(is_read(&[JSON], "{}") && is_read(&[FORM], "a=1"));
    for (headers, body) in [
        (&[][..], "{}"),
        (&[JSON], "[]"),
        (&[JSON], "{}{}"),
        (&[JSON], r#"{"a":9007199254740993}"#),
        (&[JSON, FORM], "{}"),
        (&[JSON, ("content-encoding", "gzip")], "{}"),
        (&[("content-type", "application/json; charset=utf-16")], "{}"),
        (&[("content-type", "application/x-www-form-urlencoded,json")], "{}"),
        (&[("content-type", "application/x-www-form-urlencoded json")], "{}"),
        (&[("content-type", "application/json, application/x-www-form-urlencoded")], "{}"),
        (&[FORM], r#" {"a":"&b=1&"}"#),
        (&[FORM], "a=1;b=2"),
    ] {
        assert!(!is_read(headers, body), "{headers:?} {body}");
    }
}
