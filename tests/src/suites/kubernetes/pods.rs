//! Pods on a real node. Starting a cluster takes minutes, so one test has all the checks.

use std::collections::BTreeSet;
use std::fs;

use pass_tests::{DENIED, Engine, IMAGE, Node, Probe, Run, Server, Test, sh, test};
use serde_json::{Value, json};

use super::control::{Cluster, RELEASE, pods};
use super::worker::{self, AGENT_IMAGE, POD_NETWORK, Worker};
use crate::suites::names::rig::{Rig, dns, network};

const SERVICE: &str = "orders.shop.svc.cluster.test";
const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub fn tests() -> Vec<Test> {
    let test = test(pod_is_confined_from_its_first_instruction);
    vec![test.with_containers().under_systemd().on_one_kernel().deadline(2700)]
}

struct Scene {
    cluster: Cluster,
    worker: Worker,
    node: Node,
    values: Value,
    granted: Server,
    /// No mandate grants it.
    forbidden: Server,
    /// Granted as [`SERVICE`].
    service: Server,
}

/// Promises 1 and 5.
fn pod_is_confined_from_its_first_instruction() {
    let mut scene = Scene::new();
    scene.every_container_is_confined();
    scene.pause_container_is_allowed_nothing();
    scene.neighbour_is_not_confined();
    scene.namespace_needs_the_mandate();
    scene.restarting_the_daemon_set_opens_nothing();
    scene.receipts_name_the_workload();
    assert_eq!(scene.forbidden.requests(), ["GET /neighbour"]);
    assert_eq!(scene.forbidden.arrivals(), 1);
}

impl Scene {
    fn new() -> Self {
        let (rig, podman) = (Rig::new(), Engine::podman(&[]));
        let images = worker::build_images(&podman);
        let (granted, forbidden) = (Server::http(podman.host), Server::http(podman.host));
        let service = network::far(|| Server::http(&rig.address));
        dns::publish(SERVICE, &[rig.address.parse().unwrap()]);
        sh(&format!("ip -netns far route add {POD_NETWORK} via {}", network::NODE));

        let mandate = json!({
            "allow": [
                {"net": [granted.to_string(), format!("tcp://{SERVICE}:{}", service.port())]},
                {"net": "127.0.0.1:8080"},
                {"listen": 8080},
                {"write": "/work", "ifAbsent": "skip"},
            ],
            "denyRead": "/var/run/secrets",
        });
        let values = json!({
            "image": {"repository": AGENT_IMAGE, "tag": "latest", "pullPolicy": "Never"},
            "mandates": {"support": mandate, "successor": mandate, "spare": "allow = []"},
            "namespaces": {"shop": ["support", "successor"], "lab": ["spare"]},
            // The daemon is away for minutes here.
            "config": "renewal = '50m'",
            "secretsFrom": "tokens",
            "probePeriodSeconds": 60,
        });
        let mut cluster = Cluster::start();
        let secret = json!({"metadata": {"name": "tokens"}, "stringData": {"API_TOKEN": "sesame"}});
        cluster.send("POST", &format!("/api/v1/namespaces/{RELEASE}/secrets"), &secret);
        let account = json!({"metadata": {"name": "bot"}});
        cluster.send("POST", "/api/v1/namespaces/shop/serviceaccounts", &account);
        cluster.helm(&values).ok();
        let worker = Worker::join(&mut cluster, podman.host, &images);
        let mut scene =
            Self { cluster, worker, node: Node::usual(), values, granted, forbidden, service };
        let daemon = scene.worker.next_daemon(&mut scene.cluster);
        scene.start_daemon(&daemon);
        assert_eq!(sh("stat -c %a /etc/pass-agent/secrets/API_TOKEN"), "400\n");
        scene
    }

