//! The kernel's grant slots, and the chain that links the grants of each scope, newest first.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

use anyhow::Result;
use pass_common::{
    abi::{self, GRANT_SLOTS, Handle, Scope},
    state::Grant,
};

use crate::kernel::{Kernel, Table};

/// The byte counter of a grant that has no byte budget starts here.
const UNMETERED: u64 = 1 << 62;

pub struct Slots {
    kernel: Arc<Kernel>,
    heads: Table<Scope, Handle>,
    chains: HashMap<Scope, BTreeSet<Handle>>,
    /// Reused in turn, so that a program which has just looked at a slot finds no new tenant.
    free: VecDeque<u32>,
}

impl Slots {
    pub fn new(kernel: Arc<Kernel>) -> Result<Self> {
        Ok(Self {
            heads: kernel.table("SCOPES")?,
            kernel,
            chains: HashMap::new(),
            free: VecDeque::new(),
        })
    }

    /// Takes over the slots of `grants`, and clears the others.
    ///
    /// The programs keep running, so each link that is written here leaves every live grant
    /// reachable: links only ever point to the next older grant.
    pub fn recover(&mut self, grants: impl Iterator<Item = Handle>) -> Result<()> {
        let mut taken = vec![false; GRANT_SLOTS];
        for handle in grants {
            taken[handle.slot() as usize] = true;
            if self.holds(handle) {
                let chain = self.chains.entry(scope_in(&self.kernel, handle)).or_default();
                self.kernel.grant(handle).next.set(chain.last().map_or(0, |older| older.0));
                chain.insert(handle);
            }
        }
        self.free = (0..GRANT_SLOTS as u32).filter(|slot| !taken[*slot as usize]).collect();
        self.free.iter().for_each(|slot| self.kernel.grant(Handle::new(0, *slot)).handle.set(0));
        for stale in self.heads.keys().into_iter().filter(|scope| !self.chains.contains_key(scope))
        {
            self.heads.remove(stale);
        }
        self.chains.iter().try_for_each(|(scope, chain)| {
            self.heads.insert(*scope, chain.last().copied().unwrap_or_default())
        })
    }

    pub fn next_free(&self) -> Option<u32> {
        self.free.front().copied()
    }

    pub fn take_next_free(&mut self) {
        self.free.pop_front();
    }

    /// The grants of a scope, newest first.
    pub fn chain(&self, scope: Scope) -> impl Iterator<Item = Handle> {
        self.chains.get(&scope).into_iter().flatten().rev().copied()
    }

    /// Whether the grant has been written to its slot.
    pub fn holds(&self, handle: Handle) -> bool {
        self.kernel.grant(handle).handle.get() == handle.0
    }

    /// The only time that a grant's counters are set. Later they are only added to.
    pub fn install(
        &mut self,
        handle: Handle,
        grant: &Grant,
        scope: Scope,
        needs_tls: bool,
    ) -> Result<()> {
        let (slot, chain) = (self.kernel.grant(handle), self.chains.entry(scope).or_default());
        slot.generation.set(if grant.lease.base { abi::Grant::BASE } else { grant.generation });

        slot.deadline_boot_ns.set(grant.deadline_boot_ns);
        slot.nonce.set(grant.pass.short_nonce());
        slot.uses.set(grant.lease.allotted());
        slot.bytes.set(grant.lease.bytes.unwrap_or(UNMETERED));
        slot.needs_tls.set(needs_tls.into());
        slot.next.set(chain.last().map_or(0, |older| older.0));
        slot.scope
            .iter()
            .zip(bytemuck::cast::<_, [u64; 4]>(scope))
            .for_each(|(word, value)| word.set(value));
        if let Some(prefix) = scope.block_prefix() {
            let prefixes = &self.kernel.session(scope.session).prefixes[usize::from(prefix / 64)];
            prefixes.set(prefixes.get() | 1 << (prefix % 64));
        }
        slot.handle.set(handle.0);
        chain.insert(handle);
        self.heads.insert(scope, handle)
    }

    /// The uses and the bytes that the kernel has counted against a grant.
    pub fn spent(&self, handle: Handle, grant: &Grant) -> (u64, u64) {
        if !self.holds(handle) {
            return (0, 0);
        }
        let slot = self.kernel.grant(handle);
        let spent = |budget: u64, left: u64| budget.saturating_sub((left as i64).max(0) as u64);
        (
            spent(grant.lease.allotted(), slot.uses.get()),
            spent(grant.lease.bytes.unwrap_or(UNMETERED), slot.bytes.get()),
        )
    }

    /// Takes a grant that has no use left out of a long chain, so that lookups stay short. In a
    /// short one it stays, and lets a denial say that the budget is spent.
    pub fn unlink_if_spent(&mut self, handle: Handle) -> Result<()> {
        let is_long = |scope| self.chains.get(&scope).is_some_and(|chain| chain.len() > 4);
        if self.kernel.grant(handle).uses.get() as i64 <= 0
            && self.holds(handle)
            && is_long(scope_in(&self.kernel, handle))
        {
            self.unlink(handle)?;
        }
        Ok(())
    }

    pub fn free(&mut self, handle: Handle) -> Result<()> {
        if self.holds(handle) {
            self.unlink(handle)?;
            self.kernel.grant(handle).handle.set(0);
        }
        self.free.push_back(handle.slot());
        Ok(())
    }

    /// The grant keeps its own link, for a program that is standing on it.
    fn unlink(&mut self, handle: Handle) -> Result<()> {
        let scope = scope_in(&self.kernel, handle);
        let Some(chain) = self.chains.get_mut(&scope).filter(|chain| chain.contains(&handle))
        else {
            return Ok(());
        };
        chain.remove(&handle);
        match (chain.range(handle..).next(), chain.range(..handle).next_back()) {
            (Some(newer), older) => {
                self.kernel.grant(*newer).next.set(older.map_or(0, |older| older.0))
            }
            (None, Some(older)) => self.heads.insert(scope, *older)?,
            (None, None) => {
                self.chains.remove(&scope);
                self.heads.remove(scope);
            }
        }
        Ok(())
    }
}

fn scope_in(kernel: &Kernel, handle: Handle) -> Scope {
    bytemuck::cast(kernel.grant(handle).scope.each_ref().map(|word| word.get()))
}
