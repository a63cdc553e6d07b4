//! Inputs that broke a property of `cargo xtask fuzz`, and others of their kinds.

use pass_common::{
    action::Action,
    adapter::mcp,
    chain::Header,
    fields::Fields,
    http::{Fit, HttpScope, Secret, UrlPath},
    reason::Reason,
    spelling::{fold, parse_amount, parse_duration},
    tool::ToolAction,
};
use serde_json::{Value, json};

use crate::{http::request, support::Node};

#[test]
fn the_key_that_serde_json_unwraps_is_refused() {
    for key in ["$serde_json::private::RawValue", r"\u0024serde_json::private::RawValue"] {
        for value in ["1", r#""{\"path\":\"/etc\"}""#] {
            let object = format!(r#"{{"{key}":{value}}}"#);
            assert!(ToolAction::parse(&object).is_err());
            let call = format!(
                r#"{{"method":"tools/call","params":{{"name":"a","arguments":{object}}}}}"#
            );
            assert!(mcp::decode(&call, "venue").is_err());
        }
    }
}

#[test]
fn members_that_have_no_fingerprint_are_refused() {
    let read = |key: &str, value: &Value| {
        let action = json!({"http": {"request": "POST https://a.test/*", key: {"a": value}}});
        serde_json::from_value::<Action>(action).map(|action| action.fingerprint())
    };
    let nested = |depth| (0..depth).fold(json!(1), |inner, _| json!([inner]));
    for key in ["query", "fields"] {
        assert!(read(key, &json!((1_u64 << 53) - 1)).is_ok() && read(key, &nested(29)).is_ok());
        for value in [json!(1_u64 << 53), json!(-1e300), nested(30)] {
            assert!(read(key, &value).is_err(), "{value}");
        }
    }
}

#[test]
fn a_secret_keeps_its_port_in_any_spelling() {
    for (host, port) in [("a.test:098", Some(98)), ("[::1]:0443", Some(443)), ("a.test", None)] {
        assert_eq!(format!("A@{host}").parse::<Secret>().unwrap().port, port);
    }
}

#[test]
fn a_pinned_header_with_space_around_it_survives_the_log() {
    for value in ["a\u{a0}", "\u{2003}a", " a", "\u{a0}*"] {
        let request = request("GET https://a.test/", &[("range", value)], "");
        let read: HttpScope = serde_json::from_value(json!(request.exact())).unwrap();
        assert_eq!((read.admits(&request), read), (Fit::Yes, request.exact()));
    }
}

#[test]
fn a_duration_is_as_exact_as_the_log_holds_it() {
    assert_eq!(parse_duration("11.184467445min"), parse_duration("671068ms"));
}

#[test]
fn an_exponent_makes_no_amount_inexact_or_doubtful() {
    assert_eq!(parse_amount("3e+2"), parse_amount("300"));
    for text in ["3e-+6", "0.99999999999999999999999999999999e0"] {
        assert!(parse_amount(text).is_err(), "{text}");
    }
}

#[test]
fn one_folding_leaves_nothing_to_fold() {
    for (name, same) in [("r\n\u{341}", "ŕ"), ("e\u{200b}\u{301}", "é"), ("ẞ", "ß")] {
        assert_eq!(fold(name), fold(same));
    }
}

#[test]
fn a_prohibited_start_holds_whatever_follows_it() {
    for (start, name) in [("prod*", "Prod\u{307}x"), ("ΟΣ*", "οσα")] {
        let prohibited = json!({"action": "drop", "assets": start});
        let mut node =
            Node::under(&json!({"actions": "drop", "assets": "*", "prohibited": prohibited}));
        assert_eq!(node.act(&json!({"action": "drop", "asset": "test"})), Reason::Authorized);
        assert_ne!(node.act(&json!({"action": "drop", "asset": name})), Reason::Authorized);
        let fields: Fields = serde_json::from_value(json!({"a": start})).unwrap();
        assert!(fields.catches(json!({"a": name}).as_object().unwrap()));
    }
    let path = UrlPath::literal("/Prod%CC%87x").unwrap();
    assert!(UrlPath::pattern("/prod*").unwrap().catches(&path));
}

#[test]
fn a_sequence_number_has_one_spelling_and_a_successor() {
    let is_read = |seq: &str| {
        let prev = "0".repeat(64);
        Header::parse(&format!(r#"{{"v":1,"seq":{seq},"prev":"{prev}","time":"","kind":""}}"#))
            .is_some()
    };
    assert!(is_read("3"));
    assert!(!["00000000000000000003", "+3", "18446744073709551615"].into_iter().any(is_read));
}
