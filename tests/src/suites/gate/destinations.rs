//! Whom a pass lets a session reach, and whom the gate binds.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::time::Duration;

use libc::{SOCK_DGRAM, SOCK_STREAM};
use pass_tests::probe::UNUSUAL_SOCKETS;
use pass_tests::{DENIED, Errno, Node, Op, Probe, Server, Test, guest, test};
use socket2::{Domain, Socket, Type};

use super::LOCAL;
use crate::suites::files::rig::Actor;

pub fn tests() -> Vec<Test> {
    vec![
        test(curl_is_served_with_a_pass_and_denied_without),
        test(tcp_needs_a_pass),
        test(udp_needs_a_pass),
        test(connected_udp_is_decided_at_its_first_datagram),
        test(dns_reply_comes_from_the_port_that_was_asked),
        test(outside_port_cannot_be_shared),
        test(outside_client_cannot_connect_without_a_pass),
        test(pass_covers_one_address_port_and_protocol),
        test(block_covers_exactly_its_addresses),
        test(mapped_address_shares_verdict_and_counter_with_ipv4),
        test(fast_open_shares_verdict_and_counter_with_connect),
        test(ungovernable_sockets_are_refused_at_creation),
        test(interfaces_can_be_listed_without_a_pass),
        test(child_cgroups_belong_to_their_session),
        test(pass_serves_only_its_own_session),
        test(process_outside_every_session_is_unaffected),
    ]
}

/// Promise 1.
fn curl_is_served_with_a_pass_and_denied_without() {
    let (node, server) = (Node::shared(), Server::http(LOCAL));
    let curl = |path| format!("curl -sS http://{server}/{path}");
    let served = node.run(&format!("--net {server} --uses 1"), &curl("with")).ok();
    assert_eq!(served.stdout, "hello\n");
    node.run("", &curl("without")).fails();
    assert_eq!(server.requests(), ["GET /with"]);
}

/// Promise 1.
fn tcp_needs_a_pass() {
    let session = Node::shared().session("");
    let mut probe = session.probe();
    for address in [LOCAL, "::1"] {
        let server = Server::tcp(address);
        assert_eq!(probe.tcp(server.address, "early"), DENIED);
        session.grant(&format!("--net {server}"));
        probe.tcp(server.address, "granted").unwrap();
        assert_eq!(probe.tcp(server.address, "spent"), DENIED);
        server.assert_received(&["granted"]);
    }
}

/// Promise 1.
fn udp_needs_a_pass() {
    let session = Node::shared().session("");
    let mut probe = session.probe();
    for address in [LOCAL, "::1"] {
        let (server, other) = (Server::udp(address), Server::udp(address));
        assert_eq!(probe.udp(server.address, "early"), DENIED);
        session.grant(&format!("--net udp://{server}"));
        probe.udp(server.address, "first").unwrap();
        // The use is the socket's new destination, not each datagram.
        probe.call(Op::SendTo(server.address, "second".into())).unwrap();
        assert_eq!(probe.call(Op::SendTo(other.address, "elsewhere".into())), DENIED);
        assert_eq!(probe.udp(server.address, "spent"), DENIED);
        server.assert_received(&["first", "second"]);
        assert_eq!(other.arrivals(), 0);
    }
}

/// Promise 1.
fn connected_udp_is_decided_at_its_first_datagram() {
    for address in [LOCAL, "::1"] {
        let (server, other) = (Server::udp(address), Server::udp(address));
        let session = Node::shared().session(&format!("--net udp://{server} --uses 1"));
        let mut probe = session.probe();
        // libc connects datagram sockets only to learn routes, which must cost nothing.
        for _ in 0..3 {
            probe.open(server.address, SOCK_DGRAM).unwrap();
            probe.call(Op::Connect(server.address)).unwrap();
        }
        probe.write("granted").unwrap();
        probe.call(Op::Connect(other.address)).unwrap();
        assert_eq!(probe.write("elsewhere"), DENIED);
        server.assert_received(&["granted"]);
        assert_eq!(other.arrivals(), 0);
    }
}

/// The daemon answers from another, and resolvers ignore a reply from there.
fn dns_reply_comes_from_the_port_that_was_asked() {
    const QUERY: &str = "id\x01\0\0\x01\0\0\0\0\0\0\x04name\x04test\0\0\x01\0\x01";
    let mut probe = Node::shared().session("").probe();
    for server in ["127.0.0.1:53", "[::1]:53"] {
        probe.udp(server.parse().unwrap(), QUERY).unwrap();
        assert_eq!(probe.call(Op::SourcePort), Ok(53), "{server}");
    }
}

