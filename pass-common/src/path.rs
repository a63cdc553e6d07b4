//! Files and programs as passes name them.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{
    abi::{MAX_DEPTH, MAX_PREFIX},
    canonical::{Digest, serde_as_text},
};

/// An absolute path to a file or a tree or, ending in `*`, the names in a directory that start alike.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PathScope(String);

/// A program or a tree of them. A single program can be bound further.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Program {
    pub path: PathScope,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sha256: Option<Digest>,
    /// All of its arguments. It must then also be called by the last name in `path`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub args: Option<Vec<String>>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PathError {
    #[error("{0:?} is not an absolute path without `..`; write one such as /srv/work")]
    NotAbsolute(String),
    #[error(
        "the path is more than {MAX_DEPTH} levels deep, counting the root, or longer than 4096 bytes; name a directory above it"
    )]
    TooDeep,
    #[error(
        "a prefix has 1 to {MAX_PREFIX} bytes and one * at its end, as in /home/user/.tool.json*; for a whole tree, name its directory"
    )]
    Prefix,
}

impl PathScope {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The directory and the start of the names, if this is a prefix.
    pub fn prefix(&self) -> Option<(&str, &str)> {
        let (directory, start) = self.0.strip_suffix('*')?.rsplit_once('/')?;
        Some((if directory.is_empty() { "/" } else { directory }, start))
    }

    /// The file or directory that it stands on, and the start of the names if it is a prefix.
    pub fn split(&self) -> (&str, Option<&str>) {
        self.prefix().map_or((self.as_str(), None), |(directory, start)| (directory, Some(start)))
    }

    /// Whether `path` is this one or below it, going by spelling alone.
    pub fn covers(&self, path: &str) -> bool {
        match self.0.strip_suffix('*') {
            Some(start) => path.starts_with(start),
            None => path
                .strip_prefix(self.0.trim_end_matches('/'))
                .is_some_and(|rest| rest.is_empty() || rest.starts_with('/')),
        }
    }
}

impl Program {
    pub fn new(path: PathScope) -> Self {
        Self { path, sha256: None, args: None }
    }

    /// Every program on disk.
    pub fn any() -> Self {
        Self::new(PathScope("/".into()))
    }
}

impl FromStr for PathScope {
    type Err = PathError;

    fn from_str(text: &str) -> Result<Self, PathError> {
        let names: Vec<_> = text.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
        if !text.starts_with('/') || text.contains('\0') || names.contains(&"..") {
            return Err(PathError::NotAbsolute(text.into()));
        }
        if names.len() >= MAX_DEPTH || text.len() > 4096 {
            return Err(PathError::TooDeep);
        }
        let scope = Self(format!("/{}", names.join("/")));
        match scope.prefix() {
            Some((_, start)) if start.contains('*') || !(1..=MAX_PREFIX).contains(&start.len()) => {
                Err(PathError::Prefix)
            }
            _ => Ok(scope),
        }
    }
}

impl fmt::Display for PathScope {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Display for Program {
    /// As `--exec` takes it.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let program = self.sha256.map_or_else(
            || self.path.to_string(),
            |sha256| format!("{}@sha256:{sha256}", self.path),
        );
        match &self.args {
            None => f.write_str(&program),
            Some(args) => f.write_str(
                &shlex::try_join([&program].into_iter().chain(args).map(String::as_str))
                    .unwrap_or_default(),
            ),
        }
    }
}

serde_as_text!(PathScope);
