//! One agent hands a task to another in an A2A message, with a pass in the message's metadata.
//! The receiver acts only if its gate commits.
//!
//! ```sh
//! cargo run -p pass-common --example a2a_handoff
//! ```

use std::error::Error;

use ed25519_dalek::{SigningKey, VerifyingKey};
use jiff::{SignedDuration, Timestamp};
use pass_common::{
    action::Action,
    gate::Gate,
    pass::{Binding, Holder, Pass, Terms, Validity},
    reason::{Reason, Refusal},
    tool::ToolAction,
    verifier::{DEFAULT_MAX_LIFETIME, Issuer, Verifier},
};
use serde_json::{Value, json};

type Fallible<T> = Result<T, Box<dyn Error>>;

/// Both agents must agree on this key of the metadata.
const PASS_KEY: &str = "https://example.com/a2a/action-pass";

/// Who may present a pass: that agent, in that conversation.
fn binding(agent: &str, context: &str) -> Binding {
    let (agent_id, runtime_session_id) = (Some(agent.into()), Some(context.into()));
    let holder = Holder { agent_id, runtime_session_id, ..Holder::default() };
    Binding { holder, ..Binding::default() }
}

/// The sender's side: a message that lets `agent` do this one action, once, within a minute.
fn delegate(key: &SigningKey, agent: &str, context: &str, action: &Value) -> Fallible<Value> {
    let now = Timestamp::now();
    let id = format!("{context}-{}", now.as_nanosecond());
    let grant = Action::Tool(ToolAction::parse(&action.to_string())?);
    let terms = Terms { grant, uses: Some(1), bytes: None, aggregate_key: None };
    let expires_at = now + SignedDuration::from_mins(1);
    let validity = Validity { issued_at: now, not_before: now, expires_at };
    let pass =
        Pass::new(id.clone(), &key.verifying_key(), binding(agent, context), &terms, validity);
    Ok(json!({
        "kind": "message",
        "role": "user",
        "messageId": id,
        "contextId": context,
        "parts": [{"kind": "data", "data": action}],
        "metadata": {PASS_KEY: pass.sign(key)?.base64url()},
    }))
}

/// The receiver's side. It forgets spent passes when it exits; `receiving_service` stores them.
struct Receiver {
    gate: Gate,
    done: Vec<Value>,
}

impl Receiver {
    fn new(sender: VerifyingKey, agent: &str, context: &str) -> Self {
        let verifier =
            Verifier { issuers: vec![Issuer::new(sender)], max_lifetime: DEFAULT_MAX_LIFETIME };
        let gate = Gate::new(verifier, binding(agent, context), None, Timestamp::now());
        Self { gate, done: Vec::new() }
    }

    fn receive(&mut self, message: &Value) -> Result<(), Refusal> {
        let pass = message["metadata"][PASS_KEY].as_str();
        let pass = pass.ok_or_else(|| Reason::NoPass.because("the message carries no pass"))?;
        // The gate judges what is about to be done, and not what the pass says of it.
        let action = ToolAction::parse(&message["parts"][0]["data"].to_string())
            .map_err(|why| Reason::InvalidExecutionContext.because(why))?;
        self.gate.commit(pass.as_bytes(), &action, Timestamp::now())?;
        self.done.push(action.value());
        Ok(())
    }
}

fn main() -> Fallible<()> {
    // A real sender reads a key that `pass-agent keygen` made.
    let key = SigningKey::from_bytes(&[1; 32]);
    let mut billing = Receiver::new(key.verifying_key(), "billing", "case-1");
    let message = delegate(&key, "billing", "case-1", &json!({"action": "refund", "value": 20}))?;
    billing.receive(&message)?;
    println!("done: {}", billing.done[0]);
    if let Err(refusal) = billing.receive(&message) {
        println!("the same message again: {refusal}");
    }
    Ok(())
}

#[test]
fn the_receiver_does_only_what_was_handed_to_it_and_only_once() -> Fallible<()> {
    let [key, stranger] = [1, 2].map(|seed| SigningKey::from_bytes(&[seed; 32]));
    let mut billing = Receiver::new(key.verifying_key(), "billing", "case-1");
    let refund = json!({"action": "refund", "value": 20});
    let message = delegate(&key, "billing", "case-1", &refund)?;
    let (mut raised, mut bare) = (message.clone(), message.clone());
    raised["parts"][0]["data"]["value"] = 2000.into();
    bare["metadata"] = json!({});
    for (message, expected) in [
        (&bare, Err(Reason::NoPass)),
        (&raised, Err(Reason::ActionMismatch)),
        (&delegate(&stranger, "billing", "case-1", &refund)?, Err(Reason::BadSignature)),
        (&delegate(&key, "shipping", "case-1", &refund)?, Err(Reason::ActorNotAuthorized)),
        (&message, Ok(())),
        (&message, Err(Reason::NonceReplayed)),
    ] {
        assert_eq!(billing.receive(message).map_err(|refusal| refusal.reason), expected);
    }
    assert_eq!(billing.done, [refund]);
    Ok(())
}
