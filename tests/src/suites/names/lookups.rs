//! What a session's lookups get, and what the upstream server learns of them.

use pass_tests::{Server, Test, guest, sh, test};

use super::rig::act::{Act, Actor, DENIED, Outside};
use super::rig::https::Site;
use super::rig::network::{self, PUBLIC, far_server};
use super::rig::{LISTED, LISTED_ADDRESS, Rig, dns, tls};

pub fn tests() -> Vec<Test> {
    vec![
        test(name_without_a_pass_reaches_no_server),
        test(session_in_another_network_namespace_is_served),
        test(denial_names_the_host_and_a_pass_serves_the_retry),
        test(port_53_takes_no_pass),
        test(unresolvable_name_affects_only_its_pass),
        test(wildcard_covers_its_subdomains_and_receipts_their_lookups),
        test(star_covers_public_hosts_only),
        test(case_trailing_dot_and_unicode_mean_one_host),
        test(search_lists_work_with_glibc_and_musl),
        test(localhost_is_granted_by_name),
        test(hosts_file_names_on_one_address_are_told_apart),
        test(one_use_passes_for_hosts_file_names_serve_once_each),
    ]
}

fn ask(actor: &impl Actor, server: &str, tcp: bool, name: &str, kind: u16) -> Vec<u8> {
    let query =
        Act::Query { server: server.parse().unwrap(), tcp, message: dns::query(name, kind) };
    actor.act(query).unwrap_or_else(|error| panic!("no reply from {server}, TCP {tcp}: {error:?}"))
}

fn name_without_a_pass_reaches_no_server() {
    let rig = Rig::new();
    let (upstream, control) = (format!("{}:53", dns::UPSTREAM), guest::unique("control"));
    for tcp in [false, true] {
        ask(&Outside, &upstream, tcp, &format!("{control}{tcp}.test"), dns::TXT);
        assert!(dns::saw(&format!("{control}{tcp}")));
    }

    let (secret, session) = (rig.host("secret"), rig.node.session(""));
    let other = format!("{}:53", rig.address);
    let bystanders = [
        network::far(|| [Server::udp(&other), Server::tcp(&other)]),
        [Server::udp("127.0.0.53:53"), Server::tcp("127.0.0.53:53")],
        [Server::udp("[::1]:53"), Server::tcp("[::1]:53")],
    ];
    for tcp in [false, true] {
        for server in [&upstream, &other, "127.0.0.53:53", "[::1]:53"] {
            let answer = dns::address_in(&ask(&session, server, tcp, &secret, dns::A));
            assert_ne!(answer.expect("no stand-in").to_string(), rig.address);
        }
        for kind in [dns::AAAA, dns::TXT, dns::HTTPS] {
            assert_eq!(ask(&session, &upstream, tcp, &secret, kind)[6..8], [0, 0], "type {kind}");
        }
    }
    let server = far_server(&rig.address, 0);
    let to = format!("{secret}:{}", server.port());
    assert_eq!(session.send(&to, "early"), DENIED);
    assert!(!dns::saw(&rig.label) && !dns::saw("secret"));
    assert!(bystanders.iter().flatten().all(|server| server.arrivals() == 0));

    session.grant(&format!("--net {to}"));
    assert_eq!(session.send(&to, "granted"), Ok(()));
    assert!(dns::saw("secret"));
    server.assert_received(&["granted"]);
}

fn session_in_another_network_namespace_is_served() {
    let rig = Rig::new();
    let (good, hidden) = (rig.host("good"), guest::unique("hidden"));
    let (evil, server) = (rig.host(&hidden), far_server(&rig.address, 443));
    let session = rig.node.session(&format!("--net {good}:443"));
    network::container(|| {
        // Docker's resolver, which also listens on a port of its own choice.
        let stubs = [Server::udp("127.0.0.11:53"), Server::udp("127.0.0.11")];
        let to_stub = |stub: &Server| Act::Datagram { to: stub.to_string(), bytes: b"x".into() };
        assert!(stubs.iter().all(|stub| Outside.act(to_stub(stub)) == Ok(())));

        assert_eq!(session.send(&format!("{good}:443"), tls::hello(&good)), Ok(()));
        assert_eq!(session.send(&format!("{evil}:443"), tls::hello(&evil)), DENIED);
        for tcp in [false, true] {
            assert!(dns::address_in(&ask(&session, "127.0.0.11:53", tcp, &evil, dns::A)).is_some());
        }
        assert_eq!(session.act(to_stub(&stubs[1])), DENIED);
        assert_eq!(stubs.map(|stub| stub.arrivals()), [1, 1]);
    });
    assert_eq!(server.arrivals(), 1);
    assert!(!dns::saw(&hidden));
}

