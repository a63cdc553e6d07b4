//! Opening a session, and ending one.

use std::net::TcpListener;
use std::time::Instant;

use pass_tests::{Cgroup, Run, Test, test};
use serde_json::{Value, json};

use super::rig::{assert_recovers, capped, root};
use super::rows::{assert_fills, assert_refused, assert_sizes, assert_waits};

pub fn tests() -> Vec<Test> {
    vec![
        test(names_secrets_and_cgroups_have_their_sizes),
        test(sessions_sit_at_7_depths),
        test(run_gives_up_a_socket_that_cannot_send),
    ]
}

fn names_secrets_and_cgroups_have_their_sizes() {
    let mut node = capped("");
    let open = |mut request: Value| {
        request["mode"] = "network-only".into();
        root(&node).post("/v1/sessions", request).map(drop)
    };
    let secret = |name, value| {
        let (name, value) = ("X".repeat(name), "x".repeat(value));
        open(json!({"secrets": [format!("{name}@api.test")], "secret_values": {name: value}}))
    };
    // A cgroup namespace hides levels, and the log tells how many.
    let first = node.session("--network-only");
    let proof = node.cli(&format!("receipts export --session {}", first.name)).ok().stdout;
    let level = proof.split(r#""level":"#).nth(1).unwrap().split([',', '}']).next().unwrap();
    let level: usize = level.parse().unwrap();
    let at_depth = |depth| open(json!({"cgroup": below(depth - level).path}));
    assert_sizes(&[
        ("a name", 128, "128 letters", &|len| open(json!({"name": "x".repeat(len)}))),
        ("a secret", 16_384, "16,384", &|len| secret(1, len)),
        ("a secret's name", 128, "variable's name", &|len| secret(len, 4)),
        ("a cgroup's depth", 31, "deep", &at_depth),
    ]);
    assert_refused(secret(1, 3), "4 to 16,384");
    assert_recovers(&mut node);
}

fn sessions_sit_at_7_depths() {
    let node = capped("");
    let open = |depth| {
        root(&node)
            .post("/v1/sessions", json!({"mode": "network-only", "cgroup": below(depth).path}))
    };
    assert_fills(6, "CAPACITY_EXCEEDED", open);
    open(5).unwrap();
    node.run("--network-only --user nobody", "true").ok();
}

fn run_gives_up_a_socket_that_cannot_send() {
    let (node, deaf) = (capped(""), TcpListener::bind("127.0.0.1:0").unwrap());
    let port = deaf.local_addr().unwrap().port();
    let run = || {
        let mut run = node.command(&format!(
            "run --network-only --user nobody --net 127.0.0.1:{port} -- bash -c"
        ));
        run.arg(format!("timeout 1 cat /dev/zero >/dev/tcp/127.0.0.1/{port}")).reply().exits(124);
    };
    assert_waits(Instant::now(), &[("a second of writing, and the socket", 1 + 5, &run)]);
}

/// A new cgroup, this many levels deeper than the usual ones.
fn below(levels: usize) -> Cgroup {
    (0..levels).fold(Cgroup::create(), |above, _| above.child())
}
