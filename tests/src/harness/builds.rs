//! Upgrades: binaries that count as other builds, and proof that the kernel's programs changed.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::FileExt;

use crate::{guest, wait_until};

/// How a BPF object begins: 64-bit little-endian ELF, padding, relocatable, machine 247.
const HEADER: &[u8] = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x01\0\xf7\0";
/// Within that padding, which no reader looks at.
const SPARE: u64 = 12;

/// A copy of the binary under test whose kernel programs do the same, but have another hash for
/// each `n` above zero.
pub fn other_build(n: u32) -> String {
    let path = guest::scratch("pass-agent");
    fs::copy(guest::AGENT, &path).unwrap();
    make_other_build(&path, n);
    path
}

/// Like [`other_build`], in place.
pub fn make_other_build(binary: &str, n: u32) {
    let bytes = fs::read(binary).unwrap();
    // SAFETY: both pointers come with their slices' lengths. A search in Rust takes many seconds
    // when this crate is unoptimised.
    let found = unsafe {
        libc::memmem(bytes.as_ptr().cast(), bytes.len(), HEADER.as_ptr().cast(), HEADER.len())
    };
    assert!(!found.is_null(), "{binary} embeds no unchanged BPF object");
    let at = (found.addr() - bytes.as_ptr().addr()) as u64 + SPARE;
    fs::File::options()
        .write(true)
        .open(binary)
        .unwrap()
        .write_all_at(&n.to_le_bytes(), at)
        .unwrap();
}

/// The ids of all BPF programs in the kernel. The test must run alone.
#[derive(Debug, PartialEq)]
pub struct Programs(BTreeSet<u32>);

impl Programs {
    pub fn now() -> Self {
        const BPF_PROG_GET_NEXT_ID: i32 = 11;
        let next = |id: &u32| {
            let mut ids = [*id, 0_u32];
            // SAFETY: the kernel reads the first id and writes the second.
            let result = unsafe {
                libc::syscall(libc::SYS_bpf, BPF_PROG_GET_NEXT_ID, &raw mut ids, size_of_val(&ids))
            };
            (result == 0).then_some(ids[1])
        };
        Self(std::iter::successors(next(&0), next).collect())
    }

    /// Waits until some of these have gone, and as many new ones have come.
    #[track_caller]
    pub fn assert_replaced(&self) {
        wait_until("new programs have replaced the old", || {
            let now = Self::now();
            now != *self && now.0.len() == self.0.len()
        });
    }
}
