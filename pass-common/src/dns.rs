//! One DNS query, as a pass names it.

use std::{fmt, str::FromStr};

use crate::{canonical::serde_as_text, host::Host};

const TYPES: &str = "A AAAA CAA CNAME DNSKEY DS HTTPS MX NAPTR NS PTR SOA SRV SSHFP SVCB TLSA TXT";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DnsQuery {
    /// In upper case.
    pub record_type: String,
    pub name: String,
}

impl FromStr for DnsQuery {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let [record_type, name] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(format!(
                "{text:?} is not a query; write a type and a name, as in 'TXT example.com'"
            ));
        };
        let record_type = record_type.to_ascii_uppercase();
        if !TYPES.split(' ').any(|known| known == record_type) {
            return Err(format!("{record_type:?} is not a record type; write one of {TYPES}"));
        }
        match name.parse() {
            Ok(Host::Pattern(name)) if !name.is_wildcard() => {
                Ok(Self { record_type, name: name.as_str().into() })
            }
            _ => Err(format!("{name:?} is not one name; write it out, as in 'TXT example.com'")),
        }
    }
}

impl fmt::Display for DnsQuery {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.record_type, self.name)
    }
}

serde_as_text!(DnsQuery);
