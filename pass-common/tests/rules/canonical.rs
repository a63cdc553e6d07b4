//! Strict JSON and its RFC 8785 form, against a general canonicaliser.

use pass_common::canonical::{Digest, Json, MAX_DEPTH, MAX_INTEGER};
use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::Value;

fn canonical(text: &str) -> String {
    String::from_utf8(Json::parse(text).unwrap().canonical()).unwrap()
}

fn fault(text: &str) -> String {
    Json::parse(text).expect_err(text).to_string()
}

/// Few characters, so that keys share prefixes: escapes, and both sides of the surrogates.
fn text() -> impl Strategy<Value = String> {
    let awkward = "ab\"\\/\0\u{8}\n\u{1f}\u{7f}éê\u{2028}\u{d7ff}\u{e000}\u{ffff}\u{10000}😀😁";
    let letter = prop_oneof![4 => select(Vec::from_iter(awkward.chars())), 1 => any::<char>()];
    vec(letter, 0..4).prop_map(String::from_iter)
}

fn value() -> impl Strategy<Value = Value> {
    let limit = MAX_INTEGER as i64;
    let leaf = prop_oneof![
        any::<Option<bool>>().prop_map(Value::from),
        (-limit..=limit).prop_map(Value::from),
        (-9.0..9.0f64, -320..15).prop_map(|(digits, power)| (digits * 10f64.powi(power)).into()),
        (-9.0..9.0f64, -9..15).prop_map(|(digits, power)| (digits * 10f64.powi(power)).into()),
        text().prop_map(Value::from),
    ];
    leaf.prop_recursive(4, 48, 8, |inner| {
        prop_oneof![
            1 => vec(inner.clone(), 0..5).prop_map(Value::from),
            3 => vec((text(), inner), 0..8).prop_map(Value::from_iter),
        ]
    })
}

/// A JSON string with every character as an escape.
fn escaped(text: &str) -> String {
    format!("\"{}\"", String::from_iter(text.encode_utf16().map(|unit| format!("\\u{unit:04X}"))))
}

proptest! {
    #![proptest_config(crate::seeded(512))]

    #[test]
    fn the_form_is_that_of_a_general_canonicaliser(value in value()) {
        let expected = serde_json_canonicalizer::to_string(&value).unwrap();
        prop_assert_eq!(&canonical(&format!("{value:#}")), &expected);
        prop_assert_eq!(&canonical(&expected), &expected);
        prop_assert_eq!(Digest::of_value(&value).unwrap(), Digest::of(&expected));
    }

    #[test]
    fn a_repeated_key_is_refused_however_it_is_spelled(key in text(), between in text()) {
        let [plain, between] = [&key, &between].map(|text| Value::from(&**text));
        let text = format!("[{{{plain}:1,{between}:2,{}:1}}]", escaped(&key));
        prop_assert!(fault(&text).contains("repeated"));
    }
}

#[test]
fn keys_sort_by_utf16_units() {
    assert_eq!(canonical("{\"\u{ffff}\":1,\"😀\":2,\"z\":3}"), "{\"z\":3,\"😀\":2,\"\u{ffff}\":1}");
}

#[test]
fn numbers_and_escapes_have_one_spelling() {
    assert_eq!(canonical("[1.0, -0, 1E2, 0.50, 1e-6, 1e-7]"), "[1,0,100,0.5,0.000001,1e-7]");
    assert_eq!(canonical(r#""\u0041\/\u000A\u001F\ud83d\ude00""#), r#""A/\n\u001f😀""#);
}

#[test]
fn integers_end_where_doubles_stop_being_exact() {
    for sign in ["", "-"] {
        let largest = format!("{sign}{MAX_INTEGER}");
        assert_eq!(canonical(&largest), largest);
        for beyond in ["9007199254740992", "9007199254740993", "18446744073709551616", "1e16"] {
            assert!(fault(&format!("{sign}{beyond}")).contains("2^53"), "{sign}{beyond}");
        }
    }
}

#[test]
fn depth_is_bounded() {
    for (open, close) in [("[", "]"), ("{\"a\":", "}")] {
        let nested = |depth| format!("{}0{}", open.repeat(depth), close.repeat(depth));
        assert_eq!(canonical(&nested(MAX_DEPTH)), nested(MAX_DEPTH));
        assert!(fault(&nested(MAX_DEPTH + 1)).contains("deep"));
        assert!(fault(&nested(100_000)).contains("deep"));
    }
}

#[test]
fn what_is_not_json_is_refused() {
    for text in ["", "{} {}", "[1,]", "NaN", "1e999", "01", r#""\ud800""#, "\"\n\""] {
        assert!(Json::parse(text).is_err(), "{text:?}");
    }
}

#[test]
fn a_digest_has_one_spelling() {
    let text = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
    assert_eq!(text.parse(), Ok(Digest::of("abc")));
    for other in [text.to_uppercase(), format!("0x{text}"), text[2..].into()] {
        assert!(other.parse::<Digest>().is_err(), "{other}");
    }
}
