//! Ways to cut an input up, and the properties that several targets share.

use std::{
    fmt::{Debug, Display},
    str::FromStr,
};

use pass_common::{action::Action, canonical::Json};
use serde::{Serialize, de::DeserializeOwned};

/// The first lines of a text, and then all the rest.
pub fn lines<const N: usize>(input: &[u8]) -> Option<[&str; N]> {
    str::from_utf8(input).ok()?.splitn(N, '\n').collect::<Vec<_>>().try_into().ok()
}

pub fn seeds(texts: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<Vec<u8>> {
    texts.into_iter().map(|text| text.as_ref().into()).collect()
}

/// Parses, and checks that what is displayed parses to the same.
#[track_caller]
pub fn spelled<T: FromStr + Display + PartialEq + Debug>(text: &str) -> Option<T> {
    let value: T = text.parse().ok()?;
    assert_eq!(value.to_string().parse().ok().as_ref(), Some(&value));
    Some(value)
}

/// What the log holds of a value is read back as the same.
#[track_caller]
pub fn survives_the_log<T: Serialize + DeserializeOwned + PartialEq + Debug>(value: &T) {
    let json = serde_json::to_string(value).unwrap();
    assert_eq!(&serde_json::from_str::<T>(&json).unwrap(), value);
}

/// Whatever was accepted as an action can be shown, judged, logged and put into a pass.
pub fn action(action: &Action) {
    let _ = (action.to_string(), action.inspected(), action.is_scope());
    if let Ok(Some(facts)) = action.facts() {
        let _ = (facts.counted(), facts.arguments());
    }
    assert!(action.covers(action), "{action:?}");
    survives_the_log(action);
    let canonical = Json::parse(&action.canonical().to_string()).unwrap().canonical();
    assert_eq!(action.fingerprint(), pass_common::canonical::Digest::of(&canonical));
    // A tool's action may be spelled as one of the kernel's, and is then taken for that.
    if !matches!(action, Action::Tool(_)) {
        assert_eq!(Action::decode(str::from_utf8(&canonical).unwrap()).as_ref(), Ok(action));
    }
}
