//! One word of memory that the kernel programs and the daemon change concurrently.

use core::sync::atomic::AtomicU64;
#[cfg(not(target_arch = "bpf"))]
use core::sync::atomic::Ordering::SeqCst;

/// An atomic `u64` with the same operations on both sides.
#[repr(transparent)]
#[derive(Default)]
pub struct Word(AtomicU64);

#[cfg(not(target_arch = "bpf"))]
impl Word {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }

    /// Adds a signed amount and returns the signed value before it.
    pub fn add(&self, amount: i64) -> i64 {
        self.0.fetch_add(amount as u64, SeqCst) as i64
    }

    pub fn swap(&self, value: u64) -> u64 {
        self.0.swap(value, SeqCst)
    }

    /// Stores `new` if the word holds `current`, and says whether it did.
    pub fn replace(&self, current: u64, new: u64) -> bool {
        self.0.compare_exchange(current, new, SeqCst, SeqCst).is_ok()
    }
}

// `core` offers no read-modify-write atomics on this target. They are all `SeqCst`, because LLVM
// lowers a relaxed fetch-add to an instruction that returns nothing.
#[cfg(target_arch = "bpf")]
#[expect(unsafe_code, reason = "intrinsics take raw pointers")]
impl Word {
    #[inline(always)]
    pub fn get(&self) -> u64 {
        // SAFETY: the pointer comes from a reference, and aligned loads do not tear.
        unsafe { self.0.as_ptr().read_volatile() }
    }

    #[inline(always)]
    pub fn set(&self, value: u64) {
        // SAFETY: the pointer comes from a reference, and aligned stores do not tear.
        unsafe { self.0.as_ptr().write_volatile(value) }
    }

    #[inline(always)]
    pub fn add(&self, amount: i64) -> i64 {
        use core::intrinsics::{AtomicOrdering::SeqCst, atomic_xadd};
        // SAFETY: the pointer comes from a reference to an atomic.
        unsafe { atomic_xadd::<u64, u64, { SeqCst }>(self.0.as_ptr(), amount as u64) as i64 }
    }

    #[inline(always)]
    pub fn swap(&self, value: u64) -> u64 {
        use core::intrinsics::{AtomicOrdering::SeqCst, atomic_xchg};
        // SAFETY: the pointer comes from a reference to an atomic.
        unsafe { atomic_xchg::<u64, { SeqCst }>(self.0.as_ptr(), value) }
    }

    #[inline(always)]
    pub fn replace(&self, current: u64, new: u64) -> bool {
        use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg};
        // SAFETY: the pointer comes from a reference to an atomic.
        unsafe { atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(self.0.as_ptr(), current, new).1 }
    }
}
