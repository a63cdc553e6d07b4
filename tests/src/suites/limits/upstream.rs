//! Servers and proxies that are slow, or say too much.

use std::sync::{Arc, Barrier, Mutex};
use std::time::Instant;

use pass_tests::{Run, Test, test, wait_until};

use super::rig::{capped, dial, under};
use super::rows::{assert_refused, assert_sizes, assert_waits, stretched};
use super::wire::Wire;
use crate::suites::gateway::lab::{Agent, CURL, Lab};
use crate::suites::names::rig::{Rig, network};

pub fn tests() -> Vec<Test> {
    vec![
        test(a_server_has_10_seconds_to_connect_and_10_for_its_handshake),
        test(at_most_128_connections_idle_for_30_seconds),
        test(a_proxys_answer_is_short_and_prompt),
    ]
}

fn a_server_has_10_seconds_to_connect_and_10_for_its_handshake() {
    const SILENT: &str = "10.77.30.1";
    let lab = Lab::new().on(capped(&Rig::config()));
    network::silence(SILENT);
    let (dead, mute) =
        (lab.rig.host_at("dead", &[SILENT]), network::far_server(&lab.rig.address, 8443));
    let urls = [format!("http://{dead}/"), lab.spell("https://HOST:8443/")];
    let rule =
        format!("allow = {{ http = {:?} }}", urls.each_ref().map(|url| format!("GET {url}")));
    let agent = Agent { session: under(lab.node(), &rule) };
    let curls = urls.map(|url| {
        Mutex::new(lab.script(&agent, &format!("{CURL} -o /dev/null -w '%{{http_code}}' {url}")))
    });
    let get = |index: usize| assert_eq!(curls[index].lock().unwrap().reply().ok().stdout, "502");
    assert_waits(
        Instant::now(),
        &[("connecting", 10, &|| get(0)), ("a handshake", 10, &|| get(1))],
    );
    assert_eq!(mute.arrivals(), 1);
}

fn at_most_128_connections_idle_for_30_seconds() {
    let (node, closed) = (capped(""), Arc::new(Mutex::new(0)));
    let (all_came, count) = (Barrier::new(129), closed.clone());
    let port = Wire::serve(move |wire| {
        wire.receive();
        all_came.wait();
        wire.send_with("HTTP/1.1 200 OK", "").wait_until_closed();
        *count.lock().unwrap() += 1;
    });
    let session = under(&node, &format!("allow = {{ http = 'GET http://127.0.0.1:{port}/*' }}"));
    let (wires, start) = (dial(&session, ("127.0.0.1", port), 129), Instant::now());
    let request = format!("GET / HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\n\r\n");
    wires.iter().for_each(|wire| _ = wire.send(&request));
    wires.iter().for_each(|wire| _ = wire.answer().unwrap());
    let closed = |count| wait_until("connections close", || *closed.lock().unwrap() >= count);
    assert_waits(
        start,
        &[
            ("one too many", 0, &|| closed(1)),
            ("the next", 30, &|| closed(2)),
            ("all", 30, &|| closed(129)),
        ],
    );
}

fn a_proxys_answer_is_short_and_prompt() {
    let answer = Arc::new(Mutex::new(String::new()));
    let said = answer.clone();
    let port = Wire::serve(move |wire| {
        wire.receive();
        let answer = said.lock().unwrap().clone();
        wire.send(answer).wait_until_closed();
    });
    let node = capped(&format!("[proxy]\nurl = 'http://127.0.0.1:{port}'"));
    let session = under(&node, "allow = { net = 'tcp://far.test:7000' }");
    let through = |head: String| {
        // What follows the proxy's answer is the server's greeting.
        let greeting = if head.is_empty() { "" } else { "HTTP/1.1 200 OK\r\n\r\n" };
        *answer.lock().unwrap() = head + greeting;
        dial(&session, "far.test:7000", 1)[0].answer().map(drop)
    };
    let with = |headers: &str| format!("HTTP/1.1 200 OK\r\n{headers}\r\n");
    assert_sizes(&[
        ("an answer", 16 << 10, "closed", &|len| through(stretched(with("A: ~\r\n"), len))),
        ("headers", 100, "closed", &|count| through(with(&"A: b\r\n".repeat(count)))),
    ]);
    let wait = || assert_refused(through(String::new()), "closed");
    assert_waits(Instant::now(), &[("an answer", 30, &wait)]);
}
