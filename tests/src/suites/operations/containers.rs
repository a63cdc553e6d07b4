//! Containers of real engines, under the runtime wrapper.

use std::{fs, os::unix::fs::symlink};

use pass_tests::{Engine, IMAGE, Node, Run, Server, Test, guest, sh, test, wait_until};

use crate::suites::{
    gateway::lab::Lab,
    names::rig::{Rig, network},
};

pub fn tests() -> Vec<Test> {
    let tests = [
        test(docker_container_is_confined_from_its_first_instruction),
        test(podman_container_is_confined_from_its_first_instruction).on_demand(),
        test(engines_confine_with_the_systemd_driver).under_systemd().on_demand(),
        test(container_does_not_start_without_its_session).on_demand(),
        test(restarts_and_health_checks_are_covered).on_demand(),
    ];
    tests.map(|test| test.with_containers().deadline(900)).into()
}

/// A node and an engine that has the wrapper as the runtime `pass`.
struct Host {
    engine: Engine,
    node: Node,
    /// The flag that names a mandate, without the name.
    naming: &'static str,
    /// No mandate grants it.
    forbidden: Server,
}

impl Host {
    fn docker(config: &str) -> Self {
        Self::new(Engine::docker, "runc", "--label", config)
    }

    fn podman(config: &str) -> Self {
        Self::new(Engine::podman, "crun", "--annotation", config)
    }

    fn new(
        start: fn(&[(&str, &str)]) -> Engine,
        runtime: &str,
        naming: &'static str,
        config: &str,
    ) -> Self {
        let wrapper = format!("{}/pass-agent-{runtime}", guest::scratch("bin"));
        sh(&format!("mkdir $(dirname {wrapper})"));
        symlink(guest::AGENT, &wrapper).unwrap();
        let (engine, mut node) = (start(&[("pass", &wrapper)]), Node::usual());
        node.configure(config);
        node.start();
        Self { forbidden: Server::http(engine.host), engine, node, naming }
    }

    /// Installs a mandate, and gives the flags of `run` that name it.
    fn under(&self, mandate: &str) -> String {
        fs::create_dir_all(self.node.path("etc/mandates")).unwrap();
        fs::write(self.node.path("etc/mandates/agent.toml"), mandate).unwrap();
        format!("--runtime pass {} pass-agent.mandate=agent", self.naming)
    }

    /// A script that prints `denied`, if it is.
    fn trespass(&self) -> String {
        format!(
            "wget -qO- http://{}/ 2>&1 | grep -q 'not permitted' && echo denied",
            self.forbidden
        )
    }

    fn open_sessions(&self) -> u64 {
        self.node.json("status")["sessions"].as_u64().unwrap()
    }
}

/// Promises 1 and 3.
fn docker_container_is_confined_from_its_first_instruction() {
    confines(Host::docker);
}

/// Promises 1 and 3.
fn podman_container_is_confined_from_its_first_instruction() {
    confines(Host::podman);
}

fn confines(start: fn(&str) -> Host) {
    let lab = Lab::new();
    let host = start(&Rig::config());
    let (engine, trespass) = (&host.engine, host.trespass());
    sh(&format!("ip -netns far route replace default via {}", network::NODE));
    let named = network::far(|| Server::http(&lab.rig.address));
    let (name, volume) =
        (format!("{}:{}", lab.rig.host("named"), named.port()), guest::scratch("volume"));
    sh(&format!("mkdir -p {volume}/out"));
    let flags = host.under(&lab.spell(&format!(
        "allow = [{{ net = 'tcp://{name}' }}, {{ write = '/data/out' }}, {{ http = 'GET https://HOST/a' }}]"
    )));

    let script = lab.spell(&format!(
        "{trespass}; wget -qO- http://{name}/first; echo kept >/data/out/file; echo lost >/data/file
         echo own >/tmp/file && cat /tmp/file; grep -qc CERTIFICATE $SSL_CERT_FILE && echo trusted
         wget -qO- http://pass.internal/v1/session | grep -q grants && echo api; echo end; exec sleep 900"
    ));
    let flags = format!("{flags} --detach --name one --dns 192.0.2.53 --volume {volume}:/data");
    engine.run(&flags, &script).ok();
    let mut output = String::new();
    wait_until("the container has run its script", || {
        output = engine.cli("logs one").stdout;
        output.ends_with("end\n")
    });
    assert_eq!(output, "denied\nhello\nown\ntrusted\napi\nend\n", "{:#?}", engine.cli("logs one"));

    let script = format!(
        "{trespass}; wget -qO- http://{name}/exec; touch /data/exec /etc/exec; test -s $SSL_CERT_FILE"
    );
    assert_eq!(engine.exec("one", &script).ok().stdout, "denied\nhello\n");
    assert_eq!(named.requests(), ["GET /first", "GET /exec"]);
    assert_eq!(sh(&format!("cd {volume}; find -type f; cat out/file")), "./out/file\nkept\n");
    assert_eq!(host.forbidden.arrivals(), 0);
    assert_eq!(host.node.receipts().denied().with("target", &host.forbidden).count(), 2);
    assert!(host.node.receipts().committed().with("target", "/data/out/file").count() > 0);

    let neighbour = format!("wget -qO- http://{}/neighbour; touch /etc/file", host.forbidden);
    engine.run("--rm --runtime pass", &neighbour).ok();
    assert_eq!(host.forbidden.requests(), ["GET /neighbour"]);

    engine.cli("kill one").ok();
    wait_until("the session has closed", || host.open_sessions() == 0);
    host.node.verify_log();
}

