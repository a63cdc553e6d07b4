//! Finds the server name in the client's half of a TLS stream, however the stream is cut up.
//!
//! The scanner runs in the egress program, so it has no loop and no panic, and all of its state is
//! plain data in socket storage. Lengths are judged as they are read, against the space that is
//! left for them. Every verdict therefore falls on an inspected byte, before the server can hold a
//! complete bad hello or any byte of a second name.

mod handshake;

use bytemuck::{Pod, Zeroable};

use handshake::{CLIENT_HELLO, Field};

/// What the bytes so far amount to. Everything but `More` is final, and is repeated by `feed`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    More,
    /// No TLS server would take the stream's first bytes for the start of a handshake.
    NotTls,
    /// No server would accept another plaintext hello.
    Done,
    Refuse(Fault),
}

#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Malformed,
    NoName,
    RepeatedName,
    /// A later hello names another host.
    OtherName,
}

/// The state of one stream. All zeroes is its start.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Scanner {
    /// The bytes so far of a record header.
    header: u64,
    /// Bytes of the handshake message that no field has claimed yet.
    unclaimed: u32,
    /// Bytes of the handshake message to pass over before `field`.
    opaque: u32,
    /// The bytes so far of `field`.
    value: u32,
    name_extension_len: u32,
    record_left: u32,
    header_seen: u8,
    stage: Stage,
    field: Field,
    field_left: u8,
    flags: u8,
    name_len: u8,
    name_seen: u8,
    _padding: [u8; 5],
    name: [u8; 256],
}

const _: () = assert!(size_of::<Scanner>() == 296 && align_of::<Scanner>() == 8);

impl Scanner {
    /// Consumes up to `available` bytes that need no inspection and returns how many. Zero means
    /// that the next byte must go to `feed`, which takes any byte.
    #[inline(always)]
    pub fn skip(&mut self, available: u32) -> u32 {
        let mut count = available.min(self.record_left);
        if self.has(IN_HANDSHAKE) {
            count = count.min(self.opaque);
            self.opaque = self.opaque.wrapping_sub(count);
        }
        self.record_left = self.record_left.wrapping_sub(count);
        count
    }

    /// Consumes the next byte of the client's stream.
    #[inline(always)]
    pub fn feed(&mut self, byte: u8) -> Step {
        if self.stage.0 >= Stage::NOT_TLS.0 {
            return self.stage.step();
        }
        let stage = if self.record_left == 0 {
            self.header_byte(byte)
        } else if self.skip(1) == 0 {
            self.record_left = self.record_left.wrapping_sub(1);
            self.handshake_byte(byte)
        } else {
            return Step::More;
        };
        self.stage = stage;
        if stage.0 >= Stage::NOT_TLS.0 {
            // Keeps `skip` from passing anything over after the verdict.
            self.record_left = 0;
        }
        stage.step()
    }

    /// The host name's declared length once it is known (1..=253), else 0.
    #[inline(always)]
    pub fn name_len(&self) -> usize {
        usize::from(self.name_len)
    }

    /// How many of its bytes have been seen.
    #[inline(always)]
    pub fn name_seen(&self) -> usize {
        usize::from(self.name_seen)
    }

    /// Those bytes in ASCII lower case, zero-padded.
    #[inline(always)]
    pub fn name(&self) -> &[u8; 256] {
        &self.name
    }
}

/// How far the connection has come. A newtype, because an enum cannot be `Pod`.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
struct Stage(u8);

impl Stage {
    const START: Self = Self(0);
    /// The first record has no TLS version, and is one that a lenient server would ignore.
    const ODD_FILLER: Self = Self(1);
    /// The first record has no TLS version, and claims to hold handshake messages.
    const ODD_HANDSHAKE: Self = Self(2);
    const PLAINTEXT: Self = Self(3);
    const CIPHER_CHANGED: Self = Self(4);
    /// In the short record after a ChangeCipherSpec: either the encrypted Finished of a resumed
    /// TLS 1.2 session, or the start of a second hello. It is read as a hello until it stops making
    /// sense, which ciphertext does long before it could be refused for its name.
    const MAYBE_FINISHED: Self = Self(5);
    /// After that record made no sense. Nothing may continue it.
    const FINISHED: Self = Self(6);
    // The verdicts.
    const NOT_TLS: Self = Self(7);
    const DONE: Self = Self(8);
    const MALFORMED: Self = Self(9);
    const NO_NAME: Self = Self(10);
    const REPEATED_NAME: Self = Self(11);
    const OTHER_NAME: Self = Self(12);

    #[inline(always)]
    fn step(self) -> Step {
        match self {
            Self::NOT_TLS => Step::NotTls,
            Self::DONE => Step::Done,
            Self::MALFORMED => Step::Refuse(Fault::Malformed),
            Self::NO_NAME => Step::Refuse(Fault::NoName),
            Self::REPEATED_NAME => Step::Refuse(Fault::RepeatedName),
            Self::OTHER_NAME => Step::Refuse(Fault::OtherName),
            _ => Step::More,
        }
    }
}

