//! The names that a session looks up, and what the daemon asks of the upstream server for them.

use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::ops::Range;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{fs, thread};

use pass_tests::{DENIED, PATIENCE, Server, Session, Test, guest, test, wait_until};

use super::network::{NOTHING, exchange, resolver};
use super::rig::{capped, dial, inside, under};
use super::rows::{MOMENT, Outcome, assert_fills, assert_refused, assert_waits};
use super::wire::Wire;
use crate::suites::names::rig::dns::{self, A};

const WILDCARD: &str = "--net *.zone.test:7000";
const SERVFAIL: &str = "code 2";

pub fn tests() -> Vec<Test> {
    vec![
        test(sessions_share_262144_names_beyond_their_own_256),
        test(a_route_holds_16_patterns_or_names),
        test(the_latest_256_names_are_kept_fresh),
        test(a_new_pass_resolves_32_earlier_names_and_waits_2_seconds),
        test(a_name_behind_the_proxy_has_a_second_to_prove_private),
        test(a_connection_to_a_dns_server_carries_4096_queries),
    ]
}

fn sessions_share_262144_names_beyond_their_own_256() {
    let node = capped("");
    let greedy = [(); 4].map(|()| under(&node, NOTHING));
    greedy.iter().for_each(|session| look_up_each(session, 0..256 + (1 << 16)));
    assert_refused(look_up(&socket_of(&greedy[0]), "more.zone.test"), SERVFAIL);

    let late = under(&node, NOTHING);
    let socket = socket_of(&late);
    assert_fills(256, SERVFAIL, |index| look_up(&socket, &host(index)));
    assert_refused(look_up(&socket, "more.zone.test"), SERVFAIL);
    assert_eq!(late.receipts().with("reason", "CAPACITY_EXCEEDED").count(), 1);
    greedy[0].close();
    fs::remove_dir(&greedy[0].cgroup.path).unwrap();
    wait_until("there is room again", || look_up(&socket, "more.zone.test").is_ok());
}

fn a_route_holds_16_patterns_or_names() {
    const LISTED: Ipv4Addr = Ipv4Addr::new(127, 0, 15, 1);
    // From the longest to the shortest.
    let names: Vec<_> = (0..17).map(|index| "a.".repeat(17 - index) + "zone.test").collect();
    let node =
        capped(&format!("hosts = '{}'", guest::file(format!("{LISTED} {}", names.join(" ")))));
    // Each host has a port of its own.
    let assert_16_of = |hosts: &[String], by_stand_in: bool| {
        let servers: Vec<_> = hosts.iter().map(|_| Server::tcp(&LISTED.to_string())).collect();
        let flag = |(host, server): (_, &Server)| format!("--net {host}:{} ", server.port());
        let session = node.session(&hosts.iter().zip(&servers).map(flag).collect::<String>());
        let stand_in = look_up(&socket_of(&session), &names[0]).unwrap();
        let (address, mut probe) = (if by_stand_in { stand_in } else { LISTED }, session.probe());
        for server in &servers[..16] {
            probe.tcp((address, server.port()).into(), "granted").unwrap();
            server.assert_received(&["granted"]);
        }
        assert_eq!(probe.tcp((address, servers[16].port()).into(), "unused"), DENIED);
        assert_eq!(servers[16].arrivals(), 0);
    };
    let wildcards = names[1..].iter().map(|name| format!("*.{name}"));
    assert_16_of(&[names[0].clone()].into_iter().chain(wildcards).collect::<Vec<_>>(), true);
    assert_16_of(&names, false);
}

fn the_latest_256_names_are_kept_fresh() {
    let upstream = Upstream::at("127.0.13.2");
    let node = capped(&upstream.config);
    let session = node.session(WILDCARD);
    look_up_each(&session, 0..257);
    thread::sleep(MOMENT);
    let (start, _) = (Instant::now(), upstream.take_counts(0));
    thread::sleep(5 * MOMENT);
    let (counts, most) = (upstream.take_counts(257), start.elapsed().as_secs() as usize + 1);
    assert_eq!(counts[0], 0);
    assert!(counts[1..].iter().all(|count| (1..=most).contains(count)), "{counts:?}");
    look_up_each(&session, 0..1);
    assert_ne!(upstream.take_counts(1), [0]);
}

fn a_new_pass_resolves_32_earlier_names_and_waits_2_seconds() {
    let upstream = Upstream::at("127.0.13.3");
    let node = capped(&upstream.config);
    let [prompt, slow] = [(); 2].map(|()| node.session(""));
    look_up_each(&prompt, 0..33);
    look_up_each(&slow, 0..33);
    prompt.grant(WILDCARD);
    let asked: Vec<_> = upstream.take_counts(33).iter().map(|count| *count > 0).collect();
    assert_eq!(asked, [vec![false], vec![true; 32]].concat());
    look_up_each(&prompt, 0..1);
    assert_ne!(upstream.take_counts(1), [0]);

    *upstream.delay.lock().unwrap() = PATIENCE;
    assert_waits(Instant::now(), &[("the addresses", 2, &|| drop(slow.grant(WILDCARD)))]);
}

