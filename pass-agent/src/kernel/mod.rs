//! The programs in the kernel and their maps. All of it is pinned, and outlives the daemon.

mod attach;
mod btf;
mod distribution;
mod identity;
mod load;
mod marks;
pub mod requirements;
mod ring;
mod self_test;
mod shared;
mod streams;
mod table;
mod upgrade;

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard},
};

use anyhow::{Context as _, Result};
use pass_common::{abi::*, record::Mode};

pub use self::{
    load::unload,
    marks::Marks,
    ring::RingReader,
    streams::lend_streams,
    table::{Table, Tags},
    upgrade::{FROZEN, FailedUpgrade},
};
use self::{marks::MarkTable, shared::Shared};
use crate::{
    config::{Config, Paths},
    sys::{self, cgroup::Hierarchy},
};

/// The programs can look at eight levels, and the self-test needs one.
pub const MAX_LEVELS: usize = 7;

/// The loaded programs. Their arrays are mapped into our memory, so any thread can use them.
pub struct Kernel {
    pub mode: Mode,
    pub hierarchy: Hierarchy,
    /// The cgroup that holds the sessions of `run`. The programs are attached to it once.
    pub cgroup: PathBuf,
    pins: PathBuf,
    control: Shared<Control>,
    sessions: Shared<Session>,
    grants: Shared<Grant>,
    marks: Mutex<MarkTable>,
    asking_identity: Mutex<()>,
}

impl Kernel {
    /// Takes over what is pinned, or loads it, and proves that it enforces.
    ///
    /// This forks, so call it before any thread is started.
    pub fn start(paths: &Paths, config: &Config, mode: Mode) -> Result<Self> {
        let hierarchy = Hierarchy::find()?;
        let cgroup = hierarchy.mount.join(&paths.cgroup);
        let pins = load::load(paths, config, mode)?;
        let mut kernel = Self {
            mode,
            hierarchy,
            cgroup,
            control: Shared::open(&pins, "CONTROL")?,
            sessions: Shared::open(&pins, "SESSIONS")?,
            grants: Shared::open(&pins, "GRANTS")?,
            marks: Mutex::new(MarkTable::open(Table::open(&pins, "MARKS")?)),
            pins,
            asking_identity: Mutex::new(()),
        };
        kernel.control().receipt_room.set(config.receipt_room.0);
        kernel.ensure_own_cgroup()?;
        kernel.take_over(self_test::run)?;
        Ok(kernel)
    }

    /// Makes the cgroup for `run`, and attaches to it, unless both are done.
    pub fn ensure_own_cgroup(&self) -> Result<()> {
        std::fs::create_dir_all(&self.cgroup)
            .with_context(|| format!("cannot create the cgroup {}", self.cgroup.display()))?;
        self.attach(&self.cgroup)
    }

    pub fn control(&self) -> &Control {
        &self.control[0]
    }

    /// The slot that a session has or will have.
    pub fn session(&self, handle: Handle) -> &Session {
        &self.sessions[handle.slot() as usize]
    }

    pub fn grant(&self, handle: Handle) -> &Grant {
        &self.grants[handle.slot() as usize]
    }

    pub fn is_live(&self, session: Handle, grant: Handle) -> bool {
        self.grant(grant).is_live(grant, self.session(session), sys::boot_ns())
    }

    /// Whether a commit under the grant would succeed now.
    pub fn can_spend(&self, session: Handle, grant: Handle) -> bool {
        self.grant(grant).check(grant, self.session(session), sys::boot_ns()) == Outcome::Committed
    }

    pub fn table<K: bytemuck::Pod, V: bytemuck::Pod>(&self, name: &str) -> Result<Table<K, V>> {
        Table::open(&self.pins, name)
    }

    pub fn tags(&self) -> Result<Tags> {
        Tags::open(&self.pins)
    }

    pub fn ring(&self, name: &str) -> Result<RingReader> {
        RingReader::open(&self.pins, name)
    }

    pub fn marks(&self) -> MutexGuard<'_, MarkTable> {
        self.marks.lock().expect("no holder of the lock panics")
    }

    /// Tells the programs at which cgroup levels to look for sessions.
    pub fn set_levels(&self, levels: &BTreeSet<u32>) {
        self.control()
            .levels
            .set(levels.iter().rev().fold(0, |packed, level| packed << 8 | u64::from(*level)));
    }

    /// The programs' diagnostics, to be flushed when it is readable.
    pub fn diagnostics(&self) -> Result<aya_log::EbpfLogger<&'static dyn tracing::log::Log>> {
        let program = aya::programs::ProgramInfo::from_pin(
            load::programs(&self.pins, load::build()).join("sock_create"),
        )?;
        Ok(aya_log::EbpfLogger::init_from_id(program.id())?)
    }
}

fn open_map(pins: &Path, name: &str) -> Result<aya::maps::MapData> {
    aya::maps::MapData::from_pin(pins.join("maps").join(name))
        .with_context(|| format!("cannot open the map {name}"))
}
