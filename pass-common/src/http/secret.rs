//! The name of a credential, and the host that may get it.

use std::{fmt, str::FromStr};

use super::Origin;
use crate::{canonical::serde_as_text, host::Host};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Secret {
    /// That of an environment variable.
    pub name: String,
    pub host: Host,
    /// Any, if it is absent.
    pub port: Option<u16>,
}

impl Secret {
    pub fn is_for(&self, origin: &Origin) -> bool {
        self.host.covers(&origin.host) && self.port.is_none_or(|port| port == origin.port)
    }
}

impl FromStr for Secret {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let advice = "write a variable's name and a host, as in GITHUB_TOKEN@api.example.com";
        let is_variable = |name: &str| {
            (1..=128).contains(&name.len())
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        let (name, authority) =
            text.trim().split_once('@').filter(|(name, _)| is_variable(name)).ok_or(advice)?;
        let Origin { host, port, .. } =
            Origin::new(true, authority).map_err(|why| format!("{why}; {advice}"))?;
        if matches!(&host, Host::Pattern(any) if any.is_any()) {
            return Err(format!("a secret cannot be for every host; {advice}"));
        }
        // Only a port that is written is the same under the other scheme.
        let is_written = Origin::new(false, authority).is_ok_and(|other| other.port == port);
        Ok(Self { name: name.into(), host, port: is_written.then_some(port) })
    }
}

impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.host)?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

serde_as_text!(Secret);
