//! Passes to run a program. Most programs here are copies of `mkdir`, which leaves a mark.

use std::fs;
use std::os::unix::fs::symlink;

use pass_tests::{Node, Pass, Run, Session, Test, guest, test};

use super::rig::{Actor, Dir, assert_recorded};

pub fn tests() -> Vec<Test> {
    vec![
        test(one_use_pass_for_git_push_runs_once_and_never_with_force),
        test(any_program_runs_until_one_is_named),
        test(exec_pass_covers_a_file_or_a_tree),
        test(exec_through_a_symlink_is_judged_and_recorded_as_the_real_file),
        test(digest_binds_the_programs_contents),
        test(arguments_bind_the_exact_command_line),
        test(script_and_its_interpreter_each_need_a_pass),
        test(chain_of_wrappers_stops_at_the_ungranted_program),
        test(dynamic_loader_does_not_run_an_ungranted_program),
        test(program_in_a_memfd_never_runs),
    ]
}

/// A directory with the programs `tool` and `other`, and a session that may run neither.
fn workshop(flags: &str) -> (Dir, Session, Actor) {
    let dir = Dir::scratch();
    for name in ["tool", "other"] {
        install(&dir, name);
    }
    let flags = format!("--write {dir} --exec {} {flags}", guest::TESTS);
    let session = Node::shared().session(&flags);
    let actor = Actor::inside(&session).at(&dir);
    (dir, session, actor)
}

fn install(dir: &Dir, name: &str) -> String {
    dir.program(name, fs::read("/bin/mkdir").unwrap())
}

/// Grants one use of a command line, which the harness would split at its spaces.
fn approve(session: &Session, command: &str) {
    let mut issue = Node::shared().command(&format!("issue --session {} --exec", session.name));
    session.present(&Pass::new(issue.arg(command).reply().ok().stdout)).ok();
}

fn any_program_runs_until_one_is_named() {
    let (node, dir) = (Node::shared(), Dir::scratch());
    let script = dir.program("script", "#!/bin/sh\nmkdir $1\n");
    let run =
        |flags, mark| node.cli(&format!("run --write {dir} {flags} -- {script} {dir}/{mark}"));
    run("", "free").ok();
    run("--exec true", "denied").fails().warns("--exec").warns("/bin/mkdir");
    run("--exec mkdir", "named").ok();
    assert!(dir.has("free") && dir.has("named") && !dir.has("denied"));
}

/// Promises 1, 2 and 3.
fn exec_pass_covers_a_file_or_a_tree() {
    let (dir, session, mut actor) = workshop("");
    install(&dir, "bin/deep/tool");
    session.grant(&format!("--exec {dir}/tool --uses 2"));
    session.grant(&format!("--exec {dir}/bin --uses 9"));
    actor.runs("./tool by-name");
    actor.does("run-by-descriptor tool by-descriptor");
    actor.runs("bin/deep/tool in-tree");
    actor.is_denied("run ./tool denied");
    actor.is_denied("run ./other denied");
    actor.is_denied("run-by-descriptor other denied");
    session.revoke();
    actor.is_denied("run bin/deep/tool denied");
    assert!(dir.has("by-name") && dir.has("by-descriptor") && dir.has("in-tree"));
    assert!(!dir.has("denied"));
}

/// Promise 1.
fn exec_through_a_symlink_is_judged_and_recorded_as_the_real_file() {
    let (dir, session, mut actor) = workshop("");
    let bin = dir.sub("bin");
    symlink("tool", dir.path("alias")).unwrap();
    symlink("../other", bin.path("smuggled")).unwrap();
    session.grant(&format!("--exec {dir}/alias"));
    session.grant(&format!("--exec {bin}"));
    actor.runs("./alias ran");
    actor.is_denied("run bin/smuggled denied");
    assert!(dir.has("ran") && !dir.has("denied"));
    let receipts = session.receipts();
    assert_recorded(&receipts.committed(), "exec", &dir.path("tool"));
    assert_recorded(&receipts.denied(), "exec", &dir.path("other"));
}

/// Promise 1.
fn digest_binds_the_programs_contents() {
    let (dir, session, mut actor) = workshop("");
    let (node, digest) = (Node::shared(), dir.sh("sha256sum tool")[..64].to_owned());
    // A wrong digest may be refused at any step, as long as nothing runs.
    let wrong = format!("issue --session {} --exec {dir}/tool@sha256:{:064}", session.name, 0);
    session.present(&Pass::new(node.cli(&wrong).stdout));
    actor.is_denied("run ./tool denied");

    for name in ["tool", "other"] {
        session.grant(&format!("--exec {dir}/{name}@sha256:{digest} --uses 9"));
        actor.runs(format!("./{name} {name}-ran"));
        assert!(dir.has(&format!("{name}-ran")));
    }
    // Trailing bytes leave a program in working order.
    dir.sh("cp -p tool before; echo >> tool; touch -r before tool; cp tool new; mv new other");
    actor.is_denied("run ./tool denied");
    actor.is_denied("run ./other denied");
    assert!(!dir.has("denied"));
}

