//! Two network namespaces joined by a veth: ours, and the mock servers'. Neither has a way out,
//! and both end with this process.

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::PermissionsExt as _,
    path::{Path, PathBuf},
    process::{self, Command},
    thread,
};

use anyhow::{Context as _, Result};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use tempfile::TempDir;

use super::{
    gateway::origin,
    server::{self, GRANTED, UNGRANTED},
};
use crate::host;

/// Our own address.
pub const NEAR: &str = "10.77.0.1";

pub struct Lab {
    dir: TempDir,
}

impl Lab {
    /// Moves this process, which must have one thread, into the near namespace.
    pub fn enter() -> Result<Self> {
        unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)
            .context("cannot make namespaces; this needs root")?;
        // Unlike /tmp, this is on a disk, and unlike a checkout, every user can reach it.
        let dir = tempfile::Builder::new().prefix("pass-bench-").tempdir_in("/var/tmp")?;
        let lab = Self { dir };
        fs::copy(env::current_exe()?, lab.worker())?;
        for path in [lab.dir(), &lab.worker()] {
            fs::set_permissions(path, Permissions::from_mode(0o755))?;
        }
        env::set_current_dir(lab.dir())?;
        lab.replace_resolver()?;

        // Sockets, threads and children stay in the namespace of the thread that made them.
        let dir = lab.dir().to_owned();
        let far = thread::spawn(move || {
            unshare(CloneFlags::CLONE_NEWNET)?;
            ip(&format!("link add far type veth peer name near netns {}", process::id()))?;
            for host in [GRANTED, UNGRANTED] {
                ip(&format!("address add {}/24 dev far", host.address))?;
            }
            ip("link set far up")?;
            origin::start(&dir)?;
            server::start()
        });
        far.join().expect("it does not panic")?;
        [&format!("address add {NEAR}/24 dev near"), "link set near up", "link set lo up"]
            .into_iter()
            .try_for_each(ip)?;
        Ok(lab)
    }

    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// A copy of this program that any user can run.
    pub fn worker(&self) -> PathBuf {
        self.dir().join("worker")
    }

    /// Every contender learns names from the mock DNS server, and from nothing on the host.
    fn replace_resolver(&self) -> Result<()> {
        const NONE: Option<&str> = None;
        mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE)?;
        for (name, text) in [
            ("resolv.conf", &*format!("nameserver {}\noptions timeout:2\n", GRANTED.address)),
            ("hosts", "127.0.0.1 localhost\n"),
            ("nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"),
        ] {
            let (ours, theirs) = (self.dir().join(name), Path::new("/etc").join(name));
            fs::write(&ours, text)?;
            fs::set_permissions(&ours, Permissions::from_mode(0o644))?;
            mount(Some(&ours), &theirs, NONE, MsFlags::MS_BIND, NONE)
                .with_context(|| format!("cannot cover {}", theirs.display()))?;
        }
        // nscd would answer from the host's network, and Squid leaves shared memory behind.
        for dir in ["/run/nscd", "/dev/shm"].into_iter().filter(|dir| Path::new(dir).is_dir()) {
            mount(Some("tmpfs"), dir, Some("tmpfs"), MsFlags::empty(), NONE)?;
        }
        Ok(())
    }
}

fn ip(args: &str) -> Result<()> {
    host::output(Command::new("ip").args(args.split(' '))).map(drop)
}