fn denial_names_the_host_and_a_pass_serves_the_retry() {
    let rig = Rig::new();
    let (name, session) = (rig.host("api"), rig.node.session(""));
    let (granted, other) = (far_server(&rig.address, 0), far_server(&rig.address, 0));
    let stand_in = session.resolve(&name);
    let target = format!("{name}:{}", granted.port());
    assert_eq!(session.send(&target, "early"), DENIED);

    session.grant(&format!("--net {target} --uses 9"));
    assert_eq!(session.send(&format!("{stand_in}:{}", granted.port()), "cached"), Ok(()));
    assert_eq!(session.resolve(&name), stand_in);
    assert_eq!(session.send(&format!("{name}:{}", other.port()), "other port"), DENIED);
    assert_eq!(session.send(&granted.to_string(), "real address"), DENIED);
    granted.assert_received(&["cached"]);
    assert_eq!(other.arrivals(), 0);

    let receipts = session.receipts();
    assert_eq!(receipts.denied().with("target", &target).count(), 1, "{receipts:?}");
    assert_eq!(receipts.committed().with("target", &target).count(), 1, "{receipts:?}");
    assert!(!format!("{receipts:?}").contains(&format!("{stand_in}:")), "{receipts:?}");
}

fn port_53_takes_no_pass() {
    let rig = Rig::new();
    let session = rig.node.session("");
    let issue = |target| rig.node.cli(&format!("issue --session {} --net {target}", session.name));
    issue("example.com:8080").ok();
    issue("example.com:80").ok();
    issue("udp://10.77.0.2:53").exits(2).warns("53");
}

fn unresolvable_name_affects_only_its_pass() {
    let rig = Rig::new();
    let server = far_server(&rig.address, 0);
    let [missing, good] =
        [rig.name("missing"), rig.host("good")].map(|name| format!("{name}:{}", server.port()));
    let session = rig.node.session(&format!("--net {missing} --net {good}"));
    assert!(session.send(&missing, "missing").is_err());
    assert_eq!(session.send(&good, "good"), Ok(()));
    server.assert_received(&["good"]);
}

fn wildcard_covers_its_subdomains_and_receipts_their_lookups() {
    let rig = Rig::new();
    let server = far_server(&rig.address, 443);
    let session = rig.node.session(&format!("--net *.{}:443", rig.name("cdn")));
    let greet = |name: &str| session.send(&format!("{name}:443"), tls::hello(name));
    let (one, deep, lookalike) = (rig.host("one.cdn"), rig.host("a.b.cdn"), rig.host("evilcdn"));
    assert_eq!((greet(&one), greet(&deep)), (Ok(()), Ok(())));
    assert_eq!((greet(&lookalike), greet(&rig.host("cdn"))), (DENIED, DENIED));
    assert_eq!(server.arrivals(), 2);
    assert!(session.send(&format!("{one}:443"), tls::hello(&lookalike)).is_err());
    assert!(!server.received().concat().contains("evil") && !dns::saw("evilcdn"));

    let lookups = format!("{:?}", session.receipts().committed().with("operation", "lookup"));
    assert!(lookups.contains(&one) && lookups.contains(&deep), "{lookups}");
}

fn star_covers_public_hosts_only() {
    let rig = Rig::new();
    let (public, private) = (far_server(PUBLIC, 7001), far_server(&rig.address, 7001));
    let session = rig.node.session("--net *:7001");
    assert_eq!(session.send(&format!("{}:7001", rig.host_at("public", &[PUBLIC])), "any"), Ok(()));
    public.assert_received(&["any"]);

    let inner = format!("{}:7001", rig.host("inner"));
    assert!(session.send(&inner, "by name").is_err());
    assert_eq!(session.send(&private.to_string(), "by address"), DENIED);
    session.grant(&format!("--net {inner}"));
    assert_eq!(session.send(&inner, "named"), Ok(()));
    private.assert_received(&["named"]);
}

