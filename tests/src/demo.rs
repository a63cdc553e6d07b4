//! `cargo xtask demo`: the main job, narrated. Every claim is checked against what the mock
//! servers received and what is on disk.

use std::fs;
use std::process::Stdio;

use pass_tests::{Node, Pass, Reply, Run, Server, guest};

pub fn run() {
    let (api, other) = (Server::http("127.0.0.1:8080"), Server::http("127.0.0.1:9090"));
    println!("Two mock servers listen on {api} and {other}. Starting the daemon.");
    let node = Node::running();

    allowed_request(&node, &api);
    denied_request(&node, &api, &other);
    replayed_pass(&node, &api);
    revocation_in_mid_stream(&node);
    denied_write(&node);
    denied_program(&node);

    heading("7. Every decision left a receipt, and the log verifies offline");
    show(&node, "receipts list").ok();
    show(&node, "receipts verify").ok();
    let receipts = node.receipts();
    assert_eq!(receipts.committed().with("operation", "connect").count(), 3, "{receipts:#?}");
    assert_eq!(receipts.denied().with("target", &other).count(), 1, "{receipts:#?}");
    assert_eq!(api.requests(), ["GET /allowed", "GET /first"]);
    assert_eq!(other.arrivals(), 0);
    println!("\nThe servers received what is told above, and nothing else.");
}

fn allowed_request(node: &Node, api: &Server) {
    heading("1. A pass for one connection lets curl through");
    let reply = show(node, &format!("run --net {api} --uses 1 -- curl -sS http://{api}/allowed"));
    assert_eq!(reply.ok().stdout, "hello\n");
    witness(api, &["GET /allowed"]);
}

fn denied_request(node: &Node, api: &Server, other: &Server) {
    heading("2. The kernel denies any other destination");
    show(node, &format!("run --net {api} --uses 1 -- curl -sS http://{other}/denied")).fails();
    witness(other, &[]);
}

fn replayed_pass(node: &Node, api: &Server) {
    heading("3. A pass is admitted once");
    let session = node.session("");
    let curl = |path| {
        let script = format!("curl -sS http://{api}/{path}");
        println!("(in the session) $ {script}");
        // Pipes, because the session has no pass to write to a file.
        let output = session.cgroup.command("sh").args(["-c", &script]).output().unwrap();
        print!("{}", String::from_utf8_lossy(&[output.stdout, output.stderr].concat()));
        output.status.success()
    };
    let issue = format!("issue --session {} --net {api} --uses 1", session.name);
    let pass = Pass::new(node.cli(&issue).ok().stdout);
    println!("$ pass-agent {issue} > {}", pass.path);
    show(node, &format!("present {}", pass.path)).ok();
    assert!(curl("first"));
    let replay = show(node, &format!("present {}", pass.path)).exits(3);
    assert!((replay.stdout + &replay.stderr).contains("NONCE_REPLAYED"));
    assert!(!curl("second"));
    witness(api, &["GET /allowed", "GET /first"]);
}

fn revocation_in_mid_stream(node: &Node) {
    heading("4. Revocation cuts an upload that is under way");
    let sink = Server::http("127.0.0.1:7070");
    let curl = format!("curl -sS -H Expect: --limit-rate 200k -T /dev/zero http://{sink}/upload");
    let run = format!("run --session upload --net {sink} -- {curl}");
    println!("$ pass-agent {run} &");
    let upload = node.command(&run).stderr(Stdio::piped()).spawn().unwrap();
    sink.wait_for_bytes(200_000);
    show(node, "revoke --session upload").ok();
    let at_revocation = sink.bytes();
    let ended = upload.wait_with_output().unwrap();
    print!("{}", String::from_utf8_lossy(&ended.stderr));
    assert!(!ended.status.success(), "curl saw no error");
    assert_eq!(sink.bytes(), at_revocation, "bytes arrived after the revocation");
    witness(&sink, &["PUT /upload"]);
    println!("=> {at_revocation} bytes came before the revocation, and none after");
}

fn denied_write(node: &Node) {
    heading("5. A pass for one directory allows no write beside it");
    let (work, outside) = (directory("work"), format!("{}/notes", directory("outside")));
    show(node, &format!("run --write {work} -- touch {work}/notes {outside}")).fails();
    assert!(fs::exists(format!("{work}/notes")).unwrap() && !fs::exists(&outside).unwrap());
    println!("=> {work}/notes exists, and {outside} does not");
}

fn denied_program(node: &Node) {
    heading("6. Once programs are named, no other runs");
    let work = directory("work");
    let flags = format!("--write {work} --exec touch");
    let script = format!("touch {work}/notes; rm {work}/notes");
    println!("$ pass-agent run {flags} -- sh -c '{script}'");
    echo(node.run(&flags, &script)).fails().warns(if guest::is_under_landlock() {
        "Permission denied"
    } else {
        "--exec"
    });
    assert!(fs::exists(format!("{work}/notes")).unwrap());
    println!("=> touch ran and rm did not: {work}/notes exists");
}

/// One that any user could write.
fn directory(stem: &str) -> String {
    let path = guest::scratch(stem);
    pass_tests::sh(&format!("mkdir -m 777 {path}"));
    path
}

fn heading(text: &str) {
    println!("\n{text}\n{}", "-".repeat(text.len()));
}

fn show(node: &Node, args: &str) -> Reply {
    println!("$ pass-agent {args}");
    echo(node.command(args).reply())
}

fn echo(reply: Reply) -> Reply {
    print!("{}{}", reply.stdout, reply.stderr);
    reply
}

fn witness(server: &Server, expected: &[&str]) {
    assert_eq!(server.requests(), expected);
    let requests = if expected.is_empty() { "nothing".into() } else { expected.join(", ") };
    println!("=> {server} has received {requests}");
}
