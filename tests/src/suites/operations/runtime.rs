//! The wrapper around a real crun, called as an engine calls it. With no engine, a test can give it
//! any `config.json`.

use std::{
    env, fs, io,
    process::{Command, Stdio},
};

use pass_tests::{Cgroup, Node, Reply, Run, Server, Test, guest, test};
use serde_json::{Value, json};

use super::LOCAL;
use crate::suites::{
    files::rig::Dir,
    gateway::lab::{CURL, Lab},
};

pub fn tests() -> Vec<Test> {
    let tests = [
        test(container_needs_its_own_mounts_and_cgroup_and_a_separate_start),
        test(container_uses_a_secret_that_it_never_holds),
        test(pause_container_is_allowed_nothing),
    ];
    tests.map(|test| test.on_any_kernel().needing("containers").on_demand()).into()
}

/// A container with the host's `/usr` and network, under the mandate `agent`.
pub struct Bundle<'a> {
    node: &'a Node,
    dir: Dir,
    spec: Value,
}

impl<'a> Bundle<'a> {
    pub fn new(node: &'a Node, mandate: &str) -> Self {
        fs::create_dir_all(node.path("etc/mandates")).unwrap();
        fs::write(node.path("etc/mandates/agent.toml"), mandate).unwrap();
        let dir = Dir::scratch();
        dir.sh(&format!(
            "ln -s {} pass-agent-crun; mkdir -p root/etc; ln -s usr/bin usr/lib usr/lib64 root
            echo nameserver 192.0.2.53 >root/etc/resolv.conf",
            guest::AGENT
        ));
        let spec = json!({
            "ociVersion": "1.0.2",
            "annotations": {"pass-agent.mandate": "agent"},
            "root": {"path": dir.path("root")},
            "process": {"cwd": "/", "env": ["PATH=/usr/bin"], "user": {"uid": 0, "gid": 0}},
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
                {"destination": "/usr", "type": "bind", "source": "/usr", "options": ["bind", "ro"]},
            ],
            "linux": {"namespaces": [{"type": "pid"}, {"type": "mount"}]},
        });
        Self { node, dir, spec }
    }

    /// Takes a script through `create`, `start` and `delete`, and returns what it printed.
    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        let id = self.prepare(script);
        let mut create = self.wrapper(&format!("create {id}"));
        let mut created = create.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (output, errors) = (created.stdout.take().unwrap(), created.stderr.take().unwrap());
        assert!(created.wait().unwrap().success(), "{:?}", io::read_to_string(errors));
        self.wrapper(&format!("start {id}")).reply().ok();
        let printed = io::read_to_string(output).unwrap() + &io::read_to_string(errors).unwrap();
        self.wrapper(&format!("delete --force {id}")).reply().ok();
        printed
    }

    /// A call that must fail, and leave no container to be started.
    #[track_caller]
    fn refused(&self, call: &str, script: &str) -> Reply {
        let id = self.prepare(script);
        let reply = self.wrapper(&format!("{call} {id}")).reply().exits(1);
        self.wrapper(&format!("start {id}")).reply().fails();
        reply
    }

    /// Writes `config.json`, and returns a new id.
    fn prepare(&self, script: &str) -> String {
        let (mut spec, cgroup) = (self.spec.clone(), Cgroup::create().path);
        spec["process"]["args"] = json!(["sh", "-c", script]);
        spec["linux"]["cgroupsPath"] = cgroup.strip_prefix("/sys/fs/cgroup").into();
        self.dir.put("config.json", spec.to_string());
        guest::unique("container")
    }

    fn wrapper(&self, args: &str) -> Command {
        let engines = env::var("PASS_TESTS_ENGINES").unwrap();
        let mut command = Cgroup::create().command(&self.dir.path("pass-agent-crun"));
        command.args(["--root", &self.dir.path("state")]).args(args.split(' '));
        command.current_dir(self.dir.to_string()).stdin(Stdio::null());
        command.env("PASS_AGENT_ROOT", &self.node.root).env("PATH", format!("{engines}/usr/bin"));
        command.env("LD_LIBRARY_PATH", format!("{engines}/usr/lib/x86_64-linux-gnu"));
        command
    }
}

/// Promise 7.
fn container_needs_its_own_mounts_and_cgroup_and_a_separate_start() {
    let (node, [granted, other]) = (Node::running(), [LOCAL; 2].map(Server::http));
    let mut bundle = Bundle::new(&node, &format!("allow = {{ net = '{granted}' }}"));
    let script = format!("curl -s {other} {granted}");
    assert_eq!(bundle.run(&script), "hello\n");

    for verb in ["run", "restore"] {
        bundle.refused(verb, &script).warns(&format!("and not with `{verb}`"));
    }
    bundle.refused("--cgroup-manager disabled create", &script).warns("a cgroup of its own");
    for namespace in [json!({"type": "ipc"}), json!({"type": "mount", "path": "/proc/self/ns/mnt"})]
    {
        bundle.spec["linux"]["namespaces"][1] = namespace;
        bundle.refused("create", &script).warns("a mount namespace of its own");
    }
    assert_eq!((granted.arrivals(), other.arrivals()), (1, 0));
}

/// Promise 12.
fn container_uses_a_secret_that_it_never_holds() {
    const SECRET: &str = "dummy-secret-0123456789";
    let lab = Lab::new().with_node("");
    fs::create_dir(lab.node().path("etc/secrets")).unwrap();
    fs::write(lab.node().path("etc/secrets/TOKEN"), SECRET).unwrap();
    let mandate = "secrets = 'TOKEN@HOST'\nallow = { http = ['GET https://HOST/echo', 'GET https://OTHER/'] }";
    let bundle = Bundle::new(lab.node(), &lab.spell(mandate));
    let printed = bundle.run(&lab.spell(&format!(
        "env; grep -rh '' /run; {CURL} -H \"Authorization: $TOKEN\" https://HOST/echo https://HOST/shut https://OTHER/"
    )));
    let seen = lab.origin.seen();
    assert_eq!(seen.len(), 2, "{printed}");
    assert_eq!(seen[0].headers["authorization"], SECRET);
    assert!(!format!("{:?}", seen[1]).contains(SECRET));
    let all = printed + &bundle.dir.text("config.json");
    assert!(all.contains("TOKEN=") && all.contains("****") && !all.contains(SECRET));
}

fn pause_container_is_allowed_nothing() {
    let (node, server) = (Node::with_config("namespaces.shop = ['agent']"), Server::http(LOCAL));
    let mut bundle = Bundle::new(&node, &format!("allow = {{ net = '{server}' }}"));
    for kind in ["sandbox", "container"] {
        bundle.spec["annotations"] = json!({
            "pass-agent.mandate": "agent",
            "io.kubernetes.cri.container-type": kind,
            "io.kubernetes.cri.sandbox-namespace": "shop",
            "io.kubernetes.cri.sandbox-name": "bot",
            "io.kubernetes.cri.container-name": "main",
        });
        bundle.run(&format!("curl -s {server}/{kind}"));
    }
    assert_eq!(server.requests(), ["GET /container"]);
    let denied = node.receipts().denied().with("target", &server);
    assert_eq!(denied.0[0]["workload"]["container"], "POD");
}
