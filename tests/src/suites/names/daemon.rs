//! The resolver under floods, bad input, new settings and `kill -9`.

use std::{fs, thread};

use pass_tests::{Node, Test, guest, test, wait_until};

use super::rig::act::{Act, Actor, DENIED};
use super::rig::https::{HALF, Site};
use super::rig::network::far_server;
use super::rig::{Rig, dns, tls};

pub fn tests() -> Vec<Test> {
    vec![
        test(session_works_after_100_000_names_and_its_neighbour_throughout)
            .on_any_kernel()
            .deadline(600),
        test(download_and_stand_ins_outlive_the_daemon).deadline(300),
        test(names_are_bounded_per_session_and_settings_are_followed).on_any_kernel().deadline(300),
        test(malformed_dns_is_dropped_and_counted),
    ]
}

fn session_works_after_100_000_names_and_its_neighbour_throughout() {
    let rig = Rig::new();
    let (server, flooded) = (far_server(&rig.address, 0), guest::unique("flood"));
    let to = format!("{}:{}", rig.host("api"), server.port());
    let [session, neighbour] = [(); 2].map(|()| rig.node.session(&format!("--net {to}")));
    thread::scope(|scope| {
        let flood =
            scope.spawn(|| session.act(Act::Flood { zone: rig.name(&flooded), names: 100_000 }));
        for round in 0.. {
            let lookups = Act::Flood { zone: rig.name(&format!("round{round}")), names: 10 };
            assert_eq!(neighbour.act(lookups), Ok(10));
            assert_eq!(neighbour.send(&to, "neighbour"), Ok(()));
            if flood.is_finished() {
                break;
            }
            thread::sleep(std::time::Duration::from_secs(2));
        }
        assert_eq!(flood.join().unwrap(), Ok(100_000));
    });
    assert_eq!(session.send(&to, "flooder"), Ok(()));
    assert_eq!(server.received().last().unwrap(), "flooder");
    assert!(!dns::saw(&flooded));
}

fn download_and_stand_ins_outlive_the_daemon() {
    let rig = Rig::new();
    let mut node = Node::with_config(&Rig::config());
    let (good, evil, later) = (rig.host("good"), rig.host("evil"), rig.host("later"));
    let (site, file) = (Site::new(&rig.address, &[&good]), guest::file(""));
    let server = far_server(&rig.address, 8443);
    let session = node.session(&format!("--net {good}:443 --net tls://{good}:8443 --write {file}"));
    let stand_ins = [&good, &evil].map(|name| session.resolve(name));
    let greet =
        |index: usize, name| session.send(&format!("{}:8443", stand_ins[index]), tls::hello(name));

    thread::scope(|scope| {
        let curl = scope
            .spawn(|| session.sh(&format!("{} -N -o {file} https://{good}/halves", site.curl())));
        wait_until("half has come", || fs::metadata(&file).unwrap().len() == HALF as u64);
        node.kill();
        site.release();
        curl.join().unwrap().ok();
    });
    assert!(fs::read(&file).unwrap() == [vec![b'1'; HALF], vec![b'2'; HALF]].concat());
    assert_eq!((greet(0, &good), greet(1, &evil)), (Ok(()), DENIED));

    node.start();
    // A new name first, which would take an old stand-in if those were forgotten.
    assert!(!stand_ins.contains(&session.resolve(&later)));
    assert_eq!([&good, &evil].map(|name| session.resolve(name)), stand_ins);
    assert_eq!((greet(0, &good), greet(1, &evil)), (Ok(()), DENIED));
    assert_eq!(server.arrivals(), 2);
    assert_eq!(session.receipts().denied().with("target", format!("{evil}:8443")).count(), 2);
}

/// Two subjects in one test, because a node of its own is slow to start.
fn names_are_bounded_per_session_and_settings_are_followed() {
    let rig = Rig::new();
    let (settings, hosts) = (guest::file(format!("nameserver {}\n", rig.address)), guest::file(""));
    let node = Node::with_config(&format!(
        "max_names_per_session = 100\nresolv_conf = \"{settings}\"\nhosts = \"{hosts}\"\n"
    ));
    let server = far_server(&rig.address, 0);
    let [listed, served] =
        [rig.name("listed"), rig.host("served")].map(|name| format!("{name}:{}", server.port()));
    let session = node.session(&format!("--net {listed} --net {served}"));
    assert!(session.send(&served, "wrong server").is_err());
    fs::write(&settings, format!("nameserver {}\n", dns::UPSTREAM)).unwrap();
    wait_until("the new server is asked", || session.send(&served, "served").is_ok());
    fs::write(&hosts, format!("{} {}\n", rig.address, rig.name("listed"))).unwrap();
    wait_until("the new entry is used", || session.send(&listed, "listed").is_ok());

    let flood = || Act::Flood { zone: rig.name("flood"), names: 300 };
    for session in [&session, &node.session("")] {
        let answered: usize = session.act(flood()).unwrap();
        assert!((90..=100).contains(&answered), "{answered} names got a stand-in");
    }
    assert_eq!(session.send(&served, "kept"), Ok(()));
    server.assert_received(&["served", "listed", "kept"]);
}

fn malformed_dns_is_dropped_and_counted() {
    let rig = Rig::new();
    let (name, session) = (rig.host("api"), rig.node.session(""));
    let counted = || rig.node.json("status")["malformed_dns"].as_u64().unwrap();
    let (stand_in, before) = (session.resolve(&name), counted());
    let query = dns::query(&name, dns::A);
    let messages = [
        rig.label.as_bytes()[..7].to_vec(),
        query[..query.len() - 3].to_vec(),
        // A name that points at itself.
        [&query[..12], &[0xc0, 12, 0, 1, 0, 1]].concat(),
        dns::query(&format!("{}.{name}", "a".repeat(64)), dns::A),
    ];
    for bytes in messages {
        assert_eq!(
            session.act(Act::Datagram { to: format!("{}:53", dns::UPSTREAM), bytes }),
            Ok(())
        );
    }
    wait_until("all four are counted", || counted() >= before + 4);
    assert_eq!(session.resolve(&name), stand_in);
    assert!(!dns::saw(&rig.label));
}
