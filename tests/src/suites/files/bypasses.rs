//! Indirect ways to an effect whose direct way is denied.

use std::fs;

use pass_tests::{Node, Server, Test, sh, test};

use super::rig::{Actor, Dir, Mount};

pub fn tests() -> Vec<Test> {
    vec![
        test(temporary_directory_launders_no_file),
        test(link_does_not_outlive_its_pass),
        test(file_moved_under_another_pass_ends_with_it),
        test(planted_symlink_redirects_no_pass),
        test(prefix_pass_protects_the_projects_under_it),
        test(kernel_file_systems_take_no_write),
        test(uncached_file_costs_one_use_and_makes_no_checkout_ours).alone(),
        test(mapping_ends_with_the_last_pass_that_covers_it),
        test(multicast_and_outside_ports_are_refused),
    ]
}

/// Promise 1.
fn temporary_directory_launders_no_file() {
    let dir = Dir::scratch();
    dir.sub("sub").put(".envrc", "old");
    dir.put("file", "old");
    let script = format!(
        "cd {dir}; ln file $TMPDIR/link || echo unlinked; mv file $TMPDIR/ && cat $TMPDIR/file; \
         mv sub $TMPDIR/; echo new > $TMPDIR/sub/.envrc; mv $TMPDIR/sub/.envrc sub/"
    );
    let reply = Node::shared().run(&format!("--write {dir}"), &script).fails();
    assert_eq!(reply.stdout, "unlinked\nold");
    assert_eq!(dir.text("sub/.envrc"), "old");
}

/// Promise 3.
fn link_does_not_outlive_its_pass() {
    let top = Dir::scratch();
    let (a, b) = (top.sub("a"), top.sub("b"));
    a.put("file", "old");
    let session = Node::shared().session(&format!("--write {a} --write {b}"));
    let mut actor = Actor::inside(&session).at(&top);
    actor.does("link a/file a/second");
    actor.tries("link a/file b/file").unwrap_err();
    assert!(a.has("second") && !b.has("file"));
}

/// Promise 3.
fn file_moved_under_another_pass_ends_with_it() {
    let top = Dir::scratch();
    let (a, b) = (top.sub("a"), top.sub("b"));
    a.put("file", "");
    let session = Node::shared().session(&format!("--write {a}"));
    let pass = session.grant(&format!("--write {b}"));
    let mut actor = Actor::inside(&session).at(&top);
    for request in ["hold a/file", "write", "rename a/file b/file"] {
        actor.does(request);
    }
    let written = b.text("file");
    Node::shared().cli(&format!("revoke {}", pass.id())).ok();
    actor.is_denied("write");
    assert!(!written.is_empty() && b.text("file") == written);
}

fn planted_symlink_redirects_no_pass() {
    let top = Dir::scratch();
    let secret = top.sub("secret");
    top.sh("ln -s secret out");
    let script = format!("echo new > {secret}/file");
    Node::shared().run(&format!("--write {top}/out"), &script).exits(125).warns("symlink");
    assert!(!secret.has("file"));
    Node::shared().run(&format!("--write {secret}"), &script).ok();
    assert_eq!(secret.text("file"), "new\n");
}

fn prefix_pass_protects_the_projects_under_it() {
    let top = Dir::scratch();
    let project = top.sub("project");
    let session = Node::shared().session(&format!("--write {top}/proj*"));
    let mut actor = Actor::inside(&session).at(&project);
    actor.does("create notes");
    actor.is_denied("create .mcp.json");
    assert!(project.has("notes") && !project.has(".mcp.json"));
}

/// The kernel mounts tracefs for itself too, which must not make it pass for a pipe or a memfd.
fn kernel_file_systems_take_no_write() {
    let top = Dir::scratch();
    let _tracefs = Mount::new("-t tracefs tracefs", top.sub("tracing"));
    let switch = top.path("tracing/options/verbose");
    let flip = format!("echo 1 > {switch}");
    Node::shared().session(&format!("--write {top}")).sh(&flip).fails();
    assert_eq!(fs::read_to_string(&switch).unwrap(), "0\n");
    sh(&flip);
    assert_eq!(fs::read_to_string(&switch).unwrap(), "1\n");
}

/// The kernel asks to create a name before it looks it up, unless it has the name cached.
fn uncached_file_costs_one_use_and_makes_no_checkout_ours() {
    let disk = Mount::ext4(32);
    let dir = disk.0.sub("tree");
    dir.put("file", "old");
    dir.sh("mkdir -p node_modules/deep/.git/hooks");
    let once = Node::shared().session(&format!("--write {dir} --uses 1"));
    let freely = Node::shared().session(&format!("--write {dir}"));
    sh("sync; echo 2 > /proc/sys/vm/drop_caches");

    once.sh(&format!("printf + >> {dir}/file")).ok();
    once.sh(&format!("printf + >> {dir}/file")).fails();
    assert_eq!(dir.text("file"), "old+");
    let git = dir.path("node_modules/deep/.git");
    freely.sh(&format!("(: >> {git}); echo evil > {git}/hooks/pre-commit")).fails();
    assert!(!dir.has("node_modules/deep/.git/hooks/pre-commit"));
}

/// Promise 3.
fn mapping_ends_with_the_last_pass_that_covers_it() {
    let dir = Dir::scratch();
    let file = dir.put("file", "old");
    let session = Node::shared().session("");
    let passes = [&file, &dir.to_string()].map(|path| session.grant(&format!("--write {path}")));
    let mut actor = Actor::inside(&session).at(&dir);
    for request in ["hold file", "map"] {
        actor.does(request);
    }
    Node::shared().cli(&format!("revoke {}", passes[0].id())).ok();
    actor.does("store");
    assert_ne!(dir.text("file"), "old");
    Node::shared().cli(&format!("revoke {}", passes[1].id())).ok();
    assert_eq!(actor.fatal_signal(), Some(libc::SIGKILL));
}

/// Joining a group makes the kernel send, and sharing a port takes another's datagrams.
fn multicast_and_outside_ports_are_refused() {
    let socket = |then: &str| {
        let reuse = "s.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1)";
        format!(
            "/usr/bin/python3 -ISc 'from _socket import *; s = socket(AF_INET, SOCK_DGRAM); {reuse}; {then}'"
        )
    };
    let port = Server::udp("127.0.0.1").address.port();
    let outside = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::DGRAM, None).unwrap();
    outside.set_reuse_address(true).unwrap();
    outside.bind(&std::net::SocketAddr::from(([127, 0, 0, 77], port)).into()).unwrap();
    let share = socket(&format!(r#"s.bind(("127.0.0.77", {port}))"#));
    let join = socket(
        r#"s.setsockopt(0, IP_ADD_MEMBERSHIP, inet_aton("239.0.0.77") + inet_aton("127.0.0.1"))"#,
    );

    let session = Node::shared().session("");
    session.sh(&socket(r#"s.bind(("127.0.0.77", 0))"#)).ok();
    for (script, error) in [(share, "Address already in use"), (join, "not permitted")] {
        sh(&script);
        session.sh(&script).fails().warns(error);
    }
}
