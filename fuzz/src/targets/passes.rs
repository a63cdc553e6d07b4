//! Pass files and other signed statements.

use std::sync::LazyLock;

use pass_common::{
    action::Action,
    canonical::Json,
    pass::Pass,
    statement::{Credential, Statement},
    verifier::{Issuer, claimed_id},
};

use super::Target;
use crate::{
    check::{self, seeds},
    support::{Node, START, at, key, terms, trusting},
};

pub const PASS: Target = Target {
    name: "pass",
    share: 5,
    run: pass,
    seeds: || {
        let node = Node::new();
        let for_action = |text| {
            let action: Action = serde_json::from_str(text).unwrap();
            serde_json::to_string(&node.pass_on("p", &terms(action, None, Some(9)))).unwrap()
        };
        let file = GENUINE.sign(&key(1)).unwrap();
        let files = [file.as_str().into(), file.base64url()];
        seeds(super::actions::EXAMPLES.map(for_action).into_iter().chain(files))
    },
};

pub const STATEMENT: Target = Target {
    name: "statement",
    share: 1,
    run: statement,
    seeds: || seeds(serde_json::to_string(&Statement::sign(&credential(), &key(1)).unwrap())),
};

static GENUINE: LazyLock<Pass> = LazyLock::new(|| Node::new().pass("p"));
static KEY: LazyLock<ed25519_dalek::SigningKey> = LazyLock::new(|| key(1));
/// No seed is signed with it, so what it signs here cannot come back as an input.
static OTHER_KEY: LazyLock<ed25519_dalek::SigningKey> = LazyLock::new(|| key(2));

fn pass(input: &[u8]) -> Option<()> {
    if let Ok(verified) = trusting([Issuer::new(KEY.verifying_key())]).verify(input, START) {
        assert_eq!(*verified, *GENUINE, "a forgery");
    }
    let _ = claimed_id(input);

    // No mutation keeps a signature, so a bare pass is signed to reach what lies behind it.
    let mut pass: Pass = serde_json::from_slice(input).ok()?;
    let action = Json::parse(pass.action_binding.canonical_action.0.get()).ok()?.canonical();
    pass.action_binding.allowed_fingerprint = pass_common::canonical::Digest::of(action);
    let file = pass.sign(&OTHER_KEY).ok()?;
    let verifier = trusting([Issuer::new(OTHER_KEY.verifying_key())]);
    let verified = verifier.verify(file.as_str().as_bytes(), START).ok()?;
    assert_eq!(claimed_id(file.as_str().as_bytes()), Some(pass.pass_id));
    assert_eq!(*verifier.verify(verified.signed().as_str().as_bytes(), START).unwrap(), *verified);
    let action = verified.action().ok()?;
    let _ = action.lies_within(&verified.authority.granted);
    check::action(&action);
    Some(())
}

fn credential() -> Credential {
    let [id, subject, claim] = ["c", "fund", "KYC"].map(String::from);
    Credential { id, subject, claim, issued_at: START, expires_at: at(60) }
}

fn statement(input: &[u8]) -> Option<()> {
    let statement = Statement::parse(input).ok()?;
    assert_eq!(statement.open::<Credential>(&KEY.verifying_key()).ok()?, credential(), "a forgery");
    Some(())
}
