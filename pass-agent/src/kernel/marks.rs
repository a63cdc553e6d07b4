//! The marks that each session has on files. They only grow, and go when the session does.

use std::collections::HashMap;

use anyhow::Result;
use pass_common::{abi::*, reason::Reason};

use super::{Kernel, Table};

const PER_SESSION: usize = 50_000;
/// Marks that each session can have however many the others take.
const RESERVED: usize = MARK_SLOTS / 2 / SESSION_SLOTS;

/// Marks by their keys.
#[derive(Default)]
pub struct Marks(HashMap<u64, Mark>);

pub struct MarkTable {
    table: Table<SessionKey, Mark>,
    sessions: HashMap<Handle, Marks>,
}

impl Marks {
    pub fn merge(&mut self, key: u64, more: Mark) {
        let mark = self.merged(key, more);
        self.0.insert(key, mark);
    }

    fn merged(&self, key: u64, more: Mark) -> Mark {
        let before = self.0.get(&key).copied().unwrap_or_default();
        let mut mark = before;
        mark.flags |= more.flags;
        mark.prefixes |= more.prefixes;
        for tree in
            more.within.into_iter().filter(|tree| *tree != 0 && !before.within.contains(tree))
        {
            mark.within.rotate_right(1);
            mark.within[0] = tree;
        }
        mark
    }
}

impl MarkTable {
    pub fn open(table: Table<SessionKey, Mark>) -> Self {
        let mut sessions = HashMap::<_, Marks>::new();
        for key in table.keys() {
            sessions
                .entry(key.session)
                .or_default()
                .0
                .extend(table.get(key).map(|mark| (key.id, mark)));
        }
        Self { table, sessions }
    }

    /// Adds all of `more`, or refuses and adds none.
    pub fn add(&mut self, kernel: &Kernel, session: Handle, more: &Marks) -> Result<()> {
        let slot = kernel.session(session);
        if more.0.is_empty() || slot.handle.get() != session.0 {
            return Ok(());
        }
        let shared: usize =
            self.sessions.values().map(|marks| marks.0.len().saturating_sub(RESERVED)).sum();
        let marks = self.sessions.entry(session).or_default();
        let new = more.0.keys().filter(|key| !marks.0.contains_key(key)).count();
        let total = marks.0.len() + new;
        let newly_shared = new.min(total.saturating_sub(RESERVED));
        Reason::CapacityExceeded.when(total > PER_SESSION || shared + newly_shared > MARK_SLOTS / 2, || {
            format!("a session can grant and protect {PER_SESSION} paths, and a node {}; grant trees in place of files", MARK_SLOTS / 2)
        })?;
        for (&id, more) in &more.0 {
            let mark = marks.merged(id, *more);
            if mark == marks.0.get(&id).copied().unwrap_or_default() {
                continue;
            }
            // The kernel first: a mark that it had no memory for must not count as made.
            self.table.insert(SessionKey { session, id }, mark)?;
            marks.0.insert(id, mark);
            slot.marked.add(id);
            if mark.flags & (Mark::NO_READ | Mark::GUARDS_READS) != 0 {
                slot.marked_for_reads.add(id);
            }
        }
        // A file that is open for writing may have just become protected.
        slot.open_files.as_flattened().iter().for_each(|word| word.set(0));
        Ok(())
    }

    pub fn flags(&self, session: Handle, key: u64) -> u64 {
        self.sessions.get(&session).and_then(|marks| marks.0.get(&key)).map_or(0, |mark| mark.flags)
    }

    pub fn forget(&mut self, session: Handle) {
        for id in self.sessions.remove(&session).unwrap_or_default().0.into_keys() {
            self.table.remove(SessionKey { session, id });
        }
    }

    pub fn sessions(&self) -> Vec<Handle> {
        self.sessions.keys().copied().collect()
    }
}