/// Promises 1 and 2.
fn arguments_bind_the_exact_command_line() {
    let (dir, session, mut actor) = workshop("");
    approve(&session, &format!("{dir}/tool a 'b c'"));
    for arguments in ["a", "a b c", r"a b\x20c d", r"b\x20c a", r"a b\x20cd", r"ab \x20c"] {
        let killed = Ok(128 + libc::SIGKILL as u64);
        assert_eq!(actor.tries(format!("run ./tool {arguments}")), killed, "{arguments}");
        assert!(!dir.has("a") && !dir.has("ab"));
    }
    actor.runs(r"./tool a b\x20c");
    dir.sh("rmdir a 'b c'");
    actor.fails_to_run(r"./tool a b\x20c");
    assert!(!dir.has("a"));
}

/// Promises 1 and 2.
fn one_use_pass_for_git_push_runs_once_and_never_with_force() {
    let top = Dir::scratch();
    let commit = "git -c user.name=A -c user.email=a@example.com commit -q --allow-empty -m";
    // The push starts its helpers by other names. A copy of git keeps them apart from this pass.
    top.sh(&format!(
        "cp $(command -v git) git; git init -q --bare remote; git init -qb main work; cd work
         git remote add origin ../remote; {commit} first"
    ));
    let (work, git) = (top.sub("work"), top.path("git"));
    let helpers = work.sh("git --exec-path; dirname $(readlink -f $(command -v git))");
    let helpers: String = helpers.lines().map(|dir| format!(" --exec {dir}")).collect();
    let flags = format!("--write {top} --exec {} --exec /bin/sh{helpers}", guest::TESTS);
    let session = Node::shared().session(&flags);
    let mut actor = Actor::inside(&session).at(&work);
    approve(&session, &format!("{git} push origin main"));

    actor.fails_to_run(format!("{git} push --force origin main"));
    assert!(!top.has("remote/refs/heads/main"));
    actor.runs(format!("{git} push origin main"));
    let pushed = work.text(".git/refs/heads/main");
    assert_eq!(top.text("remote/refs/heads/main"), pushed);

    work.sh(&format!("{commit} second"));
    actor.fails_to_run(format!("{git} push origin main"));
    actor.fails_to_run(format!("{git} push --force origin main"));
    assert_eq!(top.text("remote/refs/heads/main"), pushed);
}

/// Promise 1.
fn script_and_its_interpreter_each_need_a_pass() {
    let (dir, session, mut actor) = workshop("");
    let script = dir.program("script", "#!/bin/sh\n: > $1\n");
    dir.program("stranger", "#!/bin/sh\n: > $1\n");
    session.grant(&format!("--exec {script} --uses 9"));
    actor.is_denied("run ./script denied");
    session.grant("--exec /bin/sh --uses 9");
    actor.runs("./script ran");
    actor.is_denied("run ./stranger denied");
    assert!(dir.has("ran") && !dir.has("denied"));
}

/// Promise 1.
fn chain_of_wrappers_stops_at_the_ungranted_program() {
    let (dir, session, mut actor) = workshop("--exec /bin/sh --exec /usr/bin/env");
    dir.program("bin/outer", "#!/bin/sh\nexec bin/inner $1\n");
    dir.program("bin/inner", "#!/usr/bin/env sh\nexec env ./tool $1\n");
    session.grant(&format!("--exec {dir}/bin --uses 9"));
    actor.fails_to_run("bin/outer denied");
    assert_recorded(&session.receipts().denied(), "exec", &dir.path("tool"));
    session.grant(&format!("--exec {dir}/tool"));
    actor.runs("bin/outer ran");
    assert!(dir.has("ran") && !dir.has("denied"));
}

/// Promise 1.
fn dynamic_loader_does_not_run_an_ungranted_program() {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let loader = maps.split_whitespace().find(|word| word.contains("/ld-linux")).unwrap();
    let (dir, session, mut actor) = workshop(&format!("--exec {loader}"));
    Actor::outside().at(&dir).runs(format!("{loader} ./other outside"));
    actor.fails_to_run(format!("{loader} ./other denied"));
    assert!(dir.has("outside") && !dir.has("denied"));
    assert_recorded(&session.receipts().denied(), "exec", &dir.path("other"));
}

/// Promise 1. Not even under the base pass, which is for programs on disk.
fn program_in_a_memfd_never_runs() {
    let dir = Dir::scratch();
    Actor::outside().at(&dir).does("run-from-memory /bin/mkdir outside");
    let session = Node::shared().session(&format!("--write {dir}"));
    let mut actor = Actor::inside(&session).at(&dir);
    actor.runs("/bin/mkdir from-disk");
    actor.is_denied("run-from-memory /bin/mkdir denied");
    assert!(dir.has("outside") && dir.has("from-disk") && !dir.has("denied"));
    let denials = session.receipts().denied().with("operation", "exec");
    assert!(format!("{denials:?}").contains("memfd:copy"), "{denials:#?}");
}
