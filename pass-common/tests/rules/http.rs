//! Paths, request lines and scopes: what each admits, covers and catches.

use pass_common::{
    canonical::Digest,
    dns::DnsQuery,
    http::{Body, Fit, HttpScope, Line, MAX_PARSED, Query, Request, Secret, UrlPath, headers},
};
use proptest::{collection::vec, prelude::*, sample::select};
use serde_json::{Value, json};

pub const JSON: (&str, &str) = ("content-type", "application/json");
pub const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");

/// As the gateway has it before it reads the body. A `*` in `line` is just a character.
pub fn unread(line: &str, headers: &[(&str, &str)], len: usize) -> Request {
    let (line, query) = match line.split_once('?') {
        Some((line, query)) => (line, Query::Exact(query.into())),
        None => (line, Query::Unstated),
    };
    let line = Line { query, ..line.replace('*', "%2A").parse().unwrap() };
    let headers = headers.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    Request::new(line, headers, None, Some(len as u64))
}

pub fn request(line: &str, headers: &[(&str, &str)], body: &str) -> Request {
    let mut request = unread(line, headers, body.len());
    request.body = Body::Read(Digest::of(body), Some(body.to_owned().into()));
    request
}

pub fn scope(scope: Value) -> HttpScope {
    serde_json::from_value(scope).unwrap()
}

/// Every path of one to three of these segments.
fn paths(segments: &[&str]) -> Vec<String> {
    let longer = |paths: &[String]| -> Vec<String> {
        paths.iter().flat_map(|path| segments.iter().map(move |s| format!("{path}/{s}"))).collect()
    };
    let one = longer(&[String::new()]);
    let two = longer(&one);
    [longer(&two), two, one].concat()
}

/// Escapes the characters that `choices` picks, with hex digits in either case.
fn respell(path: &str, choices: &[u8]) -> String {
    let spell = |(c, choice): (char, &u8)| match choice % 3 {
        1 if c != '/' => format!("%{:02x}", c as u8),
        2 if c != '/' => format!("%{:02X}", c as u8),
        _ => c.into(),
    };
    path.chars().zip(choices.iter().cycle()).map(spell).collect()
}

