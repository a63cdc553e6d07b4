//! Mandate files, and their schema.

use pass_common::{
    mandate::{JSON_SCHEMA, Mandate},
    reason::Reason::*,
};
use serde_json::{Value, json};

use crate::{node::policy, support::*};

const TRADING: &str = r#"{"actor": "agent", "subject": "fund", "assets": ["AAPL"], "actions": ["BUY"],
  "venues": "approved-adapters", "limits": {"perTransaction": 2500, "daily": 10000},
  "requiredCredentials": ["ELIGIBLE"], "prohibited": ["BRIDGE"]}"#;

#[test]
fn the_trading_mandate_loads_and_enforces() {
    let (mut node, mut mandate) = (Node::new(), Mandate::parse(TRADING).unwrap());
    mandate.name_adapters(&["broker".into()], [].into_iter());
    node.attach(mandate.try_into().unwrap());
    let order = |action: &str, asset: &str, venue: &str, value: f64| json!({"action": action, "asset": asset, "venue": venue, "value": value});
    let good = order("BUY", "AAPL", "broker", 2500.0);
    assert_eq!(node.act(&good), MissingCredential);
    node.credential("fund", "ELIGIBLE", 900);
    for (action, expected) in [
        (order("BRIDGE", "AAPL", "broker", 1.0), ActionNotAllowed),
        (order("SELL", "AAPL", "broker", 1.0), ActionNotAllowed),
        (order("BUY", "MSFT", "broker", 1.0), AssetNotAllowed),
        (order("BUY", "AAPL", "other", 1.0), AdapterNotAllowed),
        (order("BUY", "AAPL", "broker", 2500.01), TxLimitExceeded),
    ] {
        assert_eq!(node.act(&action), expected, "{action}");
    }
    assert_eq!([(); 4].map(|()| node.act(&good)), [Authorized; 4]);
    assert_eq!(node.act(&good), DailyLimitExceeded);
}

#[test]
fn toml_and_json_give_one_digest() {
    let toml = "actor = 'agent'\nsubject = 'fund'\nassets = 'AAPL'\nactions = ['BUY']\n\
        venues = ['approved-adapters']\nrequired_credentials = 'ELIGIBLE'\n\
        [[prohibited]]\naction = 'BRIDGE'\n[limits]\nper_transaction = 2500.0\ndaily = 10_000\n";
    let digest = |text: &str| policy(text).unwrap().digest;
    for text in [toml, TRADING] {
        assert_eq!(digest(text), digest(TRADING));
        assert_eq!(digest(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), digest(TRADING));
    }
    assert_ne!(digest(&TRADING.replace("2500", "2501")), digest(TRADING));
    assert_eq!(
        digest("expires = 2027-01-31T13:00:00+01:00"),
        digest(r#"{"expiry": "2027-01-31T12:00:00Z"}"#)
    );
}

#[test]
fn an_error_names_its_line() {
    for text in [
        "name = 'a'\n\nalow = []\n",
        "name = 'a'\n[[allow]]\nnet = 'example.com'\n",
        "name = 'a'\n[limits]\ndaily = -1\n",
        "name = 'a'\r\n\r\ntimezone = 'Nowhere'\r\n",
        "allow = [\n  'read',\n  { write = '/a', bytes = 1 },\n]\n",
        "{\n\"allow\": [\n{\"net\": \"example.com\"}\n]}",
        "{\n\"name\": \"a\",\n\"name\": \"b\"}",
    ] {
        let error = policy(text).unwrap_err();
        assert!(error.contains("line 3"), "{text}: {error}");
    }
}

#[test]
fn the_schema_and_the_parser_agree() {
    const URL: &str = "https://example.com/mandate.json";
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.add_resource(URL, serde_json::from_str(JSON_SCHEMA).unwrap()).unwrap();
    let schema = compiler.compile(URL, &mut schemas).unwrap();
    let verdicts = |sample: &Value| {
        (schemas.validate(sample, schema).is_ok(), Mandate::parse(&sample.to_string()).is_ok())
    };
    let limits = json!({"perTransaction": "1.5", "daily": 9, "review_above": 1, "dailyReviewAbove": 2, "unit": "USD", "aggregateKey": "k"});
    for sample in [
        json!({}),
        serde_json::from_str(TRADING).unwrap(),
        json!({"$schema": URL, "name": "a", "include": "b.toml", "expires": "2027-01-31T12:00:00Z", "approvals": 2}),
        json!({"timezone": "UTC", "maxPriceAge": "1m", "hold": "5s", "record": "id", "reviewTheRest": true}),
        json!({"denyRead": "/a", "deny_write": ["/b*"], "limits": limits}),
        json!({"allow": {"net": "example.com:443", "listen": [8080, "*"], "unix": "@a", "bytes": "1MB", "uses": 1, "ttl": "1h", "onRequest": true}}),
        json!({"review": ["wipe", {"exec": "/bin/ls", "args": [], "sha256": "0".repeat(64)}, {"read": "/a", "write": "/b"}]}),
        json!({"allow": {"action": "*", "assets": "a*", "venues": [], "limits": limits, "hasValue": false, "requires": "a", "hashed": "b", "verifier": true}}),
    ] {
        assert_eq!(verdicts(&sample), (true, true), "{sample}");
        let written = serde_json::to_value(Mandate::parse(&sample.to_string()).unwrap()).unwrap();
        assert_eq!(verdicts(&written), (true, true), "{written}");
    }
    for sample in [
        json!({"alow": []}),
        json!({"approvals": 0}),
        json!({"hold": 5}),
        json!({"limits": {"daily": -1}}),
        json!({"limits": {"daily": "1,000"}}),
        json!({"limits": {"weekly": 1}}),
        json!({"prohibited": "/etc"}),
        json!({"allow": {}}),
        json!({"allow": {"action": "a", "read": "/a"}}),
        json!({"allow": {"read": "/a", "assets": "b"}}),
        json!({"allow": {"read": "/a", "args": []}}),
        json!({"allow": {"read": "/a", "bytes": 1}}),
        json!({"allow": {"read": "relative"}}),
        json!({"allow": {"net": "example.com"}}),
        json!({"allow": {"listen": 65536}}),
        json!({"allow": {"action": "a", "uses": 0}}),
    ] {
        assert_eq!(verdicts(&sample), (false, false), "{sample}");
    }
}

#[test]
fn a_null_lifts_no_limit() {
    for (text, key) in [
        (r#"{"actions": "refund", "limits": {"perTransaction": null}}"#, "perTransaction"),
        (r#"{"allow": [{"action": "refund", "limits": {"daily": null}}]}"#, "daily"),
        (r#"{"allow": {"net": "example.com:443", "uses": null}}"#, "uses"),
        (r#"{"allow": [], "expires": null}"#, "expires"),
    ] {
        assert!(policy(text).err().unwrap().starts_with(&format!("{key} is null")), "{text}");
    }
    policy("name = 'null'").unwrap();
}