// Flags.
const IN_HANDSHAKE: u8 = 1;
/// The latest hello has given its name.
const NAMED: u8 = 2;
/// Some hello offered early data.
const OFFERS_EARLY_DATA: u8 = 4;
/// A ClientKeyExchange was sent, which no server survives unless it chose TLS 1.2 or older.
const KEY_EXCHANGED: u8 = 8;

// Record types.
const CHANGE_CIPHER_SPEC: u8 = 20;
const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
const HEARTBEAT: u8 = 24;

const MAX_RECORD: u32 = (1 << 14) + 2048;
/// An encrypted Finished under AES-CBC with SHA-384. A hello that could answer a
/// HelloRetryRequest is longer.
const MAX_FINISHED: u32 = 96;
/// A content type and a tag. Servers ignore empty records, so a shorter one proves nothing.
const MIN_CIPHERTEXT: u32 = 17;

/// The record layer. Each function returns the next stage.
impl Scanner {
    #[inline(always)]
    fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    fn header_byte(&mut self, byte: u8) -> Stage {
        if self.header_seen == 0 {
            let known = matches!(byte, CHANGE_CIPHER_SPEC..=HEARTBEAT);
            match self.stage {
                // The high bit starts an SSLv2 record.
                Stage::START if known || byte >= 0x80 => {}
                Stage::ODD_FILLER if known => return Stage::MALFORMED,
                Stage::START | Stage::ODD_FILLER => return Stage::NOT_TLS,
                _ if known => {}
                _ => return Stage::MALFORMED,
            }
        }
        self.header = self.header << 8 | u64::from(byte);
        self.header_seen = self.header_seen.wrapping_add(1);
        if self.header_seen < 5 {
            return self.stage;
        }
        self.header_seen = 0;
        let kind = (self.header >> 32) as u8;
        self.record_left = u32::from(self.header as u16);
        self.flags &= !IN_HANDSHAKE;
        if kind == HANDSHAKE {
            self.flags |= IN_HANDSHAKE;
        }
        if self.stage == Stage::START { self.first_record(kind) } else { self.later_record(kind) }
    }

    #[inline(always)]
    fn first_record(&self, kind: u8) -> Stage {
        let len = self.record_left;
        if kind >= 0x80 {
            // A hello in SSLv2 format has its type third, then its version, and no extensions.
            let hello = u32::from((self.header >> 16) as u8) == CLIENT_HELLO;
            return if hello && (len >> 8 == 3 || len == 2) {
                Stage::NO_NAME
            } else {
                Stage::NOT_TLS
            };
        }
        // Some servers ignore the record's version, so an odd one alone does not rule TLS out.
        let versioned = (self.header >> 24) as u8 == 3;
        match (versioned, kind, len) {
            (true, HANDSHAKE, 1..=MAX_RECORD) => Stage::PLAINTEXT,
            (true, HANDSHAKE, _) | (true, _, 0..=MAX_RECORD) => Stage::MALFORMED,
            (false, HANDSHAKE, 1..=MAX_RECORD) => Stage::ODD_HANDSHAKE,
            (false, _, 0) | (false, CHANGE_CIPHER_SPEC, 1) | (false, ALERT, 1..=2) => {
                Stage::ODD_FILLER
            }
            _ => Stage::NOT_TLS,
        }
    }

    #[inline(always)]
    fn later_record(&self, kind: u8) -> Stage {
        let len = self.record_left;
        if len > MAX_RECORD {
            return Stage::MALFORMED;
        }
        if kind == HANDSHAKE {
            return match self.stage {
                _ if len == 0 => Stage::MALFORMED,
                Stage::FINISHED => Stage::MALFORMED,
                Stage::CIPHER_CHANGED if len <= MAX_FINISHED => Stage::MAYBE_FINISHED,
                _ => Stage::PLAINTEXT,
            };
        }
        let stage = match self.stage {
            Stage::MAYBE_FINISHED | Stage::FINISHED => Stage::FINISHED,
            // Servers disagree on what a record in the middle of a message means.
            _ if self.in_message() => return Stage::MALFORMED,
            stage => stage,
        };
        match kind {
            // A server that asks for a second hello skips early data to find it (RFC 8446 section
            // 4.2.10), and early data looks like all later data.
            APPLICATION_DATA if len >= MIN_CIPHERTEXT && !self.has(OFFERS_EARLY_DATA) => {
                Stage::DONE
            }
            CHANGE_CIPHER_SPEC if len != 1 => Stage::MALFORMED,
            CHANGE_CIPHER_SPEC if self.has(KEY_EXCHANGED) => Stage::DONE,
            CHANGE_CIPHER_SPEC if stage == Stage::PLAINTEXT => Stage::CIPHER_CHANGED,
            _ => stage,
        }
    }
}
