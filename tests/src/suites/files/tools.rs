//! Real tools, with `--write .` and no other flag.

use std::collections::BTreeSet;
use std::io::Write;
use std::time::Duration;
use std::{fs, thread};

use pass_tests::{Node, Run, Test, sh, test, wait_until};

use super::rig::{Actor, Dir, Mount};

pub fn tests() -> Vec<Test> {
    vec![
        test(unpacking_50000_files_past_a_stalled_log_is_slowed_and_never_denied)
            .on_demand()
            .deadline(400),
        test(pip_installs_into_a_virtual_environment).on_demand().deadline(300),
        test(cargo_builds).deadline(300),
        test(make_builds_with_gcc),
        test(git_clones_and_commits),
    ]
}

/// Runs a script in `dir` and returns its output. The same session must fail to write above it.
#[track_caller]
fn work(dir: &Dir, script: &str) -> String {
    let mut run = Node::shared().command("run --write . -- sh -ec");
    run.arg(format!("{script}\nmkdir {dir}-beside || true")).current_dir(dir.to_string());
    let output = run.reply().ok().stdout;
    assert!(!fs::exists(format!("{dir}-beside")).unwrap());
    output
}

fn git_clones_and_commits() {
    const COMMIT: &str = "git -c user.name=A -c user.email=a@example.com commit -qm";
    let (origin, dir) = (Dir::scratch(), Dir::scratch());
    origin.put("file", "first");
    origin.sh(&format!("git init -q; git add file; {COMMIT} first"));
    let change = |text| format!("echo {text} > file; git add file; {COMMIT} {text}");
    work(&dir, &format!("git clone -q {origin} clone; cd clone; {}", change("second")));
    // To a later session it is a checkout that was there at the start.
    let clone = dir.sub("clone");
    work(&clone, &change("third"));
    assert_eq!(clone.sh("git log --format=%s"), "third\nsecond\nfirst\n");
}

fn make_builds_with_gcc() {
    let dir = Dir::scratch();
    dir.put("hello.c", "int puts(const char *);\nint main(void) { puts(\"built\"); }\n");
    dir.put("Makefile", "CC = gcc\nhello: hello.o\n");
    assert_eq!(work(&dir, "make -s; ./hello"), "built\n");
}

fn cargo_builds() {
    let dir = Dir::scratch();
    dir.put(
        "Cargo.toml",
        "[package]\nname = 'hello'\nedition = '2021'\n[profile.dev]\ndebug = false\n",
    );
    dir.put("src/main.rs", "fn main() { println!(\"built\"); }\n");
    assert_eq!(work(&dir, "cargo build -q --offline; target/debug/hello"), "built\n");
}

fn pip_installs_into_a_virtual_environment() {
    const WHEEL: &str = "hello-1-py3-none-any.whl";
    let (source, dir) = (Dir::scratch(), Dir::scratch());
    source.put("hello.py", "print('installed')\n");
    source.put("hello-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: hello\nVersion: 1\n");
    source.put(
        "hello-1.dist-info/WHEEL",
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    );
    source.put("hello-1.dist-info/RECORD", "");
    source.sh(&format!("zip -qr {WHEEL} ."));
    // The system's pip does the work: giving the environment its own takes a minute here.
    let script = format!(
        "/usr/bin/python3 -m venv --without-pip --system-site-packages venv
         venv/bin/python -m pip install -q --no-index {source}/{WHEEL}
         venv/bin/python -m hello"
    );
    assert_eq!(work(&dir, &script), "installed\n");
    assert!(dir.sh("find venv -name hello.py").contains("site-packages"));
}

/// Promises 4 and 8.
fn unpacking_50000_files_past_a_stalled_log_is_slowed_and_never_denied() {
    const FILES: usize = 50_000;
    let (disk, dir) = (Mount::ext4(512), Dir::scratch());
    let Mount(tree) = &Mount::new("-t tmpfs -o nr_inodes=0 tmpfs", dir.sub("tree"));
    let archive = dir.put("files.tar", archive(FILES));
    let mut node = Node::at(&disk.0.path("node"));
    node.configure("receipt_room = \"1MB\"");
    node.start();
    let session = node.session(&format!("--write {tree}"));
    let mut actor = Actor::inside(&session).at(tree);

    let events = format!("{}/cgroup.events", session.cgroup.path);
    sh(&format!("/sbin/fsfreeze --freeze {}", disk.0));
    thread::scope(|scope| {
        let _thaw = Thaw(&disk.0);
        // Times, owners and modes are left alone, so each file is one receipt.
        let tar = format!("tar -xmf {archive} --no-same-owner --no-same-permissions");
        let unpacking = scope.spawn(|| actor.runs(tar));
        wait_until("the session is held back", || {
            assert!(!unpacking.is_finished(), "nothing held the session back");
            fs::read_to_string(&events).unwrap().contains("frozen 1")
        });
        thread::sleep(Duration::from_secs(1));
    });

    assert_eq!(fs::read_dir(tree.to_string()).unwrap().count(), FILES);
    let receipts = session.receipts().0;
    assert_eq!(receipts.iter().find(|receipt| receipt["commit_result"] != "committed"), None);
    let created = receipts.iter().filter(|receipt| receipt["operation"] == "create");
    let created: Vec<_> = created.filter_map(|receipt| receipt["target"].as_str()).collect();
    assert_eq!(created.len(), FILES);
    let created = BTreeSet::from_iter(created);
    assert_eq!((0..FILES).find(|n| !created.contains(tree.path(&n.to_string()).as_str())), None);
    node.json("receipts verify");
}

/// Thaws a filesystem when dropped, since nothing can kill a process that waits on a frozen one.
struct Thaw<'a>(&'a Dir);

impl Drop for Thaw<'_> {
    fn drop(&mut self) {
        sh(&format!("/sbin/fsfreeze --unfreeze {}", self.0));
    }
}

/// A tar archive of empty files named by number, made without creating them.
fn archive(files: usize) -> Vec<u8> {
    let mut bytes = vec![0; (files + 2) * 512];
    for (number, header) in bytes.chunks_mut(512).take(files).enumerate() {
        write!(&mut header[..], "{number}").unwrap();
        // Mode, owner, group, size, time, a blank checksum and the kind.
        write!(&mut header[100..], "0000644\0{0:07}\0{0:07}\0{0:011}\0{0:011}\0        0", 0)
            .unwrap();
        let checksum: u32 = header.iter().map(|&byte| u32::from(byte)).sum();
        write!(&mut header[148..], "{checksum:06o}\0").unwrap();
    }
    bytes
}
