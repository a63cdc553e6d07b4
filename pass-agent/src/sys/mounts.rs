//! The mount table.

use std::{
    cell::OnceCell,
    ffi::OsString,
    fs, io,
    os::unix::ffi::OsStringExt as _,
    path::{Path, PathBuf},
};

use nix::{
    mount::{MntFlags, MsFlags},
    sched::{CloneFlags, setns, unshare},
    sys::statfs::{BPF_FS_MAGIC, statfs},
};

pub const TABLE: &str = "/proc/self/mountinfo";

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Mount {
    pub id: u64,
    /// As the kernel keeps it: the major number above 20 bits of minor.
    pub device: u64,
    pub is_read_only: bool,
    /// The directory of the file system that is mounted.
    pub root: PathBuf,
    pub point: PathBuf,
    pub kind: String,
}

thread_local! {
    /// The table of the namespace that this thread is visiting, where /proc is not ours.
    static VISITED: OnceCell<Vec<Mount>> = const { OnceCell::new() };
}

pub fn table() -> io::Result<Vec<Mount>> {
    VISITED.with(|table| table.get().cloned()).map_or_else(|| table_at(TABLE), Ok)
}

/// Runs `work` where paths mean what they do to the process `pid`.
pub fn visit<T: Send>(pid: u32, work: impl FnOnce() -> T + Send) -> io::Result<T> {
    if VISITED.with(|table| table.get().is_some()) {
        return Ok(work());
    }
    let (namespace, table) = (
        fs::File::open(format!("/proc/{pid}/ns/mnt"))?,
        table_at(&format!("/proc/{pid}/mountinfo"))?,
    );
    let visit = || {
        unshare(CloneFlags::CLONE_FS).and_then(|()| setns(namespace, CloneFlags::CLONE_NEWNS))?;
        VISITED.with(|visited| drop(visited.set(table)));
        Ok(work())
    };
    std::thread::scope(|scope| scope.spawn(visit).join()).map_err(|_| io::ErrorKind::Other)?
}

pub fn is_visiting() -> bool {
    VISITED.with(|table| table.get().is_some())
}

/// Where the links that most distributions have would lead `path`.
pub fn usual_place(path: &Path) -> PathBuf {
    let below = |start: &str| path.strip_prefix(start).ok();
    match (below("/var/run"), below("/")) {
        (Some(rest), _) => Path::new("/run").join(rest),
        (_, Some(rest))
            if ["bin", "sbin", "lib", "lib64"].iter().any(|name| rest.starts_with(name)) =>
        {
            Path::new("/usr").join(rest)
        }
        _ => path.into(),
    }
}

pub fn table_at(path: &str) -> io::Result<Vec<Mount>> {
    let text = fs::read(path)?;
    Ok(text.split(|byte| *byte == b'\n').filter_map(parse).collect())
}

pub fn is_bpf(path: &Path) -> bool {
    statfs(path).is_ok_and(|stat| stat.filesystem_type() == BPF_FS_MAGIC)
}

/// Mounts a BPF file system at `path`, unless it lies in one.
pub fn ensure_bpf(path: &Path) -> io::Result<()> {
    if !is_bpf(path) {
        fs::create_dir_all(path)?;
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        nix::mount::mount(Some("bpf"), path, Some("bpf"), flags, Some("mode=700"))?;
    }
    Ok(())
}

pub fn unmount(path: &Path) -> io::Result<()> {
    Ok(nix::mount::umount2(path, MntFlags::MNT_DETACH)?)
}

fn parse(line: &[u8]) -> Option<Mount> {
    let mut fields = line.split(|byte| *byte == b' ');
    let id = str::from_utf8(fields.next()?).ok()?.parse().ok()?;
    let (major, minor) = str::from_utf8(fields.nth(1)?).ok()?.split_once(':')?;
    let device = major.parse::<u64>().ok()? << 20 | minor.parse::<u64>().ok()?;
    let (root, point) = (unescape(fields.next()?), unescape(fields.next()?));
    let is_read_only = fields.next()?.starts_with(b"ro");
    let kind = String::from_utf8_lossy(fields.skip_while(|field| field != b"-").nth(1)?).into();
    Some(Mount { id, device, is_read_only, root, point, kind })
}

/// The kernel writes a space, tab, newline or backslash as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        bytes.push(digits.iter().fold(0, |byte: u8, digit| byte << 3 | digit & 7));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_mount_point_may_hold_spaces() {
        let mount =
            super::parse(br"36 35 0:29 / /mnt/a\040b rw shared:1 - cgroup2 none rw").unwrap();
        assert_eq!((mount.point.to_str(), &*mount.kind), (Some("/mnt/a b"), "cgroup2"));
    }
}
