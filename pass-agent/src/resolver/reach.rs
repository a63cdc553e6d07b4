//! Which of a name's addresses a pass for that name may reach.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};

use ipnet::Ipv4Net;

/// The addresses to use, all of one family, so that no client spends a use on falling back.
///
/// Whoever runs a name's DNS could point it at this node or at a metadata service, so only the
/// hosts file (`trusted`) may. A named host may be on a private network; any host (`*`) may not.
pub fn usable(
    addresses: &[IpAddr],
    trusted: bool,
    public_only: bool,
    stand_ins: Ipv4Net,
) -> Vec<IpAddr> {
    let allowed = |address: &IpAddr| {
        let is_stand_in = matches!(address, IpAddr::V4(v4) if stand_ins.contains(v4));
        let is_elsewhere = trusted || !(is_special(*address) || is_own(*address));
        !is_stand_in
            && !address.is_unspecified()
            && is_elsewhere
            && (is_public(*address) || !public_only)
    };
    let (v4, v6): (Vec<_>, Vec<_>) =
        addresses.iter().map(IpAddr::to_canonical).filter(allowed).partition(IpAddr::is_ipv4);
    let has_route = |family: &[IpAddr]| family.iter().any(|address| source_for(*address).is_some());
    if v4.is_empty() || !v6.is_empty() && !has_route(&v4) && has_route(&v6) { v6 } else { v4 }
}

pub fn is_public(address: IpAddr) -> bool {
    !is_special(address)
        && match unwrap_nat64(address) {
            IpAddr::V4(v4) => {
                !v4.is_private()
                    && !matches!(
                        v4.octets(),
                        [100, 64..128, ..] | [192, 0, 0, _] | [198, 18 | 19, ..]
                    )
            }
            IpAddr::V6(v6) => v6.segments()[0] >> 13 == 1,
        }
}

/// Loopback, link-local, multicast and reserved addresses, and the cloud metadata services that
/// are not link-local.
fn is_special(address: IpAddr) -> bool {
    match unwrap_nat64(address) {
        IpAddr::V4(v4) => {
            v4.is_link_local()
                || matches!(v4.octets(), [0 | 127 | 224.., ..] | [100, 100, 100, 200])
        }
        IpAddr::V6(v6) => {
            v6.is_multicast()
                || v6.is_unicast_link_local()
                || matches!(v6.segments(), [0, ..] | [0xfd00, 0xec2, ..])
        }
    }
}

fn unwrap_nat64(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(v6) if v6.segments()[..6] == [0x64, 0xff9b, 0, 0, 0, 0] => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        address => address,
    }
}

/// The kernel sends to an address of this node from that same address, or from its interface's
/// first one. Only in the second case is it worth listing the interfaces.
fn is_own(address: IpAddr) -> bool {
    let is_listed = || {
        let listed = nix::ifaddrs::getifaddrs()
            .into_iter()
            .flatten()
            .filter_map(|interface| interface.address);
        listed.into_iter().any(|listed| match address {
            IpAddr::V4(v4) => listed.as_sockaddr_in().is_some_and(|listed| listed.ip() == v4),
            IpAddr::V6(v6) => listed.as_sockaddr_in6().is_some_and(|listed| listed.ip() == v6),
        })
    };
    // Binding fails for an address that is not ours, unless the node allows any (ip_nonlocal_bind).
    UdpSocket::bind((address, 0)).is_ok() && (source_for(address) == Some(address) || is_listed())
}

/// Asks the routing table. Connecting a UDP socket sends nothing.
fn source_for(address: IpAddr) -> Option<IpAddr> {
    let socket = UdpSocket::bind(if address.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" }).ok()?;
    socket.connect((address, 9)).and_then(|()| socket.local_addr()).ok().map(|source| source.ip())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kinds(address: &str) -> (bool, bool) {
        let address = address.parse().unwrap();
        (is_special(address), is_public(address))
    }

    #[test]
    fn addresses_of_the_node_and_its_link_are_special_in_every_disguise() {
        for address in [
            "127.0.0.2",
            "0.0.0.0",
            "169.254.0.1",
            "224.0.0.1",
            "::1",
            "fe80::1",
            "::ffff:127.0.0.1",
            "64:ff9b::7f00:1",
        ] {
            assert_eq!(kinds(address), (true, false), "{address}");
        }
    }

    #[test]
    fn private_addresses_are_neither_special_nor_public() {
        for address in
            ["10.0.0.1", "172.31.0.1", "192.168.0.1", "100.64.0.1", "fd12::1", "64:ff9b::a00:1"]
        {
            assert_eq!(kinds(address), (false, false), "{address}");
        }
        assert_eq!([kinds("203.0.113.7"), kinds("2001:db8::1")], [(false, true); 2]);
    }
}
