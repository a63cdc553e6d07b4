//! The resolver, and what the kernel remembers of a socket.

use std::collections::BTreeSet;
use std::net::{TcpStream, UdpSocket};
use std::time::Instant;
use std::{fs, thread};

use nix::sched::{CloneFlags, unshare};
use pass_tests::{Op, Server, Test, guest, sh, test, wait_until};

use super::rig::{capped, inside, under};
use super::rings::while_stopped;
use super::rows::{MOMENT, Outcome, assert_fills, assert_sizes, stretched};
use crate::suites::names::rig::dns::{self, A};

/// In a session, the kernel turns this into the daemon's.
const RESOLVER: &str = "127.0.0.1:53";
pub const NOTHING: &str = "allow = []";

pub fn tests() -> Vec<Test> {
    vec![
        test(a_long_or_double_query_is_dropped_and_counted),
        test(lookups_and_connections_queue_beyond_64),
        test(a_session_has_dns_in_16_namespaces),
        test(a_new_namespace_waits_for_the_daemon_a_second_in_ten),
        test(search_lists_are_read_and_remembered_only_so_far),
        test(a_udp_socket_remembers_32_destinations),
    ]
}

fn a_long_or_double_query_is_dropped_and_counted() {
    let node = capped("");
    let (session, query) = (under(&node, NOTHING), dns::query("any.test", A));
    let socket = inside(&session.cgroup, resolver);
    let over_tcp = |query: &[u8]| {
        let stream = inside(&session.cgroup, || TcpStream::connect(RESOLVER).unwrap());
        dns::write_framed(&stream, query).and_then(|()| dns::read_framed(&stream)).map_err(dropped)
    };
    // With an OPT record that holds padding (RFC 7830).
    let padded = |len: usize| {
        let padding = (len - query.len() - 15) as u16;
        let words = [41, 4096, 0, 0, padding + 4, 12, padding].map(u16::to_be_bytes).concat();
        let mut padded = [&query[..], &[0], &words, &vec![0; padding.into()]].concat();
        padded[11] = 1;
        padded
    };
    let questions = |count: usize| {
        let mut several = [&query[..12], &query[12..].repeat(count)].concat();
        several[5] = count as u8;
        exchange(&socket, &several).map(drop)
    };
    assert_sizes(&[
        ("over UDP", 1500, "dropped", &|len| exchange(&socket, &padded(len)).map(drop)),
        ("over TCP", 1500, "dropped", &|len| over_tcp(&padded(len)).map(drop)),
        ("questions", 1, "dropped", &questions),
    ]);
    assert_eq!(node.json("status")["malformed_dns"], 3);
}

fn lookups_and_connections_queue_beyond_64() {
    let mute = Server::udp("127.0.13.1:53");
    let settings = guest::file("nameserver 127.0.13.1\noptions timeout:30\n");
    let node = capped(&format!("resolv_conf = '{settings}'"));
    let [session, other] = [(); 2].map(|()| under(&node, "allow = { net = '*.slow.test:443' }"));
    let (socket, query) = (inside(&session.cgroup, resolver), dns::query("any.test", A));
    for index in 0..65 {
        socket.send(&dns::query(&format!("host-{index:02}.slow.test"), A)).unwrap();
    }
    let asked = || {
        let number = |query: &String| Some(query.split_once("host-")?.1[..2].to_owned());
        mute.received().iter().filter_map(number).collect::<BTreeSet<_>>().len()
    };
    wait_until("the lookups wait", || asked() >= 64);
    thread::sleep(MOMENT);
    assert_eq!(asked(), 64);
    exchange(&inside(&other.cgroup, resolver), &query).unwrap();

    let connect = |_| TcpStream::connect(RESOLVER).unwrap();
    let mut streams: Vec<_> = inside(&session.cgroup, || (0..65).map(connect).collect());
    assert_fills(64, "dropped", |index| {
        streams[index].set_read_timeout(Some(2 * MOMENT)).unwrap();
        dns::write_framed(&streams[index], &query).unwrap();
        dns::read_framed(&streams[index]).map_err(dropped)
    });
    streams.remove(0);
    dns::read_framed(&streams[63]).unwrap();
}

