//! The guest as a node of the cluster: containerd, the kubelet and the controller of DaemonSets.

use std::{fs, thread};

use pass_tests::{Cgroup, Engine, IMAGE, Run, guest, sh};
use serde_json::{Value, json};

use super::control::{Cluster, PACKAGING, RELEASE, pods};
use crate::suites::names::rig::dns;

pub const NAME: &str = "guest";
pub const AGENT_IMAGE: &str = "localhost/pass-agent";
pub const POD_NETWORK: &str = "10.89.1.0/24";

/// Builds the chart's image and a pause image, and returns an archive that has [`IMAGE`] too.
pub fn build_images(podman: &Engine) -> String {
    let (dir, agent) = (guest::scratch("images"), guest::AGENT);
    sh(&format!(
        r#"mkdir -p {dir}/agent/usr/bin {dir}/pause; cd {dir}
        cp '{PACKAGING}/image/Containerfile' '{PACKAGING}/image/start.sh' agent; cp {agent} agent/usr/bin
        printf 'FROM {IMAGE}\nENTRYPOINT ["sleep", "86400"]\n' >pause/Containerfile"#
    ));
    let build = "build --pull-never --network none --layers=false --tag";
    podman.cli(&format!("{build} {AGENT_IMAGE} --build-arg BASE={IMAGE} {dir}/agent")).ok();
    podman.cli(&format!("{build} localhost/pause {dir}/pause")).ok();
    let images = format!("{IMAGE} {AGENT_IMAGE} localhost/pause");
    podman.cli(&format!("save --multi-image-archive --output {dir}/all.tar {images}")).ok();
    format!("{dir}/all.tar")
}

/// Dropping it kills the pods, whose cgroups the test's end does not reach.
pub struct Worker;

impl Worker {
    pub fn join(cluster: &mut Cluster, address: &str, images: &str) -> Self {
        let dir = cluster.dir.clone();
        sh(&format!("cd {dir}; mkdir cni kubelet; mount -t tmpfs tmpfs kubelet"));
        let ipam = json!({
            "type": "host-local",
            "subnet": POD_NETWORK,
            "routes": [{"dst": "0.0.0.0/0"}],
        });
        let plugins = json!([{"type": "ptp", "ipam": ipam}]);
        let network = json!({"cniVersion": "0.4.0", "name": "pods", "plugins": plugins});
        cluster.write("cni/pods.conflist", network);
        cluster.write("containerd.toml", containerd_config(&dir));
        cluster.spawn("containerd --config containerd.toml");
        cluster.wait_until("containerd listens", |_| {
            fs::exists(format!("{dir}/containerd.sock")).unwrap()
        });
        let ctr = "ctr --address containerd.sock --connect-timeout 5m --namespace k8s.io";
        cluster.command(&format!("{ctr} images import {images}")).reply().ok();

        cluster.write("kubelet.json", kubelet_config(&dir));
        cluster.spawn(&format!(
            "kubelet --config kubelet.json --kubeconfig kubeconfig --root-dir {dir}/kubelet
            --hostname-override {NAME} --node-ip {address} --housekeeping-interval 1h"
        ));
        cluster.spawn(
            "kube-controller-manager --kubeconfig kubeconfig --controllers daemonset-controller
            --leader-elect=false --secure-port 0",
        );
        Self
    }

    /// Waits for the DaemonSet's next pod. No scheduler runs, so it stays unbound until [`Self::bind`].
    pub fn next_daemon(&self, cluster: &mut Cluster) -> String {
        let mut name = None;
        cluster.wait_until("the DaemonSet has a new pod", |cluster| {
            let unbound = cluster.get(&format!("{}?fieldSelector=spec.nodeName=", pods(RELEASE)));
            name = unbound["items"][0]["metadata"]["name"].as_str().map(String::from);
            name.is_some()
        });
        name.unwrap()
    }

    pub fn bind(&self, cluster: &Cluster, daemon: &str) {
        let binding = json!({"metadata": {"name": daemon}, "target": {"name": NAME}});
        cluster.send("POST", &format!("{}/{daemon}/binding", pods(RELEASE)), &binding);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if thread::panicking() {
            for log in sh("find /var/log/pods -name '*.log' || true").lines() {
                guest::show_end(log, log);
            }
        }
        let pods = Cgroup { path: "/sys/fs/cgroup/kubepods.slice".into() };
        if fs::exists(&pods.path).unwrap() {
            pods.kill();
        }
    }
}

fn containerd_config(dir: &str) -> String {
    // A careless operator might let more of a pod's annotations through, and that must do no harm.
    let runtime = fs::read_to_string(format!("{PACKAGING}/helm/containerd.toml"))
        .unwrap()
        .replace("pod_annotations = [", "pod_annotations = ['io.kubernetes.*', ");
    format!(
        "version = 2
        root = '{dir}/containerd'
        state = '{dir}/run'
        grpc.address = '{dir}/containerd.sock'
        [timeouts]
        'io.containerd.timeout.shim.cleanup' = '2m'
        'io.containerd.timeout.shim.load' = '2m'
        'io.containerd.timeout.shim.shutdown' = '2m'
        'io.containerd.timeout.task.state' = '2m'
        [plugins.'io.containerd.grpc.v1.cri']
        sandbox_image = 'localhost/pause:latest'
        disable_apparmor = true
        stats_collect_period = 3600
        [plugins.'io.containerd.grpc.v1.cri'.cni]
        bin_dir = '/usr/lib/cni'
        conf_dir = '{dir}/cni'
        [plugins.'io.containerd.grpc.v1.cri'.containerd.runtimes.runc]
        runtime_type = 'io.containerd.runc.v2'
        options.SystemdCgroup = true
        {runtime}"
    )
}

fn kubelet_config(dir: &str) -> Value {
    json!({
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": format!("unix://{dir}/containerd.sock"),
        "runtimeRequestTimeout": "10m",
        "cgroupDriver": "systemd",
        "tlsCertFile": "cert.pem",
        "tlsPrivateKeyFile": "key.pem",
        "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [dns::UPSTREAM],
        "clusterDomain": "cluster.test",
        "resolvConf": "",
        "makeIPTablesUtilChains": false,
        "localStorageCapacityIsolation": false,
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
        "nodeLeaseDurationSeconds": 600,
        "nodeStatusUpdateFrequency": "30s",
        "syncFrequency": "10m",
        "volumeStatsAggPeriod": "1h",
    })
}
