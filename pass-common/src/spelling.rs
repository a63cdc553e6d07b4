//! Durations, sizes, times and amounts as people type them, in flags and in files.

use std::{fmt, time::Duration};

use icu_normalizer::{ComposingNormalizerBorrowed, DecomposingNormalizerBorrowed};
use jiff::{Span, SpanRelativeTo, Timestamp};
use rust_decimal::Decimal;
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{
        self, Error as _, IntoDeserializer as _,
        value::{MapAccessDeserializer, SeqAccessDeserializer},
    },
};
use serde_json::Value;

use crate::canonical::MAX_INTEGER;

/// Reads `30s`, `5 min`, `1h30m`, `2 days` and ISO 8601's `PT30S`, to the millisecond.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let span = text.trim().to_lowercase().parse::<Span>().ok();
    let duration = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    (duration.and_then(|duration| Duration::try_from(duration).ok()))
        .map(|duration| Duration::new(duration.as_secs(), duration.subsec_millis() * 1_000_000))
        .filter(|duration| {
            (Duration::from_millis(1)..=Duration::from_hours(24 * 3650)).contains(duration)
        })
        .ok_or_else(|| {
            format!("{text:?} is not a duration; write one with its unit, such as 30s, 5m or 2h")
        })
}

/// Reads `1500`, `10MB` (10^6 bytes each) and `1.5 GiB`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<bytesize::ByteSize>().map(|size| size.as_u64());
    (size.ok().filter(|size| (1..=MAX_INTEGER).contains(size)))
        .ok_or_else(|| format!("{text:?} is not a size; write one such as 1500, 10MB or 1GiB"))
}

/// Reads RFC 3339, with a `T` or a space.
pub fn parse_time(text: &str) -> Result<Timestamp, String> {
    let advice = "write one with its zone, such as 2027-01-31T12:00:00Z";
    text.trim().parse().map_err(|_| format!("{text:?} is not a time; {advice}"))
}

/// Reads an exact decimal that is not negative. A comma could mean two things, so it is refused.
pub fn parse_amount(text: &str) -> Result<Decimal, String> {
    let digits = text.trim();
    let amount = match digits.split_once(['e', 'E']) {
        None => Decimal::from_str_exact(digits).ok(),
        // The scientific reader would round a long base, and take two signs in an exponent.
        Some((base, exponent)) => Decimal::from_scientific(digits)
            .ok()
            .filter(|_| Decimal::from_str_exact(base).is_ok() && exponent.parse::<i8>().is_ok()),
    };
    (amount.filter(|amount| amount.is_sign_positive()).map(|amount| amount.normalize()))
        .ok_or_else(|| format!("{text:?} is not an amount; write one such as 2500 or 19.99, with no sign, comma or unit"))
}

/// A name without what a service might ignore in it: letter case, space around it, invisible
/// characters and the forms that Unicode counts as compatible.
pub fn fold(name: &str) -> String {
    if name.bytes().all(|byte| byte.is_ascii_graphic()) {
        return name.to_ascii_lowercase();
    }
    let step = |name: &str| {
        let visible = name.replace(is_hidden, "");
        let plain = ComposingNormalizerBorrowed::new_nfkc().normalize(&visible);
        // By way of upper case, so that the dotless i and the long s meet their plain letters.
        plain.trim().to_uppercase().to_lowercase()
    };
    // A change of case can leave more to fold: ẞ gives ß, which gives ss.
    let once = step(name);
    if once.is_ascii() { once } else { step(&once) }
}

/// [`fold`] for comparing starts: no letter merges with what follows it, or changes at a word's end.
pub fn fold_apart(name: &str) -> String {
    match fold(name) {
        folded if folded.is_ascii() => folded,
        folded => DecomposingNormalizerBorrowed::new_nfd().normalize(&folded).replace('ς', "σ"),
    }
}

