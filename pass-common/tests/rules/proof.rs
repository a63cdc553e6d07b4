//! A session with every kind of record: its snapshots, its replay and its proof.

use pass_common::{
    chain::Tip,
    proof::{Check, Lines, ProofError, Report},
    reason::Reason::*,
    record::{Record, Revoked},
    review::Decision,
    state::State,
    statement::Statement,
};
use serde_json::json;

use crate::support::*;

fn busy_node() -> Node {
    let mut node = Node::under(&json!({
        "subject": "fund", "requiredCredentials": "KYC", "expires": at(900), "timezone": "Asia/Tokyo",
        "allow": [{"action": "buy", "uses": 5}, {"net": "api.example.com:443", "bytes": "1MB", "ttl": "1h"}],
        "assets": ["AAPL", "order/*"], "approvals": 2, "record": "quantity", "hold": "1m",
        "limits": {"daily": 99.5, "reviewAbove": 10, "unit": "USD", "aggregateKey": "team"},
    }));
    node.credential("fund", "KYC", 900);
    node.price("AAPL", "USD", "10.1");
    let buy = json!({"action": "buy", "asset": "AAPL", "resource": "order/1", "quantity": 2.5});
    node.open_review("r", &buy, ReviewRequired);
    [3, 4].into_iter().for_each(|seed| node.rule("r", seed, Decision::Once, false));
    assert_eq!(node.act_citing("r", &buy), Authorized);
    node.outcome();
    assert_eq!(
        node.act(&json!({"action": "buy", "resource": "order/2", "value": 0.1})),
        Authorized
    );
    node.present(&node.pass("kernel")).unwrap();
    node.deny("other.test:443");
    node.revoke(Revoked::Pass("kernel".into()));
    node.close_session();
    node
}

fn records(node: &Node) -> Vec<Record> {
    node.log.iter().map(|(_, kind, line)| Record::parse(kind, line).unwrap().unwrap()).collect()
}

fn bundle(node: &Node, records: &[Record]) -> Vec<String> {
    let (mut tip, mut bytes, mut counted) = (Tip::default(), Vec::new(), Lines::default());
    records.iter().for_each(|record| tip.append(&mut bytes, START, record.kind(), record));
    let mut lines: Vec<_> = str::from_utf8(&bytes).unwrap().lines().map(String::from).collect();
    lines.iter().for_each(|line| counted.add(line));
    let manifest = Statement::sign(&counted.manifest(node.session.clone(), tip), &key(1)).unwrap();
    lines.push(serde_json::to_string(&manifest).unwrap());
    lines
}

fn check(lines: &[String], seed: u8) -> Result<Report, ProofError> {
    let mut check = Check::new(key(seed).verifying_key());
    lines.iter().try_for_each(|line| check.line(line))?;
    check.finish()
}

#[test]
fn a_snapshot_after_each_record_loses_nothing() {
    let (node, mut state) = (busy_node(), State::default());
    for record in records(&node) {
        state.apply(START, &record);
        let read: State = serde_json::from_str(&serde_json::to_string(&state).unwrap()).unwrap();
        assert_eq!(read, state, "after a {}", record.kind());
        state = read;
    }
    assert_eq!(state, node.state);
}

#[test]
fn a_bundle_says_who_approved_what() {
    let node = busy_node();
    let lines = bundle(&node, &records(&node));
    let report = check(&lines, 1).unwrap();
    assert_eq!((report.passes, report.commits, report.denials, report.outcomes), (3, 2, 1, 1));
    let approvers: Vec<_> = report.approvals.iter().map(|approval| &approval.approver).collect();
    assert_eq!(approvers, ["approver-3", "approver-4"]);
    assert!(report.closed && check(&lines, 2).is_err());
}

#[test]
fn any_single_edit_removal_or_move_is_found() {
    let node = busy_node();
    let lines = bundle(&node, &records(&node));
    let fails = |change: &dyn Fn(&mut Vec<String>)| {
        let mut lines = lines.clone();
        change(&mut lines);
        check(&lines, 1).is_err()
    };
    for (index, line) in lines.iter().enumerate() {
        assert!(fails(&|lines| drop(lines.remove(index))), "without {index}");
        assert!(fails(&|lines| lines.insert(index, line.clone())), "{index} twice");
        assert!((0..index).all(|other| fails(&|lines| lines.swap(index, other))), "{index} moved");
        // One hash covers the records, so a sample of their bytes will do.
        for offset in (0..line.len()).step_by(if index + 1 == lines.len() { 1 } else { 61 }) {
            let other = if line.as_bytes()[offset] == b'1' { "2" } else { "1" };
            assert!(
                fails(&|lines| lines[index].replace_range(offset..=offset, other)),
                "{index}:{offset}"
            );
        }
    }
}

#[test]
fn the_node_cannot_sign_away_what_a_commit_rests_on() {
    let node = busy_node();
    for kind in ["review", "approval", "pass", "receipt"] {
        let mut records = records(&node);
        records.remove(records.iter().position(|record| record.kind() == kind).unwrap());
        assert!(check(&bundle(&node, &records), 1).is_err(), "without a {kind}");
    }
}

#[test]
fn no_commit_verifies_after_any_revocation_of_what_it_rests_on() {
    let (mut node, pay) = (
        Node::under(
            &json!({"name": "m", "subject": "fund", "requiredCredentials": "KYC", "actions": "pay"}),
        ),
        json!({"action": "pay"}),
    );
    node.credential("fund", "KYC", 900);
    assert_eq!(node.act(&pay), Authorized);
    check(&bundle(&node, &records(&node)), 1).unwrap();
    for revoked in [
        Revoked::Fingerprint(crate::node::tool(&pay).fingerprint()),
        Revoked::Identity("agent".into()),
        Revoked::Credential("KYC".into()),
        Revoked::Suspension("m".into()),
        Revoked::Withdrawal("m".into()),
    ] {
        let mut records = records(&node);
        let revocation = pass_common::record::Revocation { revoked: revoked.clone() };
        records.insert(records.len() - 1, Record::Revocation(revocation));
        assert!(check(&bundle(&node, &records), 1).is_err(), "{revoked:?}");
    }
}
