//! How the kernel programs know files: by keys, and by the marks that the daemon puts on them.
//!
//! A file's *key* is a hash of its device, inode number and generation. Where a file system does
//! not keep those stable, it is its entry key. An *entry key* is a hash of a directory's key and a
//! name, so it exists before the file does and survives the file's replacement.

use bytemuck::{Pod, Zeroable};

use super::{Control, Word};

/// Levels from a file up to the root of its file system.
pub const MAX_DEPTH: usize = 128;
/// Entries in the `MARKS` map, for the whole node.
pub const MARK_SLOTS: usize = 1 << 20;
/// The longest prefix of a name that a pass can be for.
pub const MAX_PREFIX: usize = 63;
/// How many names below a directory one mark can lie.
pub const MAX_REACH: usize = 3;
/// The most that a pass for exact arguments can hold, with those of any interpreter.
pub const MAX_ARGUMENT_BYTES: usize = 1 << 16;
/// Stands for a key in the scope of a pass for every program.
pub const ANY_FILE: u64 = 1;

/// What a session has on one key.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Mark {
    pub flags: u64,
    /// Bit `n` is set if a grant is for a prefix of `n` bytes in this directory.
    pub prefixes: u64,
    /// On the root of a mount: the keys of the granted trees that it is mounted in.
    pub within: [u64; 4],
}

impl Mark {
    /// Some grant's scope has this key.
    pub const GRANTED: u64 = 1;
    /// Marks lie on names below this.
    pub const HAS_ENTRIES: u64 = 1 << 1;
    /// Reading this or anything below it takes a pass that names it, and so does writing.
    pub const NO_READ: u64 = 1 << 2;
    pub const NO_WRITE: u64 = 1 << 3;
    /// No pass lifts the protection.
    pub const FOR_GOOD: u64 = 1 << 4;
    /// Something protected lies below, so this is neither moved nor replaced.
    pub const PINNED: u64 = 1 << 5;
    /// A pass is bound to this program's hash, so its content does not change.
    pub const SEALED: u64 = 1 << 6;
    /// A pass for this program is bound to its arguments.
    pub const EXACT_ARGUMENTS: u64 = 1 << 7;
    /// The session's own temporary directory, where no name is special.
    pub const PRIVATE: u64 = 1 << 8;
    /// The directory of POSIX shared memory.
    pub const SHARED_MEMORY: u64 = 1 << 9;
    /// Something unreadable lies on a name below, so a read must look closer.
    pub const GUARDS_READS: u64 = 1 << 10;
    /// Running this or anything below it takes a pass that names it.
    pub const NO_EXEC: u64 = 1 << 11;

    pub const PROTECTIONS: u64 = Self::NO_READ | Self::NO_WRITE | Self::NO_EXEC;
}

/// A set of keys that may hold a few more than were put in. It spares most map lookups.
#[repr(transparent)]
pub struct Filter(pub [Word; 128]);

impl Default for Filter {
    fn default() -> Self {
        Self(core::array::from_fn(|_| Word::default()))
    }
}

impl Filter {
    #[inline(always)]
    pub fn may_hold(&self, key: u64) -> bool {
        self.0[(key >> 57) as usize].get() >> (key & 63) & 1 != 0
    }

    /// Only the daemon adds, under a lock.
    pub fn add(&self, key: u64) {
        let word = &self.0[(key >> 57) as usize];
        word.set(word.get() | 1 << (key & 63));
    }
}

/// What the kernel says of the file that the daemon last asked about.
#[repr(C)]
#[derive(Default)]
pub struct Identity {
    /// Set by the daemon: whose marks to follow.
    pub session: Word,
    /// The flags of the marks on the way to the file.
    pub flags: Word,
    pub key: Word,
    pub entry: Word,
    pub parent: Word,
    /// Changes whenever the file does.
    pub version: Word,
    /// Non-zero while any process has it open for writing.
    pub has_writers: Word,
}

/// A name in a buffer of whole words. What follows the name does not matter.
pub type NameWords = [u64; 32];

impl Control {
    /// The hash of the first `len` bytes of a name, 255 at most.
    #[inline(always)]
    pub fn hash_name(&self, name: &NameWords, len: usize) -> u64 {
        let (whole, rest) = (len / 8 % name.len(), len % 8);
        let mut hash = self.mix(len as u64, first_bytes(name[whole], rest).rotate_left(8));
        // Left to itself, the compiler counts in a way that the verifier finds no bound for.
        let mut index = 0;
        while index < whole {
            hash = self.mix(hash, name[index % name.len()]);
            index = core::hint::black_box(index + 1);
        }
        hash
    }

    /// The key of a name in a directory, or below another such name.
    #[inline(always)]
    pub fn entry_key(&self, directory: u64, name_hash: u64) -> u64 {
        self.mix(directory, name_hash)
    }

    /// The key of all names in a directory that start alike.
    #[inline(always)]
    pub fn prefix_key(&self, directory: u64, prefix_hash: u64) -> u64 {
        self.mix(directory, !prefix_hash)
    }
}

/// The first `count` bytes of a word that was read from memory, the first one lowest.
#[inline(always)]
pub const fn first_bytes(word: u64, count: usize) -> u64 {
    if count >= 8 { u64::from_le(word) } else { u64::from_le(word) & !(u64::MAX << (count * 8)) }
}

/// On a task of a container's runtime: it has yet to start the runtime's program. From then on the
/// value is the address of the mount namespace in which it did.
pub const RUNTIME_UNPLACED: u64 = 1;
