//! The containers of Kubernetes pods, and the mandates that they may use.
//!
//! Engines copy a pod's own annotations to its containers, and then write theirs over them. So the
//! keys of the engine at work are true, and the other engine's could be the pod's.

use anyhow::{Context as _, Result, bail, ensure};
use pass_common::record::Workload;
use serde_json::Value;

use super::spec::KEY;
use crate::config::Config;

/// What receipts call the pause container. A container's own name has no capitals.
const PAUSE: &str = "POD";

/// An engine's annotations.
struct Keys {
    /// The one that it always writes for a pod, and no pod can take away.
    telltale: &'static str,
    kind: &'static str,
    namespace: &'static str,
    pod: &'static str,
    uid: &'static str,
    container: &'static str,
}

const CONTAINERD: Keys = Keys {
    telltale: "io.kubernetes.cri.container-type",
    kind: "io.kubernetes.cri.container-type",
    namespace: "io.kubernetes.cri.sandbox-namespace",
    pod: "io.kubernetes.cri.sandbox-name",
    uid: "io.kubernetes.cri.sandbox-uid",
    container: "io.kubernetes.cri.container-name",
};

/// All but `kind` are the kubelet's labels, which CRI-O writes last. Podman has `kind` too.
const CRI_O: Keys = Keys {
    telltale: "io.kubernetes.pod.namespace",
    kind: "io.kubernetes.cri-o.ContainerType",
    namespace: "io.kubernetes.pod.namespace",
    pod: "io.kubernetes.pod.name",
    uid: "io.kubernetes.pod.uid",
    container: "io.kubernetes.container.name",
};

/// One container of a pod.
pub struct PodContainer {
    pub workload: Workload,
    uid: Option<String>,
}

impl PodContainer {
    /// `None` for a container that is in no pod.
    pub fn find(annotations: &Value) -> Result<Option<Self>> {
        let text = |key: &str| annotations[key].as_str();
        let keys = match [CONTAINERD, CRI_O].map(|keys| text(keys.telltale).map(|_| keys)) {
            [None, None] => return Ok(None),
            [Some(keys), None] | [None, Some(keys)] => keys,
            [Some(_), Some(_)] => bail!(
                "the pod's namespace is in doubt; remove its annotation {} or {}",
                CONTAINERD.telltale,
                CRI_O.telltale
            ),
        };
        let required = |key: &str| {
            let value = text(key).filter(|value| !value.is_empty()).map(String::from);
            value.with_context(|| format!("the engine does not give the pod's {key}; upgrade it"))
        };
        let is_pause = text(keys.kind) == Some("sandbox");
        let workload = Workload {
            namespace: required(keys.namespace)?,
            pod: required(keys.pod)?,
            container: if is_pause { PAUSE.into() } else { required(keys.container)? },
        };
        Ok(Some(Self { workload, uid: text(keys.uid).map(Into::into) }))
    }

    /// It only holds the pod's namespaces. It is allowed nothing, so posing as it gains nothing.
    pub fn is_pause(&self) -> bool {
        self.workload.container == PAUSE
    }

    /// The name of its mandate, if its namespace may use that.
    pub fn mandate(&self, named: Option<String>, config: &Config) -> Result<String> {
        let Workload { namespace, pod, .. } = &self.workload;
        let mandate = named.or(config.default_mandate.clone()).with_context(|| {
            format!(
                "the pod {namespace}/{pod} names no mandate; give it the annotation {KEY}, and list that in the runtime's pod_annotations"
            )
        })?;
        ensure!(
            config.namespaces.get(namespace).is_some_and(|allowed| allowed.contains(&mandate)),
            "the namespace {namespace} may not use the mandate {mandate:?}; list it under [namespaces] in config.toml, or under `namespaces` in the chart's values"
        );
        Ok(mandate)
    }

    /// Where, below its own directory, the kubelet keeps this container's termination log.
    pub fn own_directory(&self) -> Option<String> {
        Some(format!("pods/{}/containers/{}", self.uid.as_ref()?, self.workload.container))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn of_engine(keys: &Keys, kind: &str, namespace: &str) -> Value {
        json!({keys.kind: kind, keys.namespace: namespace, keys.pod: "bot", keys.container: "main"})
    }

    fn member(annotations: &Value) -> PodContainer {
        PodContainer::find(annotations).unwrap().unwrap()
    }

    #[test]
    fn each_engine_names_the_workload() {
        for keys in [CONTAINERD, CRI_O] {
            let main = member(&of_engine(&keys, "container", "shop"));
            let Workload { namespace, pod, container } = &main.workload;
            assert_eq!([namespace, pod, container], ["shop", "bot", "main"]);
            assert!(!main.is_pause() && member(&of_engine(&keys, "sandbox", "shop")).is_pause());
            assert!(PodContainer::find(&of_engine(&keys, "container", "")).is_err());
        }
    }

    #[test]
    fn containers_of_docker_and_podman_are_in_no_pod() {
        for annotations in [Value::Null, json!({KEY: "support"}), json!({CRI_O.kind: "sandbox"})] {
            assert!(PodContainer::find(&annotations).unwrap().is_none());
        }
    }

    #[test]
    fn the_other_engines_keys_change_nothing_or_stop_the_pod() {
        for (own, other) in [(CONTAINERD, CRI_O), (CRI_O, CONTAINERD)] {
            for key in [other.kind, other.namespace, other.pod, other.container] {
                let mut annotations = of_engine(&own, "container", "shop");
                let honest = member(&annotations).workload;
                annotations[key] = "sandbox".into();
                let found = PodContainer::find(&annotations).map(|member| member.unwrap().workload);
                assert_eq!(found.ok(), (key != other.telltale).then_some(honest), "{key}");
            }
        }
    }

    #[test]
    fn a_namespace_has_only_the_mandates_that_are_listed_for_it() {
        let judge = |config: &str, namespace, named: Option<&str>| {
            let config = format!("{config}\n[namespaces]\nshop = ['support', 'idle']\nlab = []");
            member(&of_engine(&CONTAINERD, "container", namespace))
                .mandate(named.map(Into::into), &toml::from_str(&config).unwrap())
                .unwrap_or_else(|error| error.to_string())
        };
        assert_eq!(judge("", "shop", Some("support")), "support");
        assert_eq!(judge("default_mandate = 'idle'", "shop", None), "idle");
        assert!(judge("", "shop", None).contains("names no mandate"));
        for (namespace, named) in [
            ("shop", Some("trading")),
            ("shop", Some("")),
            ("lab", Some("support")),
            ("unlisted", Some("support")),
            ("unlisted", None),
        ] {
            assert!(judge("default_mandate = 'idle'", namespace, named).contains("may not use"));
        }
    }
}
