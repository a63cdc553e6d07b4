//! A container's runtime works inside the container's cgroup, and is not confined while it does.
//!
//! The wrapper marks itself, children inherit the mark, and a task loses it by starting a program
//! in another mount namespace. That program is the container's, so nothing there can have it.

use pass_common::abi::{Field, RUNTIME_UNPLACED};

use crate::programs::{
    maps::RUNTIMES,
    sys::{self, Kernel},
};

#[inline(always)]
pub fn is_current() -> bool {
    is(sys::current_task())
}

#[inline(always)]
pub fn is(task: Kernel) -> bool {
    RUNTIMES.of_task(task, false).is_some_and(|mark| *mark != 0)
}

/// Returns false if the kernel has no memory for the child's mark.
#[inline(always)]
pub fn bequeath(child: Kernel) -> bool {
    let Some(mark @ 1..) = RUNTIMES.of_current_task(false).copied() else { return true };
    RUNTIMES.of_task(child, true).map(|inherited| *inherited = mark).is_some()
}

#[inline(always)]
pub fn note_exec() {
    if let Some(mark) = RUNTIMES.of_current_task(false) {
        let task = sys::current_task().untyped();
        let here = task.follow(Field::TaskNamespaces).follow(Field::NamespacesMount).0;
        *mark = if *mark == RUNTIME_UNPLACED || *mark == here { here } else { 0 };
    }
}