fn requests() -> impl Strategy<Value = (String, Vec<(&'static str, &'static str)>, &'static str)> {
    let names = select(&["authorization", "cookie", "content-type", "range", "x-other"]);
    let values = select(&["a", "b", "*", "sha256:0", "", "application/json"]);
    (
        "(GET|POST) https://a\\.test(/[ab*]{0,2}){1,2}(\\?(\\*|sha256:0|q=[12]|))?",
        vec((names, values), 0..4),
        select(&["", "*", r#"{"n":1}"#]),
    )
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn every_escaping_of_a_path_is_the_same_path(
        path in "(/[a-c*~:][a-c.]{0,2}){1,4}",
        pattern in "(/[a-c]?\\*?){1,3}",
        choices in vec(any::<u8>(), 1..9),
    ) {
        let [plain, other] =
            [&path, &respell(&path, &choices)].map(|text| UrlPath::literal(text).unwrap());
        prop_assert!(plain.covers(&other) && other.covers(&plain) && !other.is_pattern());
        prop_assert_eq!(plain.id(), other.id());
        let pattern = UrlPath::pattern(&pattern).unwrap();
        prop_assert_eq!(pattern.covers(&plain), pattern.covers(&other));
        prop_assert_eq!(pattern.catches(&plain), pattern.catches(&other));
    }

    #[test]
    fn no_spelling_of_a_dot_segment_is_a_path(
        text in "/a(/|%2[fF]|%5[cC]|%252f)(%20)?(\\.|%2[eE]|%252e|%25252E){1,2}(%20|;x|%3Bx)?(/b|%2Fb)?",
    ) {
        prop_assert!(UrlPath::literal(&text).is_err() && UrlPath::pattern(&text).is_err());
    }

    #[test]
    fn a_rule_that_narrows_catches_what_a_lenient_server_would_serve(
        text in "/{1,2}[aA](d|%64|%2544)min(;v=1)?(/|//|%2F|%5c)(keys|KEYS|%EF%BD%8Beys)(\\.json|%20)?(/|;x)?",
    ) {
        let path = UrlPath::literal(&text).unwrap();
        let catches = |rule| UrlPath::pattern(rule).unwrap().catches(&path);
        prop_assert!(["/admin/keys", "/admin/*", "/*/keys", "/admin/k*"].into_iter().all(catches));
        prop_assert!(!["/admin", "/admin/key", "/admin/keys/x"].into_iter().any(catches));
    }

    #[test]
    fn a_line_survives_being_written(
        text in "(get|POST|\\*) (http|HTTPS)://(A\\.test\\.?|\\*\\.é\\.test|10\\.0\\.0\\.1|\\[::1\\])(:(80|443|8443))?\
                 (/(a|%2F|;)?\\*{0,2}){0,3}(\\?(\\*|[a=&?/]{0,4}|sha256:[0-9a-f]{64}))?",
    ) {
        let line: Line = text.parse().unwrap();
        prop_assert_eq!(line.to_string().parse(), Ok(line));
    }

    #[test]
    fn a_query_and_a_secret_survive_being_written(
        query in "(a|Txt|MX) +(_?[a-bA-Bé]{1,3}\\.){1,3}test\\.?",
        secret in "[A-Z_]{1,4}@((\\*\\.)?a\\.test|10\\.0\\.0\\.1|\\[::1\\])(:(80|443))?",
    ) {
        let (query, parsed): (DnsQuery, Secret) = (query.parse().unwrap(), secret.parse().unwrap());
        prop_assert_eq!(query.to_string().parse(), Ok(query));
        prop_assert_eq!(parsed.to_string(), secret);
    }

    #[test]
    fn the_exact_scope_of_a_request_admits_it_and_no_other(one in requests(), other in requests()) {
        let given = request(&one.0, &one.1, one.2);
        let exact = scope(serde_json::to_value(given.exact()).unwrap());
        prop_assert_eq!(&exact, &given.exact());
        prop_assert!(exact.is_exact() && exact.covers(&exact));
        prop_assert_eq!(exact.admits(&given), Fit::Yes);

        let admits = |request| exact.admits(&request) == Fit::Yes;
        prop_assert_eq!(admits(request(&other.0, &one.1, one.2)), other.0 == one.0);
        prop_assert_eq!(admits(request(&one.0, &one.1, other.2)), other.2 == one.2);
        let more = [&one.1[..], &[("cookie", "another")]].concat();
        prop_assert_eq!(admits(request(&one.0, &more, one.2)), !exact.names_header("cookie"));
    }
}

#[test]
fn a_pattern_covers_another_only_if_it_covers_all_its_paths() {
    let literals = paths(&["", "a", "aa", "ab", "b"]);
    let literals: Vec<_> = literals.iter().map(|text| UrlPath::literal(text).unwrap()).collect();
    let with_members = |text: &String| {
        let pattern = UrlPath::pattern(text).unwrap();
        (literals.iter().map(|path| pattern.covers(path)).collect::<Vec<_>>(), pattern)
    };
    let patterns: Vec<_> = paths(&["a", "*", "a*", "*a", "a*a"]).iter().map(with_members).collect();
    for (outer, wide) in &patterns {
        assert!(wide.covers(wide) && outer.contains(&true), "{wide:?}");
        for (inner, narrow) in patterns.iter().filter(|(_, narrow)| wide.covers(narrow)) {
            assert!(inner.iter().zip(outer).all(|(n, w)| !n || *w), "{wide:?} {narrow:?}");
        }
    }
}

#[test]
fn a_scope_covers_another_only_if_it_admits_all_its_requests() {
    let constraints = [
        json!({}),
        json!({"body": "*"}),
        json!({"body": r#"{"n":1}"#}),
        json!({"fields": {"n": 1}}),
        json!({"fields": {"n": "*"}}),
        json!({"query": {"q": "1"}}),
        json!({"headers": {"x-key": "1"}}),
        json!({"headers": {"x-key": "*"}}),
        json!({"upgrade": "websocket"}),
    ];
    let (mut scopes, mut requests) = (Vec::new(), Vec::new());
    for start in ["POST https://a.test", "* https://a.test", "POST https://*.test"] {
        for end in ["/x", "/*", "/x?q=1", "/*?q=1", "/x?*"] {
            scopes.extend(constraints.iter().cloned().map(|mut given| {
                given["request"] = format!("{start}{end}").into();
                scope(given)
            }));
        }
    }
    for start in ["POST https://a.test", "PUT https://a.test", "POST https://b.test"] {
        for end in ["/x", "/y", "/x?q=1", "/x?q=2"] {
            for body in ["", r#"{"n":1}"#, r#"{"n":2}"#] {
                let with = |header| request(&format!("{start}{end}"), &[JSON, header], body);
                let mut upgrading = with(("x-key", "2"));
                upgrading.upgrade = Some("websocket".into());
                requests.extend([with(("x-key", "1")), with(("x-key", "2")), upgrading]);
            }
        }
    }
    let admitted = |scope: &HttpScope| -> Vec<_> {
        requests.iter().map(|request| scope.admits(request) == Fit::Yes).collect()
    };
    let scopes: Vec<_> = scopes.iter().map(|scope| (admitted(scope), scope)).collect();
    for (outer, wide) in &scopes {
        assert!(wide.covers(wide) && outer.contains(&true), "{wide:?}");
        for (inner, narrow) in scopes.iter().filter(|(_, narrow)| wide.covers(narrow)) {
            assert!(inner.iter().zip(outer).all(|(n, w)| !n || *w), "{wide:?} {narrow:?}");
        }
    }
}

#[test]
fn what_names_no_one_request_or_query_is_refused() {
    for line in [
        "GET",
        "GET a.test/",
        "GET ftp://a.test/",
        "CONNECT https://a.test/",
        "GET https://user@a.test/",
        "GET https://a.test/a#b",
        "GET https://a.test/%2",
        "GET https://a.test/%00",
        "GET https://a.test/*a*",
        "GET https://a.test/?sha256:0",
    ] {
        assert!(line.parse::<Line>().is_err(), "{line}");
    }
    for query in ["TXT", "ANY a.test", "A *.test", "A *", "A 10.0.0.1", "A a.test b.test"] {
        assert!(query.parse::<DnsQuery>().is_err(), "{query}");
    }
    for secret in ["KEY", "@a.test", "A-B@a.test", "KEY@*"] {
        assert!(secret.parse::<Secret>().is_err(), "{secret}");
    }
}

#[test]
fn a_body_is_read_only_where_it_decides() {
    let fit = |given| scope(given).admits(&unread("PUT https://a.test/x", &[], 3));
    let line = "PUT https://a.test/*";
    assert_eq!(fit(json!({"request": line})), Fit::Yes);
    assert_eq!(fit(json!({"request": line, "body": "abc"})), Fit::NeedsBody(3));
    assert_eq!(fit(json!({"request": line, "body": "abcd"})), Fit::No);
    assert_eq!(fit(json!({"request": line, "fields": {}})), Fit::NeedsBody(MAX_PARSED as u64));
}

#[test]
fn a_rule_that_narrows_catches_fields_wherever_they_are() {
    let rule = scope(json!({"request": "POST https://a.test/x", "fields": {"a": 1, "b": 2}}));
    let fit = |query: &str, body| {
        rule.catches(&request(&format!("POST https://a.test/x?{query}"), &[FORM], body))
    };
    for (query, body) in [("", "a=1&b=2"), ("a=1&b=2", ""), ("a=1", "b=2"), ("", "a=0;b=0")] {
        assert_eq!(fit(query, body), Fit::Yes, "{query} {body}");
    }
    assert_eq!(fit("a=1", "b=3"), Fit::No);
}

#[test]
fn a_scope_holds_no_credential_and_no_query() {
    let given = request("GET https://a.test/?key=hush", &[("authorization", "hush")], "hush");
    let stated =
        scope(json!({"request": "GET https://a.test/*", "headers": {"Authorization": "hush"}}));
    for scope in [given.exact(), stated] {
        assert!(!serde_json::to_string(&scope).unwrap().contains("hush"));
        assert_eq!(scope.admits(&given), Fit::Yes);
    }
}

#[test]
fn an_override_header_is_held_back_with_underscores_too() {
    let names = ["x-http-method-override", "x_http_method-override", "x-request-id"];
    assert_eq!(names.map(headers::is_never_forwarded), [true, true, false]);
}