/// Whether a terminal would act on the character or hide it: controls, line breaks, overrides.
pub fn is_hidden(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{ad}' | '\u{34f}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}' | '\u{feff}' | '\u{e0000}'..='\u{e01ef}')
}

/// The text of a value, quoted or not.
pub fn text_of(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

/// The same for the operator's files alone. What an agent sends must never be unwrapped so.
fn text_in_file(value: &Value) -> String {
    match value {
        // This is how TOML hands over a date.
        Value::Object(wrapper) if wrapper.len() == 1 => {
            wrapper.values().filter_map(Value::as_str).collect()
        }
        other => text_of(other),
    }
}

macro_rules! spelled {
    ($($(#[$doc:meta])* $name:ident($inner:ty), $parse:ident, $write:expr;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $name(pub $inner);

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
                $parse(&text_in_file(&Value::deserialize(reader)?)).map(Self).map_err(D::Error::custom)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                let write: fn($inner) -> String = $write;
                out.serialize_str(&write(self.0))
            }
        }
    )*};
}

spelled! {
    Period(Duration), parse_duration, |duration| format!("{}ms", duration.as_millis());
    Size(u64), parse_size, |size| size.to_string();
    Time(Timestamp), parse_time, |time| time.to_string();
    /// A quantity of money or of anything else.
    Amount(Decimal), parse_amount, |amount| amount.normalize().to_string();
}

impl Default for Amount {
    fn default() -> Self {
        Self(Decimal::ZERO)
    }
}

/// A list that may be written as its one item.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> std::ops::Deref for List<T> {
    type Target = Vec<T>;

    fn deref(&self) -> &Vec<T> {
        &self.0
    }
}

impl<T> List<T> {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// Reads straight from the file's parser, so that an error keeps its line.
impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        struct Items<T>(std::marker::PhantomData<T>);

        impl<'de, T: Deserialize<'de>> de::Visitor<'de> for Items<T> {
            type Value = Vec<T>;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("one value or a list")
            }

            fn visit_str<E: de::Error>(self, text: &str) -> Result<Vec<T>, E> {
                T::deserialize(text.into_deserializer()).map(|item| vec![item])
            }

            fn visit_i64<E: de::Error>(self, number: i64) -> Result<Vec<T>, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_u64<E: de::Error>(self, number: u64) -> Result<Vec<T>, E> {
                self.visit_str(&number.to_string())
            }

            fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Vec<T>, A::Error> {
                T::deserialize(MapAccessDeserializer::new(table)).map(|item| vec![item])
            }

            fn visit_seq<A: de::SeqAccess<'de>>(self, items: A) -> Result<Vec<T>, A::Error> {
                Vec::deserialize(SeqAccessDeserializer::new(items))
            }
        }

        reader.deserialize_any(Items(std::marker::PhantomData)).map(Self)
    }
}

pub(crate) fn climbs(name: &str) -> bool {
    name.split(['/', '\\']).any(|part| part == "..")
}

/// As much of an agent's text as a receipt or a review item holds.
pub fn clip(text: &str) -> String {
    text.chars().take(500).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_and_durations_take_the_usual_spellings() {
        assert_eq!(
            ["1MB", "1 mb", "1000kB", "1000000"].map(parse_size),
            [const { Ok(1_000_000) }; 4]
        );
        assert_eq!(
            ["90s", "1m30s", "1.5 min", "PT90S"].map(parse_duration),
            [const { Ok(Duration::from_secs(90)) }; 4]
        );
        assert!(["0s", "-1s", "soon"].into_iter().all(|text| parse_duration(text).is_err()));
    }

    #[test]
    fn an_amount_is_exact_or_refused() {
        assert_eq!(
            ["0.30", " 3e-1"].map(parse_amount),
            [const { Ok(Decimal::from_parts(3, 0, 0, false, 1)) }; 2]
        );
        assert!(
            ["-1", "1,000", "$5", "0.00000000000000000000000000001"]
                .into_iter()
                .all(|text| parse_amount(text).is_err())
        );
    }
}
