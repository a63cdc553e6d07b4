//! Bodies that are large or slow, and connections that change their protocol.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use pass_tests::{Run, Test, guest, sh, test, wait_until};

use super::lab::{CURL, Lab};

pub fn tests() -> Vec<Test> {
    vec![
        test(port_of_a_connection_that_was_reset_serves_again_at_once).on_any_kernel(),
        test(large_uploads_stream_or_spool_in_little_memory).on_any_kernel().deadline(600),
        test(slow_clients_time_out_and_hold_up_no_other_session).on_any_kernel(),
        test(response_streams_and_ends_with_its_pass).on_any_kernel(),
        test(revocation_stops_an_upload).on_any_kernel(),
        test(byte_budget_covers_bodies).on_any_kernel(),
        test(upgrade_needs_a_pass_that_says_so).on_any_kernel(),
    ]
}

fn large_uploads_stream_or_spool_in_little_memory() {
    const SIZE: u64 = 150_000_000;
    let lab = Lab::new().with_node("");
    let [file, other] = ["a", "b"].map(|last| {
        let file = guest::scratch("upload");
        sh(&format!("truncate -s {} {file}; printf {last} >>{file}", SIZE - 1));
        file
    });
    let (agent, _) = lab.with_pass(&format!("--http 'PUT https://HOST/exact' --body {file}"));
    lab.refused(&agent, &format!("-T {other} https://HOST/exact"), "ACTION_MISMATCH");
    assert_eq!(lab.origin.bytes(), 0);
    lab.grant(&agent, "--http 'PUT https://HOST/any/*'");
    assert_eq!(lab.curl(&agent, &format!("-T {file} https://HOST/exact")), "ok");
    assert_eq!(lab.curl(&agent, &format!("--http1.1 -T - https://HOST/any/x <{other}")), "ok");
    lab.assert_got(&["PUT HOST/exact (150000000 bytes)", "PUT HOST/any/x (150000000 bytes)"]);
    let pid = lab.node().json("status")["pid"].take();
    let read = |name| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap();
    let kb = |text: &str, key: &str| -> u64 {
        text.split_once(key).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    };
    // The kernel's maps have a fixed size, and count as resident from the start.
    let maps: u64 = read("smaps").split("bpf-map").skip(1).map(|map| kb(map, "Rss:")).sum();
    let peak_kb = kb(&read("status"), "VmHWM:") - maps;
    assert!(peak_kb < 100_000, "{peak_kb} kB");
}

/// Promise 6.
fn slow_clients_time_out_and_hold_up_no_other_session() {
    let lab = Lab::new();
    let [slow, other] = [(); 2]
        .map(|()| lab.under("allow = { http = 'POST http://HOST/*', fields = { a = '*' } }"));
    let stall = "getent hosts HOST | { read -r address _
        for _ in $(seq 100); do for start in '' P 'POST / HTTP/1.1\\r\\nHost: HOST\\r\\nContent-Length: 4000000\\r\\n\\r\\na'; do
            exec {fd}<>/dev/tcp/$address/80; printf \"$start\" >&$fd; all=\"$all $fd\"
        done; done
        echo stalling
        for fd in $(echo $all | cut -d' ' -f1-3); do cat <&$fd >/dev/null; done; }";
    let mut stalling = lab.script(&slow, stall).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(stalling.stdout.as_mut().unwrap()).lines().next();
    assert_eq!(lab.curl(&other, "http://HOST/ -d a=1"), "ok");
    assert_eq!(stalling.try_wait().unwrap(), None, "the slow ones were still waiting");
    stalling.wait().unwrap();
    lab.assert_got(&["POST HOST/ a=1"]);
}

fn response_streams_and_ends_with_its_pass() {
    for (protocol, is_revoked) in
        [("h2", false), ("http/1.1", false), ("h2", true), ("http/1.1", true)]
    {
        let lab = Lab::speaking(&[protocol]);
        let (agent, _) = lab.with_pass("--http 'GET https://HOST/events'");
        let mut client = lab
            .script(&agent, &format!("{CURL} -N https://HOST/events"))
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(client.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "first");
        if is_revoked {
            agent.session.revoke()
        } else {
            lab.origin.release()
        }
        assert_eq!(lines.next(), (!is_revoked).then(|| "second".into()));
        assert_eq!(client.wait().unwrap().success(), !is_revoked);
    }
}

/// Promise 3.
fn revocation_stops_an_upload() {
    for protocol in ["h2", "http/1.1"] {
        let lab = Lab::speaking(&[protocol]);
        let (agent, _) = lab.with_pass("--http 'PUT https://HOST/*'");
        let mut client = lab
            .script(&agent, &format!("{CURL} -f -T - https://HOST/sink </dev/zero"))
            .spawn()
            .unwrap();
        wait_until("it flows", || lab.origin.bytes() > 1_000_000);
        agent.session.revoke();
        assert!(!client.wait().unwrap().success());
        // The server may still read what its own kernel had taken.
        wait_until("it has stopped", || {
            let before = lab.origin.bytes();
            thread::sleep(Duration::from_millis(500));
            lab.origin.bytes() == before
        });
        lab.assert_got(&[]);
    }
}

/// Promise 2.
fn byte_budget_covers_bodies() {
    let lab = Lab::new();
    let (agent, _) = lab.with_pass("--http 'PUT https://HOST/*' --uses 9 --bytes 1MB");
    let file = guest::file(vec![0; 600_000]);
    assert_eq!(lab.curl(&agent, &format!("-T {file} https://HOST/a")), "ok");
    lab.refused(&agent, &format!("-T {file} https://HOST/b"), "BUDGET_EXHAUSTED");
    lab.script(&agent, &format!("{CURL} -f -T - https://HOST/c <{file}")).reply().fails();
    assert!(lab.origin.bytes() <= 1_000_000);
    lab.assert_got(&["PUT HOST/a (600000 bytes)"]);
}

fn upgrade_needs_a_pass_that_says_so() {
    let lab = Lab::new();
    let script = "exec 3<>/dev/tcp/HOST/80
        printf 'GET /socket HTTP/1.1\\r\\nHost: HOST\\r\\nConnection: Upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n' >&3
        read -r _ status _ <&3; echo $status; [ $status = 101 ] || exit 0
        while read -r line <&3 && [ ${#line} -gt 1 ]; do :; done; echo frame >&3; head -1 <&3";
    for (flags, expected) in [("", "403\n"), ("--upgrade websocket", "101\nframe\n")] {
        let (agent, _) = lab.with_pass(&format!("--http 'GET http://HOST/*' {flags}"));
        assert_eq!(lab.script(&agent, script).reply().ok().stdout, expected);
    }
    lab.assert_got(&["GET HOST/socket"]);
}

/// The gateway, the session's API and its DNS.
fn port_of_a_connection_that_was_reset_serves_again_at_once() {
    let lab = Lab::new();
    let agent = lab.under("allow = { http = 'GET https://HOST/*' }");
    let client = r#"
import socket, struct
for server in [("HOST", 443), ("pass.internal", 80), ("192.0.2.53", 53)]:
    source = ("127.0.0.1", 0)
    for _ in range(3):
        client = socket.create_connection(server, 15, source)
        source = client.getsockname()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()
"#;
    lab.script(&agent, &format!("/usr/bin/python3 -c '{client}'")).reply().ok();
}
