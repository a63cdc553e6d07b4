//! Requests, and the scopes that admit, cover and catch them.

use hyper::{
    Uri,
    header::{HeaderName, HeaderValue},
};
use pass_common::{
    action::Action,
    canonical::Digest,
    http::{Body, Constraints, Fit, HttpScope, Line, Origin, Query, Request, UrlPath, headers},
};

use super::Target;
use crate::check::{self, lines, seeds};

pub const URL_PATH: Target = Target {
    name: "url-path",
    share: 4,
    run: url_path,
    seeds: || seeds(["/v1/**\n/v1/a*b/*\n/v1/a%2fb/c;d.json", "/*.md\n/a*.md\n/%61%2541.md"]),
};

pub const REQUEST: Target = Target {
    name: "request",
    share: 6,
    run: scopes,
    seeds: || {
        seeds([
            r#"{"request":"* https://a.test/*"}
{"request":"POST https://a.test/a/*","fields":{"n":[1,2],"*":"*"},"query":{"q":"x*"}}
POST /a/b?q=xy
content-type:application/json; charset=utf-8
cookie:a=1
cookie:b=2

{"n":1,"m":{"_method":"x"}}"#,
            r#"{"request":"POST https://a.test/a?*","body":"*","headers":{"range":"*"}}
{"request":"POST https://a.test/a?q=1","body":"n=1&n=2","headers":{"range":"é"}}
POST /a?q=1
content-type:application/x-www-form-urlencoded
range:é

n=1&n=2"#,
            r#"{"request":"GET https://*.test/*","upgrade":"websocket"}
{"request":"GET https://a.test/","upgrade":"websocket"}
GET /
upgrade:websocket

"#,
        ])
    },
};

/// Reads `METHOD TARGET`, headers, an empty line and a body. Takes only what hyper would hand on.
pub fn request(text: &str) -> Option<Request> {
    let (head, body) = text.split_once("\n\n")?;
    let mut head = head.split('\n');
    let (method, target) = head.next()?.split_once(' ')?;
    let is_method = !method.is_empty() && method.bytes().all(|byte| byte.is_ascii_uppercase());
    let uri = target.parse::<Uri>().ok().filter(|_| is_method && method != "CONNECT")?;
    let line = Line {
        method: method.into(),
        origin: Origin::new(true, "a.test").unwrap(),
        path: UrlPath::literal(uri.path()).ok()?,
        query: uri.query().map_or(Query::Unstated, |query| Query::Exact(query.into())),
    };
    let header = |line: &str| {
        let (name, value) = line.split_once(':')?;
        HeaderValue::from_bytes(value.as_bytes()).ok()?;
        Some((name.parse::<HeaderName>().ok()?.to_string(), value.trim_ascii().to_owned()))
    };
    let mut all: Vec<_> = head.map(header).collect::<Option<_>>()?;
    let upgrade = all.iter().find(|(name, _)| name == "upgrade").map(|(_, to)| to.to_lowercase());
    all.retain(|(name, _)| !headers::is_never_forwarded(name));
    let mut request = Request::new(line, all, upgrade, Some(body.len() as u64));
    request.body = Body::Read(Digest::of(body), Some(body.to_owned().into()));
    Some(request)
}

fn url_path(input: &[u8]) -> Option<()> {
    let [wide, narrow, path] = lines(input)?;
    let (wide, narrow) = (UrlPath::pattern(wide).ok()?, UrlPath::pattern(narrow).ok()?);
    assert_eq!(UrlPath::pattern(wide.as_str()).as_ref(), Ok(&wide));
    assert!(wide.covers(&wide));
    let path = UrlPath::literal(path).ok()?;
    assert_eq!(UrlPath::pattern(path.as_str()).as_ref(), Ok(&path));
    assert!(wide.covers(&path) || !(wide.covers(&narrow) && narrow.covers(&path)));
    let is_caught = wide.catches(&path);
    if wide.covers(&path) {
        assert!(is_caught && (wide.is_pattern() || wide.id() == path.id()));
        assert_eq!(wide.captures(&path).count(), wide.as_str().matches('*').count());
    }
    Some(())
}

fn scopes(input: &[u8]) -> Option<()> {
    let [wide, narrow, text] = lines(input)?;
    let request = request(text)?;
    let _ = (request.members(), request.query_members(), request.head_len());
    let exact = request.exact();
    assert_eq!((exact.is_exact(), exact.admits(&request)), (true, Fit::Yes));
    check::action(&Action::Http(exact.into()));

    let [wide, narrow] = [wide, narrow].map(|text| serde_json::from_str::<HttpScope>(text).ok());
    let (wide, narrow) = (wide?, narrow?);
    let is_caught = narrow.catches(&request) == Fit::Yes;
    (narrow.admits(&request) == Fit::Yes).then_some(())?;
    assert!(wide.admits(&request) == Fit::Yes || !wide.covers(&narrow), "covered, and wider");
    // A constraint may admit a request that lacks what it names.
    assert!(is_caught || narrow.constraints != Constraints::default(), "admitted, and not caught");
    Some(())
}