    fn every_container_is_confined(&mut self) {
        let init = format!("{}; echo done >/dev/termination-log", self.report("init"));
        let sidecar = format!("{}; exec httpd -f -p 8080 -h /etc", self.report("sidecar"));
        let (granted, port) = (&self.granted, self.service.port());
        let main = format!(
            "{}
            tell() {{ wget -qO- http://{granted}/$1; }}
            wget -qO- http://orders:{port}/short; wget -qO- http://{SERVICE}:{port}/long
            touch /work/file /tmp/file && ! touch /etc/file && ! echo >>/etc/hosts && tell files
            test -s {ACCOUNT}/token && ! cat {ACCOUNT}/token && tell token
            until wget -qO- http://127.0.0.1:8080/hosts; do sleep 5; done; tell loopback
            while sleep 10; do {}; done",
            self.report("main"),
            self.report("tick"),
        );
        let mut main = container("main", &main);
        main["volumeMounts"] = json!([
            {"name": "work", "mountPath": "/work"},
            {"name": "account", "mountPath": ACCOUNT, "readOnly": true},
        ]);
        let probe = json!({"command": ["sh", "-c", self.report("probe")]});
        main["startupProbe"] = json!({"exec": probe, "timeoutSeconds": 300});
        let mut sidecar = container("sidecar", &sidecar);
        sidecar["readinessProbe"] =
            json!({"httpGet": {"port": 8080, "path": "/hosts"}, "timeoutSeconds": 60});
        let mut pod = confined("agent", "support", sidecar);
        let spec = &mut pod["spec"];
        spec["containers"].as_array_mut().unwrap().push(main);
        spec["initContainers"] = json!([container("init", &init)]);
        spec["serviceAccountName"] = "bot".into();
        spec["volumes"] = json!([
            {"name": "work", "emptyDir": {}},
            {"name": "account", "projected": {"sources": [{"serviceAccountToken": {"path": "token"}}]}},
        ]);
        self.cluster.send("POST", &pods("shop"), &pod);
        self.wait_for(&["init", "sidecar", "main", "loopback", "probe"]);
        assert_eq!([self.count("files"), self.count("token")], [1, 1]);
        assert_eq!(self.service.requests(), ["GET /short", "GET /long"]);

        let path = format!("{}/agent", pods("shop"));
        self.cluster.wait_until("the kubelet's probes have passed", |cluster| {
            let containers = cluster.get(&path)["status"]["containerStatuses"].take();
            containers[0]["ready"] == true && containers[1]["ready"] == true
        });
        let debug = json!({"ephemeralContainers": [container("debug", &self.report("debug"))]});
        self.cluster.send("PATCH", &format!("{path}/ephemeralcontainers"), &json!({"spec": debug}));
        self.wait_for(&["debug"]);
        let mut exec = self.cluster.command("kubectl exec -n shop agent -c main -- sh -c");
        assert_eq!(exec.arg(self.report("exec")).reply().ok().stdout, "hello\n");
        let status = &self.cluster.get(&path)["status"]["initContainerStatuses"][0];
        assert_eq!(status["state"]["terminated"]["message"], "done\n", "{status}");
    }

    /// Its program does nothing, so a probe joins it.
    fn pause_container_is_allowed_nothing(&self) {
        let sessions = self.node.cli("session list --json").ok().json_lines();
        let is_pause =
            |session: &&Value| session["open"] == true && session["mandate"] == "pause container";
        let cgroup = sessions.iter().find(is_pause).unwrap()["cgroup"].as_str().unwrap();
        let mut probe = Probe::unconfined();
        probe.tcp(self.granted.address, "GET /outside ").unwrap();
        fs::write(format!("{cgroup}/cgroup.procs"), probe.pid().to_string()).unwrap();
        assert_eq!(probe.tcp(self.granted.address, "GET /pause "), DENIED);
        assert_eq!([self.count("outside"), self.count("pause")], [1, 0]);
    }

    fn neighbour_is_not_confined(&mut self) {
        let script = format!("wget -qO- http://{}/neighbour", self.forbidden);
        self.cluster.send("POST", &pods("shop"), &plain("neighbour", container("main", &script)));
        let forbidden = &self.forbidden;
        self.cluster.wait_until("the neighbour has come", |_| !forbidden.requests().is_empty());
    }

    fn namespace_needs_the_mandate(&mut self) {
        let script = format!("wget -qO- http://{}/refused", self.granted);
        let mut posing = confined("posing", "support", container("main", &script));
        posing["metadata"]["annotations"]["io.kubernetes.cri.sandbox-namespace"] = "shop".into();
        let mut nameless = confined("nameless", "", container("main", &script));
        nameless["metadata"]["annotations"].take();
        for (namespace, pod, error) in [
            ("lab", posing, "the namespace lab may not use the mandate"),
            ("shop", nameless, "shop/nameless names no mandate"),
        ] {
            let name = pod["metadata"]["name"].as_str().unwrap();
            self.cluster.send("POST", &pods(namespace), &pod);
            self.wait_for_event(namespace, name, error);
            self.cluster.send("DELETE", &format!("{}/{name}", pods(namespace)), &Value::Null);
        }
    }

    fn restarting_the_daemon_set_opens_nothing(&mut self) {
        let spare = self.node.path("etc/mandates/spare.toml");
        self.values["mandates"]["spare"] = "alow = []".into();
        self.cluster.helm(&self.values).ok();
        let daemon = self.worker.next_daemon(&mut self.cluster);
        self.worker.bind(&self.cluster, &daemon);
        self.cluster.wait_until("the daemon's pod has named the mistake", |cluster| {
            let status = cluster.get(&format!("{}/{daemon}", pods(RELEASE)))["status"].take();
            status["containerStatuses"].to_string().contains("unknown field `alow`")
        });
        assert_eq!(fs::read_to_string(&spare).unwrap(), "allow = []");

        // The running pod's mandate goes too, and its ticks must go on.
        self.values["mandates"].as_object_mut().unwrap().retain(|name, _| name == "successor");
        self.values["namespaces"] = json!({"shop": ["successor"], "lab": []});
        self.cluster.helm(&self.values).ok();
        let daemon = self.worker.next_daemon(&mut self.cluster);
        self.node.cli("status").fails();
        self.wait_for_ticks();
        let late = confined("late", "successor", container("main", &self.report("late")));
        self.cluster.send("POST", &pods("shop"), &late);
        self.wait_for_event("shop", "late", "daemon");
        assert_eq!(self.count("late"), 0);

        self.start_daemon(&daemon);
        self.wait_for(&["late"]);
        self.wait_for_ticks();
        self.cluster.wait_until("the daemon's pod is ready", |cluster| {
            let pod = cluster.get(&format!("{}/{daemon}", pods(RELEASE)));
            pod["status"]["containerStatuses"][0]["ready"] == true
        });
        assert!(!fs::exists(spare).unwrap());
        assert_eq!(sh("ls /etc/pass-agent/mandates | cut -d. -f1"), "successor\n");
        assert_eq!([self.count("main"), self.count("refused")], [1, 0]);
    }

    fn receipts_name_the_workload(&self) {
        let receipts = self.node.receipts();
        let name = |receipt: &Value| {
            let part = |key| receipt["workload"][key].as_str().unwrap_or_default();
            ["namespace", "pod", "container"].map(part).join("/")
        };
        let expected = ["agent/debug", "agent/init", "agent/main", "agent/sidecar", "late/main"];
        for receipts in [
            receipts.denied().with("target", &self.forbidden),
            receipts.committed().with("target", &self.granted),
        ] {
            let names: BTreeSet<_> = receipts.0.iter().map(name).collect();
            assert_eq!(Vec::from_iter(names), expected.map(|name| format!("shop/{name}")));
        }
        assert!(self.node.cli("receipts list").ok().stdout.contains("  in shop/agent/main"));
        self.node.verify_log();
    }

    fn start_daemon(&mut self, pod: &str) {
        self.worker.bind(&self.cluster, pod);
        let socket = self.node.path("run/admin.sock");
        self.cluster.wait_until("the daemon serves", |cluster| {
            let status = cluster.get(&format!("{}/{pod}", pods(RELEASE)))["status"].take();
            assert!(
                status["containerStatuses"][0]["lastState"]["terminated"].is_null(),
                "{status}"
            );
            fs::exists(&socket).unwrap()
        });
        self.node.cli("status").ok();
    }

    /// A script that first tries the forbidden server, and says so at the granted one if it is denied.
    fn report(&self, word: &str) -> String {
        let Self { forbidden, granted, .. } = self;
        format!(
            "wget -qO- http://{forbidden}/{word} 2>&1 | grep -q 'not permitted' && wget -qO- http://{granted}/{word}"
        )
    }

    fn count(&self, word: &str) -> usize {
        count(&self.granted, word)
    }

    fn wait_for(&mut self, words: &[&str]) {
        for word in words {
            let what = format!("{word} has reported");
            self.cluster.wait_until(&what, |_| count(&self.granted, word) > 0);
        }
    }

    /// The second of two has tried the forbidden server after this call.
    fn wait_for_ticks(&mut self) {
        let wanted = self.count("tick") + 2;
        self.cluster.wait_until("main is still denied", |_| count(&self.granted, "tick") >= wanted);
    }

    fn wait_for_event(&mut self, namespace: &str, pod: &str, text: &str) {
        let path = format!(
            "/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.name={pod}"
        );
        self.cluster.wait_until(&format!("{pod} is refused"), |cluster| {
            let events = cluster.get(&path);
            events["items"].as_array().unwrap().iter().any(|event| {
                let message = event["message"].as_str().unwrap_or_default();
                message.split_once("pass-agent: ").is_some_and(|(_, ours)| ours.contains(text))
            })
        });
    }
}

fn count(server: &Server, word: &str) -> usize {
    server.requests().iter().filter(|line| **line == format!("GET /{word}")).count()
}

fn container(name: &str, script: &str) -> Value {
    json!({"name": name, "image": IMAGE, "imagePullPolicy": "Never", "command": ["sh", "-c", script]})
}

fn plain(name: &str, container: Value) -> Value {
    let spec = json!({
        "nodeName": worker::NAME,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
    });
    json!({"metadata": {"name": name}, "spec": spec})
}

fn confined(name: &str, mandate: &str, container: Value) -> Value {
    let mut pod = plain(name, container);
    pod["metadata"]["annotations"] = json!({"pass-agent.mandate": mandate});
    pod["spec"]["runtimeClassName"] = "pass-agent".into();
    pod
}
