//! Field offsets from the running kernel's type information.
//!
//! Rust has no CO-RE, and aya does not expose the members of a type.

use std::collections::HashMap;

use anyhow::{Context as _, Result, ensure};
use pass_common::abi::{FIELDS, Offsets};

pub const PATH: &str = "/sys/kernel/btf/vmlinux";

const STRUCT: u32 = 4;
const UNION: u32 = 5;

pub struct Btf<'a> {
    /// Each type's words, by its id less one.
    types: Vec<&'a [[u8; 4]]>,
    strings: &'a [u8],
    structures: HashMap<&'a [u8], u32>,
}

impl<'a> Btf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        ensure!(bytes.starts_with(&0xeb9f_u16.to_ne_bytes()), "{PATH} is not BTF");
        Self::split(bytes)
            .with_context(|| format!("{PATH} is in a form that this version cannot read"))
    }

    pub fn offsets(&self) -> Result<Offsets> {
        let mut offsets = Offsets([0; FIELDS.len()]);
        for (offset, (structure, member)) in offsets.0.iter_mut().zip(FIELDS) {
            let found =
                self.structures.get(structure.as_bytes()).and_then(|id| self.offset(*id, member));
            *offset = found.with_context(|| {
                format!("this kernel is not supported: its struct {structure} has no {member}")
            })?;
        }
        Ok(offsets)
    }

    fn split(bytes: &'a [u8]) -> Option<Self> {
        let header =
            |index: usize| Some(u32::from_ne_bytes(*bytes.as_chunks().0.get(index)?) as usize);
        let section = |index| bytes.get(header(1)? + header(index)?..)?.get(..header(index + 1)?);
        let mut btf = Self { types: Vec::new(), strings: section(4)?, structures: HashMap::new() };
        let mut words = section(2)?.as_chunks().0;
        while let [name, info, ..] = words {
            let (kind, count) = kind_and_count(*info);
            // What follows the three words that every type starts with.
            let extra = match kind {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 1,
                3 => 3,
                6 | 13 => 2 * count,
                STRUCT | UNION | 15 | 19 => 3 * count,
                _ => return None,
            };
            let (this, rest) = words.split_at_checked(3 + extra)?;
            btf.types.push(this);
            if kind == STRUCT {
                btf.structures.entry(btf.name(*name)).or_insert(btf.types.len() as u32);
            }
            words = rest;
        }
        Some(btf)
    }

    /// Also looks into members without a name, as C does.
    fn offset(&self, id: u32, member: &str) -> Option<u32> {
        let [_, info, _, members @ ..] = self.types.get((id as usize).checked_sub(1)?)? else {
            return None;
        };
        let members = members
            .as_chunks()
            .0
            .iter()
            .filter(|_| matches!(kind_and_count(*info).0, STRUCT | UNION));
        members.into_iter().find_map(|[name, inner, bits]| {
            let offset = (u32::from_ne_bytes(*bits) & 0xff_ffff) / 8;
            match self.name(*name) {
                b"" => Some(offset + self.offset(u32::from_ne_bytes(*inner), member)?),
                name => (name == member.as_bytes()).then_some(offset),
            }
        })
    }

    fn name(&self, offset: [u8; 4]) -> &'a [u8] {
        let rest = self.strings.get(u32::from_ne_bytes(offset) as usize..).unwrap_or_default();
        rest.split(|byte| *byte == 0).next().unwrap_or_default()
    }
}

fn kind_and_count(info: [u8; 4]) -> (u32, usize) {
    let info = u32::from_ne_bytes(info);
    (info >> 24 & 0x1f, (info & 0xffff) as usize)
}
