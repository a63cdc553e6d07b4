//! The maps, and lookups in them. The daemon pins each under its name.

use core::{ffi::c_void, ptr};

use aya_ebpf::{
    bindings::{
        BPF_F_CLONE, BPF_F_MMAPABLE, BPF_F_NO_PREALLOC,
        bpf_map_type::{BPF_MAP_TYPE_SK_STORAGE, BPF_MAP_TYPE_TASK_STORAGE},
    },
    btf_maps::{Array, HashMap, LruHashMap, RingBuf},
    helpers::generated as helper,
    macros::btf_map,
};
use pass_common::abi::*;

use super::{
    lsm::{PendingExec, Trail},
    net::{Flows, Scan},
    sys::{self, Kernel},
};

const MAPPED: usize = BPF_F_MMAPABLE as usize;
/// An entry of such a map stays whole while a program reads it, even if it is replaced.
const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;
const INHERITED: usize = ON_DEMAND | BPF_F_CLONE as usize;
const SOCKET: usize = BPF_MAP_TYPE_SK_STORAGE as usize;
const TASK: usize = BPF_MAP_TYPE_TASK_STORAGE as usize;

#[btf_map]
static CONTROL: Array<Control, 1, MAPPED> = Array::new();
#[btf_map]
static SESSIONS: Array<Session, SESSION_SLOTS, MAPPED> = Array::new();
#[btf_map]
static GRANTS: Array<Grant, GRANT_SLOTS, MAPPED> = Array::new();
/// The session on each cgroup, by the cgroup's id.
#[btf_map]
static CGROUPS: HashMap<u64, Handle, SESSION_SLOTS, ON_DEMAND> = HashMap::new();
/// The newest grant of each scope.
#[btf_map]
pub static SCOPES: HashMap<Scope, Handle, GRANT_SLOTS, ON_DEMAND> = HashMap::new();
#[btf_map]
pub static NAMES: HashMap<SessionKey, Name, NAME_SLOTS, ON_DEMAND> = HashMap::new();
#[btf_map]
pub static ROUTES: HashMap<RouteKey, Route, NAME_SLOTS, ON_DEMAND> = HashMap::new();
#[btf_map]
pub static RESOLVERS: HashMap<
    SessionKey,
    ResolverPorts,
    { SESSION_SLOTS * NAMESPACES_PER_SESSION },
    ON_DEMAND,
> = HashMap::new();

#[btf_map]
pub static RECEIPTS: RingBuf<Event, { Ring::Receipts.size() }> = RingBuf::new();
#[btf_map]
pub static DENIALS: RingBuf<Event, { Ring::Denials.size() }> = RingBuf::new();
#[btf_map]
pub static ALERTS: RingBuf<AlertEvent, { Alert::RING_SIZE }> = RingBuf::new();

#[btf_map]
pub static TAGS: Storage<Tag, SOCKET, INHERITED> = Storage::new();
#[btf_map]
pub static HELLOS: Storage<Scan, SOCKET, ON_DEMAND> = Storage::new();
#[btf_map]
pub static FLOWS: Storage<Flows, SOCKET, ON_DEMAND> = Storage::new();
/// The exec that a task is in the middle of.
#[btf_map]
pub static EXECS: Storage<PendingExec, TASK, ON_DEMAND> = Storage::new();

/// The tasks of containers' runtimes.
#[btf_map]
pub static RUNTIMES: Storage<u64, TASK, ON_DEMAND> = Storage::new();
#[btf_map]
pub static MARKS: HashMap<SessionKey, Mark, MARK_SLOTS, ON_DEMAND> = HashMap::new();
/// The session that made a terminal, an IPC object, a shared-memory file or a `.git`. What drops
/// out of this map counts as outside every session.
#[btf_map]
pub static OWNERS: LruHashMap<u64, Handle, { 1 << 16 }> = LruHashMap::new();
#[btf_map]
pub static TRAILS: Array<Trail, { Trail::POOL }> = Array::new();

#[inline(always)]
pub fn control() -> Option<&'static Control> {
    CONTROL.get(0)
}

#[inline(always)]
pub fn session(handle: Handle) -> Option<&'static Session> {
    SESSIONS.get(handle.slot()).filter(|session| session.handle.get() == handle.0)
}

