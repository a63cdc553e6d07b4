//! The ClientHello scanner against crafted streams, and against rustls as a client and a parser.
//!
//! `PROPTEST_CASES=1000000 PROPTEST_RNG_SEED=7 cargo test --release --test hello` is a long run.

use std::io::Write;
use std::sync::{Arc, LazyLock};

use bytemuck::Zeroable;
use pass_common::hello::Fault::{Malformed, NoName, OtherName, RepeatedName};
use pass_common::hello::Scanner;
use pass_common::hello::Step::{self, Done, More, NotTls, Refuse};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use rustls::crypto::ring;
use rustls::pki_types::PrivateKeyDer;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection, HandshakeKind, ServerConfig, ServerConnection};

const NAME: &str = "good.test";
const CCS: &[u8] = &[20, 3, 3, 0, 1, 1];

#[derive(Debug, PartialEq)]
struct Scan {
    step: Step,
    /// How many bytes came before the one that got the verdict.
    passed: usize,
    name: Vec<u8>,
}

/// Scans as the egress program does, in segments whose sizes cycle through `sizes`.
fn scan_in(stream: &[u8], sizes: &[usize]) -> Scan {
    let mut scanner = Scanner::zeroed();
    let (mut passed, mut step) = (0, More);
    let mut sizes = sizes.iter().cycle();
    while step == More && passed < stream.len() {
        let end = stream.len().min(passed + sizes.next().unwrap());
        while step == More && passed < end {
            passed += scanner.skip((end - passed) as u32) as usize;
            if passed < end {
                step = scanner.feed(stream[passed]);
                passed += usize::from(step == More);
            }
        }
    }
    if step != More {
        assert_eq!((scanner.skip(9), scanner.feed(22)), (0, step), "a verdict is final");
    }
    let (name, padding) = scanner.name().split_at(scanner.name_seen());
    assert!(name.len() <= scanner.name_len() && padding.iter().all(|&byte| byte == 0));
    Scan { step, passed, name: name.to_vec() }
}

fn scan(stream: &[u8]) -> Scan {
    let whole = scan_in(stream, &[1 << 20]);
    assert_eq!(whole, scan_in(stream, &[1]));
    whole
}

#[track_caller]
fn assert_named(stream: &[u8], step: Step) {
    let scan = scan(stream);
    assert_eq!((scan.step, scan.name.as_slice()), (step, NAME.as_bytes()));
}

fn sized(width: usize, body: &[u8]) -> Vec<u8> {
    [&body.len().to_be_bytes()[size_of::<usize>() - width..], body].concat()
}

fn record(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind, 3, 3][..], &sized(2, body)].concat()
}

fn records(messages: &[u8], size: usize) -> Vec<u8> {
    messages.chunks(size).flat_map(|chunk| record(22, chunk)).collect()
}

fn extension(kind: u16, body: &[u8]) -> Vec<u8> {
    [&kind.to_be_bytes()[..], &sized(2, body)].concat()
}

fn names(names: &[&str]) -> Vec<u8> {
    let entries = names.iter().flat_map(|name| [vec![0], sized(2, name.as_bytes())].concat());
    extension(0, &sized(2, &entries.collect::<Vec<_>>()))
}

fn message(tail: &[u8]) -> Vec<u8> {
    let body = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0x13, 1, 1, 0], tail].concat();
    [vec![1], sized(3, &body)].concat()
}

fn hello(extensions: &[Vec<u8>]) -> Vec<u8> {
    message(&sized(2, &extensions.concat()))
}

fn hello_record(name: &str) -> Vec<u8> {
    record(22, &hello(&[names(&[name])]))
}

