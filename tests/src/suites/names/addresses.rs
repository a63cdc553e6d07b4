//! Which real address a granted name leads to.

use std::io::Read;
use std::net::{SocketAddr, TcpListener};

use pass_tests::{Errno, Server, Test, test, wait_until};

use super::rig::Rig;
use super::rig::act::{Actor, DENIED, Outside};
use super::rig::https::Site;
use super::rig::network::{self, FAR_V6, LINK_LOCAL, NODE, far_server};

pub fn tests() -> Vec<Test> {
    vec![
        test(cached_stand_in_follows_a_name_through_200_addresses).deadline(300),
        test(retry_reaches_another_address_when_one_falls_silent),
        test(retry_reaches_another_address_when_one_refuses),
        test(answer_that_points_at_the_node_is_refused),
        test(one_use_pass_is_enough_where_ipv6_is_dead),
        test(name_with_only_ipv6_is_served),
    ]
}

/// Forty addresses do not fit a plain UDP answer.
fn cached_stand_in_follows_a_name_through_200_addresses() {
    let rig = Rig::new();
    let publish = |block: u8| {
        let addresses: Vec<_> = (1..=40).map(|host| format!("10.77.{block}.{host}")).collect();
        rig.host_at("cdn", &addresses)
    };
    let listener = network::far(|| TcpListener::bind("0.0.0.0:0").unwrap());
    let (name, port) = (publish(16), listener.local_addr().unwrap().port());
    let session = rig.node.session(&format!("--net {name}:{port}"));
    let cached = SocketAddr::new(session.resolve(&name), port);
    let (mut holder, mut dialler) = (session.probe(), session.probe());
    holder.connect(cached).unwrap();
    let mut held = listener.accept().unwrap().0;

    for block in 17..=20 {
        publish(block);
        wait_until("connections reach the new addresses", || {
            dialler.connect(cached).expect("the cached address stopped working");
            let reached = listener.accept().unwrap().0.local_addr().unwrap();
            reached.to_string().starts_with(&format!("10.77.{block}."))
        });
    }
    assert_eq!(holder.write("still open"), Ok(10));
    let mut text = [0; 10];
    held.read_exact(&mut text).unwrap();
    assert_eq!(&text, b"still open");

    session.revoke();
    assert_eq!(dialler.connect(cached).map(drop), DENIED);
}

fn retry_reaches_another_address_when_one_falls_silent() {
    let (rig, addresses) = (Rig::new(), ["10.77.2.1", "10.77.2.2"]);
    let servers = addresses.map(|address| far_server(address, 7002));
    let to = format!("{}:7002", rig.host_at("pair", &addresses));
    let session = rig.node.session(&format!("--net {to}"));
    assert_eq!(session.send(&to, "first"), Ok(()));

    let used = servers.iter().position(|server| server.arrivals() == 1).unwrap();
    network::silence(addresses[used]);
    assert!(
        (0..5).any(|_| session.send(&to, "retry").is_ok()),
        "five tries met the silent address"
    );
    servers[used].assert_received(&["first"]);
    servers[1 - used].assert_received(&["retry"]);
}

/// A refusal comes before any retransmission, so only the socket's closing tells of it.
fn retry_reaches_another_address_when_one_refuses() {
    let (rig, addresses) = (Rig::new(), ["10.77.2.3", "10.77.2.4"]);
    let mut servers = Vec::from(addresses.map(|address| far_server(address, 7003)));
    let name = rig.host_at("pair", &addresses);
    let session = rig.node.session(&format!("--net {name}:7003"));
    let (to, mut probe) = (SocketAddr::new(session.resolve(&name), 7003), session.probe());
    probe.tcp(to, "first").unwrap();

    wait_until("one server has it", || servers.iter().any(|server| server.bytes() > 0));
    servers.retain(|server| server.bytes() == 0);
    wait_until("the other has closed", || probe.tcp(to, "") == Err(Errno(libc::ECONNREFUSED)));
    probe.tcp(to, "retry").unwrap();
    servers[0].assert_received(&["retry"]);
}

fn answer_that_points_at_the_node_is_refused() {
    let rig = Rig::new();
    let cases = [
        ("far", rig.address.as_str(), far_server(&rig.address, 0)),
        ("loopback", "127.0.0.1", Server::tcp("127.0.0.1")),
        ("loopback6", "::1", Server::tcp("::1")),
        ("mapped", "::ffff:127.0.0.1", Server::tcp("127.0.0.1")),
        ("unspecified", "0.0.0.0", Server::tcp("127.0.0.1")),
        ("own", NODE, Server::tcp(NODE)),
        ("link", LINK_LOCAL, far_server(LINK_LOCAL, 0)),
    ];
    let targets = cases.each_ref().map(|(host, address, server)| {
        format!("{}:{}", rig.host_at(host, &[address]), server.port())
    });
    let session = rig.node.session(&format!("--net {}", targets.join(" --net ")));
    for ((host, _, server), to) in cases.iter().zip(&targets) {
        assert_eq!(Outside.send(to, "outside"), Ok(()), "{host}");
        let served = *host == "far";
        assert_eq!(session.send(to, "inside").is_ok(), served, "{host}");
        assert_eq!(server.arrivals(), 1 + usize::from(served), "{host}");
    }
}

fn one_use_pass_is_enough_where_ipv6_is_dead() {
    let rig = Rig::new();
    let name = rig.host_at("dual", &["fd77::dead", &rig.address]);
    let site = Site::new(&rig.address, &[&name]);
    let session = rig.node.session(&format!("--net {name}:443 --uses 1"));
    let curl = || session.sh(&format!("{} https://{name}/", site.curl()));
    assert_eq!(curl().ok().stdout, "hello");
    curl().fails();
    assert_eq!(site.requests(), [format!("{name}/")]);
    let uses = session.receipts().committed().with("operation", "connect");
    assert_eq!((uses.count(), uses.with("bound_by", "sni").count()), (1, 1), "{uses:?}");
}

fn name_with_only_ipv6_is_served() {
    let rig = Rig::new();
    let server = far_server(FAR_V6, 0);
    let to = format!("{}:{}", rig.host_at("six", &[FAR_V6]), server.port());
    let session = rig.node.session(&format!("--net {to} --uses 1"));
    assert_eq!(session.send(&to, "first"), Ok(()));
    assert_eq!(session.send(&to, "second"), DENIED);
    server.assert_received(&["first"]);
}
