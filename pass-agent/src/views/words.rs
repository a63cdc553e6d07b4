//! Receipts and reasons in words, the same in every view.

use std::borrow::Cow;

use pass_common::{
    action::Action,
    reason::Reason,
    record::{Receipt, Workload},
    spelling::text_of,
};
use serde_json::Value;

use crate::log::ShownLane;

pub const NOT_ENFORCING: &str = "observing, not enforcing";

/// One line. It holds text that the agent chose, as it is.
pub fn receipt(time: &str, session: Option<&str>, receipt: &Receipt) -> String {
    let Receipt { reason, count, .. } = receipt;
    let (session, lane) = (session.unwrap_or("-"), ShownLane::of(receipt).word());
    let mut line = format!("{time}  {session}  {lane}  {reason}  {}", deed(receipt));
    line.extend((*count > 1).then(|| format!(" ({count} times)")));
    line.extend(process(receipt).map(|process| format!("  by {process}")));
    line.extend(receipt.workload.as_deref().map(|Workload { namespace, pod, container }| {
        format!("  in {namespace}/{pod}/{container}")
    }));
    line.extend(receipt.pass_id.as_ref().map(|id| format!("  {id}")));
    line.extend(receipt.review_id.as_ref().map(|id| format!("  {id}")));
    line.extend(receipt.detail.as_ref().map(|detail| format!("  {detail}")));
    line.extend(receipt.observed.then(|| format!("  ({NOT_ENFORCING})")));
    line
}

/// What was done or tried, such as `connect api.example.com:443`.
pub fn deed(receipt: &Receipt) -> String {
    [&receipt.operation, " ", &receipt.target].concat()
}

pub fn process(receipt: &Receipt) -> Option<String> {
    Some(format!("{}[{}]", receipt.process.as_ref()?, receipt.pid?))
}

/// The tool and the venue of a call that an adapter derived. The log has no more of it than that.
pub fn call(receipt: &Receipt) -> Option<(&str, &str)> {
    receipt.derived_hash.and(receipt.target.rsplit_once(" at "))
}

/// An action for a narrow column. A tool's is its name and its other members' values.
pub fn brief(action: &Action) -> String {
    let Action::Tool(tool) = action else { return action.to_string() };
    let (name, mut values) = (tool.name(), Vec::new());
    collect_values(&tool.value(), &mut values);
    values.retain(|value| *value != name);
    values.insert(0, name);
    values.join(" ")
}

fn collect_values(value: &Value, values: &mut Vec<String>) {
    match value {
        Value::Object(members) => members.values().for_each(|value| collect_values(value, values)),
        _ => values.push(text_of(value)),
    }
}

/// At most `width` characters. The middle goes, since a target's two ends say the most.
pub fn clip(text: &str, width: usize) -> Cow<'_, str> {
    let len = if text.len() <= width { 0 } else { text.chars().count() };
    if len <= width {
        return text.into();
    }
    let (head, tail) = (width / 2, width.saturating_sub(1) - width / 2);
    let mark = (width > 0).then_some('…');
    text.chars().take(head).chain(mark).chain(text.chars().skip(len - tail)).collect()
}

/// `3 uses`, or `1 use`.
pub fn counted(count: u64, thing: &str) -> String {
    let ending = match thing.chars().last() {
        _ if count == 1 => "",
        Some('s') => "es",
        _ => "s",
    };
    format!("{} {thing}{ending}", indicatif::HumanCount(count))
}

/// What a reason code means to someone who has not read the manual.
pub fn meaning(reason: Reason) -> &'static str {
    use Reason::*;
    match reason {
        MalformedPass => "The pass is not well-formed.",
        UntrustedIssuer => "This node does not trust the key that signed the pass.",
        BadSignature => "The pass was changed after it was signed.",
        InvalidExecutionContext => "The action cannot be enforced as it is written.",
        ActorNotAuthorized => "The pass or the mandate is not for this agent or session.",
        MandateExpired => "The mandate has expired.",
        MandateSuspended => "The mandate is suspended.",
        MissingCredential => "The mandate requires a credential that its subject lacks.",
        CredentialExpired => "A credential that the mandate requires has expired.",
        CredentialRevoked => "A credential that the mandate requires was revoked.",
        NoPass => "The session held no live pass for this.",
        PassRevoked => "The pass was revoked.",
        PassNotYetValid => "The pass is not valid yet.",
        PassExpired => "The pass has expired.",
        NonceReplayed => "The pass was spent before.",
        ActionMismatch => "The pass is for another action.",
        ActionNotAllowed => "The mandate prohibits this action, or does not name it.",
        AssetNotAllowed => "The mandate does not allow this path or asset.",
        AdapterNotAllowed => "The mandate does not allow this host or venue.",
        TxLimitExceeded => "The value is above the limit for one action.",
        DailyLimitExceeded => "The day's total would be above its limit.",
        BudgetExhausted => "The uses, bytes or time for this are spent.",
        PolicyDrift => "The mandate changed after the pass was issued.",
        StateDrift => "The session's state changed after the pass was issued.",
        PredicateDrift => "A condition that the pass rests on has changed.",
        EpochDrift => "The epoch was raised after the pass was issued.",
        ToolSchemaDrift => "The tool's schema changed after the pass was issued.",
        EvidenceMissing => "The action lacks a parameter or a price that the mandate needs.",
        PrivacyExposed => "A parameter that must be hashed is in the clear.",
        VerifierRequired => "An outside verifier must decide.",
        ResourceConflict => "Another action on the same resource has no outcome yet.",
        ReviewRequired => "A person must approve this.",
        CapacityExceeded => "A limit of the node is reached.",
        ReceiptUnavailable => "There was no room for the receipt, so nothing was done.",
        Authorized => "A pass allowed this.",
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::log::sample::seeded(200))]

        #[test]
        fn clipped_text_fits_and_short_text_stays(text in "[aé語]{0,12}", width in 0..10_usize) {
            let clipped = clip(&text, width);
            prop_assert_eq!(clipped.chars().count(), text.chars().count().min(width));
            prop_assert_eq!(clipped == text, text.chars().count() <= width);
        }
    }
}
