//! Two names on one address and a pass for one: what the server gets, however the hello is sent.

use std::io::Read;
use std::net::TcpListener;
use std::{fs, thread};

use pass_tests::{Errno, Server, Session, Test, guest, test, wait_until};
use socket2::{SockFilter, SockRef};

use super::rig::Rig;
use super::rig::act::{Act, Actor, DENIED, Outside};
use super::rig::network::{self, far_server};
use super::rig::send::How;
use super::rig::tls::{
    CHANGE_CIPHER_SPEC, extension, hello, message, record, records, server_names,
};

pub fn tests() -> Vec<Test> {
    vec![
        test(only_the_granted_name_passes_however_the_hello_is_cut),
        test(other_name_is_stopped_by_whichever_call_sends_it),
        test(absent_repeated_and_malformed_names_are_stopped),
        test(second_hello_must_repeat_the_name),
        test(retransmitted_hello_is_the_one_that_was_checked),
        test(tls_is_required_on_443_and_checked_elsewhere),
        test(quic_to_a_name_is_refused_at_once),
    ]
}

/// A server with two names of one length, and a session with a pass for the good one.
struct Shared {
    rig: Rig,
    good: String,
    evil: String,
    to: String,
    server: Server,
    session: Session,
}

impl Shared {
    fn new() -> Self {
        let rig = Rig::new();
        let (good, evil, server) =
            (rig.host("good"), rig.host("evil"), far_server(&rig.address, 443));
        let to = format!("{good}:443");
        let session = rig.node.session(&format!("--net {to}"));
        Self { rig, good, evil, to, server, session }
    }

    /// Sends, and returns the outcome with what the server got.
    fn attempt(&self, actor: &impl Actor, how: How, bytes: &[u8]) -> (Result<(), Errno>, String) {
        let before = self.server.arrivals();
        (actor.send_by(how, &self.to, bytes), self.server.received()[before..].concat())
    }

    #[track_caller]
    fn assert_passes(&self, actor: &impl Actor, how: How, bytes: &[u8]) {
        let whole = String::from_utf8_lossy(bytes).into_owned();
        assert_eq!(self.attempt(actor, how, bytes), (Ok(()), whole), "{how:?}");
    }

    /// The client gets an error rather than a wait, and the server less than was sent.
    #[track_caller]
    fn assert_stopped(&self, how: How, bytes: &[u8]) {
        let (outcome, got) = self.attempt(&self.session, how, bytes);
        assert!(got != String::from_utf8_lossy(bytes) && !got.contains("evil"), "{how:?}: {got:?}");
        assert!(outcome.is_err_and(|errno| errno != Errno(libc::EAGAIN)), "{how:?}: {outcome:?}");
    }
}

fn only_the_granted_name_passes_however_the_hello_is_cut() {
    let shared = Shared::new();
    // A post-quantum key share before the name, and a browser's placeholder ECH after it.
    let large = |name: &str| {
        message(&[extension(51, &[5; 3000]), server_names(&[name]), extension(0xfe0d, &[6; 200])])
    };
    let small = |name: &str| message(&[server_names(&[name])]);
    let cuts: [(fn(&str) -> _, _, _); 6] = [
        (small, 1 << 14, How::Write),
        (small, 1 << 14, How::Pieces(1)),
        (small, 5, How::Write),
        (small, 1, How::Pieces(7)),
        (large, 1 << 14, How::Write),
        (large, 512, How::Pieces(700)),
    ];
    for (message, size, how) in cuts {
        shared.assert_passes(&shared.session, how, &records(&message(&shared.good), size));
        shared.assert_stopped(how, &records(&message(&shared.evil), size));
    }
    assert_eq!(shared.session.receipts().denied().with("reason", "NO_PASS").count(), 6);
}

fn other_name_is_stopped_by_whichever_call_sends_it() {
    let shared = Shared::new();
    shared.assert_passes(&shared.session, How::Write, &hello(&shared.good));
    for how in How::UNUSUAL {
        shared.assert_passes(&Outside, how, &hello(&shared.evil));
    }
    for how in How::UNUSUAL {
        shared.assert_stopped(how, &hello(&shared.evil));
    }
}

fn absent_repeated_and_malformed_names_are_stopped() {
    let shared = Shared::new();
    let (good, evil) = (shared.good.as_str(), shared.evil.as_str());
    let counted = || shared.rig.node.json("status")["malformed_hellos"].as_u64().unwrap();
    shared.assert_passes(&shared.session, How::Write, &hello(good));
    let before = counted();
    let streams = [
        record(22, &message(&[])),
        record(22, &message(&[extension(21, &[0; 40])])),
        record(22, &message(&[server_names(&[good, evil])])),
        record(22, &message(&[server_names(&[good]), server_names(&[evil])])),
        record(22, &message(&[server_names(&[good]), vec![0]])),
        hello(&good[..good.len() - 1]),
        hello(&format!("{good}.evil.test")),
        [record(21, &[1, 90]), hello(evil)].concat(),
    ];
    for stream in streams {
        shared.assert_stopped(How::Write, &stream);
        shared.assert_stopped(How::Pieces(3), &stream);
    }
    wait_until("malformed hellos are counted", || counted() > before);
}

