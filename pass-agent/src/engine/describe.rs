//! A kernel event in the words of a receipt.

use std::net::{IpAddr, SocketAddr};

use bytemuck::Contiguous as _;
use pass_common::{
    abi::{Event, Handle, Operation, Outcome},
    action::{Action, ActionError},
    reason::Reason,
    record::{BoundBy, Gate, Receipt},
};

use crate::text;

/// `name` is the host that was dialled, and `text` what followed the event in its ring.
pub fn receipt(event: &Event, name: Option<&str>, text: &[u8]) -> Receipt {
    let operation =
        Operation::from_integer(event.operation).expect("the programs are this build's");
    let outcome = Outcome::from_integer(event.outcome).expect("the programs are this build's");
    let (address, port) = (IpAddr::from(event.to.address), event.to.port);
    let offered =
        (outcome == Outcome::OtherName && !text.is_empty()).then(|| text::from_bytes(text));
    let destination = || match offered.as_deref().or(name) {
        Some(name) => format!("{name}:{port}"),
        None => SocketAddr::new(address, port as u16).to_string(),
    };
    let (word, target) = match operation {
        Operation::Connect => ("connect", destination()),
        Operation::Send => ("send", format!("udp://{}", destination())),
        Operation::Accept => ("accept", port.to_string()),
        Operation::UnixConnect => ("unix_connect", unix_address(text)),
        Operation::Socket => ("socket", socket_kind(event.to.address.0, port)),
        Operation::ForeignSocket => ("use", "a socket from outside the session".into()),
        Operation::Capability => ("capability", capability(port)),
        Operation::Multicast => ("join", "a multicast group".into()),
    };
    let reason = match outcome {
        Outcome::Committed => Reason::Authorized,
        Outcome::NoRoom => Reason::ReceiptUnavailable,
        _ => Reason::NoPass,
    };

    let mut receipt = Receipt::new(Gate::Kernel, word, target, reason);
    receipt.pid = Some(event.process.pid);
    receipt.process = Some(text::from_bytes(until_nul(&event.process.name)));
    receipt.detail = detail(outcome, name);
    if outcome == Outcome::Committed {
        receipt.grant = Some(event.grant);
        receipt.released = Some(event.released).filter(|released| *released != Handle::NONE);
        receipt.address = (name.is_some() || operation == Operation::Accept).then_some(address);
        let bound_by = if event.needs_tls == 0 { BoundBy::Address } else { BoundBy::Sni };
        receipt.bound_by =
            matches!(operation, Operation::Connect | Operation::Send).then_some(bound_by);
    } else if outcome <= Outcome::BytesSpent || offered.is_some() {
        match needs(operation, &receipt.target) {
            Some(Ok(action)) => receipt.needs = Some(action),
            Some(Err(why @ (ActionError::PlainHttpByName | ActionError::QuicByName))) => {
                receipt.detail = Some(why.to_string())
            }
            Some(Err(_)) | None => {}
        }
    }
    receipt
}

/// The grant for exactly this target. A server name that the agent spelled as a wildcard has none.
fn needs(operation: Operation, target: &str) -> Option<Result<Action, ActionError>> {
    match operation {
        Operation::Connect | Operation::Send
            if !target.contains('*') && !target.trim_start_matches("udp://").contains('/') =>
        {
            Some(target.parse().map(Action::Net))
        }
        Operation::Accept => Some(target.parse().map(Action::Listen)),
        Operation::UnixConnect => Some(target.parse().map(Action::Unix)),
        _ => None,
    }
}

fn detail(outcome: Outcome, name: Option<&str>) -> Option<String> {
    let words = match outcome {
        Outcome::Committed | Outcome::NoPass => return None,
        Outcome::OtherName => {
            return Some(format!("the TLS server name is not {}", name.unwrap_or("the pass's")));
        }
        Outcome::Ended => "the pass has expired or was revoked",
        Outcome::UsesSpent => "the pass's uses are spent",
        Outcome::BytesSpent => "the pass's bytes are spent",
        Outcome::Unresolved => "the name has no address that the pass may reach",
        Outcome::NoName => "the TLS ClientHello names no server",
        Outcome::NotTls => "the connection must be TLS",
        Outcome::MalformedHello => "the TLS ClientHello is malformed, or names a second server",
        Outcome::SharedPages => {
            "the first bytes were sent by splice, sendfile or zero-copy, so they cannot be checked"
        }
        Outcome::Forbidden => "no pass allows this",
        Outcome::NoRoom => "there was no room for the receipt",
    };
    Some(words.into())
}

fn unix_address(address: &[u8]) -> String {
    match address {
        [0, name @ ..] => format!("@{}", text::from_bytes(name)),
        path => text::from_bytes(until_nul(path)),
    }
}

fn socket_kind([family, kind]: [u64; 2], protocol: u64) -> String {
    let name = match (family as i32, kind as i32, protocol as i32) {
        (libc::AF_NETLINK, _, protocol) => return format!("netlink protocol {protocol}"),
        (libc::AF_PACKET, ..) => "packet",
        (libc::AF_VSOCK, ..) => "vsock",
        (libc::AF_INET | libc::AF_INET6, libc::SOCK_RAW, _) => "raw",
        (libc::AF_INET | libc::AF_INET6, _, libc::IPPROTO_ICMP | libc::IPPROTO_ICMPV6) => "ping",
        (libc::AF_INET | libc::AF_INET6, _, libc::IPPROTO_SCTP) => "sctp",
        (libc::AF_INET | libc::AF_INET6, _, libc::IPPROTO_MPTCP) => "mptcp",
        _ => return format!("family {family}, type {kind}, protocol {protocol}"),
    };
    name.into()
}

fn capability(number: u64) -> String {
    match number {
        12 => "CAP_NET_ADMIN".into(),
        13 => "CAP_NET_RAW".into(),
        _ => number.to_string(),
    }
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|byte| *byte == 0).next().unwrap_or_default()
}
