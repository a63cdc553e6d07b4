//! A container's `config.json`. Members that we do not know stay as they are.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use serde_json::{Value, json};

use super::pod::PodContainer;
use crate::sys::mounts::{Mount, usual_place};

pub const KEY: &str = "pass-agent.mandate";

pub struct Spec {
    path: PathBuf,
    json: Value,
}

impl Spec {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { path: path.into(), json: read(path)? })
    }

    pub fn pod_container(&self) -> Result<Option<PodContainer>> {
        PodContainer::find(&self.json["annotations"])
    }

    /// The file in which a container tells the kubelet why it ended: on the node, and inside.
    pub fn termination_log(&self, member: &PodContainer) -> Option<(PathBuf, PathBuf)> {
        let own = member.own_directory()?;
        self.mounts().find_map(|mount| {
            let source = Path::new(mount["source"].as_str()?);
            source.parent()?.ends_with(&own).then(|| (source.into(), destination(mount)))
        })
    }

    /// From an annotation, or from a label of Docker's.
    pub fn mandate(&self, id: &str) -> Result<Option<String>> {
        let name = match self.json["annotations"][KEY].as_str() {
            Some(name) => Some(name.into()),
            None => self.docker_label(id)?,
        };
        Ok(name.map(|name| name.trim().into()))
    }

    /// Docker tells a runtime of no label, but keeps them beside the files that it mounts. They
    /// include the image's, and an image must not choose its own authority.
    fn docker_label(&self, id: &str) -> Result<Option<String>> {
        let own_files = self.mounts().filter_map(|mount| {
            Path::new(mount["source"].as_str()?).ancestors().find(|place| place.ends_with(id))
        });
        // The root lies in Docker's directory also when another container's files are mounted.
        let root = Path::new(self.json["root"]["path"].as_str().unwrap_or_default());
        let above = root
            .ancestors()
            .skip(1)
            .filter(|data| data.is_absolute())
            .chain([Path::new("/var/lib/docker")]);
        let mut places =
            above.map(|data| data.join("containers").join(id)).chain(own_files.map(Into::into));
        let Some(place) = places.find(|place| place.join("config.v2.json").exists()) else {
            return Ok(None);
        };
        let container = read(&place.join("config.v2.json"))?;
        let Some(label) = container["Config"]["Labels"][KEY].as_str() else { return Ok(None) };
        let [driver, image] =
            ["Driver", "Image"].map(|key| container[key].as_str().unwrap_or_default());
        let image = format!("../../image/{driver}/imagedb/content/{}", image.replace(':', "/"));
        ensure!(
            fs::read_to_string(place.join(image)).is_ok_and(|image| !has_key(&image)),
            "the label {KEY} may come from the image, which cannot choose its mandate; use --annotation, or an image without that label"
        );
        Ok(Some(label.into()))
    }

    /// As the runtime will set it. No home is the whole root.
    pub fn home(&self) -> PathBuf {
        let variables =
            self.json["process"]["env"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let given = variables.filter_map(|variable| variable.strip_prefix("HOME=")).next_back();
        let home =
            given.filter(|home| !home.is_empty()).map(PathBuf::from).or_else(|| self.users_home());
        home.filter(|home| home.is_absolute() && home.parent().is_some()).unwrap_or("/root".into())
    }

    /// From the image's own list of users.
    fn users_home(&self) -> Option<PathBuf> {
        let root =
            self.path.parent()?.join(self.json["root"]["path"].as_str()?).canonicalize().ok()?;
        let users = crate::sys::read_regular(
            &root.join("etc/passwd"),
            1 << 20,
            nix::fcntl::ResolveFlag::RESOLVE_NO_SYMLINKS,
        );
        let uid = self.json["process"]["user"]["uid"].as_u64().unwrap_or(0).to_string();
        String::from_utf8_lossy(&users).lines().find_map(|line| {
            match line.split(':').collect::<Vec<_>>()[..] {
                [_, _, own, _, _, home, ..] if own == uid => Some(home.into()),
                _ => None,
            }
        })
    }

    pub fn working_directory(&self) -> PathBuf {
        self.json["process"]["cwd"].as_str().unwrap_or("/").into()
    }

    /// The directories that the container shares with no one, and so may write.
    pub fn own_directories(&self) -> impl Iterator<Item = &'static str> {
        let is_shared = |place: &str, own: &[&str]| {
            self.mounts().any(|mount| {
                destination(mount).starts_with(place)
                    && !own.iter().any(|kind| mount["type"] == *kind)
            })
        };
        let mounts_at = |place: &'static str| {
            self.mounts().filter(move |mount| destination(mount) == Path::new(place))
        };
        let has_terminals = mounts_at("/dev/pts").count() == 1
            && !is_shared("/dev/pts", &["devpts"])
            && mounts_at("/dev").all(|mount| mount["type"] == "tmpfs");
        [("/tmp", !is_shared("/tmp", &["tmpfs"])), ("/dev/pts", has_terminals)]
            .into_iter()
            .filter_map(|(place, is_own)| is_own.then_some(place))
    }

    /// The runtime follows the image's links, which could lead a volume into a granted tree.
    pub fn check_volumes(&self, table: &[Mount]) -> Result<()> {
        let has = |mount: &Value, option: &str| {
            mount["options"]
                .as_array()
                .is_some_and(|options| options.iter().any(|given| given == option))
        };
        let volumes = self
            .mounts()
            .filter(|mount| mount["type"] == "bind" || has(mount, "bind") || has(mount, "rbind"));
        for place in
            volumes.filter(|mount| !has(mount, "ro") && !has(mount, "rro")).map(destination)
        {
            ensure!(
                table
                    .iter()
                    .any(|mount| mount.point == place || mount.point == usual_place(&place)),
                "a link in the image moves the volume at {}; mount it at its real path, or read-only",
                place.display()
            );
        }
        Ok(())
    }

    /// A task stops being the runtime by starting a program in another mount namespace.
    pub fn check_isolation(&self) -> Result<()> {
        let mut namespaces = self.json["linux"]["namespaces"].as_array().into_iter().flatten();
        let has_own = namespaces.any(|namespace| {
            namespace["type"] == "mount" && namespace["path"].as_str().is_none_or(str::is_empty)
        });
        ensure!(has_own, "a container with a mandate needs a mount namespace of its own");
        Ok(())
    }

    pub fn mount_read_only(&mut self, source: &Path, destination: &str) {
        let mount = json!({"type": "bind", "source": source, "destination": destination, "options": ["bind", "ro", "nosuid", "nodev", "noexec"]});
        self.json["mounts"] = self.mounts().cloned().chain([mount]).collect();
    }

    pub fn save_with(&mut self, variables: &BTreeMap<String, String>) -> Result<()> {
        add_variables(&mut self.json["process"], variables);
        fs::write(&self.path, self.json.to_string())
            .with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn mounts(&self) -> impl Iterator<Item = &Value> {
        self.json["mounts"].as_array().into_iter().flatten()
    }
}