fn engines_confine_with_the_systemd_driver() {
    for start in [Host::docker, Host::podman] {
        let host = start("");
        let granted = Server::http(host.engine.host);
        let flags = host.under(&format!("allow = {{ net = '{granted}' }}"));
        let script = format!("{} >/dev/stderr; wget -qO- http://{granted}/", host.trespass());
        assert_eq!(
            host.engine.run(&format!("--rm --tty {flags}"), &script).ok().stdout,
            "denied\r\nhello\r\n"
        );
        assert_eq!((granted.arrivals(), host.forbidden.arrivals()), (1, 0));
    }
}

/// Promise 7.
fn container_does_not_start_without_its_session() {
    let mut host = Host::docker("default_mandate = 'agent'");
    let (flags, fetch) = (host.under("allow = { write = '/etc' }"), host.trespass());
    host.engine.run(&format!("--rm {flags}x"), &fetch).fails().warns("mandates/agentx.toml");
    assert_eq!(host.engine.run("--rm --runtime pass", &fetch).ok().stdout, "denied\n");
    host.engine
        .cli(&format!("create --name base --label pass-agent.mandate=agent {IMAGE} true"))
        .ok();
    host.engine.cli("commit base labelled").ok();
    host.engine.cli("run --runtime pass labelled true").fails().warns("from the image");
    host.engine
        .run("--name linked", "mkdir /tmp/data; ln -s /tmp/data /data; ln -s /etc /app")
        .ok();
    host.engine.cli("commit linked linked").ok();
    let volume = guest::scratch("volume");
    host.engine
        .cli(&format!("run {flags} --volume {volume}:/data linked touch /data/file"))
        .fails()
        .warns("moves the volume");
    assert!(!fs::exists(format!("{volume}/file")).unwrap());
    host.under("allow = { write = '/app' }");
    host.engine.cli(&format!("run {flags} linked touch /etc/file")).fails().warns("symlink");
    host.node.stop();
    host.engine.run(&format!("--rm {flags}"), &fetch).fails().warns("daemon");
    assert_eq!(host.forbidden.arrivals(), 0);
}

/// Promise 1. After a reboot, too, the engine finds neither a daemon nor its programs.
fn restarts_and_health_checks_are_covered() {
    let mut host = Host::docker("");
    let granted = Server::http(host.engine.host);
    let flags = host.under(&format!("allow = {{ net = '{granted}' }}"));
    let script = |path| format!("{} && wget -qO- http://{granted}/{path}", host.trespass());
    let count = |path: &str| granted.requests().iter().filter(|line| line.ends_with(path)).count();
    let mut run = host.engine.command(&format!("run {flags} --detach --name one --restart always"));
    run.args([
        "--stop-timeout",
        "0",
        "--health-interval",
        "10s",
        "--health-cmd",
        &script("health"),
    ]);
    run.args([IMAGE, "sh", "-c", &format!("{}; exec sleep 900", script("start"))]);
    run.reply().ok();
    wait_until("a health check has passed", || count("health") > 0);
    host.engine.cli("restart one").ok();
    wait_until("it has restarted", || count("start") == 2);
    host.engine.restart();
    wait_until("the engine has restarted it", || count("start") == 3);
    assert_eq!(host.open_sessions(), 1);

    host.engine.cli("kill one").ok();
    host.node.cli("unload").ok();
    host.engine.restart();
    assert_eq!(host.engine.cli("inspect --format {{.State.Running}} one").ok().stdout, "false\n");
    host.node.start();
    host.engine.cli("start one").ok();
    wait_until("it runs in a new session", || count("start") == 4);
    assert_eq!(host.forbidden.arrivals(), 0);
}