fn second_hello_must_repeat_the_name() {
    let shared = Shared::new();
    let early = record(22, &message(&[server_names(&[&shared.good]), extension(42, &[])]));
    let openings = [
        hello(&shared.good),
        [&hello(&shared.good), CHANGE_CIPHER_SPEC].concat(),
        [&early, CHANGE_CIPHER_SPEC, &record(23, &[9; 100])].concat(),
    ];
    for opening in openings {
        let then = |name| [opening.clone(), hello(name)].concat();
        for how in [How::Write, How::Pieces(opening.len())] {
            shared.assert_passes(&shared.session, how, &then(&shared.good));
            shared.assert_stopped(how, &then(&shared.evil));
        }
    }
}

/// `sendfile` lends TCP the file's pages, so a retransmission carries what they hold by then.
fn retransmitted_hello_is_the_one_that_was_checked() {
    let rig = Rig::new();
    let (good, evil) = (hello(&rig.host("good")), hello(&rig.host("evil")));
    let to = format!("{}:443", rig.name("good"));
    let path = guest::file("");
    let session = rig.node.session(&format!("--net {to} --write {path}"));
    let listener = network::far(|| TcpListener::bind((rig.address.as_str(), 443)).unwrap());
    // Drops segments longer than a TCP header can be. Accepted sockets inherit it.
    let filter = [
        SockFilter::new((libc::BPF_LD | libc::BPF_LEN) as u16, 0, 0, 0),
        SockFilter::new((libc::BPF_JMP | libc::BPF_JGT) as u16, 0, 1, 60),
        SockFilter::new(libc::BPF_RET as u16, 0, 0, 0),
        SockFilter::new(libc::BPF_RET as u16, 0, 0, u32::MAX),
    ];
    SockRef::from(&listener).attach_filter(&filter).unwrap();

    let after_loss =
        |actor: &(dyn Fn(Act) -> Result<(), Errno> + Sync), act, ready: &dyn Fn() -> bool| {
            thread::scope(|scope| {
                scope.spawn(|| actor(act));
                let (mut stream, mut got) = (listener.accept().unwrap().0, Vec::new());
                wait_until("the first transmission is lost", ready);
                SockRef::from(&stream).detach_filter().unwrap();
                stream.set_read_timeout(Some(std::time::Duration::from_secs(10))).unwrap();
                let _ = stream.read_to_end(&mut got);
                got
            })
        };
    let changing = |actor: &(dyn Fn(Act) -> Result<(), Errno> + Sync)| {
        fs::write(&path, &good).unwrap();
        let act = Act::SendAndChange { to: to.clone(), path: path.clone(), change: evil.clone() };
        after_loss(actor, act, &|| fs::read(&path).unwrap() == evil)
    };
    assert_eq!(changing(&|act| Outside.act(act)), evil);

    let plain = Act::Send { to: to.clone(), bytes: good.clone(), how: How::Write };
    let resent = || pass_tests::sh(&format!("ss -Htni dst {}", rig.address)).contains("retrans:");
    assert_eq!(after_loss(&|act| session.act(act), plain, &resent), good);
    let got = changing(&|act| session.act(act));
    assert!(good.starts_with(&got), "{:?}", String::from_utf8_lossy(&got));
}

fn tls_is_required_on_443_and_checked_elsewhere() {
    let mut shared = Shared::new();
    let (good, evil) = (hello(&shared.good), hello(&shared.evil));
    let request = format!("GET / HTTP/1.1\r\nHost: {}\r\n\r\n", shared.evil);
    shared.assert_passes(&shared.session, How::Write, &good);
    shared.assert_stopped(How::Write, request.as_bytes());

    for scheme in ["tls://", ""] {
        shared.server = far_server(&shared.rig.address, 0);
        shared.to = format!("{}:{}", shared.good, shared.server.port());
        shared.session.grant(&format!("--net {scheme}{} --uses 9", shared.to));
        shared.assert_passes(&shared.session, How::Write, &good);
        shared.assert_stopped(How::Write, &evil);
        for other in [&b"SSH-2.0-client\r\n"[..], &[0x16; 3000]] {
            match scheme {
                "" => shared.assert_passes(&shared.session, How::Write, other),
                _ => shared.assert_stopped(How::Write, other),
            }
        }
    }
}

fn quic_to_a_name_is_refused_at_once() {
    let shared = Shared::new();
    let quic = network::far(|| Server::udp(&shared.server.to_string()));
    let mut bytes = vec![0xc0, 0, 0, 0, 1];
    bytes.resize(1200, 0);
    let initial = || Act::Datagram { to: shared.to.clone(), bytes: bytes.clone() };
    assert_eq!(Outside.act(initial()), Ok(()));
    assert_eq!(shared.session.act(initial()), DENIED);
    assert_eq!(quic.arrivals(), 1);
    shared.assert_passes(&shared.session, How::Write, &hello(&shared.good));
}
