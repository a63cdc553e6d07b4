//! The log's lines, proof bundles, and the text in them that agents chose.

use std::{collections::BTreeMap, sync::LazyLock};

use ed25519_dalek::VerifyingKey;
use pass_common::{
    chain::{Audit, Header, Tip},
    proof::{Check, Lines},
    reason::Reason,
    record::{Record, Revoked},
    review::Decision,
    spelling::is_hidden,
    statement::Statement,
};
use serde_json::json;

use super::Target;
use crate::{
    agent::{terms, text},
    check::{lines, seeds},
    support::{Node, START, key},
};

pub const CHAIN: Target = Target {
    name: "chain",
    share: 2,
    run: chain,
    seeds: || {
        let state = json!({"state": Node::new().state});
        let snapshot = |seq| {
            let (mut tip, mut line) = (Tip { seq, ..Tip::default() }, Vec::new());
            tip.append(&mut line, START, "snapshot", &state);
            tip.append(&mut line, START, "gap", &json!({"lost": 1}));
            line
        };
        vec![GENUINE.log.clone().into(), snapshot(0), snapshot(u64::MAX - 2)]
    },
};

pub const PROOF: Target = Target {
    name: "proof",
    share: 3,
    run: proof,
    seeds: || {
        // Mutation seldom swaps a whole number for the largest, and records are read unsigned.
        let bundle = &GENUINE.bundle;
        let numbers = bundle.split([',', '{', '}']).filter_map(|member| {
            let (key, value) = member.split_once(':')?;
            value.parse::<u64>().ok().map(|_| (key, member))
        });
        let largest = BTreeMap::from_iter(numbers)
            .into_iter()
            .map(|(key, member)| bundle.replace(member, &format!("{key}:{}", u64::MAX)));
        seeds(largest.chain([bundle.clone()]))
    },
};

pub const TEXT: Target = Target {
    name: "text",
    share: 1,
    run: shown,
    seeds: || seeds(["example.com\napi.example.com:443", "é\n'a b' \\xff\x1b[2J\u{202e}é"]),
};

struct Genuine {
    key: VerifyingKey,
    log: String,
    bundle: String,
}

/// A session with most kinds of record.
static GENUINE: LazyLock<Genuine> = LazyLock::new(|| {
    let limits = json!({"daily": 99.5, "reviewAbove": 10, "unit": "USD"});
    let mut node = Node::under(
        &json!({"subject": "fund", "actions": "buy", "assets": "AAPL", "limits": limits}),
    );
    node.credential("fund", "KYC", 900);
    node.price("AAPL", "USD", "10.1");
    let buy = json!({"action": "buy", "asset": "AAPL", "quantity": 2.5});
    node.open_review("r", &buy, Reason::ReviewRequired);
    node.rule("r", 3, Decision::Once, false);
    assert_eq!(node.act_citing("r", &buy), Reason::Authorized);
    node.outcome();
    (0..2).for_each(|_| node.deny("other.test:443"));
    node.revoke(Revoked::Pass("p".into()));
    node.close_session();

    let (mut tip, mut log, mut counted) = (Tip::default(), Vec::new(), Lines::default());
    for (_, kind, line) in &node.log {
        tip.append(&mut log, START, kind, &Record::parse(kind, line).unwrap().unwrap());
    }
    let records = String::from_utf8(log.clone()).unwrap();
    records.lines().for_each(|line| counted.add(line));
    let manifest = Statement::sign(&counted.manifest(node.session.clone(), tip), &key(1)).unwrap();
    tip.append_checkpoint(&mut log, START, &key(1), true);
    Genuine {
        key: key(1).verifying_key(),
        log: String::from_utf8(log).unwrap(),
        bundle: records + &serde_json::to_string(&manifest).unwrap(),
    }
});

fn chain(input: &[u8]) -> Option<()> {
    let log = str::from_utf8(input).ok()?;
    let (mut audit, mut names) = (Audit::new(GENUINE.key, &[]).unwrap(), terms::Names::default());
    for line in log.lines() {
        let header = Header::parse(line)?;
        let Header { seq, prev, time, kind } = header;
        let written =
            format!(r#"{{"v":1,"seq":{seq},"prev":"{prev}","time":"{time}","kind":"{kind}""#);
        assert!(line.starts_with(&written), "a header has a second spelling");
        let _ = (names.note(kind, line), header.before());
        audit.line(line).ok()?;
    }
    let records = audit.finish().ok()?.records as usize;
    // The last line is the checkpoint, which signs those before it.
    assert!(log.lines().take(records - 1).eq(GENUINE.log.lines().take(records - 1)), "a forgery");
    Some(())
}

fn proof(input: &[u8]) -> Option<()> {
    let bundle = str::from_utf8(input).ok()?;
    let mut check = Check::new(GENUINE.key);
    bundle.lines().try_for_each(|line| check.line(line)).ok()?;
    check.finish().ok()?;
    assert!(bundle.lines().eq(GENUINE.bundle.lines()), "a forgery");
    Some(())
}

fn shown(input: &[u8]) -> Option<()> {
    assert_eq!(unescape(&text::from_bytes(input)), input);
    let [wanted, target] = lines(input)?;
    assert!(!text::for_terminal(target).contains(is_hidden));
    if let Some(word) = text::for_shell(target) {
        assert_eq!(shlex::split(&word), Some(vec![target.into()]));
    }
    // A search skips each segment whose index lacks one of these.
    let indexed: Vec<_> = terms::word_runs(target).collect();
    let is_indexed = terms::word_runs(wanted).all(|run| indexed.contains(&run));
    assert!(is_indexed || !terms::has_words(target, wanted));
    Some(())
}

fn unescape(mut text: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    while let Some((plain, rest)) = text.split_once('\\') {
        bytes.extend(plain.bytes());
        let (byte, len) = match rest.strip_prefix('x') {
            Some(hex) => (u8::from_str_radix(&hex[..2], 16).unwrap(), 3),
            None => (rest.as_bytes()[0], 1),
        };
        bytes.push(byte);
        text = &rest[len..];
    }
    [&bytes, text.as_bytes()].concat()
}