#[inline(always)]
pub fn grant(handle: Handle) -> Option<&'static Grant> {
    GRANTS.get(handle.slot())
}

/// The session of the running task, or [`Handle::NONE`].
///
/// The cost follows the number of cgroup levels that hold sessions, which is one on most nodes.
#[inline(always)]
pub fn current_session() -> Handle {
    Handle(find_session())
}

verified_once! { fn find_session(;) {
    // SAFETY: takes a plain number.
    session_above(|level| unsafe { helper::bpf_get_current_ancestor_cgroup_id(level) }).0
}}

/// The session on any of the cgroups that `ancestor` gives, by their level.
#[inline(always)]
pub fn session_above(ancestor: impl Fn(i32) -> u64) -> Handle {
    let mut levels = control().map_or(0, |control| control.levels.get());
    for _ in 0..8 {
        if levels == 0 {
            break;
        }
        // The id is 0 if the cgroup is not that deep.
        let id = ancestor((levels & 0xff) as i32);
        if id != 0
            && let Some(handle) = lookup(&CGROUPS, &id)
        {
            return *handle;
        }
        levels >>= 8;
    }
    Handle::NONE
}

#[inline(always)]
pub fn lookup<'a, K, V, const N: usize>(
    map: &'a HashMap<K, V, N, ON_DEMAND>,
    key: &K,
) -> Option<&'a V> {
    // SAFETY: an entry that is allocated on demand is not freed while a program runs.
    unsafe { map.get(key) }
}

/// A value that the kernel keeps with each socket or task, and frees with it.
///
/// aya's socket storage can neither be inherited nor be reached from packet and LSM programs.
#[repr(C)]
pub struct Storage<T, const KIND: usize, const FLAGS: usize> {
    r#type: *const [i32; KIND],
    key: *const i32,
    value: *const T,
    max_entries: *const [i32; 0],
    map_flags: *const [i32; FLAGS],
}

// SAFETY: the pointers only carry types for the loader, and are never followed.
unsafe impl<T, const KIND: usize, const FLAGS: usize> Sync for Storage<T, KIND, FLAGS> {}

impl<T, const KIND: usize, const FLAGS: usize> Storage<T, KIND, FLAGS> {
    const fn new() -> Self {
        let (key, value) = (ptr::null(), ptr::null());
        Self { r#type: ptr::null(), key, value, max_entries: ptr::null(), map_flags: ptr::null() }
    }
}

impl<T, const FLAGS: usize> Storage<T, SOCKET, FLAGS> {
    #[inline(always)]
    pub fn get<'a>(&self, socket: *mut c_void) -> Option<&'a mut T> {
        self.find(socket, false)
    }

    /// A new value is all zeroes.
    #[inline(always)]
    pub fn get_or_create<'a>(&self, socket: *mut c_void) -> Option<&'a mut T> {
        self.find(socket, true)
    }

    #[inline(always)]
    pub fn remove(&self, socket: *mut c_void) {
        // SAFETY: the verifier checks that `socket` is one.
        unsafe { helper::bpf_sk_storage_delete(address(self), socket) };
    }

    #[inline(always)]
    fn find<'a>(&self, socket: *mut c_void, create: bool) -> Option<&'a mut T> {
        // SAFETY: the verifier checks that `socket` is one. Its value lasts while the program runs.
        unsafe {
            helper::bpf_sk_storage_get(address(self), socket, ptr::null_mut(), create.into())
                .cast::<T>()
                .as_mut()
        }
    }
}

impl<T> Storage<T, TASK, ON_DEMAND> {
    #[inline(always)]
    pub fn of_current_task<'a>(&self, create: bool) -> Option<&'a mut T> {
        self.of_task(sys::current_task(), create)
    }

    #[inline(always)]
    pub fn of_task<'a>(&self, task: Kernel, create: bool) -> Option<&'a mut T> {
        // SAFETY: the verifier checks that this is a task. Its value lasts as long as it does, and
        // once the task runs, no other writes to it.
        unsafe {
            helper::bpf_task_storage_get(
                address(self),
                task.as_ptr(),
                ptr::null_mut(),
                create.into(),
            )
            .cast::<T>()
            .as_mut()
        }
    }
}

/// A map as helpers take it.
#[inline(always)]
pub fn address<M>(map: &M) -> *mut c_void {
    ptr::from_ref(map).cast_mut().cast()
}
