//! Real container engines, for tests that are registered `.with_containers()`.

use std::fs::{self, File};
use std::process::{Child, Command};
use std::{env, thread};

use serde_json::{Map, json};

use crate::{Reply, Run, guest, sh, wait_until};

/// Static busybox, with a link in `/bin` for each of its programs.
pub const IMAGE: &str = "localhost/busybox";

/// Docker or Podman, with storage of its own that holds [`IMAGE`]. Dropping it removes its containers.
///
/// Arguments are given as one string and split at white space.
pub struct Engine {
    /// Where containers on the default network find the guest, and so a [`Server`](crate::Server).
    /// The guest has this address from the start, on its loopback interface.
    pub host: &'static str,
    kind: Kind,
    dir: String,
}

enum Kind {
    Docker { daemon: Child },
    Podman,
}

impl Engine {
    /// Starts dockerd and its containerd. `runtimes` are names for `run --runtime`, each with its
    /// program. The default is runc.
    pub fn docker(runtimes: &[(&str, &str)]) -> Self {
        let dir = prepare();
        let runtimes = runtimes.iter().map(|&(name, path)| (name.into(), json!({ "path": path })));
        let config = json!({
            "data-root": format!("{dir}/data"),
            "exec-root": format!("{dir}/run"),
            "pidfile": format!("{dir}/pid"),
            "hosts": [format!("unix://{dir}/socket")],
            "runtimes": Map::from_iter(runtimes),
            "storage-driver": "overlay2",
            // Under emulation each call of iptables is slow, and the guest has no outside to reach.
            "iptables": false,
            "shutdown-timeout": 1,
        });
        fs::write(format!("{dir}/daemon.json"), config.to_string()).unwrap();
        Self::with_image(Kind::Docker { daemon: start_dockerd(&dir) }, dir)
    }

    /// Like [`docker`](Self::docker). The default is crun.
    pub fn podman(runtimes: &[(&str, &str)]) -> Self {
        let dir = prepare();
        let runtimes: String =
            runtimes.iter().map(|(name, path)| format!("{name:?} = [{path:?}]\n")).collect();
        let manager = if guest::has_systemd() { "systemd" } else { "cgroupfs" };
        let config = format!(
            "[engine]\nruntime = 'crun'\ncgroup_manager = '{manager}'\nevents_logger = 'none'\n\
             tmp_dir = '{dir}/tmp'\n[engine.runtimes]\n{runtimes}"
        );
        fs::write(format!("{dir}/containers.conf"), config).unwrap();
        Self::with_image(Kind::Podman, dir)
    }

    /// `docker ARGS` or `podman ARGS`, not yet started.
    pub fn command(&self, args: &str) -> Command {
        let dir = &self.dir;
        let (program, options) = match self.kind {
            Kind::Docker { .. } => ("docker", format!("--host unix://{dir}/socket")),
            Kind::Podman => ("podman", format!("--root {dir}/data --runroot {dir}/run")),
        };
        let mut command = Command::new(format!("/usr/bin/{program}"));
        command.args(options.split(' ')).args(args.split_whitespace());
        command.env("CONTAINERS_CONF", format!("{dir}/containers.conf"));
        command
    }

    pub fn cli(&self, args: &str) -> Reply {
        self.command(args).reply()
    }

    /// Runs a shell script in a new container, with these flags of `run`.
    pub fn run(&self, flags: &str, script: &str) -> Reply {
        self.command(&format!("run {flags} {IMAGE} sh -c")).arg(script).reply()
    }

    /// Runs a shell script in a container that is running.
    pub fn exec(&self, container: &str, script: &str) -> Reply {
        self.command(&format!("exec {container} sh -c")).arg(script).reply()
    }

    /// Stops dockerd cleanly, and starts it again. Podman has no daemon.
    pub fn restart(&mut self) {
        if let Kind::Docker { daemon } = &mut self.kind {
            stop(daemon);
            *daemon = start_dockerd(&self.dir);
        }
    }

    fn with_image(kind: Kind, dir: String) -> Self {
        let engine = Self { host: "10.66.0.1", kind, dir };
        guest::add_address(engine.host);
        let dir = &engine.dir;
        sh(&format!(
            "cd {dir}; mkdir -p image/bin image/etc; mkdir -m 1777 image/tmp; cp /bin/busybox image/bin
            chroot image /bin/busybox --install /bin; tar -cf image.tar -C image ."
        ));
        engine.cli(&format!("import {dir}/image.tar {IMAGE}")).ok();
        engine
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let log = format!("{}/dockerd.log", self.dir);
        if thread::panicking() {
            guest::show_end("dockerd", &log);
        }
        // They are in cgroups of the engine's making, which the test's end does not reach.
        let containers = self.cli("ps --all --quiet").stdout;
        let at_once = if matches!(self.kind, Kind::Podman) { "--time 0" } else { "" };
        self.cli(&format!("rm --force {at_once} {containers}"));
        if let Kind::Docker { daemon } = &mut self.kind {
            stop(daemon);
        }
    }
}

/// Puts the engines' files in place, and returns a new directory.
fn prepare() -> String {
    let unpacked = env::var("PASS_TESTS_ENGINES").expect("the test needs `.with_containers()`");
    let dir = guest::scratch("engine");
    sh(&format!(
        "mkdir {dir}
        [ ! -e /run/container-engines ] || exit 0
        cd '{unpacked}'
        cp -R --symbolic-link --no-clobber \"$PWD\"/usr/bin \"$PWD\"/usr/sbin \"$PWD\"/usr/lib* /usr
        cp -R --no-clobber etc /; cp -R --no-clobber usr/share/apparmor* usr/share/containers /usr/share
        for name in iptables ip6tables; do ln -sf xtables-nft-multi /usr/sbin/$name; done
        touch /run/container-engines"
    ));
    dir
}

fn start_dockerd(dir: &str) -> Child {
    let log = File::options().create(true).append(true).open(format!("{dir}/dockerd.log")).unwrap();
    let mut daemon = Command::new("dockerd")
        .args(["--config-file", &format!("{dir}/daemon.json")])
        .stdout(log.try_clone().unwrap())
        .stderr(log)
        .spawn()
        .unwrap();
    // It listens early, and answers once it is ready.
    wait_until("dockerd listens", || {
        if daemon.try_wait().unwrap().is_some() {
            guest::show_end("dockerd", &format!("{dir}/dockerd.log"));
            panic!("dockerd exited");
        }
        fs::exists(format!("{dir}/socket")).unwrap()
    });
    daemon
}

fn stop(daemon: &mut Child) {
    if daemon.try_wait().unwrap().is_none() {
        guest::signal(daemon.id(), libc::SIGTERM);
        daemon.wait().unwrap();
    }
}
