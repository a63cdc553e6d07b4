//! What the daemon costs when idle, and what its wrapper adds to a container's start.

use std::{
    fs,
    os::unix::fs::symlink,
    path::Path,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use serde_json::json;

use super::Bench;
use crate::{
    host, rounds,
    table::{self, BASELINE, Bound::AtMost, OURS, Table},
};

pub(super) fn idle(bench: &Bench) -> Result<()> {
    const WATCH: Duration = Duration::from_secs(10);
    bench.node.forget_peak_memory()?;
    let before = bench.node.cpu_time()?;
    thread::sleep(WATCH);
    let share = (bench.node.cpu_time()? - before).as_secs_f64() / WATCH.as_secs_f64();
    let memory = bench.node.memory()?;
    println!("\nidle: a daemon with no session, for {WATCH:?}\n  {memory}");
    match map_bytes(&bench.node.root.join("bpf/pass-agent/maps")) {
        Ok(bytes) => println!("  the maps take {:.1} MB of the kernel's memory", bytes / 1e6),
        Err(error) => println!("  the maps are not measured: {error:#}"),
    }
    let (own, percent) = (Some(memory.own()), Some(100.0 * share));
    table::judge("its own memory at most 30 MB", AtMost(30.0), own, |mb| format!("{mb:.1} MB"));
    table::judge("at most 0.1% of a core", AtMost(0.1), percent, |cpu| format!("{cpu:.3}%"));
    Ok(())
}

fn map_bytes(pins: &Path) -> Result<f64> {
    let of_map = |pin: std::io::Result<fs::DirEntry>| {
        let mut show = Command::new("bpftool");
        let map = host::output(show.args(["--json", "map", "show", "pinned"]).arg(pin?.path()))?;
        serde_json::from_str::<serde_json::Value>(&map)?["bytes_memlock"]
            .as_f64()
            .context("no size")
    };
    fs::read_dir(pins)?.map(of_map).sum()
}

pub(super) fn container(bench: &Bench) -> Result<()> {
    if host::output(Command::new("runc").arg("--version")).is_err() {
        println!("\ncontainer: not measured; install runc");
        return Ok(());
    }
    let (bundle, root) = (bench.lab.dir().join("bundle"), &bench.node.root);
    make_bundle(&bundle)?;
    fs::create_dir_all(root.join("etc/mandates"))?;
    fs::write(root.join("etc/mandates/bench.toml"), "allow = { net = 'api.test:443' }")?;
    let wrapper = bundle.join("pass-agent-runc");
    symlink(bench.node.agent.canonicalize()?, &wrapper)?;

    let runtimes = [Path::new("runc"), &wrapper];
    let samples = rounds::interleave(runtimes.len(), |turn| {
        let call = |verb: &str| {
            let mut command = Command::new(runtimes[turn]);
            command.arg("--root").arg(bundle.join("state")).args(verb.split(' ')).arg("bench");
            command.env("PASS_AGENT_ROOT", root).current_dir(&bundle);
            let status = command.stdin(Stdio::null()).stdout(Stdio::null()).status()?;
            ensure!(status.success(), "{command:?} failed");
            Ok(())
        };
        let timed = rounds::time(|| call("create --pid-file pid").and_then(|()| call("start")));
        let sessions = host::output(&mut bench.node.command("session list --json"));
        call("delete --force")?;
        ensure!(turn == 0 || sessions?.contains("\"bench\""), "the container had no session");
        Ok(vec![timed?.0])
    })?;
    let rows = [BASELINE, OURS].into_iter().zip(samples);
    Table::print("container: runc's create and start", None, rows).added_at_most(0.020);
    Ok(())
}

fn make_bundle(bundle: &Path) -> Result<()> {
    fs::create_dir_all(bundle.join("rootfs"))?;
    fs::copy("/bin/busybox", bundle.join("rootfs/sleep")).context("install busybox-static")?;
    let namespaces = ["pid", "network", "ipc", "uts", "mount"].map(|kind| json!({"type": kind}));
    let config = json!({
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs"},
        "process": {"args": ["/sleep", "60"], "cwd": "/", "user": {"uid": 65534, "gid": 65534}},
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
        ],
        "linux": {"cgroupsPath": format!("/pass-bench-{}", std::process::id()), "namespaces": namespaces},
        "annotations": {"pass-agent.mandate": "bench"},
    });
    Ok(fs::write(bundle.join("config.json"), config.to_string())?)
}
