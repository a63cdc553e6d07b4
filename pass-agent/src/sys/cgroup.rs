//! The cgroup v2 hierarchy.

use std::{
    fs, io,
    os::unix::fs::MetadataExt as _,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};
use pass_common::record::Cgroup;

use super::mounts;

#[derive(Clone)]
pub struct Hierarchy {
    pub mount: PathBuf,
    /// Levels above the mount that a cgroup namespace hides. The self-test finds them.
    pub hidden_levels: u32,
}

impl Hierarchy {
    /// A hybrid hierarchy keeps it away from the usual place, so this asks the mount table.
    pub fn find() -> Result<Self> {
        let table = mounts::table().context("cannot read the mount table")?;
        let is_visible = |mount: &mounts::Mount| mount.kind == "cgroup2" && is_cgroup(&mount.point);
        let mount = table
            .into_iter()
            .filter(is_visible)
            .min_by_key(|mount| mount.root.components().count());
        let mount = mount.context(
            "no cgroup v2 hierarchy is mounted; run `mount -t cgroup2 none /sys/fs/cgroup`",
        )?;
        Ok(Self { mount: mount.point, hidden_levels: 0 })
    }

    pub fn describe(&self, path: &Path) -> Result<Cgroup> {
        let example = self.mount.join("agents/one");
        let advice = || format!("name a directory such as {}, made with mkdir", example.display());
        let path = (path.canonicalize())
            .with_context(|| format!("cannot open the cgroup {}; {}", path.display(), advice()))?;
        let depth =
            path.strip_prefix(&self.mount).map_or(0, |below| below.components().count() as u32);
        ensure!(
            depth > 0 && path.is_dir() && is_cgroup(&path) && path.to_str().is_some(),
            "{} is not a cgroup below the root of the v2 hierarchy; {}",
            path.display(),
            advice()
        );
        let level = depth + self.hidden_levels;
        ensure!(
            level < 32,
            "{} is more than 31 levels deep; choose a cgroup nearer the root",
            path.display()
        );
        Ok(Cgroup { id: path.metadata()?.ino(), path, level })
    }

    pub fn of_process(&self, pid: i32) -> io::Result<PathBuf> {
        let text = fs::read_to_string(format!("/proc/{pid}/cgroup"))?;
        let path = text
            .lines()
            .find_map(|line| line.strip_prefix("0::/"))
            .ok_or(io::ErrorKind::NotFound)?;
        Ok(self.mount.join(path))
    }
}

/// Whether the very cgroup is still there, and not another one under its name.
pub fn exists(cgroup: &Cgroup) -> bool {
    id(&cgroup.path) == Some(cgroup.id)
}

pub fn id(path: &Path) -> Option<u64> {
    path.metadata().ok().map(|directory| directory.ino())
}

pub fn is_populated(path: &Path) -> bool {
    fs::read_to_string(path.join("cgroup.events"))
        .is_ok_and(|events| events.contains("populated 1"))
}

/// Every thread in the subtree.
pub fn threads(path: &Path) -> Vec<u32> {
    let listed =
        |cgroup: PathBuf| fs::read_to_string(cgroup.join("cgroup.threads")).unwrap_or_default();
    let ids = |text: String| text.lines().filter_map(|line| line.parse().ok()).collect::<Vec<_>>();
    subtree(path).map(listed).flat_map(ids).collect()
}

/// Removes each cgroup of the subtree that has no process in or below it.
pub fn remove_empty(path: &Path) {
    subtree(path).for_each(|cgroup| drop(fs::remove_dir(cgroup)));
}

pub fn is_frozen(path: &Path) -> bool {
    fs::read(path.join("cgroup.freeze")).is_ok_and(|value| value.starts_with(b"1"))
}

/// Whether freezing has taken effect, or the cgroup is gone.
pub fn is_still(path: &Path) -> bool {
    !fs::read_to_string(path.join("cgroup.events")).is_ok_and(|events| events.contains("frozen 0"))
}

pub fn set_frozen(path: &Path, frozen: bool) -> io::Result<()> {
    fs::write(path.join("cgroup.freeze"), if frozen { "1" } else { "0" })
}

/// No process of the subtree starts another system call after this.
pub fn kill(path: &Path) -> io::Result<()> {
    fs::write(path.join("cgroup.kill"), "1")
}

/// Children first.
pub fn subtree(path: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = walkdir::WalkDir::new(path).contents_first(true).into_iter().flatten();
    entries.filter(|entry| entry.file_type().is_dir()).map(walkdir::DirEntry::into_path)
}

fn is_cgroup(path: &Path) -> bool {
    statfs(path).is_ok_and(|stat| stat.filesystem_type() == CGROUP2_SUPER_MAGIC)
}
