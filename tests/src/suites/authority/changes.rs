//! What a change of credentials, state or mandate does to live grants.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use pass_tests::{DENIED, Node, Probe, Server, Session, Test, guest, test};

use super::rig::{LOCAL, inside, key, node, review_of, rule, under};

pub fn tests() -> Vec<Test> {
    vec![
        test(revoking_a_credential_cuts_an_upload),
        test(expiry_of_a_credential_cuts_an_upload).on_any_kernel(),
        test(change_of_state_cuts_an_upload_and_goes_to_review),
        test(mandate_is_amended_suspended_resumed_and_withdrawn).on_any_kernel(),
    ]
}

/// Promise 3.
fn revoking_a_credential_cuts_an_upload() {
    let (node, server) = (node(), Server::tcp(LOCAL));
    let (session, credential) = with_credential(&node, &server, "1h");
    let mut probe = session.probe();
    assert_cuts(&mut probe, &server, || {
        node.cli(&format!("credential revoke {credential}")).ok();
    });
    inside(&session, &format!("ask --net {server}")).blocked("CREDENTIAL_REVOKED");
}

/// Promise 3.
fn expiry_of_a_credential_cuts_an_upload() {
    const TTL: Duration = Duration::from_secs(10);
    let (node, server) = (node(), Server::tcp(LOCAL));
    let (session, _) = with_credential(&node, &server, &format!("{}s", TTL.as_secs()));
    let expired = Instant::now() + TTL;
    assert_cuts(&mut session.probe(), &server, || {
        sleep(expired.saturating_duration_since(Instant::now()));
    });
    inside(&session, &format!("ask --net {server}")).blocked("CREDENTIAL_EXPIRED");
}

/// Promise 3.
fn change_of_state_cuts_an_upload_and_goes_to_review() {
    let (node, server) = (node(), Server::tcp(LOCAL));
    let session = under(&node, &format!("allow = {{ net = '{server}' }}"));
    let mut probe = session.probe();
    assert_cuts(&mut probe, &server, || {
        node.cli(&format!("session update {} --state-digest changed", session.name)).ok();
    });
    let item = review_of(&node, &session);
    assert_eq!(item["reason"], "STATE_DRIFT");
    rule(&node, "first", "approve", &item).ok();
    probe.tcp(server.address, "approved").unwrap();
    assert_eq!(server.arrivals(), 2);
}

/// Promise 3.
fn mandate_is_amended_suspended_resumed_and_withdrawn() {
    let (node, old, new) = (node(), Server::tcp(LOCAL), Server::tcp(LOCAL));
    let file = guest::file(format!("allow = {{ net = '{old}' }}"));
    let session = node.session(&format!("--mandate {file}"));
    let mandate = |verb| node.cli(&format!("mandate {verb} {file}"));
    let ask = || inside(&session, &format!("ask --net {new}"));
    let mut probe = session.probe();
    assert_eq!(probe.tcp(new.address, "too early"), DENIED);

    fs::write(&file, format!("allow = {{ net = '{new}' }}")).unwrap();
    assert_cuts(&mut probe, &old, || drop(mandate("amend").ok()));
    probe.tcp(new.address, "amended").unwrap();

    mandate("suspend").ok();
    ask().blocked("MANDATE_SUSPENDED");
    assert_eq!(probe.tcp(new.address, "suspended"), DENIED);
    mandate("resume").ok();
    probe.tcp(new.address, "resumed").unwrap();

    mandate("withdraw").ok();
    mandate("resume").fails();
    ask().blocked("ACTOR_NOT_AUTHORIZED");
    assert_eq!(probe.tcp(new.address, "withdrawn"), DENIED);
    new.assert_received(&["amended", "resumed"]);
}

/// A session whose grant rests on a new credential, and the id of that.
fn with_credential(node: &Node, server: &Server, ttl: &str) -> (Session, String) {
    let (subject, key) = (guest::unique("subject"), key(node, "broker"));
    let issue =
        format!("credential issue --subject {subject} --claim ELIGIBLE --ttl {ttl} --key {key}");
    let file = guest::file(node.cli(&issue).ok().stdout);
    let id = node.json(&format!("credential add {file}"))["id"].as_str().unwrap().into();
    let mandate = format!(
        "subject = '{subject}'\nrequiredCredentials = 'ELIGIBLE'\nallow = {{ net = '{server}' }}"
    );
    (under(node, &mandate), id)
}

/// Asserts that no byte of a running upload arrives once `change` has returned.
#[track_caller]
fn assert_cuts(probe: &mut Probe, server: &Server, change: impl FnOnce()) {
    probe.start_upload(server.address);
    server.wait_for_bytes(5_000);
    change();
    let at_return = server.bytes();
    probe.finish().unwrap_err();
    assert_eq!(probe.connect(server.address), DENIED);
    assert_eq!((server.arrivals(), server.bytes()), (1, at_return));
}
