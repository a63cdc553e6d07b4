//! The scanner's handshake layer: the messages in the records, and the fields of a hello.

use bytemuck::{Pod, Zeroable};

use super::{IN_HANDSHAKE, KEY_EXCHANGED, NAMED, OFFERS_EARLY_DATA, Scanner, Stage};

/// The next inspected part of a handshake message (RFC 8446 section 4.1.2, RFC 6066 section 3).
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub(super) struct Field(u8);

impl Field {
    const MESSAGE_TYPE: Self = Self(0);
    const MESSAGE_LEN: Self = Self(1);
    const HELLO_LEN: Self = Self(2);
    const SESSION_ID_LEN: Self = Self(3);
    const SUITES_LEN: Self = Self(4);
    const COMPRESSION_LEN: Self = Self(5);
    const EXTENSIONS_LEN: Self = Self(6);
    const EXTENSION_TYPE: Self = Self(7);
    const EXTENSION_LEN: Self = Self(8);
    const NAME_EXTENSION_LEN: Self = Self(9);
    const NAME_LIST_LEN: Self = Self(10);
    const NAME_TYPE_AND_LEN: Self = Self(11);
    const NAME: Self = Self(12);
}

// Message and extension types.
pub(super) const CLIENT_HELLO: u32 = 1;
const CLIENT_KEY_EXCHANGE: u32 = 16;
const SERVER_NAME: u32 = 0;
const EARLY_DATA: u32 = 42;

const MAX_HELLO: u32 = 1 << 16;
/// More than the fields of a hello can add up to.
const IMPOSSIBLE_HELLO: u32 = 3 << 16;
const MAX_NAME: u32 = 253;

/// A function that returns a stage returns the next one.
impl Scanner {
    #[inline(always)]
    pub(super) fn in_message(&self) -> bool {
        self.field != Field::MESSAGE_TYPE || self.opaque != 0
    }

    #[inline(always)]
    pub(super) fn handshake_byte(&mut self, byte: u8) -> Stage {
        let stage = if self.field == Field::NAME {
            self.name_byte(byte.to_ascii_lowercase())
        } else {
            let value = self.value << 8 | u32::from(byte);
            self.field_left = self.field_left.saturating_sub(1);
            if self.field_left != 0 {
                self.value = value;
                return self.stage;
            }
            self.value = 0;
            self.field_value(value)
        };
        if stage == Stage::MALFORMED && self.stage == Stage::MAYBE_FINISHED {
            self.flags &= !IN_HANDSHAKE;
            return Stage::FINISHED;
        }
        stage
    }

    #[inline(always)]
    fn field_value(&mut self, value: u32) -> Stage {
        match self.field {
            Field::MESSAGE_TYPE => self.message_type(value),
            Field::MESSAGE_LEN => self.end_message(value),
            Field::HELLO_LEN if self.stage == Stage::ODD_HANDSHAKE && value >= IMPOSSIBLE_HELLO => {
                Stage::NOT_TLS
            }
            Field::HELLO_LEN if value <= MAX_HELLO => {
                self.unclaimed = value;
                if self.stage == Stage::ODD_HANDSHAKE {
                    self.stage = Stage::PLAINTEXT;
                }
                // The version and the random.
                self.expect(34, Field::SESSION_ID_LEN, 1)
            }
            Field::SESSION_ID_LEN if value <= 32 => self.expect(value, Field::SUITES_LEN, 2),
            Field::SUITES_LEN => self.expect(value, Field::COMPRESSION_LEN, 1),
            Field::COMPRESSION_LEN if value == self.unclaimed => Stage::NO_NAME,
            Field::COMPRESSION_LEN => self.expect(value, Field::EXTENSIONS_LEN, 2),
            Field::EXTENSIONS_LEN if value == self.unclaimed => self.next_extension(0),
            Field::EXTENSION_TYPE if value != SERVER_NAME => {
                if value == EARLY_DATA {
                    self.flags |= OFFERS_EARLY_DATA;
                }
                self.expect(0, Field::EXTENSION_LEN, 2)
            }
            Field::EXTENSION_TYPE if self.has(NAMED) => Stage::REPEATED_NAME,
            Field::EXTENSION_TYPE => self.expect(0, Field::NAME_EXTENSION_LEN, 2),
            Field::EXTENSION_LEN => self.next_extension(value),
            Field::NAME_EXTENSION_LEN | Field::NAME_LIST_LEN if value == 0 => Stage::NO_NAME,
            Field::NAME_EXTENSION_LEN if value <= self.unclaimed => {
                self.name_extension_len = value;
                self.expect(0, Field::NAME_LIST_LEN, 2)
            }
            Field::NAME_LIST_LEN if value.wrapping_add(2) == self.name_extension_len => {
                self.expect(0, Field::NAME_TYPE_AND_LEN, 3)
            }
            // The type of a host name is zero, so any other makes the value too large.
            Field::NAME_TYPE_AND_LEN if value <= MAX_NAME => self.begin_name(value),
            _ => Stage::MALFORMED,
        }
    }