/// Promise 1. The session would get the outside socket's datagrams.
fn outside_port_cannot_be_shared() {
    let (mut probe, mut outsider) = (Node::shared().session("").probe(), Probe::unconfined());
    let bind = |probe: &mut Probe, at| probe.open(at, SOCK_DGRAM).and(probe.call(Op::Bind(at)));
    for address in [LOCAL, "::1"] {
        let any_port = SocketAddr::new(address.parse().unwrap(), 0);
        let owner = Socket::new(Domain::for_address(any_port), Type::DGRAM, None).unwrap();
        owner.set_reuse_address(true).unwrap();
        owner.bind(&any_port.into()).unwrap();
        let taken = owner.local_addr().unwrap().as_socket().unwrap();
        assert_eq!(bind(&mut probe, taken), Err(Errno(libc::EADDRINUSE)), "{taken}");
        bind(&mut outsider, taken).unwrap();
        bind(&mut probe, any_port).unwrap();
    }
}

/// Promise 1. A client that got as far as a connection could send, though it heard nothing back.
fn outside_client_cannot_connect_without_a_pass() {
    let session = Node::shared().session("");
    let mut server = Actor::inside(&session);
    server.does("hold-socket");
    let port = server.does("socket-listen") as u16;
    let to = SocketAddr::new(LOCAL.parse().unwrap(), port);
    let unanswered = TcpStream::connect_timeout(&to, Duration::from_secs(1)).unwrap_err();
    assert_eq!(unanswered.kind(), ErrorKind::TimedOut);
    session.grant(&format!("--listen {port}"));
    let _client = TcpStream::connect(to).unwrap();
    server.does("socket-accept");
}

/// Promise 1.
fn pass_covers_one_address_port_and_protocol() {
    // An address of this test's own, where TCP and UDP both have the port free.
    let (tcp, tcp_twin) = (Server::tcp("127.1.0.1:7001"), Server::udp("127.1.0.1:7001"));
    let (udp, udp_twin) = (Server::udp("127.1.0.1:7002"), Server::tcp("127.1.0.1:7002"));
    let (other_port, other_host) = (Server::tcp("127.1.0.1:7003"), Server::tcp("127.1.0.2:7001"));
    let session = Node::shared().session(&format!("--net {tcp} --net udp://{udp}"));
    let mut probe = session.probe();
    probe.tcp(tcp.address, "stream").unwrap();
    probe.udp(udp.address, "datagram").unwrap();
    assert_eq!(probe.udp(tcp_twin.address, "no"), DENIED);
    for server in [&udp_twin, &other_port, &other_host] {
        assert_eq!(probe.tcp(server.address, "no"), DENIED, "{server}");
    }
    tcp.assert_received(&["stream"]);
    udp.assert_received(&["datagram"]);
    assert_eq!([tcp_twin, udp_twin, other_port, other_host].map(|s| s.arrivals()), [0; 4]);
}

/// Promise 1.
fn block_covers_exactly_its_addresses() {
    let v4 = ["127.2.3.255", "127.2.4.0", "127.2.7.255", "127.2.8.0"];
    let v6 = ["fd00:2::3:ffff", "fd00:2::4:0", "fd00:2::7:ffff", "fd00:2::8:0"];
    v6.into_iter().for_each(guest::add_address);
    for (block, edges) in [("127.2.4.0/22", v4), ("[fd00:2::4:0/110]", v6)] {
        let on_port = |ip: &str| SocketAddr::new(ip.parse().unwrap(), 7001).to_string();
        let [below, first, last, above] = edges.map(|ip| Server::tcp(&on_port(ip)));
        let other_port = Server::tcp(edges[1]);
        let session = Node::shared().session(&format!("--net {block}:7001"));
        let mut probe = session.probe();
        for server in [first, last] {
            probe.tcp(server.address, "inside").unwrap();
            server.assert_received(&["inside"]);
        }
        for server in [below, above, other_port] {
            assert_eq!(probe.tcp(server.address, "outside"), DENIED, "{server}");
            assert_eq!(server.arrivals(), 0);
        }
    }
}

