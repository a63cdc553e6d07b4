//! Upgrades: binaries that count as other builds, and proof that the kernel's programs changed.

use std::collections::BTreeSet;
use std::fs;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use crate::{guest, wait_until};

/// How a BPF object begins: 64-bit little-endian ELF, padding, relocatable, machine 247.
const HEADER: &[u8] = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x01\0\xf7\0";
/// Within that padding, which no reader looks at.
const SPARE: u64 = 12;

const BPF_PROG_GET_NEXT_ID: i32 = 11;
const BPF_PROG_GET_FD_BY_ID: i32 = 13;
const BPF_OBJ_GET_INFO_BY_FD: i32 = 15;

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

/// The ids of the BPF programs in the kernel, but for those that systemd replaces whenever it
/// reloads. The test must run alone.
#[derive(Debug, PartialEq)]
pub struct Programs(BTreeSet<u32>);

impl Programs {
    pub fn now() -> Self {
        let next = |id: &u32| {
            let mut ids = [*id, 0];
            bpf(BPF_PROG_GET_NEXT_ID, &mut ids).map(|_| ids[1])
        };
        let is_counted = |id: &u32| name_of(*id).is_some_and(|name| !name.starts_with(b"sd_"));
        Self(std::iter::successors(next(&0), next).filter(is_counted).collect())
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

/// `None` if the program has just gone.
fn name_of(id: u32) -> Option<Vec<u8>> {
    let descriptor = bpf(BPF_PROG_GET_FD_BY_ID, &mut [id])?;
    // SAFETY: the kernel has just made the descriptor, and nothing else owns it.
    let _open = unsafe { OwnedFd::from_raw_fd(descriptor) };
    // `struct bpf_prog_info`, up to the end of its name.
    let mut info = [0_u8; 80];
    let place = info.as_mut_ptr().expose_provenance() as u64;
    let mut request = [descriptor as u32, info.len() as u32, place as u32, (place >> 32) as u32];
    bpf(BPF_OBJ_GET_INFO_BY_FD, &mut request).map(|_| info[64..].to_vec())
}

fn bpf(command: i32, attributes: &mut [u32]) -> Option<i32> {
    let size = size_of_val(attributes);
    // SAFETY: the commands above write only to the attributes, and to a buffer that these describe.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_mut_ptr(), size) };
    (result >= 0).then_some(result as i32)
}
