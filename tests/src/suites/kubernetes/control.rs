//! A real API server on etcd, with as little switched on as the chart needs.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, thread};

use pass_tests::{Reply, Run, guest};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use serde_json::{Value, json};

pub const PACKAGING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../packaging");
/// The release's name and namespace.
pub const RELEASE: &str = "pass-agent";

const ADDRESS: &str = "127.0.0.1:16443";
const TOKEN: &str = "test";
/// An emulated API server takes minutes to start.
const PATIENCE: Duration = Duration::from_secs(600);

const APIS: &str = "api/all=false,api/v1=true,apps/v1=true,admissionregistration.k8s.io/v1=true,\
    apiextensions.k8s.io/v1=true,apiregistration.k8s.io/v1=true,coordination.k8s.io/v1=true,\
    networking.k8s.io/v1=true,node.k8s.io/v1=true,scheduling.k8s.io/v1=true,storage.k8s.io/v1=true,\
    discovery.k8s.io/v1=true";
/// The first two would wait for controllers that do not run here.
const UNUSED_ADMISSION: &str = "ServiceAccount,TaintNodesByCondition,DefaultIngressClass,\
    DefaultStorageClass,LimitRanger,MutatingAdmissionWebhook,ResourceQuota,ValidatingAdmissionWebhook";

pub struct Cluster {
    pub dir: String,
    tls: Arc<ClientConfig>,
    programs: Vec<(String, Child)>,
    started: Instant,
}

impl Cluster {
    pub fn start() -> Self {
        let dir = guest::scratch("cluster");
        fs::create_dir(&dir).unwrap();
        // One key serves everyone, because the programs' own would be RSA, which is slow to make.
        let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        let kubeconfig = json!({
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "users": [{"name": "test", "user": {"token": TOKEN}}],
            "clusters": [{"name": "test", "cluster": {
                "server": format!("https://{ADDRESS}"),
                "certificate-authority": "cert.pem",
            }}],
        });
        let mut roots = RootCertStore::empty();
        roots.add(own.cert.der().clone()).unwrap();
        #[expect(deprecated, reason = "the other provider is slow to build")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_no_client_auth();
        let mut cluster =
            Self { dir, tls: tls.into(), programs: Vec::new(), started: Instant::now() };
        cluster.write("cert.pem", own.cert.pem());
        cluster.write("key.pem", own.signing_key.serialize_pem());
        cluster.write("tokens", format!("{TOKEN},test,1,system:masters\n"));
        cluster.write("kubeconfig", kubeconfig);

        cluster.spawn(
            "etcd --data-dir etcd --heartbeat-interval 1000 --election-timeout 10000
            --listen-peer-urls http://127.0.0.1:12380 --listen-client-urls http://127.0.0.1:12379
            --advertise-client-urls http://127.0.0.1:12379",
        );
        cluster.spawn(&format!(
            "kube-apiserver --etcd-servers http://127.0.0.1:12379 --watch-cache=false
            --etcd-healthcheck-timeout 1m --etcd-readycheck-timeout 1m --request-timeout 5m
            --etcd-count-metric-poll-period 0 --etcd-db-metric-poll-interval 0
            --bind-address 127.0.0.1 --secure-port 16443 --advertise-address 192.0.2.1
            --endpoint-reconciler-type none --service-cluster-ip-range 10.89.0.0/24
            --tls-cert-file cert.pem --tls-private-key-file key.pem --token-auth-file tokens
            --service-account-key-file cert.pem --service-account-signing-key-file key.pem
            --service-account-issuer https://cluster.test --authorization-mode AlwaysAllow
            --kubelet-preferred-address-types InternalIP --kubelet-timeout 2m
            --allow-privileged --enable-priority-and-fairness=false --profiling=false
            --runtime-config {APIS} --disable-admission-plugins {UNUSED_ADMISSION}"
        ));
        cluster.wait_until("the API server is ready", |cluster| {
            cluster.try_call("GET", "/readyz", &Value::Null).is_ok_and(|(code, _)| code == 200)
        });
        for name in [RELEASE, "shop", "lab"] {
            cluster.send("POST", "/api/v1/namespaces", &json!({"metadata": {"name": name}}));
        }
        cluster
    }