    #[inline(always)]
    fn message_type(&mut self, kind: u32) -> Stage {
        self.field_left = 3;
        if kind == CLIENT_HELLO {
            self.flags &= !(NAMED | KEY_EXCHANGED);
            self.field = Field::HELLO_LEN;
        } else if self.stage == Stage::ODD_HANDSHAKE {
            return Stage::NOT_TLS;
        } else if self.stage == Stage::MAYBE_FINISHED || !self.has(NAMED) {
            return Stage::MALFORMED;
        } else {
            if kind == CLIENT_KEY_EXCHANGE {
                self.flags |= KEY_EXCHANGED;
            }
            self.field = Field::MESSAGE_LEN;
        }
        self.stage
    }

    /// Claims `opaque` bytes of the hello, and after them `width` bytes for `field`.
    #[inline(always)]
    fn expect(&mut self, opaque: u32, field: Field, width: u8) -> Stage {
        let Some(unclaimed) = self.unclaimed.checked_sub(opaque.wrapping_add(u32::from(width)))
        else {
            return Stage::MALFORMED;
        };
        self.unclaimed = unclaimed;
        self.opaque = opaque;
        self.field = field;
        self.field_left = width;
        self.stage
    }

    #[inline(always)]
    fn next_extension(&mut self, opaque: u32) -> Stage {
        if opaque != self.unclaimed {
            self.expect(opaque, Field::EXTENSION_TYPE, 2)
        } else if self.has(NAMED) {
            self.end_message(opaque)
        } else {
            Stage::NO_NAME
        }
    }

    #[inline(always)]
    fn end_message(&mut self, opaque: u32) -> Stage {
        self.opaque = opaque;
        self.field = Field::MESSAGE_TYPE;
        Stage::PLAINTEXT
    }

    #[inline(always)]
    fn begin_name(&mut self, len: u32) -> Stage {
        let extension_len = len.wrapping_add(5);
        if extension_len > self.name_extension_len {
            Stage::MALFORMED
        } else if extension_len < self.name_extension_len {
            Stage::REPEATED_NAME
        } else if len == 0 {
            Stage::NO_NAME
        } else if self.name_len != 0 && u32::from(self.name_len) != len {
            Stage::OTHER_NAME
        } else {
            self.name_len = len as u8;
            self.expect(0, Field::NAME, len as u8)
        }
    }

    #[inline(always)]
    fn name_byte(&mut self, byte: u8) -> Stage {
        let index = self.name_len.wrapping_sub(self.field_left);
        let Some(slot) = self.name.get_mut(usize::from(index)) else {
            return Stage::MALFORMED;
        };
        if index == self.name_seen {
            *slot = byte;
            self.name_seen = index.wrapping_add(1);
        } else if *slot != byte {
            return Stage::OTHER_NAME;
        }
        self.field_left = self.field_left.wrapping_sub(1);
        if self.field_left != 0 {
            return self.stage;
        }
        self.flags |= NAMED;
        self.next_extension(0)
    }
}