fn a_session_has_dns_in_16_namespaces() {
    let node = capped("");
    let (session, query) = (under(&node, NOTHING), dns::query("any.test", A));
    let look_up = |is_new| {
        if is_new {
            unshare(CloneFlags::CLONE_NEWNET).unwrap();
            sh("ip link set lo up");
        }
        let attempt = || {
            let socket = UdpSocket::bind("127.0.0.1:0")?;
            socket.connect(RESOLVER)?;
            Ok(socket)
        };
        // The daemon learns of a namespace from the first attempt in it.
        let answered = (0..30).find_map(|_| {
            thread::sleep(MOMENT / 10);
            attempt().map_err(dropped).ok().filter(|socket| exchange(socket, &query).is_ok())
        });
        answered.ok_or("no DNS".to_owned())
    };
    inside(&session.cgroup, || {
        assert_fills(16, "no DNS", |index| {
            thread::scope(|scope| scope.spawn(|| look_up(index > 0)).join().unwrap())
        })
    });
}

fn a_new_namespace_waits_for_the_daemon_a_second_in_ten() {
    let node = capped("");
    let session = under(&node, NOTHING);
    unshare(CloneFlags::CLONE_NEWNET).unwrap();
    sh("ip link set lo up");
    let socket = inside(&session.cgroup, || UdpSocket::bind("127.0.0.1:0").unwrap());
    let waits = while_stopped(&node, || {
        let start = Instant::now();
        [0, 2, 9, 11].map(|second| {
            thread::sleep((second * MOMENT).saturating_sub(start.elapsed()));
            let (asked, refusal) = (Instant::now(), socket.connect(RESOLVER).unwrap_err());
            assert_eq!(refusal.raw_os_error(), Some(libc::ECONNREFUSED));
            asked.elapsed().as_millis()
        })
    });
    // On a fast CPU the kernel's bound on a loop ends the wait before the second does.
    assert!(matches!(waits, [100..1500, ..100, ..100, 100..1500]), "{waits:?}");
    inside(&session.cgroup, || {
        wait_until("the daemon comes", || socket.connect(RESOLVER).is_ok());
        exchange(&socket, &dns::query("any.test", A)).unwrap();
    });
}

fn search_lists_are_read_and_remembered_only_so_far() {
    let settings = guest::file("");
    let node = capped(&format!("resolv_conf = '{settings}'"));
    let with_settings = |len| {
        fs::write(&settings, stretched("options ndots:5\n#~\nsearch corp.test", len)).unwrap();
        inside(&under(&node, NOTHING).cgroup, resolver)
    };
    // The search list's guess at another name gets no address.
    let is_guess = |socket: &UdpSocket, name: &str| {
        let reply = exchange(socket, &dns::query(name, A)).unwrap();
        dns::address_in(&reply).map_or(Ok(()), |_| Err("resolved".to_owned()))
    };
    let read = |len| is_guess(&with_settings(len), "a.b.corp.test");
    let remembered = |count: usize| {
        let socket = with_settings(100);
        for index in 0..count {
            is_guess(&socket, &format!("host-{index}.b.corp.test.corp.test")).unwrap();
        }
        is_guess(&socket, "host-0.b.corp.test").map_or(Ok(()), |()| Err("forgotten".to_owned()))
    };
    assert_sizes(&[
        ("a resolv.conf", 16 << 10, "resolved", &read),
        ("expansions", 64, "forgotten", &remembered),
    ]);
}

fn a_udp_socket_remembers_32_destinations() {
    let (node, server) = (capped(""), Server::udp("0.0.0.0"));
    let port = server.port();
    let session = under(&node, &format!("allow = {{ net = 'udp://127.0.14.0/24:{port}' }}"));
    let mut probe = session.probe();
    probe.open(server.address, libc::SOCK_DGRAM).unwrap();
    let mut uses_after = |hosts: std::ops::RangeInclusive<u8>| {
        for host in hosts {
            probe.call(Op::SendTo(([127, 0, 14, host], port).into(), "x".into())).unwrap();
        }
        session.receipts().committed().count()
    };
    assert_eq!([1..=32, 1..=32, 33..=33, 2..=33, 1..=1].map(&mut uses_after), [32, 32, 33, 33, 34]);
    assert_eq!(server.arrivals(), 98);
}

pub fn resolver() -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(RESOLVER).unwrap();
    socket
}

pub fn exchange(socket: &UdpSocket, query: &[u8]) -> Outcome<Vec<u8>> {
    let mut reply = [0; 512];
    socket.set_read_timeout(Some(2 * MOMENT)).unwrap();
    let len = socket.send(query).and_then(|_| socket.recv(&mut reply)).map_err(dropped)?;
    Ok(reply[..len].into())
}

fn dropped(error: std::io::Error) -> String {
    format!("dropped: {error}")
}