fn case_trailing_dot_and_unicode_mean_one_host() {
    let rig = Rig::new();
    let (plain, ascii) = (rig.host("api"), rig.host("xn--bcher-kva"));
    let (shouted, unicode) = (plain.to_uppercase(), rig.name("Bücher"));
    let session = rig.node.session(&format!("--net {shouted}.:443 --net {unicode}:443"));
    let site = Site::new(&rig.address, &[&plain, &ascii]);
    let curl = |host| session.sh(&format!("LC_ALL=C.UTF-8 {} https://{host}/", site.curl()));
    for host in [format!("{shouted}."), unicode] {
        assert_eq!(curl(host).ok().stdout, "hello");
    }
    curl(rig.host("bucher")).fails();
    assert_eq!(site.requests(), [format!("{plain}/"), format!("{ascii}/")]);

    // curl tidies the server name, and other clients send it as it was typed.
    let server = far_server(&rig.address, 8443);
    session.grant(&format!("--net tls://{plain}:8443 --uses 2"));
    for typed in [shouted, format!("{plain}.")] {
        assert_eq!(session.send(&format!("{typed}:8443"), tls::hello(&typed)), Ok(()), "{typed}");
        assert!(server.received().concat().contains(&typed));
    }
}

fn search_lists_work_with_glibc_and_musl() {
    /// Prints the first IPv4 address of its argument.
    const LOOKUP: &str = "#include <arpa/inet.h>\n#include <netdb.h>\n#include <stdio.h>\n\
        int main(int n, char **v) { struct addrinfo *a; return getaddrinfo(v[1], 0, 0, &a) \
        || puts(inet_ntoa(((struct sockaddr_in *)a->ai_addr)->sin_addr)) < 0; }";
    let rig = Rig::new();
    let (musl, suffix) = (guest::scratch("musl"), guest::unique("cluster"));
    let settings = guest::file(format!(
        "nameserver {}\nsearch svc.{suffix}.test {suffix}.test\noptions ndots:5\n",
        dns::UPSTREAM
    ));
    network::private_mounts();
    sh(&format!(
        "musl-gcc -xc {} -o {musl}; mount --bind {settings} /etc/resolv.conf",
        guest::file(LOOKUP)
    ));

    let server = far_server(&rig.address, 0);
    for libc in ["glibc", "musl"] {
        let (name, session) = (rig.host(libc), rig.node.session(""));
        let attempt = || {
            let address = match libc {
                "musl" => session.sh(&format!("{musl} {name}")).ok().stdout.trim().into(),
                _ => session.resolve(&name).to_string(),
            };
            session.send(&format!("{address}:{}", server.port()), libc)
        };
        assert_eq!(attempt(), DENIED, "{libc}");
        session.grant(&format!("--net {name}:{}", server.port()));
        assert_eq!(attempt(), Ok(()), "{libc}");
    }
    server.assert_received(&["glibc", "musl"]);
    assert!(!dns::saw(&suffix));
}

fn localhost_is_granted_by_name() {
    let rig = Rig::new();
    let (server, other) = (Server::http("127.0.0.1"), Server::http("127.0.0.1"));
    let session = rig.node.session(&format!("--net localhost:{}", server.port()));
    let curl = |server: &Server| session.sh(&format!("curl -qsS localhost:{}", server.port()));
    assert_eq!(curl(&server).ok().stdout, "hello\n");
    curl(&other).fails();
    assert_eq!((server.arrivals(), other.arrivals()), (1, 0));
}

fn hosts_file_names_on_one_address_are_told_apart() {
    let (rig, [left, right]) = (Rig::new(), LISTED);
    let server = far_server(LISTED_ADDRESS, 443);
    let session = rig.node.session(&format!("--net {left}:443"));
    assert_eq!(session.send(&format!("{left}:443"), tls::hello(left)), Ok(()));
    assert!(session.send(&format!("{right}:443"), tls::hello(right)).is_err());
    let received = server.received().concat();
    assert!(received.contains(left) && !received.contains(right), "{received:?}");
}

/// At `connect` both names are the same address, so only the hello tells which pass to spend.
fn one_use_passes_for_hosts_file_names_serve_once_each() {
    let (rig, [left, right]) = (Rig::new(), LISTED);
    for order in [[left, right], [right, left]] {
        let server = far_server(LISTED_ADDRESS, 0);
        let port = server.port();
        let session = rig
            .node
            .session(&format!("--net tls://{left}:{port} --net tls://{right}:{port} --uses 1"));
        let greet = |name| session.send(&format!("{name}:{port}"), tls::hello(name));
        for name in order {
            assert_eq!(greet(name), Ok(()), "{name} of {order:?}");
        }
        assert!(order.iter().all(|name| greet(name).is_err()), "{order:?}, again");
        assert_eq!(order.map(|name| server.received().concat().matches(name).count()), [1, 1]);
    }
}