/// Promises 1 and 2.
fn mapped_address_shares_verdict_and_counter_with_ipv4() {
    let mapped = |server: &Server| (Ipv4Addr::LOCALHOST.to_ipv6_mapped(), server.port()).into();
    let (tcp, udp) = (Server::tcp(LOCAL), Server::udp(LOCAL));
    let (other_tcp, other_udp) = (Server::tcp(LOCAL), Server::udp(LOCAL));
    let session = Node::shared().session(&format!("--net {tcp} --net udp://{udp} --uses 2"));
    let mut probe = session.probe();
    for (send, server, other) in
        [(Probe::tcp as fn(&mut _, _, &str) -> _, tcp, other_tcp), (Probe::udp, udp, other_udp)]
    {
        assert_eq!(send(&mut probe, mapped(&other), "elsewhere"), DENIED);
        send(&mut probe, mapped(&server), "mapped").unwrap();
        send(&mut probe, server.address, "plain").unwrap();
        assert_eq!(send(&mut probe, mapped(&server), "spent"), DENIED);
        assert_eq!(send(&mut probe, server.address, "spent"), DENIED);
        server.assert_received(&["mapped", "plain"]);
        assert_eq!(other.arrivals(), 0);
    }
}

/// Promises 1 and 2.
fn fast_open_shares_verdict_and_counter_with_connect() {
    let (server, other) = (Server::tcp(LOCAL), Server::tcp(LOCAL));
    let session = Node::shared().session(&format!("--net {server} --uses 1"));
    let mut probe = session.probe();
    let mut fast_open = |to: &Server, text: &str| {
        probe.open(to.address, SOCK_STREAM).unwrap();
        probe.call(Op::FastOpen(to.address, text.into()))
    };
    assert_eq!(fast_open(&other, "elsewhere"), DENIED);
    fast_open(&server, "granted").unwrap();
    assert_eq!(fast_open(&server, "spent"), DENIED);
    assert_eq!(probe.tcp(server.address, "spent"), DENIED);
    server.assert_received(&["granted"]);
    assert_eq!(other.arrivals(), 0);
}

/// Promise 1. The errors are the ones that make clients fall back to TCP or UDP.
fn ungovernable_sockets_are_refused_at_creation() {
    let session = Node::shared().session("");
    let (mut inside, mut outside) = (session.probe(), Probe::unconfined());
    for &(name, family, kind, protocol) in UNUSUAL_SOCKETS {
        let create = |probe: &mut Probe| probe.call(Op::Socket { family, kind, protocol });
        assert_eq!(create(&mut outside), Ok(0), "{name} outside the session");
        let refusal = create(&mut inside);
        let falls_back = matches!(refusal, Err(Errno(libc::EPROTONOSUPPORT | libc::EAFNOSUPPORT)));
        assert!(falls_back, "{name} in the session: {refusal:?}");
    }
}

fn interfaces_can_be_listed_without_a_pass() {
    let listing = Node::shared().session("").sh("ip -brief address").ok();
    assert!(listing.stdout.contains(LOCAL), "{listing:#?}");
}

/// Promises 1 and 2.
fn child_cgroups_belong_to_their_session() {
    let (server, other) = (Server::tcp(LOCAL), Server::tcp(LOCAL));
    let session = Node::shared().session(&format!("--net {server} --uses 2"));
    let deep = (0..20).fold(session.cgroup.child(), |parent, _| parent.child());
    let (mut top, mut bottom) = (session.probe(), deep.probe());
    bottom.tcp(server.address, "child").unwrap();
    assert_eq!(bottom.tcp(other.address, "elsewhere"), DENIED);
    top.tcp(server.address, "parent").unwrap();
    assert_eq!(bottom.tcp(server.address, "spent"), DENIED);
    server.assert_received(&["child", "parent"]);
    assert_eq!(other.arrivals(), 0);
}

/// Promise 1.
fn pass_serves_only_its_own_session() {
    let (node, server) = (Node::shared(), Server::tcp(LOCAL));
    let (holder, neighbour) = (node.session(&format!("--net {server}")), node.session(""));
    holder.probe().tcp(server.address, "holder").unwrap();
    assert_eq!(neighbour.probe().tcp(server.address, "neighbour"), DENIED);
    server.assert_received(&["holder"]);
}

/// Promise 1.
fn process_outside_every_session_is_unaffected() {
    let (node, tcp, udp) = (Node::shared(), Server::tcp(LOCAL), Server::udp("::1"));
    let session = node.session(&format!("--net {tcp} --uses 1"));
    let (mut inside, mut outside) = (session.probe(), Probe::unconfined());
    outside.tcp(tcp.address, "spends nothing").unwrap();
    inside.tcp(tcp.address, "granted").unwrap();
    assert_eq!(inside.tcp(tcp.address, "spent"), DENIED);
    outside.connect(tcp.address).unwrap();
    session.close();
    outside.write("outlives the session").unwrap();
    outside.udp(udp.address, "needs no pass").unwrap();
    tcp.assert_received(&["spends nothing", "granted", "outlives the session"]);
    udp.assert_received(&["needs no pass"]);
    assert_eq!(node.receipts().with("pid", outside.pid()).count(), 0);
}