pub fn add_variables_to_process(file: &Path, variables: &BTreeMap<String, String>) -> Result<()> {
    if !variables.is_empty() {
        let mut process = read(file)?;
        add_variables(&mut process, variables);
        fs::write(file, process.to_string())?;
    }
    Ok(())
}

fn add_variables(process: &mut Value, variables: &BTreeMap<String, String>) {
    let is_replaced = |old: &&Value| {
        old.as_str()
            .and_then(|old| old.split_once('='))
            .is_some_and(|(name, _)| variables.contains_key(name))
    };
    let kept =
        process["env"].as_array().into_iter().flatten().filter(|old| !is_replaced(old)).cloned();
    process["env"] = kept
        .chain(variables.iter().map(|(name, value)| format!("{name}={value}").into()))
        .collect();
}

/// Anywhere, because Docker reads the names around it in any case and merges repeated ones.
fn has_key(json: &str) -> bool {
    let is_key = |text: &str| {
        serde_json::from_str::<String>(&format!("\"{text}\"")).is_ok_and(|text| text == KEY)
    };
    json.split('"').any(is_key)
}

fn destination(mount: &Value) -> PathBuf {
    Path::new("/").join(mount["destination"].as_str().unwrap_or_default())
}

fn read(path: &Path) -> Result<Value> {
    let json = fs::read(path)
        .map_err(anyhow::Error::from)
        .and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    json.with_context(|| format!("cannot read {}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_home_is_the_last_variable_or_else_the_users() {
        let bundle = tempfile::tempdir().unwrap();
        fs::create_dir_all(bundle.path().join("rootfs/etc")).unwrap();
        let users = "root:x:0:0::/root:/bin/sh\nnode:x:1000:1000::/home/node:/bin/sh\nnobody:x:65534:0::/:/bin/sh";
        fs::write(bundle.path().join("rootfs/etc/passwd"), users).unwrap();
        for (uid, variables, home) in [
            (1000, &["HOME=/first", "HOME=/last"][..], "/last"),
            (1000, &["HOME="], "/home/node"),
            (1000, &[], "/home/node"),
            (65534, &[], "/root"),
            (7, &[], "/root"),
        ] {
            let json = json!({"root": {"path": "rootfs"}, "process": {"user": {"uid": uid}, "env": variables}});
            assert_eq!(
                Spec { path: bundle.path().join("config.json"), json }.home(),
                Path::new(home)
            );
        }
    }

    #[test]
    fn only_the_kubelets_own_file_is_the_termination_log() {
        let annotations = json!({
            "io.kubernetes.cri.container-type": "container",
            "io.kubernetes.cri.sandbox-namespace": "shop",
            "io.kubernetes.cri.sandbox-name": "bot",
            "io.kubernetes.cri.sandbox-uid": "u1",
            "io.kubernetes.cri.container-name": "main",
        });
        for (source, is_log) in [
            ("/var/lib/kubelet/pods/u1/containers/main/0a1b2c3d", true),
            ("/var/lib/kubelet/pods/u2/containers/main/0a1b2c3d", false),
            ("/var/lib/kubelet/pods/u1/volume-subpaths/containers/main/0", false),
            ("/srv/notes", false),
        ] {
            let mounts = json!([{"source": source, "destination": "/dev/termination-log"}]);
            let json = json!({"annotations": annotations, "mounts": mounts});
            let spec = Spec { path: PathBuf::new(), json };
            let log = spec.termination_log(&spec.pod_container().unwrap().unwrap());
            assert_eq!(log.is_some(), is_log, "{source}");
        }
    }
}
