//! Files that are already open or mapped when a pass ends.

use pass_tests::{Node, Session, Test, test, wait_until};

use super::rig::{Actor, Dir, Mount, assert_recorded};

pub fn tests() -> Vec<Test> {
    vec![
        test(expiry_ends_writes_and_kills_the_holder_of_a_mapping),
        test(revocation_ends_every_write_through_an_open_descriptor),
        test(revocation_kills_the_holder_of_a_shared_writable_mapping),
        test(last_use_leaves_the_descriptor_writable),
        test(last_use_leaves_the_descriptor_writable_among_many_passes),
        test(descriptor_opened_before_the_session_needs_a_pass),
    ]
}

const WRITES: [&str; 8] = [
    "write",
    "pwrite",
    "ftruncate",
    "fallocate",
    "sendfile source",
    "copy-range source",
    "splice",
    "fchmod",
];

fn holder(session: &Session, dir: &Dir, name: &str) -> Actor {
    let mut actor = Actor::inside(session).at(dir);
    actor.does(format!("hold {name}"));
    actor
}

/// Promise 3, on tmpfs, ext4 and overlayfs.
fn revocation_ends_every_write_through_an_open_descriptor() {
    let (memory, disk) = (Dir::scratch(), Mount::ext4(16));
    let overlay = Mount::overlay(&disk.0.sub("lower"), &disk.0);
    let dirs = [memory, disk.0.sub("plain"), overlay.0.sub("tree")];
    let flags = dirs.each_ref().map(|dir| format!("--write {dir}"));
    let session = Node::shared().session(&flags.join(" "));
    let mut actors = dirs.each_ref().map(|dir| {
        dir.put("source", "source");
        dir.put("file", "");
        let mut actor = holder(&session, dir, "file");
        for request in WRITES {
            let before = dir.snapshot();
            actor.does(request);
            assert_ne!(dir.snapshot(), before, "`{request}` changed nothing");
        }
        actor
    });
    session.revoke();
    for (actor, dir) in actors.iter_mut().zip(&dirs) {
        let before = dir.snapshot();
        for request in WRITES.into_iter().chain(["map"]) {
            actor.is_denied(request);
        }
        actor.does("map-to-read");
        actor.is_denied("mprotect");
        assert_eq!(dir.snapshot(), before);
    }
    assert_recorded(&session.receipts().denied(), "write", &dirs[0].path("file"));
}

/// Promise 3.
fn revocation_kills_the_holder_of_a_shared_writable_mapping() {
    let (dir, kept) = (Dir::scratch(), Dir::scratch());
    let session = Node::shared().session(&format!("--write {kept}"));
    let pass = session.grant(&format!("--write {dir} --uses 9"));
    let map = |dir: &Dir, name, requests: &[&str]| {
        dir.put(name, "old");
        let mut actor = holder(&session, dir, name);
        for request in requests {
            actor.does(request);
        }
        actor
    };
    let mut direct = map(&dir, "direct", &["map", "store"]);
    let mut upgraded = map(&dir, "upgraded", &["map-to-read", "mprotect", "store"]);
    let mut unmapped = map(&dir, "unmapped", &["write"]);
    let mut elsewhere = map(&kept, "file", &["map"]);
    assert_eq!([dir.text("direct"), dir.text("upgraded")], ["!ld"; 2]);

    Node::shared().cli(&format!("revoke {}", pass.id())).ok();
    for actor in [&mut direct, &mut upgraded] {
        assert!(!actor.is_alive());
        assert_eq!(actor.fatal_signal(), Some(libc::SIGKILL));
    }
    unmapped.is_denied("write");
    elsewhere.does("store");
    assert_eq!(kept.text("file"), "!ld");
}

/// Promise 3.
fn expiry_ends_writes_and_kills_the_holder_of_a_mapping() {
    let (dir, session) = (Dir::scratch(), Node::shared().session(""));
    dir.put("written", "");
    dir.put("mapped", "old");
    let [mut writer, mut mapper] = [(); 2].map(|()| Actor::inside(&session).at(&dir));
    session.grant(&format!("--write {dir} --uses 2 --ttl 6s"));
    writer.does("hold written");
    writer.does("write");
    for request in ["hold mapped", "map", "store"] {
        mapper.does(request);
    }
    assert_eq!(dir.text("mapped"), "!ld");

    assert_eq!(mapper.fatal_signal(), Some(libc::SIGKILL));
    wait_until("writes end", || writer.tries("write").is_err());
    let before = dir.text("written");
    writer.is_denied("write");
    assert_eq!(dir.text("written"), before);
}

/// Promise 2.
fn last_use_leaves_the_descriptor_writable() {
    let (dir, session) = (Dir::scratch(), Node::shared().session(""));
    session.grant(&format!("--write {} --uses 1", dir.put("file", "")));
    let mut actor = holder(&session, &dir, "file");
    actor.does("write");
    actor.is_denied("append file");
    actor.does("write");
    assert_eq!(dir.text("file"), "ww");
}

/// Promise 2. The daemon takes spent grants out of long chains, where a write must still find one.
fn last_use_leaves_the_descriptor_writable_among_many_passes() {
    let (dir, session) = (Dir::scratch(), Node::shared().session(""));
    let flags = format!("--write {} --uses 1", dir.put("file", ""));
    let [older @ .., _newest] = [(); 5].map(|()| session.grant(&flags));
    let mut actor = holder(&session, &dir, "file");
    for pass in older {
        Node::shared().cli(&format!("revoke {}", pass.id())).ok();
    }
    actor.is_denied("append file");
    actor.does("write");
    assert_eq!(dir.text("file"), "w");
}

/// Promise 1.
fn descriptor_opened_before_the_session_needs_a_pass() {
    let dir = Dir::scratch();
    let (file, mut actor) = (dir.put("file", ""), Actor::outside().at(&dir));
    actor.does("hold file");
    actor.does("write");
    let session = Node::shared().session("");
    actor.does(format!("put {}/cgroup.procs 0", session.cgroup.path));
    actor.is_denied("write");
    assert_eq!(dir.text("file"), "w");
    session.grant(&format!("--write {file}"));
    actor.does("write");
    assert_eq!(dir.text("file"), "ww");
}
