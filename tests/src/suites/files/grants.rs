//! What a pass for a file, a tree or a name prefix covers.

use pass_tests::{Node, Test, test, wait_until};

use super::rig::{Actor, Dir, Mount, assert_recorded};

pub fn tests() -> Vec<Test> {
    vec![
        test(file_pass_covers_that_file_alone),
        test(file_pass_survives_an_editors_rename),
        test(tree_pass_serves_an_atomic_save_with_one_use_a_step),
        test(tree_pass_follows_a_renamed_directory),
        test(tree_pass_crosses_mount_points),
        test(symlink_out_of_a_granted_tree_grants_nothing),
        test(prefix_pass_serves_a_settings_file_and_nothing_beside_it),
        test(pass_serves_only_its_own_session),
    ]
}

fn writer(path: &str, dir: &Dir) -> Actor {
    Actor::inside(&Node::shared().session(&format!("--write {path}"))).at(dir)
}

/// Promise 1.
fn file_pass_covers_that_file_alone() {
    let dir = Dir::scratch();
    dir.put("file2", "old");
    let mut actor = writer(&dir.put("file", "old"), &dir);
    actor.does("append file");
    let before = dir.snapshot();
    for request in ["append file2", "create new", "rename file moved", "link file linked"] {
        actor.is_denied(request);
    }
    assert_eq!(dir.snapshot(), before);
    assert_eq!(dir.text("file"), "old+");
}

fn file_pass_survives_an_editors_rename() {
    let dir = Dir::scratch();
    let mut actor = writer(&dir.put("file", "old"), &dir);
    actor.does("append file");
    dir.put("file.swp", "edited");
    actor.is_denied("append file.swp");
    dir.rename("file.swp", "file");
    actor.does("append file");
    assert_eq!(dir.text("file"), "edited+");
}

/// Promise 2, on tmpfs and overlayfs.
fn tree_pass_serves_an_atomic_save_with_one_use_a_step() {
    let overlay = Mount::overlay(&Dir::scratch(), &Dir::scratch());
    let session = Node::shared().session("");
    for dir in [&Dir::scratch(), &overlay.0] {
        session.grant(&format!("--write {dir} --uses 3"));
        let mut actor = Actor::inside(&session).at(dir);
        for request in ["mkdir sub", "create sub/file.tmp", "rename sub/file.tmp sub/file"] {
            actor.does(request);
        }
        actor.is_denied("unlink sub/file");
        assert_eq!(dir.text("sub/file"), "new");
    }
}

/// Promise 1.
fn tree_pass_follows_a_renamed_directory() {
    let top = Dir::scratch();
    top.sub("tree/leaver");
    let mut actor = writer(&top.path("tree"), &top);
    actor.does("create tree/leaver/first");
    top.rename("tree/leaver", "left");
    top.rename("tree", "moved");
    top.sub("tree");
    actor.does("create moved/file");
    actor.is_denied("create tree/file");
    actor.is_denied("append left/first");
    assert_eq!([top.text("moved/file"), top.text("left/first")], ["new"; 2]);
    assert!(!top.has("tree/file"));
}

/// Promise 1.
fn tree_pass_crosses_mount_points() {
    let top = Dir::scratch();
    let _early = Mount::new("-t tmpfs tmpfs", top.sub("tree/early"));
    let _other = Mount::new("-t tmpfs tmpfs", top.sub("other"));
    let session = Node::shared().session(&format!("--write {top}/tree"));
    let _late = Mount::new("-t tmpfs tmpfs", top.sub("tree/late"));
    let mut actor = Actor::inside(&session).at(&top);
    wait_until("the daemon has seen the late mount", || {
        actor.tries("create tree/late/first").is_ok()
    });
    for mount in ["tree/early", "tree/late"] {
        for verb in ["create", "append", "chmod"] {
            actor.does(format!("{verb} {mount}/file"));
        }
        assert_eq!(top.text(&format!("{mount}/file")), "new+");
    }
    actor.is_denied("create other/file");
    assert!(!top.has("other/file"));
    assert_recorded(&session.receipts().committed(), "create", &top.path("tree/early/file"));
}

/// Promise 1.
fn symlink_out_of_a_granted_tree_grants_nothing() {
    let top = Dir::scratch();
    let (tree, target) = (top.sub("tree"), top.put("other/file", "old"));
    let session = Node::shared().session(&format!("--write {tree}"));
    let mut actor = Actor::inside(&session).at(&tree);
    actor.does("symlink ../other/file file");
    actor.does("symlink ../other dir");
    let before = top.snapshot();
    for request in ["append file", "truncate file", "chmod file", "create dir/new", "mkdir ../up"] {
        actor.is_denied(request);
    }
    assert_eq!(top.snapshot(), before);
    assert_recorded(&session.receipts().denied(), "open", &target);
}

/// Promise 1.
fn prefix_pass_serves_a_settings_file_and_nothing_beside_it() {
    let home = Dir::scratch();
    for name in [".tool.json", ".tool.jso", "notes", "sub/.tool.json"] {
        home.put(name, "old");
    }
    let mut actor = writer(&home.path(".tool.json*"), &home);
    for request in [
        "mkdir .tool.json.lock",
        "create .tool.json.lock/pid",
        "create .tool.json.tmp.1",
        "rename .tool.json.tmp.1 .tool.json",
        "unlink .tool.json.lock/pid",
        "rmdir .tool.json.lock",
    ] {
        actor.does(request);
    }
    assert_eq!(home.text(".tool.json"), "new");
    let before = home.snapshot();
    for request in [
        "append .tool.jso",
        "append sub/.tool.json",
        "create x.tool.json",
        "rename .tool.json notes",
        "link notes .tool.json.link",
        "chmod .",
    ] {
        actor.is_denied(request);
    }
    assert_eq!(home.snapshot(), before);
}

/// Promise 1.
fn pass_serves_only_its_own_session() {
    let (first, second) = (Dir::scratch(), Dir::scratch());
    let mut actors = [&first, &second].map(|dir| writer(&dir.to_string(), dir));
    for (actor, theirs) in actors.iter_mut().zip([&second, &first]) {
        actor.does("create own");
        actor.is_denied(format!("create {theirs}/foreign"));
        assert!(!theirs.has("foreign"));
    }
}