fn a_name_behind_the_proxy_has_a_second_to_prove_private() {
    let (upstream, (heard, heads)) = (Upstream::at("127.0.13.4"), mpsc::channel());
    let port = Wire::serve(move |wire| {
        heard.send(wire.receive().unwrap().head).unwrap();
        // The second is the server's greeting.
        wire.send("HTTP/1.1 200 OK\r\n\r\n".repeat(2)).wait_until_closed();
    });
    let node = capped(&format!("{}[proxy]\nurl = 'http://127.0.0.1:{port}'", upstream.config));
    let session = node.session("--net *:7000");
    let answered_after = |milliseconds| {
        *upstream.delay.lock().unwrap() = Duration::from_millis(milliseconds);
        dial(&session, format!("after-{milliseconds}.zone.test:7000"), 1)[0].answer()
    };
    assert_refused(answered_after(700), "closed");
    answered_after(1300).unwrap();
    let heads: Vec<_> = heads.try_iter().collect();
    assert!(matches!(&heads[..], [only] if only.starts_with("CONNECT after-1300.")), "{heads:?}");
}

fn a_connection_to_a_dns_server_carries_4096_queries() {
    const ADDRESS: &str = "127.0.13.5";
    let (udp, tcp) = (UdpSocket::bind((ADDRESS, 53)), TcpListener::bind((ADDRESS, 53)));
    let (udp, tcp, (heard, held)) = (udp.unwrap(), tcp.unwrap(), mpsc::channel());
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((len, peer)) = udp.recv_from(&mut query) {
            let mut truncated = question(&query[..len]);
            truncated[2] |= 2;
            udp.send_to(&truncated, peer).unwrap();
        }
    });
    thread::spawn(move || {
        for (number, stream) in tcp.incoming().flatten().map(Arc::new).enumerate() {
            let heard = heard.clone();
            thread::spawn(move || {
                while let Ok(query) = dns::read_framed(&stream) {
                    heard.send((number, stream.clone(), query)).unwrap();
                }
            });
        }
    });
    let node = capped(&config_for(ADDRESS));
    // A socket has 64 lookups waiting, and a lookup asks for both families.
    let sockets = [(); 33].map(|()| socket_of(&node.session(WILDCARD)));
    let mut queries = Vec::new();
    for index in 0..=2048 {
        sockets[index / 64].send(&dns::query(&host(index), A)).unwrap();
        queries.extend([(); 2].map(|()| held.recv_timeout(PATIENCE).unwrap()));
    }
    // The first lookup's two queries may each open one.
    let carried = |number| queries.iter().filter(|(connection, ..)| *connection == number).count();
    assert_eq!(carried(0).max(carried(1)), 4096);

    for (socket, queries) in [(&sockets[0], &queries[2..4]), (&sockets[32], &queries[4096..])] {
        for (_, stream, query) in queries {
            dns::write_framed(stream, &answer(query)).unwrap();
        }
        let mut reply = [0; 512];
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let len = socket.recv(&mut reply).unwrap();
        assert!(dns::address_in(&reply[..len]).is_some());
    }
}

/// A DNS server that gives every name one private address, not to be cached.
struct Upstream {
    config: String,
    delay: Arc<Mutex<Duration>>,
    asked: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Upstream {
    fn at(address: &str) -> Self {
        let socket = Arc::new(UdpSocket::bind((address, 53)).unwrap());
        socket2::SockRef::from(&*socket).set_recv_buffer_size(4 << 20).unwrap();
        let upstream =
            Self { config: config_for(address), delay: <_>::default(), asked: <_>::default() };
        let (delay, asked) = (upstream.delay.clone(), upstream.asked.clone());
        thread::spawn(move || {
            let mut query = [0; 512];
            while let Ok((len, peer)) = socket.recv_from(&mut query) {
                let (socket, reply) = (socket.clone(), answer(&query[..len]));
                asked.lock().unwrap().push(question(&query[..len]).split_off(12));
                let delay = *delay.lock().unwrap();
                let send = move || {
                    thread::sleep(delay);
                    socket.send_to(&reply, peer).unwrap();
                };
                if delay.is_zero() { send() } else { drop(thread::spawn(send)) }
            }
        });
        upstream
    }

    /// How often each of the first hosts' IPv4 address was asked for since the last call.
    fn take_counts(&self, hosts: usize) -> Vec<usize> {
        let asked = std::mem::take(&mut *self.asked.lock().unwrap());
        let count = |query: Vec<u8>| asked.iter().filter(|asked| **asked == query[12..]).count();
        (0..hosts).map(|index| count(dns::query(&host(index), A))).collect()
    }
}

fn config_for(server: &str) -> String {
    format!(
        "resolv_conf = '{}'\n",
        guest::file(format!("nameserver {server}\noptions timeout:30\n"))
    )
}

/// A reply that holds only the query's question.
fn question(query: &[u8]) -> Vec<u8> {
    let end = 12 + query[12..].iter().position(|byte| *byte == 0).unwrap() + 5;
    [&query[..2], &[0x81, 0x80, 0, 1, 0, 0, 0, 0, 0, 0], &query[12..end]].concat()
}

fn answer(query: &[u8]) -> Vec<u8> {
    let mut reply = question(query);
    if reply.ends_with(&[0, A as u8, 0, 1]) {
        reply[7] = 1;
        reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4, 10, 77, 31, 1]);
    }
    reply
}

fn host(index: usize) -> String {
    format!("host-{index}.zone.test")
}

fn socket_of(session: &Session) -> UdpSocket {
    inside(&session.cgroup, resolver)
}

fn look_up(socket: &UdpSocket, name: &str) -> Outcome<Ipv4Addr> {
    let reply = exchange(socket, &dns::query(name, A))?;
    dns::address_in(&reply).ok_or_else(|| format!("code {}", reply[3] & 0xf))
}

#[track_caller]
fn look_up_each(session: &Session, hosts: Range<usize>) {
    let socket = socket_of(session);
    for index in hosts {
        look_up(&socket, &host(index)).unwrap();
    }
}
