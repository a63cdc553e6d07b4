//! Switches one kernel program off through its pins. The product has no such switch.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use crate::{bpf, guest, wait_until};

/// A program that is off on every loaded node, until this is dropped. It stays loaded, so the
/// verifier does not run again.
pub struct SwitchedOff(Vec<Taken>);

/// A program, and where it or its link was pinned.
enum Taken {
    Lsm(OwnedFd, PathBuf),
    Cgroup(OwnedFd, PathBuf),
}

impl SwitchedOff {
    /// `None` if no node has the program.
    pub fn new(program: &str) -> Option<Self> {
        let pins = pins_of(program);
        (!pins.is_empty()).then(|| Self(pins.into_iter().map(take).collect()))
    }

    pub fn is_loaded(program: &str) -> bool {
        !pins_of(program).is_empty()
    }
}

impl Drop for SwitchedOff {
    fn drop(&mut self) {
        for taken in &self.0 {
            match taken {
                Taken::Lsm(program, pin) => bpf::pin(&bpf::attach(program).unwrap(), pin),
                Taken::Cgroup(program, pin) => replace(pin, program),
            }
        }
    }
}

/// `lsm-BUILD/NAME` or `programs-BUILD/NAME`, of each node in this guest.
fn pins_of(program: &str) -> Vec<PathBuf> {
    let mounts = fs::read_to_string("/proc/mounts").unwrap();
    let points = mounts.lines().filter_map(|line| line.split(' ').nth(1));
    let nodes = points.filter(|point| point.starts_with(guest::HOME) && point.ends_with("/bpf"));
    nodes.flat_map(|point| in_each(&Path::new(point).join("pass-agent"), program)).collect()
}

fn take(pin: PathBuf) -> Taken {
    let object = bpf::pinned(&pin).unwrap();
    let directory = pin.parent().and_then(Path::file_name).expect("a pin is in a directory");
    if directory.as_encoded_bytes().starts_with(b"lsm-") {
        let [_, _, id] = bpf::info(&object);
        let program = bpf::program(id).unwrap();
        drop(object);
        fs::remove_file(&pin).unwrap();
        // An unpinned link goes some time later. Until then the kernel refuses a second one.
        wait_until("the program is detached", || bpf::attach(&program).is_ok());
        return Taken::Lsm(program, pin);
    }
    // The daemon attaches whatever is pinned to each new session, so there must be a stand-in.
    let link = links_of(&pin).next().expect("the node's own cgroup has a link");
    let ([kind], [.., attach_type]) = (bpf::info(&object), bpf::info::<7>(&link));
    replace(&pin, &bpf::idle_program(kind, attach_type));
    Taken::Cgroup(object, pin)
}

fn replace(pin: &Path, program: &OwnedFd) {
    fs::remove_file(pin).unwrap();
    bpf::pin(program, pin);
    for link in links_of(pin) {
        match bpf::relink(&link, program) {
            // Its cgroup is gone.
            Err(error) if error.raw_os_error() == Some(libc::ENOLINK) => {}
            result => result.unwrap(),
        }
    }
}

/// `cgroups/ID/NAME`. The daemon may unpin one meanwhile.
fn links_of(pin: &Path) -> impl Iterator<Item = OwnedFd> {
    let cgroups = pin.ancestors().nth(2).expect("a pin is two levels down").join("cgroups");
    let name = pin.file_name().and_then(|name| name.to_str()).expect("a pin has a name");
    in_each(&cgroups, name).into_iter().filter_map(|link| bpf::pinned(&link).ok())
}

/// The files of this name in the directories below `parent`.
fn in_each(parent: &Path, name: &str) -> Vec<PathBuf> {
    let directories = fs::read_dir(parent).into_iter().flatten().flatten();
    directories.map(|entry| entry.path().join(name)).filter(|path| path.exists()).collect()
}