    /// Writes a file in the directory where the programs run.
    pub fn write(&self, name: &str, text: impl ToString) {
        fs::write(format!("{}/{name}", self.dir), text.to_string()).unwrap();
    }

    /// A program with its arguments, split at white space.
    pub fn command(&self, line: &str) -> Command {
        let programs = env::var("PASS_TESTS_KUBERNETES").expect("the test needs `kubernetes`");
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().unwrap());
        command.args(words).current_dir(&self.dir).env_clear();
        command.env("PATH", format!("{programs}/bin:/usr/sbin:/usr/bin")).env("HOME", &self.dir);
        // Under emulation, Go's idle threads and its collector would take most of the time.
        command.envs([("KUBECONFIG", "kubeconfig"), ("GOMAXPROCS", "1"), ("GOGC", "300")]);
        command
    }

    /// Starts a program that must last as long as the cluster.
    pub fn spawn(&mut self, line: &str) {
        let mut command = self.command(line);
        let name = command.get_program().to_string_lossy().into_owned();
        let log = File::create(format!("{}/{name}.log", self.dir)).unwrap();
        let child = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        self.programs.push((name, child));
    }

    /// Installs the chart, or upgrades it.
    pub fn helm(&self, values: &Value) -> Reply {
        self.write("values.json", values);
        let mut helm = self.command(&format!(
            "helm upgrade --install --namespace {RELEASE} --values values.json
            --disable-openapi-validation --server-side=false {RELEASE}"
        ));
        helm.arg(format!("{PACKAGING}/helm/pass-agent")).reply()
    }

    /// The status and the body of the API's answer.
    #[track_caller]
    pub fn call(&self, method: &str, path: &str, body: &Value) -> (u16, String) {
        self.try_call(method, path, body).unwrap()
    }

    /// A call that must succeed.
    #[track_caller]
    pub fn send(&self, method: &str, path: &str, body: &Value) -> Value {
        let (code, text) = self.call(method, path, body);
        assert!(code < 300, "{method} {path}: {text}");
        serde_json::from_str(&text).unwrap()
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Value {
        self.send("GET", path, &Value::Null)
    }

    /// Like the harness's, but slower and more patient. It fails as soon as a program exits.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut done: impl FnMut(&Self) -> bool) {
        let started = Instant::now();
        while !done(self) {
            for (name, child) in &mut self.programs {
                assert_eq!(child.try_wait().unwrap(), None, "{name} exited before {what}");
            }
            assert!(started.elapsed() < PATIENCE, "timed out waiting until {what}");
            thread::sleep((started.elapsed() / 4 + Duration::from_millis(100)).min(PATIENCE / 200));
        }
        if !guest::is_sandbox() {
            guest::announce(&format!("{:4} s: {what}", self.started.elapsed().as_secs()));
        }
    }

    fn try_call(&self, method: &str, path: &str, body: &Value) -> io::Result<(u16, String)> {
        let tls = ClientConnection::new(self.tls.clone(), "127.0.0.1".try_into().unwrap()).unwrap();
        let mut stream = StreamOwned::new(tls, TcpStream::connect(ADDRESS)?);
        let kind = if method == "PATCH" { "strategic-merge-patch+json" } else { "json" };
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let request = format!(
            "{method} {path} HTTP/1.0\r\nAuthorization: Bearer {TOKEN}\r\n\
             Content-Type: application/{kind}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(request.as_bytes())?;
        let mut reply = String::new();
        stream.read_to_string(&mut reply)?;
        let (head, body) = reply.split_once("\r\n\r\n").ok_or(io::ErrorKind::UnexpectedEof)?;
        Ok((head["HTTP/1.0 ".len()..][..3].parse().unwrap(), body.into()))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for (name, child) in self.programs.iter_mut().rev() {
            if thread::panicking() {
                guest::show_end(name, &format!("{}/{name}.log", self.dir));
            }
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}

pub fn pods(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/pods")
}
