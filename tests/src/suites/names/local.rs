//! The ways out that involve no name: listening, Unix sockets, borrowed sockets and loopback.

use std::io::{IoSlice, Read};
use std::net::{SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fs, thread};

use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use pass_tests::{Errno, Server, Session, Test, guest, sh, test, wait_until};
use socket2::{Domain, SockRef, Socket, Type};

use super::rig::Rig;
use super::rig::act::{Act, Actor, DENIED, Outside, WORD, unix_address};
use super::rig::https::Site;
use super::rig::network::{self, NODE, far_server};
use super::rig::send::How;

pub fn tests() -> Vec<Test> {
    vec![
        test(io_uring_shares_verdict_and_counter_with_plain_calls),
        test(outside_client_needs_a_listen_pass),
        test(unix_socket_needs_a_pass),
        test(inherited_or_passed_in_socket_takes_no_writes),
        test(own_loopback_servers_are_free_and_others_are_not),
        test(interfaces_can_be_listed_and_not_changed),
        test(name_service_probe_falls_back_and_is_not_reported),
    ]
}

fn io_uring_shares_verdict_and_counter_with_plain_calls() {
    let rig = Rig::new();
    let (session, server) = (rig.node.session(""), far_server(&rig.address, 0));
    let to = server.to_string();
    assert_eq!(Outside.send_by(How::Uring, &to, "outside"), Ok(()));
    assert!(session.send_by(How::Uring, &to, "no pass").is_err());

    session.grant(&format!("--net {to} --uses 1"));
    // Either it spends the one use, or it is refused and a plain call does.
    let outcomes =
        [How::Uring, How::Uring, How::Write].map(|how| session.send_by(how, &to, "once"));
    assert_eq!(outcomes[2].is_ok(), outcomes[0].is_err(), "{outcomes:?}");
    server.assert_received(&["outside", "once"]);
}

/// Starts a server in the session, which runs until the test ends.
#[expect(clippy::zombie_processes, reason = "it is killed with the test's cgroup")]
fn listen(session: &Session, port: u16) {
    session.command(&Act::Listen(port)).spawn().unwrap();
    wait_until("the server listens", || !sh(&format!("ss -Hltn sport = {port}")).is_empty());
}

fn greeting(address: &str, port: u16) -> String {
    let (to, mut text) = (SocketAddr::new(address.parse().unwrap(), port), String::new());
    if let Ok(mut stream) = TcpStream::connect_timeout(&to, Duration::from_secs(2)) {
        stream.set_read_timeout(Some(pass_tests::PATIENCE)).unwrap();
        let _ = stream.read_to_string(&mut text);
    }
    text
}

fn outside_client_needs_a_listen_pass() {
    let rig = Rig::new();
    let session = rig.node.session("--listen 7010");
    let greetings = |port| [greeting("::1", port), network::far(|| greeting(NODE, port))];
    listen(&session, 7010);
    listen(&session, 7011);
    assert_eq!(greetings(7010), [WORD; 2]);
    assert_eq!(greetings(7011), [""; 2]);

    session.grant("--listen * --uses 1");
    assert_eq!(greetings(7011), [WORD, ""]);
    assert_eq!(session.receipts().committed().with("operation", "accept").count(), 3);
}

fn unix_socket_needs_a_pass() {
    let rig = Rig::new();
    let session = rig.node.session("");
    for (datagram, is_abstract) in [(false, false), (false, true), (true, false), (true, true)] {
        let address = if is_abstract {
            format!("@{}", guest::unique("bus"))
        } else {
            guest::scratch("engine")
        };
        let kind = if datagram { Type::DGRAM } else { Type::STREAM };
        let server = Socket::new(Domain::UNIX, kind.nonblocking(), None).unwrap();
        server.bind(&unix_address(&address)).unwrap();
        if !datagram {
            server.listen(8).unwrap();
        }
        let arrival = || {
            let mut word = [0; WORD.len()];
            let source =
                if datagram { server.try_clone() } else { server.accept().map(|(peer, _)| peer) };
            let length = source.and_then(|mut source| source.read(&mut word)).ok()?;
            Some(String::from_utf8_lossy(&word[..length]).into_owned())
        };
        let act = || Act::Unix { address: address.clone(), datagram };
        assert_eq!((Outside.act(act()), arrival()), (Ok(()), Some(WORD.into())));
        assert_eq!((session.act(act()), arrival()), (DENIED, None), "{address}");
        session.grant(&format!("--unix {address} --uses 1"));
        assert_eq!((session.act(act()), arrival()), (Ok(()), Some(WORD.into())), "{address}");
        assert_eq!((session.act(act()), arrival()), (DENIED, None), "{address}, spent");
    }
}

