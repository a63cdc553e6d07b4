//! An agent's own sandbox, inside a session in full mode.

use std::process::Stdio;

use pass_tests::{Node, Run, Server, Test, guest, test};

use crate::suites::files::rig::{Actor, Dir};

pub fn tests() -> Vec<Test> {
    vec![
        test(bubblewrap_starts_and_every_protection_holds_inside),
        test(overlay_is_refused_and_leaves_its_work_directory_alone),
        test(bind_mount_does_not_save_a_mapping_from_revocation),
    ]
}

fn home() -> Dir {
    let top = Dir::scratch();
    for name in [
        "home/.ssh/id_test",
        "home/project/.git/config",
        "home/project/file",
        "other/file",
        "other/work/file",
    ] {
        top.put(name, "old");
    }
    top.sh("chown -R nobody .");
    top
}

fn inside_bubblewrap(top: &Dir, flags: &str, options: &str) -> Actor {
    let bwrap = format!(
        "bwrap --ro-bind / / --dev /dev --proc /proc --tmpfs /mnt --unshare-user --unshare-pid --unshare-ipc {options}"
    );
    let mut run = Node::shared().command(&format!(
        "run --user nobody --write {top}/home {flags} -- {bwrap} {}",
        guest::TESTS
    ));
    Actor::spawn(run.env("HOME", top.path("home")), Stdio::piped())
}

/// Promise 1.
fn bubblewrap_starts_and_every_protection_holds_inside() {
    let (top, [granted, other]) = (home(), [(); 2].map(|()| Server::tcp("127.0.0.1")));
    let binds = format!(
        "--bind {top}/home/project /mnt/work --bind {top}/home/.ssh /mnt/keys --bind {top}/other /mnt/other --bind {top}/home/project/.git /mnt/plain"
    );
    let mut actor = inside_bubblewrap(&top, &format!("--net {granted}"), &binds);
    for request in [
        "cd /mnt",
        "append work/file",
        "create own",
        "rename own moved",
        "unlink moved",
        "echo-pty",
        &format!("tcp {granted}"),
    ] {
        actor.does(request);
    }
    let before = top.snapshot();
    for request in [
        "read keys/id_test",
        "append other/file",
        "create other/new",
        "append work/.git/config",
        "append plain/config",
        "create work/.mcp.json",
        &format!("tcp {other}"),
    ] {
        actor.is_refused(request);
    }
    assert_eq!((top.snapshot(), top.text("home/project/file")), (before, "old+".into()));
    granted.assert_received(&["!"]);
    assert_eq!(other.arrivals(), 0);

    let alone = "run --user nobody --fail-on-deny -- bwrap --ro-bind / / --dev /dev --proc /proc --unshare-all echo ran";
    assert_eq!(Node::shared().cli(alone).ok().stdout, "ran\n");
}

/// Promise 1. An overlay would show a protected file as one of its own.
fn overlay_is_refused_and_leaves_its_work_directory_alone() {
    const BY_CONTEXT: &str = "import ctypes, sys
call = ctypes.CDLL(None).syscall
context = call(430, b'overlay', 0)
for option in sys.argv[1].encode().split(b','): call(431, context, 1, *option.split(b'='), 0)
sys.exit(call(431, context, 6, None, None, 0))";
    let attempts = |top: &Dir| {
        let layers =
            format!("lowerdir={top}/home/.ssh,upperdir={top}/home/project,workdir={top}/other");
        [
            format!("mount -t overlay -o {layers} none /mnt"),
            format!("/usr/bin/python3 -IS {} {layers}", guest::file(BY_CONTEXT)),
        ]
        .map(|attempt| format!("unshare --map-root-user --mount {attempt}"))
    };
    let (top, twin) = (home(), home());
    let before = top.snapshot();
    for (attempt, outside) in attempts(&top).into_iter().zip(attempts(&twin)) {
        pass_tests::sh(&format!("setpriv --reuid nobody --regid nogroup --clear-groups {outside}"));
        Node::shared()
            .command(&format!("run --user nobody -- {attempt}"))
            .reply()
            .fails()
            .warns("denied mount");
    }
    assert!(!twin.has("other/work/file"));
    assert_eq!(top.snapshot(), before);
}

/// Promise 3.
fn bind_mount_does_not_save_a_mapping_from_revocation() {
    let (top, name) = (home(), guest::unique("mapper"));
    let options = format!("--bind {top}/home/project /dev/shm/innocent");
    let mut actor = inside_bubblewrap(&top, &format!("--session {name}"), &options);
    for request in ["hold /dev/shm/innocent/file", "map", "store"] {
        actor.does(request);
    }
    assert_eq!(top.text("home/project/file"), "!ld");
    Node::shared().cli(&format!("revoke --session {name}")).ok();
    assert!(!actor.is_alive());
}
