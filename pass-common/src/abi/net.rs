//! Addresses, names and what the kernel keeps for each socket.

use core::net::{IpAddr, Ipv6Addr};

use bytemuck::{Pod, Zeroable};

use super::{Handle, Process};

/// Entries in the `NAMES` map, for the whole node.
pub const NAME_SLOTS: usize = 1 << 19;
/// Network namespaces in which one session can look names up.
pub const NAMESPACES_PER_SESSION: usize = 16;
/// The packet mark on a session's DNS queries and API calls. The daemon takes none without it.
pub const RESOLVER_MARK: u32 = 0x53;
/// A connection comes to the gateway at this loopback address plus the port that was dialled.
pub const GATEWAY_BASE: u32 = 0x7f50_0000;
/// The one address on the route of a name that is reached through the company's proxy. A connection
/// to such a name comes to the gateway from this address plus the name's index.
pub const PROXIED: u32 = 0x7f80_0000;
/// The upper half of every IPv6 stand-in: inside global unicast space, but allocated to nobody.
pub const STAND_IN_V6: u64 = 0x2000_7061_7373_0000;

/// An IPv6 or IPv4-mapped address, upper half first, in host byte order.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, Eq, Pod, Zeroable)]
pub struct Address(pub [u64; 2]);

impl PartialEq for Address {
    // The derived comparison calls `memcmp`, which the kernel does not have.
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.0[0] == other.0[0] && self.0[1] == other.0[1]
    }
}

impl Address {
    pub const LOOPBACK_V4: Self = Self::v4(0x7f00_0001);
    pub const LOOPBACK_V6: Self = Self([0, 1]);

    #[inline(always)]
    pub const fn v4(address: u32) -> Self {
        Self([0, 0xffff << 32 | address as u64])
    }

    #[inline(always)]
    pub const fn is_v4(self) -> bool {
        self.0[0] == 0 && self.0[1] >> 32 == 0xffff
    }

    #[inline(always)]
    pub fn is_loopback(self) -> bool {
        self.0[0] == 0 && (self.0[1] == 1 || self.0[1] >> 24 == 0xff_ff7f)
    }

    /// The loopback address of the same family.
    #[inline(always)]
    pub const fn loopback(self) -> Self {
        if self.is_v4() { Self::LOOPBACK_V4 } else { Self::LOOPBACK_V6 }
    }

    /// Where a packet for this address goes: Linux reads an unspecified address as loopback.
    #[inline(always)]
    pub fn effective(self) -> Self {
        if self == Self([0, 0]) || self == Self::v4(0) { self.loopback() } else { self }
    }

    /// Keeps the first `prefix` bits.
    #[inline(always)]
    pub fn masked(self, prefix: u8) -> Self {
        let keep = |bits: u8| !u64::MAX.checked_shr(u32::from(bits)).unwrap_or(0);
        Self([self.0[0] & keep(prefix), self.0[1] & keep(prefix.saturating_sub(64))])
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::v4(v4.to_bits()),
            IpAddr::V6(v6) => Self([(v6.to_bits() >> 64) as u64, v6.to_bits() as u64]),
        }
    }
}

impl From<Address> for IpAddr {
    fn from(Address([upper, lower]): Address) -> Self {
        Ipv6Addr::from_bits(u128::from(upper) << 64 | u128::from(lower)).to_canonical()
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Endpoint {
    pub address: Address,
    pub port: u64,
}

/// What the kernel remembers about a socket that a session made. Accepted sockets inherit it.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Tag {
    pub session: Handle,
    pub grant: Handle,
    /// Where the client asked to go, before any rewriting.
    pub asked: Endpoint,
    pub process: Process,
    pub name: u32,
    /// The sequence number after the last byte that was charged.
    pub next_sequence: u32,
    /// One of the constants below.
    pub state: u8,
    /// One of the `SCAN_` constants.
    pub scan: u8,
    pub has_sequence: u8,
    /// One more than the index of the route's address, until the server has answered.
    pub unanswered: u8,
    /// Non-zero if the peer opened the connection. `asked` is then its address and our port.
    pub accepted: u8,
    pub padding: [u8; 3],
}

impl Tag {
    /// Not connected yet, listening, or just accepted.
    pub const FRESH: u8 = 0;
    /// Connected to the session itself.
    pub const LOCAL: u8 = 1;
    /// Connected to the session's resolver, API or gateway.
    pub const LOOKUP: u8 = 2;
    pub const GRANTED: u8 = 3;
    /// A packet was dropped. TCP would send it again, so the socket is never revived.
    pub const DEAD: u8 = 4;
    /// One of the daemon's sockets for this session.
    pub const RESOLVER: u8 = 5;
    /// A standard stream that the session was given.
    pub const STREAM: u8 = 6;

    pub const SCAN_OFF: u8 = 0;
    pub const SCAN_IF_TLS: u8 = 1;
    pub const SCAN_NEEDS_TLS: u8 = 2;
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct SessionKey {
    pub session: Handle,
    /// A name's index, a network namespace's cookie, or a file's key.
    pub id: u64,
}

/// A name that a session has looked up. Its index, from 1, gives its stand-in addresses.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Name {
    /// In lower case, followed by a dot and zeroes.
    pub text: [u8; 256],
    /// Without that dot.
    pub len: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RouteKey {
    pub session: Handle,
    /// An IPv4 stand-in, or an address from the hosts file.
    pub address: Address,
}

/// The names that an address means to a session, and where they really are.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Route {
    /// The granted patterns that cover each name, narrowest first.
    pub patterns: [u64; Route::CANDIDATES],
    /// The name that goes with each pattern; 0 ends the list.
    pub names: [u32; Route::CANDIDATES],
    pub addresses: [Address; Route::ADDRESSES],
    pub address_count: u32,
    /// The address in use. The kernel moves on when it stops answering.
    pub preferred: u32,
}

impl Route {
    pub const CANDIDATES: usize = 16;
    pub const ADDRESSES: usize = 8;
}

/// The loopback ports of a session's resolver in one network namespace.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct ResolverPorts {
    pub udp_v4: u16,
    pub udp_v6: u16,
    pub tcp_v4: u16,
    pub tcp_v6: u16,
    /// Where the API and the gateway answer, over TCP and IPv4.
    pub api: u16,
}

const _: () = {
    assert!(size_of::<Tag>() == 80);
    assert!(size_of::<Name>() == 264);
    assert!(size_of::<Route>() == 328);
};
