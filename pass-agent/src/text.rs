//! Text that agents chose, made safe to store and to show.

use std::{borrow::Cow, fmt::Write as _};

use pass_common::spelling::is_hidden;

/// Bytes as text that loses nothing: invalid UTF-8 becomes `\xNN`, and a backslash is doubled.
pub fn from_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for (index, part) in chunk.valid().split('\\').enumerate() {
            text.push_str(if index == 0 { "" } else { r"\\" });
            text.push_str(part);
        }
        for byte in chunk.invalid() {
            let _ = write!(text, r"\x{byte:02x}");
        }
    }
    text
}

/// Escapes whatever a terminal would act on or hide: controls, line breaks, direction overrides.
pub fn for_terminal(text: &str) -> Cow<'_, str> {
    escape_hidden(text, |c| c.escape_default().to_string())
}

pub fn escape_hidden(text: &str, escape: fn(char) -> String) -> Cow<'_, str> {
    if !text.chars().any(is_hidden) {
        return text.into();
    }
    text.chars().map(|c| if is_hidden(c) { escape(c) } else { c.to_string() }).collect()
}

/// One word for a shell, or `None` if it cannot be shown as it must be typed.
pub fn for_shell(text: &str) -> Option<Cow<'_, str>> {
    shlex::try_quote(text).ok().filter(|_| !text.chars().any(|c| is_hidden(c) || c == '\\'))
}

/// The word that JSON has for a value.
pub fn word(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default().trim_matches('"').into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_bytes_stay_text_and_stay_distinct() {
        assert_eq!(from_bytes(b"caf\xc3\xa9\xff"), r"café\xff");
        assert_eq!(from_bytes(br"caf\xff"), r"caf\\xff");
    }

    #[test]
    fn escapes_and_overrides_do_not_reach_the_terminal() {
        assert_eq!(for_terminal("a\x1b[2J\n\u{202e}é"), r"a\u{1b}[2J\n\u{202e}é");
    }

    #[test]
    fn a_suggested_word_is_one_word() {
        assert_eq!(for_shell("127.0.0.1:80").unwrap(), "127.0.0.1:80");
        assert_eq!(for_shell("/tmp/a b; rm x").unwrap(), "'/tmp/a b; rm x'");
        assert_eq!(for_shell("a\nb"), None);
    }
}
