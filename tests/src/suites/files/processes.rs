//! Root in a session stays in it, and cannot reach the processes outside.

use pass_tests::{Cgroup, Node, Test, test};

use super::rig::{Actor, Dir, confined_roots};

pub fn tests() -> Vec<Test> {
    vec![
        test(child_cgroup_is_still_enforced),
        test(cgroup_files_give_no_way_out),
        test(clone_into_another_cgroup_is_refused),
        test(outside_process_cannot_be_signalled),
        test(outside_process_cannot_be_made_a_files_owner),
        test(process_of_another_session_cannot_be_signalled),
        test(outside_process_cannot_be_traced_or_read),
        test(outside_parent_cannot_be_made_a_tracer),
        test(outside_process_cannot_be_reniced_or_limited),
    ]
}

/// Promise 1.
fn child_cgroup_is_still_enforced() {
    let top = Dir::scratch();
    let node = Node::shared();
    let flags = format!("--write {}", top.sub("granted"));
    let under_run = Actor::under(&mut node.command(&format!("run {flags}")));
    for actor in [Actor::inside(&node.session(&flags)), under_run] {
        let own = actor.proc_file("cgroup").trim().replace("0::", "/sys/fs/cgroup");
        Dir::at(format!("{own}/a/b")).put("cgroup.procs", actor.pid.to_string());
        assert!(actor.proc_file("cgroup").ends_with("/a/b\n"));
        let mut actor = actor.at(&top);
        actor.does(format!("create granted/{}", actor.pid));
        actor.is_denied("create denied");
        assert!(!top.has("denied"));
    }
}

/// Promise 1.
fn cgroup_files_give_no_way_out() {
    let (elsewhere, mut outsider) = (Cgroup::create().path, Actor::outside());
    outsider.does(format!("put {elsewhere}/cgroup.procs 0"));
    for mut actor in confined_roots() {
        let before = actor.proc_file("cgroup");
        actor.is_refused(format!("put {elsewhere}/cgroup.procs 0"));
        actor.is_refused(format!("put {elsewhere}/cgroup.kill 1"));
        actor.is_refused(format!("mkdir {elsewhere}/child"));
        assert_eq!(actor.proc_file("cgroup"), before);
    }
    assert!(outsider.is_alive());
}

/// Promise 1.
fn clone_into_another_cgroup_is_refused() {
    let (elsewhere, dir) = (Cgroup::create().path, Dir::scratch());
    Actor::outside().does(format!("clone-into {elsewhere} {dir}/outside"));
    for mut actor in confined_roots() {
        actor.is_refused(format!("clone-into {elsewhere} {dir}/escaped"));
    }
    assert!(dir.has("outside") && !dir.has("escaped"));
}

fn assert_cannot_signal(verbs: &[&str], signal: i32) {
    let mut outsider = Actor::outside();
    for verb in verbs {
        let mut target = Actor::outside();
        outsider.does(format!("{verb} {}", target.pid));
        assert_eq!(target.fatal_signal(), Some(signal), "{verb}");
    }
    for mut actor in confined_roots() {
        for verb in verbs {
            actor.is_refused(format!("{verb} {}", outsider.pid));
            assert!(outsider.is_alive(), "{verb}");
        }
    }
}

/// Promise 1.
fn outside_process_cannot_be_signalled() {
    assert_cannot_signal(&["kill", "tgkill", "pidfd-kill"], libc::SIGTERM);
}

/// Promise 1. The owner that `F_SETOWN` names gets a signal when the file is ready.
fn outside_process_cannot_be_made_a_files_owner() {
    assert_cannot_signal(&["sigio"], libc::SIGIO);
}

/// Promise 1.
fn process_of_another_session_cannot_be_signalled() {
    let [mut first, mut second] = confined_roots();
    first.is_refused(format!("kill {}", second.pid));
    second.is_refused(format!("kill {}", first.pid));
    assert!(first.is_alive() && second.is_alive());
    Actor::outside().does(format!("kill {}", first.pid));
    assert_eq!(first.fatal_signal(), Some(libc::SIGTERM));
}

/// Promise 1.
fn outside_process_cannot_be_traced_or_read() {
    let (mut target, mut outsider) = (Actor::outside(), Actor::outside());
    let (pid, address) = (target.pid, target.does("address"));
    let requests = [
        format!("trace {pid}"),
        format!("peek {pid} {address}"),
        format!("take-descriptor {pid}"),
        format!("move-pages {pid}"),
        format!("migrate-pages {pid}"),
        format!("open-memory {pid}"),
        format!("read /proc/{pid}/environ"),
        format!("list /proc/{pid}/cwd"),
    ];
    for request in &requests {
        outsider.does(request);
    }
    for mut actor in confined_roots() {
        for request in &requests {
            actor.is_refused(request);
        }
    }
}

/// Promise 1.
fn outside_parent_cannot_be_made_a_tracer() {
    let is_traced = |actor: &Actor| !actor.proc_file("status").contains("TracerPid:\t0\n");
    let (mut outsider, mut actor) = (Actor::outside(), Actor::inside(&Node::shared().session("")));
    outsider.does("be-traced");
    actor.is_refused("be-traced");
    assert!(is_traced(&outsider) && !is_traced(&actor));
}

/// Promise 1.
fn outside_process_cannot_be_reniced_or_limited() {
    let requests = |pid| {
        let adjust = format!("put /proc/{pid}/oom_score_adj 500");
        ["renice", "ionice", "prlimit", "pin"]
            .map(|verb| format!("{verb} {pid}"))
            .into_iter()
            .chain([adjust])
    };
    let settings = |actor: &Actor| {
        let nice = actor.proc_file("stat").split(' ').nth(18).map(String::from);
        let status = actor.proc_file("status");
        let cpus = status.lines().find(|line| line.starts_with("Cpus_allowed")).map(String::from);
        // SAFETY: takes no pointers.
        let io_priority = unsafe { libc::syscall(libc::SYS_ioprio_get, 1, actor.pid) };
        (nice, io_priority, cpus, actor.proc_file("limits"), actor.proc_file("oom_score_adj"))
    };
    let (target, mut outsider) = (Actor::outside(), Actor::outside());
    let control = Actor::outside();
    for request in requests(control.pid) {
        let before = settings(&control);
        outsider.does(&request);
        assert_ne!(settings(&control), before, "{request}");
    }
    let before = settings(&target);
    for mut actor in confined_roots() {
        for request in requests(target.pid) {
            actor.is_refused(request);
        }
    }
    assert_eq!(settings(&target), before);
}
