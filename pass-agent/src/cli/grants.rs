//! The flags that name grants and their bounds.

use std::time::Duration;

use clap::Args;
use pass_common::{
    action::{Action, ActionError, Destination, ListenPort, UnixSocket},
    pass::UNLIMITED,
};

use crate::{config, protocol::GrantRequest};

#[derive(Args)]
#[command(next_help_heading = "Grants")]
pub struct GrantFlags {
    /// Reach a host: a name, *.name, *, an address or a CIDR block. TCP unless udp:// or tls://
    /// comes first
    #[arg(long, value_name = "HOST:PORT")]
    net: Vec<Destination>,
    /// Let clients outside the session connect to this TCP port, or to any with *
    #[arg(long, value_name = "PORT")]
    listen: Vec<ListenPort>,
    /// Reach a Unix socket outside the session; @NAME is an abstract one
    #[arg(long, value_name = "PATH", value_parser = parse_unix)]
    unix: Vec<UnixSocket>,
    /// End each grant after this long, such as 30s
    #[arg(long, value_name = "DURATION", value_parser = config::parse_duration, allow_hyphen_values = true)]
    ttl: Option<Duration>,
    /// Let each grant be used this many times
    #[arg(long, value_name = "N", value_parser = parse_uses, allow_hyphen_values = true)]
    uses: Option<u64>,
    /// Let each network grant send this much, such as 10MB
    #[arg(long, value_name = "SIZE", value_parser = config::parse_size, allow_hyphen_values = true)]
    bytes: Option<u64>,
}

impl GrantFlags {
    pub fn requests(self) -> Vec<GrantRequest> {
        let Self { net, listen, unix, ttl, uses, bytes } = self;
        let actions = (net.into_iter().map(Action::Net))
            .chain(listen.into_iter().map(Action::Listen))
            .chain(unix.into_iter().map(Action::Unix));
        let ttl_ms = ttl.map(|ttl| ttl.as_millis() as u64);
        // A flag that is given twice must not double its budget.
        let mut seen = std::collections::HashSet::new();
        let distinct = actions.filter(|action| seen.insert(action.clone()));
        distinct
            .map(|grant| GrantRequest {
                bytes: bytes.filter(|_| grant.is_metered()),
                grant,
                uses,
                ttl_ms,
            })
            .collect()
    }
}

fn parse_uses(text: &str) -> Result<u64, String> {
    let uses = text.trim().parse().ok().filter(|uses| (1..UNLIMITED).contains(uses));
    uses.ok_or_else(|| {
        format!("{text:?} is not a number of uses; write a whole number from 1, as in --uses 3")
    })
}

fn parse_unix(text: &str) -> Result<UnixSocket, ActionError> {
    let absolute = std::path::absolute(text).ok().filter(|_| !text.starts_with('@'));
    absolute.as_deref().and_then(|path| path.to_str()).unwrap_or(text).parse()
}
