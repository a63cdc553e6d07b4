//! The path of a URL, or a pattern of them. Paths are compared by their decoded segments.

use std::borrow::Cow;

use percent_encoding::percent_decode;

use crate::{canonical::Digest, spelling::fold_apart};

/// As it was spelled. A final `*` is the whole rest, and any other is part of one segment.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UrlPath(String);

impl UrlPath {
    pub fn pattern(text: &str) -> Result<Self, String> {
        let text = text.replace("**", "*");
        if text.split('/').any(|segment| segment.matches('*').count() > 1) {
            return Err("a segment of the path may hold one * at most".into());
        }
        Self::checked(text)
    }

    /// The path of a request, in which `*` is just a character.
    pub fn literal(text: &str) -> Result<Self, String> {
        Self::checked(text.replace('*', "%2A"))
    }

    /// Refuses what servers could take for another path.
    fn checked(text: String) -> Result<Self, String> {
        let is_escape =
            |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
        if !text.starts_with('/') || !text.split('%').skip(1).all(is_escape) {
            return Err("the path must start with /, and each % must have two hex digits".into());
        }
        if text.bytes().any(|byte| !byte.is_ascii_graphic() || b"\\#".contains(&byte)) {
            return Err("the path holds a character that must be written as a % escape".into());
        }
        let plain = unescape_fully(&text);
        if plain.contains(|c: char| c.is_control())
            || loose_segments(&plain).any(|part| part == "." || part == "..")
        {
            return Err("the path holds a . or .. segment or a control character, which servers read in different ways".into());
        }
        Ok(Self(text))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_pattern(&self) -> bool {
        self.0.contains('*')
    }

    /// The same for each spelling of one path, and 0 for a pattern.
    pub fn id(&self) -> u64 {
        if self.is_pattern() { 0 } else { Digest::of(decode(&self.0)).short() | 1 }
    }

    /// Whether every path that `other` stands for is one of these.
    pub fn covers(&self, other: &Self) -> bool {
        let (mut wide, mut narrow) = (self.0.split('/').peekable(), other.0.split('/'));
        while let Some(pattern) = wide.next() {
            let Some(segment) = narrow.next() else { return false };
            let takes_rest = wide.peek().is_none() && pattern.ends_with('*');
            let (start, end) = segment.split_once('*').unwrap_or((segment, segment));
            let fits = match pattern.split_once('*') {
                None => !segment.contains('*') && decode(pattern) == decode(segment),
                Some((first, last)) => {
                    let [first, last, start, end] = [first, last, start, end].map(decode);
                    let has_room = segment.contains('*') || start.len() >= first.len() + last.len();
                    start.starts_with(&first) && end.ends_with(&last) && has_room
                }
            };
            if !fits || takes_rest {
                return fits;
            }
        }
        narrow.next().is_none() && !other.0.ends_with('*')
    }

    /// For rules that narrow: whether a lenient server could take `path` for one of these. It may
    /// ignore case, empty segments, `;parameters` and a `.suffix`, and decode more than once.
    pub fn catches(&self, path: &Self) -> bool {
        let loosen = |path: &str| {
            let parts = loose_segments(path).filter(|part| !part.is_empty());
            parts
                .map(|part| format!("/{}", fold_apart(part).replace('%', "%25")))
                .collect::<String>()
        };
        let pattern = Self(loosen(&unescape_fully(&self.0)));
        let plain = loosen(&unescape_fully(&path.0)).replace('*', "%2A");
        let bare = plain.rsplit_once('.').filter(|(_, suffix)| !suffix.contains('/'));
        let spellings = [format!("{plain}/"), bare.map_or(&*plain, |(bare, _)| bare).into(), plain];
        self.covers(path) || spellings.into_iter().any(|path| pattern.covers(&Self(path)))
    }

    /// The segments of `path` that stand where this has a `*`.
    pub fn captures<'a>(&'a self, path: &'a Self) -> impl Iterator<Item = String> {
        let pairs = self.0.split('/').zip(path.0.split('/'));
        let wild = pairs.filter(|(pattern, _)| pattern.contains('*'));
        wild.map(|(_, segment)| String::from_utf8_lossy(&decode(segment)).into())
    }
}

fn decode(text: &str) -> Cow<'_, [u8]> {
    percent_decode(text.as_bytes()).into()
}

/// A chain of proxies can decode a few times.
fn unescape_fully(text: &str) -> String {
    (0..3).fold(text.into(), |text, _| String::from_utf8_lossy(&decode(&text)).into())
}

fn loose_segments(path: &str) -> impl Iterator<Item = &str> {
    path.split(['/', '\\']).map(|segment| segment.split(';').next().unwrap_or_default().trim())
}
