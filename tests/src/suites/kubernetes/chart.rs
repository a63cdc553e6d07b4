//! The chart against an API server, with no node.

use std::fs;

use pass_tests::{Node, Test, test};
use serde_json::{Value, json};

use super::control::{Cluster, RELEASE, pods};

pub fn tests() -> Vec<Test> {
    vec![test(chart_gives_valid_files_and_refuses_unconfined_pods).on_any_kernel().deadline(1200)]
}

fn chart_gives_valid_files_and_refuses_unconfined_pods() {
    let mut cluster = Cluster::start();
    let mut values = json!({
        "image": {"repository": "registry.example.com/pass-agent"},
        "mandates": {
            "support": "# Ours\n[[allow]]\nnet = \"api.example.com:443\"\n",
            "coding": {"allow": [{"write": "${WORKSPACE}"}, {"listen": 8080, "uses": 2_000_000}]},
        },
        "namespaces": {"shop": ["support", "coding"], "lab": "coding"},
        "config": "renewal = '2m'\n[[webhook]]\nurl = 'https://hooks.example.com/review'",
        "files": {"notes.txt": "a\n"},
        "secretsFrom": "tokens",
    });
    cluster.helm(&values).ok();
    let node = Node::stopped();
    for (map, directory) in [("config", "etc"), ("mandates", "etc/mandates")] {
        fs::create_dir_all(node.path(directory)).unwrap();
        for (name, text) in files(&cluster, map).as_object().unwrap() {
            fs::write(node.path(&format!("{directory}/{name}")), text.as_str().unwrap()).unwrap();
        }
    }
    assert_eq!(node.json("config check")["mandates"], 2);

    values["fleet"] = json!({"endpoints": ["https://etcd.example.com:2379"]});
    cluster.helm(&values).fails().warns("fleet.tlsSecret");
    values["fleet"]["tlsSecret"] = "etcd-client".into();
    cluster.helm(&values).ok();
    let fleet = "[fleet]\nendpoints = [\"https://etcd.example.com:2379\"]\nca = \"fleet/ca.crt\"";
    assert!(files(&cluster, "config")["config.toml"].as_str().unwrap().contains(fleet));
    values["namespaces"]["lab"] = "codign".into();
    cluster.helm(&values).fails().warns("not among the mandates");

    let naming = |mandate: Value| json!({"annotations": {"pass-agent.mandate": mandate}});
    let mut pod = json!({
        "metadata": naming("support".into()),
        "spec": {"containers": [{"name": "main", "image": "none"}]},
    });
    pod["metadata"]["name"] = "agent".into();
    cluster.wait_until("a pod with a mandate and no class is refused", |cluster| {
        let (_, answer) = cluster.call("POST", &format!("{}?dryRun=All", pods("shop")), &pod);
        answer.contains("needs runtimeClassName: pass-agent")
    });
    let plain = json!({"metadata": {"name": "plain"}, "spec": pod["spec"]});
    pod["spec"]["runtimeClassName"] = "pass-agent".into();
    for (name, pod) in [("agent", pod), ("plain", plain)] {
        cluster.send("POST", &pods("shop"), &pod);
        let path = format!("{}/{name}", pods("shop"));
        cluster.send("PATCH", &path, &json!({"metadata": {"annotations": {"other": "yes"}}}));
        for path in [format!("{path}/status"), path] {
            let change = json!({"metadata": naming("coding".into())});
            let (_, answer) = cluster.call("PATCH", &path, &change);
            assert!(answer.contains("mandate cannot change"), "{answer}");
        }
    }
}

fn files(cluster: &Cluster, map: &str) -> Value {
    cluster.get(&format!("/api/v1/namespaces/{RELEASE}/configmaps/{RELEASE}-{map}"))["data"].take()
}