/// The client's half of real connections: a full handshake, then a resumed one.
#[expect(deprecated, reason = "the other provider is slow to build, and adds only larger keys")]
fn connections(client_tls13: bool, server_tls13: bool, retry: bool, early: bool) -> [Vec<u8>; 2] {
    let versions = |tls13| if tls13 { vec![&TLS13, &TLS12] } else { vec![&TLS12] };
    let identity = rcgen::generate_simple_self_signed([NAME.to_owned()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
    let mut provider = ring::default_provider();
    if retry {
        // The client sends a key share for its first group only.
        provider.kx_groups.remove(0);
    }
    let mut server = ServerConfig::builder_with_provider(provider.into())
        .with_protocol_versions(&versions(server_tls13))
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![identity.cert.der().clone()], key)
        .unwrap();
    server.max_early_data_size = if early { 1000 } else { 0 };
    let mut roots = rustls::RootCertStore::empty();
    roots.add(identity.cert.der().clone()).unwrap();
    let mut client = ClientConfig::builder_with_provider(ring::default_provider().into())
        .with_protocol_versions(&versions(client_tls13))
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    client.enable_early_data = early;
    let (client, server) = (Arc::new(client), Arc::new(server));

    [false, true].map(|resumed| {
        let mut client = ClientConnection::new(client.clone(), NAME.try_into().unwrap()).unwrap();
        let mut server = ServerConnection::new(server.clone()).unwrap();
        assert_eq!(client.early_data().is_some(), early && resumed);
        if let Some(mut data) = client.early_data() {
            data.write_all(b"early request").unwrap();
        }
        client.writer().write_all(b"an ordinary request").unwrap();
        let mut stream = Vec::new();
        while client.wants_write() {
            let (start, mut reply) = (stream.len(), Vec::new());
            client.write_tls(&mut stream).unwrap();
            server.read_tls(&mut &stream[start..]).unwrap();
            server.process_new_packets().unwrap();
            if server.write_tls(&mut reply).unwrap() > 0 {
                client.read_tls(&mut &reply[..]).unwrap();
                client.process_new_packets().unwrap();
            }
        }
        assert!(!server.is_handshaking());
        assert_eq!(client.handshake_kind() == Some(HandshakeKind::Resumed), resumed);
        let hellos = stream.windows(NAME.len()).filter(|bytes| *bytes == NAME.as_bytes()).count();
        assert_eq!(hellos, if retry && !resumed { 2 } else { 1 });
        stream
    })
}

/// Real streams, each with the step at its end.
static REAL: LazyLock<Vec<(Vec<u8>, Step)>> = LazyLock::new(|| {
    let [full, early] = connections(true, true, false, true);
    let others =
        [(false, false, false), (true, false, false), (true, true, false), (true, true, true)]
            .into_iter()
            .flat_map(|(client, server, retry)| connections(client, server, retry, false));
    others.chain([full]).map(|stream| (stream, Done)).chain([(early, More)]).collect()
});

/// Splits a real stream into its first hello, without the record header, and the rest.
fn first_hello(stream: &[u8]) -> (&[u8], &[u8]) {
    stream[5..].split_at(usize::from(u16::from_be_bytes([stream[3], stream[4]])))
}

/// The name that rustls finds, if it accepts the hello.
fn rustls_name(mut stream: &[u8]) -> Option<Option<String>> {
    let mut acceptor = rustls::server::Acceptor::default();
    while acceptor.read_tls(&mut stream).ok()? > 0 {
        if let Some(accepted) = acceptor.accept().ok()? {
            return Some(accepted.client_hello().server_name().map(str::to_owned));
        }
    }
    None
}

#[test]
fn other_protocols_are_not_tls() {
    let openings: [&[u8]; 12] = [
        b"SSH-2.0-client\r\n",
        b"\0\0\0\x08\x04\xd2\x16\x2f",
        b"\x16\0\0\x01\x85\xa6\xff\x01",
        b"\xb6\0\0\x01\x85\xa6\xff\x01",
        b"*1\r\n$4\r\nPING\r\n",
        b"\x10\x0c\0\x04MQTT",
        b"AMQP\0\0\x09\x01",
        b"PRI * HTTP/2.0\r\n",
        b"\x80\x01\0\x01\0\0\0\x04ping",
        b"\x17\0\0\0\0\0\0\0",
        b"\x16\0\0\0\x09\x01\xff\xff\xff",
        b"\x17\x03\x03\xff\xff",
    ];
    let runs = (0..=255).map(|byte| vec![byte; 9]);
    for opening in runs.chain(openings.map(<[u8]>::to_vec)) {
        assert_eq!(scan(&opening).step, NotTls, "{opening:x?}");
    }
}

#[test]
fn nothing_may_precede_the_hello() {
    let fillers = [record(21, &[1, 90]), CCS.to_vec(), record(22, &[]), record(23, &[])];
    for (mut filler, major) in
        fillers.iter().flat_map(|filler| [(filler.clone(), 3), (filler.clone(), 0)])
    {
        filler[1] = major;
        assert_eq!(scan(&[filler, hello_record(NAME)].concat()).step, Refuse(Malformed));
    }
    assert_eq!(scan(&record(22, &[0; 4])).step, Refuse(Malformed));
    assert_eq!(scan(b"\x80\x2e\x01\x03\x03").step, Refuse(NoName), "SSLv2 format");
}

#[test]
fn record_version_does_not_hide_a_hello() {
    let mut stream = hello_record(NAME);
    for major in 0..=255 {
        stream[1] = major;
        assert_named(&stream, More);
    }
}

#[test]
fn large_hello_with_ech_and_grease_gives_its_outer_name() {
    let ech = extension(0xfe0d, &names(&["inner.test"]));
    let large =
        hello(&[extension(0x0a0a, &[]), extension(51, &[0; 65_000]), names(&["GOOD.Test"]), ech]);
    assert_named(&records(&large, 1 << 14), More);
    assert_eq!(scan(&record(22, &[1, 1, 0, 1])).step, Refuse(Malformed));
    assert_eq!(scan(&hello_record(&"a".repeat(253))).name.len(), 253);
}

#[test]
fn a_record_has_18432_bytes_at_most() {
    let after_hello = |len| scan(&[hello_record(NAME), record(23, &vec![0; len])].concat()).step;
    assert_eq!([18_432, 18_433].map(after_hello), [Done, Refuse(Malformed)]);
}

#[test]
fn bad_hello_is_refused_before_a_second_name_in_either_position() {
    let cases = [
        (message(&[]), NoName),
        (hello(&[]), NoName),
        (hello(&[extension(21, &[0; 99])]), NoName),
        (hello(&[names(&[])]), NoName),
        (hello(&[names(&[""])]), NoName),
        (hello(&[names(&[NAME, "#.test"])]), RepeatedName),
        (hello(&[names(&[NAME]), names(&["#.test"])]), RepeatedName),
        (hello(&[names(&[&"#".repeat(254)])]), Malformed),
        (hello(&[names(&[NAME]), vec![0]]), Malformed),
        (hello(&[extension(0, b"\0\x04\x01\0\x01#")]), Malformed),
        (hello(&[extension(0, b"\0\x04\0\0\x02#"), extension(21, &[])]), Malformed),
        (message(&[sized(2, &names(&[NAME])), names(&["#.test"])].concat()), Malformed),
    ];
    for (bad, fault) in cases {
        for before in [vec![], hello_record(NAME)] {
            let stream = [before, record(22, &bad)].concat();
            let scan = scan(&stream);
            assert_eq!(scan.step, Refuse(fault), "{bad:x?}");
            assert!(
                !stream[..=scan.passed].ends_with(b"#") && !stream[..scan.passed].contains(&b'#')
            );
        }
    }
}

#[test]
fn second_hello_must_repeat_the_name() {
    let plain = hello(&[names(&[NAME])]);
    let early = hello(&[names(&[NAME]), extension(42, &[])]);
    let openings = [
        (record(22, &plain), Done),
        ([&record(22, &plain), CCS].concat(), Done),
        ([&record(22, &plain), CCS, CCS, &record(21, &[1, 90]), &record(23, &[])].concat(), Done),
        ([&record(22, &early), CCS, &record(23, &[9; 500]), &record(23, &[9; 500])].concat(), More),
    ];
    for ((opening, end), size) in
        openings.iter().flat_map(|opening| (1..100).map(move |size| (opening, size)))
    {
        let retry =
            |second: &[u8]| [&opening[..], &records(second, size), &record(23, &[9; 53])].concat();
        assert_named(&retry(&plain), *end);
        assert_named(&retry(&hello(&[names(&["evil.test"])])), Refuse(OtherName));
        assert_named(&retry(&hello(&[names(&["good.test.example.com"])])), Refuse(OtherName));
        assert_named(&retry(&hello(&[])), Refuse(NoName));
    }
    assert_named(
        &record(22, &[plain, hello(&[names(&["evil.test"])])].concat()),
        Refuse(OtherName),
    );
}

#[test]
fn hello_cannot_hide_behind_a_false_finished_or_another_record() {
    let (first, evil) = (hello_record(NAME), hello_record("evil.test"));
    assert_named(&[&first, CCS, &record(22, &[0; 40]), &evil].concat(), Refuse(Malformed));
    assert_named(
        &[&first, &record(22, &[1, 0])[..], &record(23, &[9; 53])].concat(),
        Refuse(Malformed),
    );
    let early = record(22, &hello(&[names(&[NAME]), extension(42, &[])]));
    let (start, rest) = (record(22, &evil[5..35]), record(22, &evil[35..]));
    assert_named(&[&early, CCS, &start, &record(23, &[9; 53]), &rest].concat(), Refuse(Malformed));
    assert_named(&[&first[..], b"\x80\x2e\x01\x03\x03"].concat(), Refuse(Malformed));
}

fn config() -> ProptestConfig {
    let mut config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config
}

/// Lengths and types are small numbers, so those make the mutations that get furthest.
fn byte() -> impl Strategy<Value = u8> {
    prop_oneof![0..4u8, 20..25u8, any::<u8>()]
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn real_handshakes_pass_however_they_are_cut(size in 1..400usize, sizes in vec(1..200usize, 1..8)) {
        for (stream, step) in REAL.iter() {
            let (hello, rest) = first_hello(stream);
            let stream = [&records(hello, size), rest].concat();
            let scan = scan_in(&stream, &sizes);
            prop_assert_eq!((scan.step, &scan.name[..]), (*step, NAME.as_bytes()));
        }
    }

    #[test]
    fn encrypted_finished_is_never_refused(
        lead in 0..3usize,
        mut finished in vec(any::<u8>(), 32..=96),
        alert in any::<bool>(),
    ) {
        // Ciphertext that happens to begin like a hello.
        finished[..lead].copy_from_slice(&[1, 0][..lead]);
        let alert = if alert { record(21, &[9; 26]) } else { vec![] };
        let stream = [&hello_record(NAME), CCS, &record(22, &finished), &alert, &record(23, &[9; 30])];
        assert_named(&stream.concat(), Done);
    }

    #[test]
    fn mutated_hello_is_refused_or_read_as_rustls_reads_it(
        which in any::<Index>(),
        size in prop_oneof![Just(1 << 14), 1..300usize],
        edits in vec((any::<Index>(), byte()), 0..5),
        sizes in vec(1..200usize, 1..4),
    ) {
        let mut stream = records(first_hello(&which.get(&REAL).0).0, size);
        for (at, byte) in &edits {
            *at.get_mut(&mut stream) = *byte;
        }
        let (ours, theirs) = (scan(&stream), rustls_name(&stream));
        prop_assert_eq!(&ours, &scan_in(&stream, &sizes));
        prop_assert!(!edits.is_empty() || (ours.step == More && theirs.is_some()));
        if let Some(theirs) = theirs && !matches!(ours.step, Refuse(_)) {
            prop_assert!(ours.step != NotTls && !ours.name.is_empty());
            // rustls reports no name for an address or an invalid one, and no pass holds those.
            let name = String::from_utf8_lossy(&ours.name);
            let valid = rustls::pki_types::DnsName::try_from(&*name).is_ok();
            prop_assert_eq!(theirs.as_deref(), valid.then(|| name.trim_end_matches('.')));
        }
    }

    #[test]
    fn arbitrary_records_get_one_verdict_however_they_are_cut(
        named in any::<bool>(),
        tail in vec((20..25u8, vec(byte(), 0..120)), 0..6),
        sizes in vec(1..50usize, 1..4),
    ) {
        let mut stream = if named { hello_record(NAME) } else { vec![] };
        stream.extend(tail.iter().flat_map(|(kind, body)| record(*kind, body)));
        let whole = scan(&stream);
        prop_assert_eq!(&whole, &scan_in(&stream, &sizes));
        prop_assert!(whole.step != NotTls && (whole.step != Done || whole.name == NAME.as_bytes()));
    }
}
