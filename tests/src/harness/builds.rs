//! Upgrades: binaries that count as other builds, and proof that the kernel's programs changed.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::FileExt;

use crate::{bpf, guest, wait_until};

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
    let at = find_object(&fs::read(binary).unwrap()) as u64 + SPARE;
    fs::File::options()
        .write(true)
        .open(binary)
        .unwrap()
        .write_all_at(&n.to_le_bytes(), at)
        .unwrap();
}

/// The names of the kernel programs that the binary under test embeds.
pub fn embedded_programs() -> BTreeSet<String> {
    let binary = fs::read(guest::AGENT).unwrap();
    // A copy, because the parser wants it aligned.
    let object = binary[find_object(&binary)..].to_vec();
    aya_obj::Object::parse(&object).unwrap().programs.into_keys().collect()
}

fn find_object(binary: &[u8]) -> usize {
    // SAFETY: both pointers come with their slices' lengths. A search in Rust takes many seconds
    // when this crate is unoptimised.
    let found = unsafe {
        libc::memmem(binary.as_ptr().cast(), binary.len(), HEADER.as_ptr().cast(), HEADER.len())
    };
    assert!(!found.is_null(), "the binary embeds no unchanged BPF object");
    found.addr() - binary.as_ptr().addr()
}

/// The ids of the BPF programs in the kernel, but for those that systemd replaces whenever it
/// reloads. The test must run alone.
#[derive(Debug, PartialEq)]
pub struct Programs(BTreeSet<u32>);

impl Programs {
    pub fn now() -> Self {
        let next = |id: &u32| bpf::program_after(*id);
        let is_counted = |id: &u32| name_of(*id).is_some_and(|name| !name.starts_with(b"sd_"));
        Self(std::iter::successors(next(&0), next).filter(is_counted).collect())
    }

    /// How many of these, which were not there `before`, the kernel still has. An earlier test's
    /// may be leaving meanwhile.
    pub fn left_since(&self, before: &Self) -> usize {
        self.0.intersection(&Self::now().0).filter(|id| !before.0.contains(id)).count()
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
    // `struct bpf_prog_info`, up to the end of its name.
    let info: [u32; 20] = bpf::info(&bpf::program(id).ok()?);
    Some(info[16..].iter().flat_map(|word| word.to_ne_bytes()).collect())
}
