//! The fragments of mandates that are built in.

use anyhow::{Context as _, Result};

macro_rules! profiles {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../profiles/", $name, ".toml")))),*] };
}

/// Each name with its text, whose first line is a comment that says what it is for.
pub const ALL: [(&str, &str); 8] =
    profiles!("browser" "claude-code" "codex" "git-ssh" "go" "node" "python" "rust");

pub fn text(name: &str) -> Result<&'static str> {
    let found = ALL.into_iter().find(|(own, _)| own.eq_ignore_ascii_case(name.trim()));
    found.map(|(_, text)| text).with_context(|| {
        format!(
            "there is no profile {name:?}; name one of {}",
            ALL.map(|(name, _)| name).join(", ")
        )
    })
}