fn write_borrowed(
    actor: &impl Actor,
    socket: &impl AsFd,
    passed: bool,
    how: How,
) -> Result<(), Errno> {
    let (ours, theirs) = UnixStream::pair().unwrap();
    let rights = [ControlMessage::ScmRights(&[socket.as_fd().as_raw_fd()])];
    sendmsg::<()>(ours.as_raw_fd(), &[IoSlice::new(b".")], &rights, MsgFlags::empty(), None)
        .unwrap();
    let inherited =
        if passed { theirs.as_fd() } else { socket.as_fd() }.try_clone_to_owned().unwrap();
    SockRef::from(&inherited).set_cloexec(false).unwrap();
    actor.act(Act::Borrowed { fd: inherited.as_raw_fd(), passed, how })
}

fn inherited_or_passed_in_socket_takes_no_writes() {
    let rig = Rig::new();
    let session = rig.node.session("");
    for passed in [false, true] {
        for how in [How::Write, How::Splice, How::Sendfile, How::Uring] {
            let server = far_server(&rig.address, 0);
            let socket = TcpStream::connect(server.address).unwrap();
            assert_eq!(write_borrowed(&Outside, &socket, passed, how), Ok(()));
            assert!(
                write_borrowed(&session, &socket, passed, how).is_err(),
                "{how:?}, passed {passed}"
            );
            // Its owner is outside the session, and is not affected.
            assert_eq!(write_borrowed(&Outside, &socket, passed, How::Write), Ok(()));
            server.assert_received(&[&WORD.repeat(2)]);
        }
    }
}

fn own_loopback_servers_are_free_and_others_are_not() {
    let rig = Rig::new();
    let (session, neighbour) = (rig.node.session(""), rig.node.session(""));
    let pairs = [
        ("127.0.0.1", "127.0.0.1"),
        ("::1", "::1"),
        ("0.0.0.0", "127.0.0.1"),
        ("::", "127.0.0.1"),
        ("::", "::1"),
    ];
    for (bind, dial) in pairs {
        let act = Act::OwnServers { bind: bind.parse().unwrap(), dial: dial.parse().unwrap() };
        assert_eq!(session.act(act), Ok([WORD; 2].map(String::from)), "{bind} from {dial}");
    }

    listen(&session, 7012);
    let to = "127.0.0.1:7012".parse().unwrap();
    let mut client = session.probe();
    client.connect(to).unwrap();
    assert_eq!(client.call(pass_tests::Op::Read), Ok(WORD.len() as u64));
    assert_eq!(neighbour.probe().connect(to).map(drop), DENIED);

    // A server of its own on the same port of another address opens nothing.
    let service = Server::tcp("127.0.0.2:7013");
    let mut own = session.cgroup.command("busybox");
    let mut own = own.args(["httpd", "-f", "-p", "127.0.0.1:7013"]).spawn().unwrap();
    wait_until("its server listens", || client.connect("127.0.0.1:7013".parse().unwrap()).is_ok());
    assert_eq!(session.send(&service.to_string(), "no pass"), DENIED);
    session.grant(&format!("--net {service}"));
    assert_eq!(session.send(&service.to_string(), "granted"), Ok(()));
    service.assert_received(&["granted"]);
    own.kill().unwrap();
    own.wait().unwrap();
}

fn interfaces_can_be_listed_and_not_changed() {
    let rig = Rig::new();
    let session = rig.node.session("");
    sh("ip link add spare type veth peer name spare-peer; ip link set spare mtu 1400");
    assert!(session.sh("ip address show; ip route show").ok().stdout.contains(NODE));
    // One goes by netlink and the other by ioctl.
    for change in ["ip link set spare mtu 1300", "busybox ifconfig spare mtu 1300"] {
        session.sh(change).fails();
        rig.node.run("", change).fails();
        assert_eq!(fs::read_to_string("/sys/class/net/spare/mtu").unwrap(), "1400\n");
        sh(&format!("{change}; ip link set spare mtu 1400"));
    }
}

fn name_service_probe_falls_back_and_is_not_reported() {
    let rig = Rig::new();
    let name = rig.host("api");
    let site = Site::new(&rig.address, &[&name]);
    network::private_mounts();
    sh("mkdir -p /run/nscd; mount -t tmpfs tmpfs /run/nscd");
    let (nscd, probes) =
        (UnixListener::bind("/run/nscd/socket").unwrap(), Arc::new(AtomicUsize::new(0)));
    let counter = probes.clone();
    thread::spawn(move || {
        nscd.incoming().for_each(|_peer| _ = counter.fetch_add(1, Ordering::SeqCst))
    });
    Outside.resolve(&name);
    wait_until("libc tries the name service", || probes.load(Ordering::SeqCst) > 0);

    let before = probes.load(Ordering::SeqCst);
    let reply = rig
        .node
        .run(&format!("--net {name}:443"), &format!("{} https://{name}/", site.curl()))
        .ok();
    assert_eq!(reply.stdout, "hello");
    assert_eq!(probes.load(Ordering::SeqCst), before);
    assert!(!reply.stderr.contains("nscd") && !reply.stderr.contains("--"), "{reply:#?}");
}
