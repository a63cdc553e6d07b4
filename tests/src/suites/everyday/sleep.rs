//! The machine sleeps for longer than a pass lives. No guest can, since virtiofs refuses to. To the
//! boot clock it is the same if the daemon and the sessions stand still for as long.

use std::process::Stdio;
use std::thread;
use std::time::Duration;

use pass_tests::{DENIED, Node, Server, Test, test, wait_until};

use crate::suites::files::rig::Dir;

pub fn tests() -> Vec<Test> {
    vec![test(work_goes_on_after_sleep_and_a_ttl_is_not_extended).on_any_kernel()]
}

/// Promise 3.
fn work_goes_on_after_sleep_and_a_ttl_is_not_extended() {
    let (node, dir) = (Node::with_config("renewal = '2s'"), Dir::scratch());
    let [stream, busy, timed] = [(); 3].map(|()| Server::tcp("127.0.0.1"));
    dir.sh("chown nobody .");
    let session = node.session(&format!("--net {stream}"));
    let mut uploader = session.probe();
    uploader.start_upload(stream.address);
    // It acts all the time, so it would meet any moment without a pass.
    let script = format!(
        "while [ ! -e done ]; do echo >>file; echo >/dev/tcp/127.0.0.1/{}; sleep 0.01; done",
        busy.port()
    );
    let mut run = node.command(&format!(
        "run --landlock --user nobody --fail-on-deny --write {dir} --net {busy} -- bash -ec"
    ));
    let run = run.arg(script).current_dir(dir.to_string()).stderr(Stdio::piped()).spawn().unwrap();
    busy.wait_for_bytes(1);
    let mut bounded = node.session(&format!("--net {timed} --ttl 4s")).probe();
    bounded.tcp(timed.address, "before").unwrap();

    node.cli("sleep before").ok();
    node.signal(libc::SIGSTOP);
    thread::sleep(Duration::from_secs(5));
    node.signal(libc::SIGCONT);
    node.cli("sleep after").ok();

    assert_eq!(bounded.tcp(timed.address, "after"), DENIED);
    timed.assert_received(&["before"]);
    let (sent, dialled, written) = (stream.bytes(), busy.arrivals(), dir.text("file").len());
    wait_until("the work goes on", || {
        stream.bytes() > sent && busy.arrivals() > dialled + 3 && dir.text("file").len() > written
    });
    assert_eq!((uploader.poll(), stream.arrivals()), (None, 1));
    dir.put("done", "");
    let ended = run.wait_with_output().unwrap();
    assert!(ended.status.success(), "{ended:?}");
}
