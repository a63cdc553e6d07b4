//! One session's names, their stand-ins and their routes.
//!
//! The kernel's pinned maps are the record of all three, so they outlive the daemon.

use std::{
    cell::RefCell,
    collections::{BTreeSet, HashMap, HashSet, VecDeque},
    net::IpAddr,
    rc::{Rc, Weak},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytemuck::Zeroable as _;
use pass_common::{abi::*, dns::DnsQuery, host::Pattern};
use tokio::sync::Mutex;

use super::{Answer, hosts::Hosts, reach};
use crate::{
    config::Config,
    kernel::{Kernel, Table, Tags},
};

/// Names that each session can have however many the others take.
const RESERVED_NAMES: usize = NAME_SLOTS / 2 / SESSION_SLOTS;
/// How many names a session has kept fresh, and for how long after their last use.
const IN_USE: (usize, Duration) = (256, Duration::from_hours(1));
/// No name is looked up more often than this, whatever its TTL.
const MIN_TTL: Duration = Duration::from_secs(1);

/// The maps that all books write to.
pub struct Tables {
    pub tags: Tags,
    pub resolvers: Table<SessionKey, ResolverPorts>,
    names: Table<SessionKey, Name>,
    routes: Table<RouteKey, Route>,
    stand_in_base: u32,
    max_names_per_session: usize,
    /// Names beyond their sessions' reserves.
    shared_names: usize,
    /// For each session that an earlier daemon served, its highest name and its hosts-file routes.
    unclaimed: HashMap<Handle, (u64, Vec<Address>)>,
}

pub struct Book {
    pub session: Handle,
    pub reported_full: bool,
    /// Names that a search list's expansions were last seen to start with.
    pub expanded: VecDeque<String>,
    kernel: Arc<Kernel>,
    tables: Rc<RefCell<Tables>>,
    grants: HashMap<Pattern, BTreeSet<Handle>>,
    /// The kernel must find these on a name's route. They lead to no lookup.
    inspected: HashSet<Pattern>,
    /// The exact queries that have grants.
    pub queries: BTreeSet<(DnsQuery, Handle)>,
    /// In a session that only observes, the grant that covers every name.
    pub observer: Option<Handle>,
    indexes: HashMap<Rc<str>, u32>,
    /// By index less one.
    entries: Vec<Entry>,
    in_use: VecDeque<(u32, Instant)>,
    hosts_routes: Vec<Address>,
}

struct Entry {
    name: Rc<str>,
    known: Known,
    fresh_until: Option<Instant>,
    /// Held by the lookup that is under way.
    turn: Weak<Mutex<()>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Known {
    NeverAsked,
    Unanswered,
    NoSuchName,
    /// Its addresses are all out of a pass's reach.
    Refused,
    Reachable {
        v6: bool,
    },
}

impl Tables {
    pub fn open(kernel: &Kernel, config: &Config) -> Result<Self> {
        let mut tables = Self {
            tags: kernel.tags()?,
            resolvers: kernel.table("RESOLVERS")?,
            names: kernel.table("NAMES")?,
            routes: kernel.table("ROUTES")?,
            stand_in_base: config.stand_in_v4.network().to_bits(),
            max_names_per_session: config.max_names_per_session,
            shared_names: 0,
            unclaimed: HashMap::new(),
        };
        // The last daemon's sockets went with it.
        tables.resolvers.keys().into_iter().for_each(|key| tables.resolvers.remove(key));
        for SessionKey { session, id } in tables.names.keys() {
            let (highest, _) = tables.unclaimed.entry(session).or_default();
            *highest = id.max(*highest);
        }
        for RouteKey { session, address } in tables.routes.keys() {
            if !ipnet::IpNet::V4(config.stand_in_v4).contains(&IpAddr::from(address)) {
                tables.unclaimed.entry(session).or_default().1.push(address);
            }
        }
        Ok(tables)
    }

    pub fn forget_unclaimed(&mut self) {
        for (session, (highest, addresses)) in std::mem::take(&mut self.unclaimed) {
            (1..=highest as u32).for_each(|index| self.forget(session, index));
            addresses
                .into_iter()
                .for_each(|address| self.routes.remove(RouteKey { session, address }));
        }
    }

    fn stand_in(&self, session: Handle, index: u32) -> RouteKey {
        RouteKey { session, address: Address::v4(self.stand_in_base + index) }
    }

    fn forget(&mut self, session: Handle, index: u32) {
        self.routes.remove(self.stand_in(session, index));
        self.names.remove(SessionKey { session, id: index.into() });
    }

    fn write(&mut self, key: RouteKey, route: Route) {
        if let Err(error) = self.routes.insert(key, route) {
            tracing::error!("a granted name stays unreachable: {error:#}");
        }
    }
}

impl Book {
    pub fn recover(session: Handle, kernel: Arc<Kernel>, tables: Rc<RefCell<Tables>>) -> Self {
        let (highest, hosts_routes) =
            tables.borrow_mut().unclaimed.remove(&session).unwrap_or_default();
        let mut book = Self {
            session,
            reported_full: false,
            expanded: VecDeque::new(),
            kernel,
            tables: tables.clone(),
            grants: HashMap::new(),
            inspected: HashSet::new(),
            queries: BTreeSet::new(),
            observer: None,
            indexes: HashMap::new(),
            entries: Vec::new(),
            in_use: VecDeque::new(),
            hosts_routes,
        };
        for id in 1..=highest {
            let name =
                tables.borrow().names.get(SessionKey { session, id }).unwrap_or(Name::zeroed());
            book.push(&String::from_utf8_lossy(&name.text[..name.len as usize]));
        }
        book
    }

    /// Removes a few entries from the kernel, and says whether more are left.
    pub fn forget_some(&mut self) -> bool {
        let (session, mut tables) = (self.session, self.tables.borrow_mut());
        self.grants.clear();
        self.observer = None;
        self.hosts_routes
            .drain(..)
            .for_each(|address| tables.routes.remove(RouteKey { session, address }));
        for _ in 0..self.entries.len().min(64) {
            tables.forget(session, self.entries.len() as u32);
            tables.shared_names -= usize::from(self.entries.len() > RESERVED_NAMES);
            self.entries.pop();
        }
        !self.entries.is_empty()
    }

    /// The name's index, which is never given to another. `None` if there is no room for it.
    pub fn intern(&mut self, name: &str) -> Option<u32> {
        if let Some(index) = self.indexes.get(name) {
            return Some(*index);
        }
        let (count, mut tables) = (self.entries.len(), self.tables.borrow_mut());
        if count >= tables.max_names_per_session
            || count >= RESERVED_NAMES && tables.shared_names >= NAME_SLOTS / 2
        {
            return None;
        }
        let mut entry = Name { len: name.len() as u64, ..Name::zeroed() };
        entry.text[..name.len()].copy_from_slice(name.as_bytes());
        entry.text[name.len()] = b'.';
        tables
            .names
            .insert(SessionKey { session: self.session, id: count as u64 + 1 }, entry)
            .ok()?;
        drop(tables);
        Some(self.push(name))
    }

    /// The narrowest pattern that covers `name` and has a grant with a use left.
    pub fn covering(&self, name: &str) -> Option<(Pattern, Handle)> {
        Pattern::covering(name)
            .find_map(|pattern| {
                let grant = *self
                    .grants
                    .get(&pattern)?
                    .iter()
                    .rfind(|grant| self.kernel.can_spend(self.session, **grant))?;
                Some((pattern, grant))
            })
            .or_else(|| {
                Pattern::covering(name)
                    .next()
                    .zip(self.observer.filter(|grant| self.kernel.can_spend(self.session, *grant)))
            })
    }

    pub fn is_inspected(&self, name: &str) -> bool {
        !self.inspected.is_empty()
            && Pattern::covering(name).any(|pattern| self.inspected.contains(&pattern))
    }

    /// The query, if it has a grant of its own. An address is not asked for where a stand-in serves.
    pub fn exact_query(
        &self,
        record_type: impl ToString,
        name: &str,
        is_for_address: bool,
    ) -> Option<DnsQuery> {
        let query = (!self.queries.is_empty())
            .then(|| DnsQuery { record_type: record_type.to_string(), name: name.into() })?;
        let (first, _) = self.queries.range((query.clone(), Handle::NONE)..).next()?;
        (*first == query
            && !(is_for_address && (self.covering(name).is_some() || self.is_inspected(name))))
        .then_some(query)
    }

    /// Returns the names under the pattern that the session has looked up, oldest first. Without a
    /// grant, the pattern is an inspected one.
    pub fn add_grant(
        &mut self,
        pattern: &Pattern,
        grant: Option<Handle>,
        hosts: &Hosts,
    ) -> Vec<u32> {
        let is_new = match grant {
            Some(grant) => {
                let grants = self.grants.entry(pattern.clone()).or_default();
                grants.insert(grant) && grants.len() == 1
            }
            None => self.inspected.insert(pattern.clone()),
        };
        let covered: Vec<u32> = if !pattern.is_wildcard() {
            self.indexes.get(pattern.as_str()).copied().into_iter().collect()
        } else {
            (1..)
                .zip(&self.entries)
                .filter(|(_, entry)| pattern.covers(&entry.name))
                .map(|(index, _)| index)
                .collect()
        };
        if is_new {
            for index in &covered {
                // Under a narrower pattern, more addresses may be in reach.
                self.entries[*index as usize - 1].fresh_until = None;
                self.route(*index, None);
            }
            if hosts.under(pattern).next().is_some() {
                self.route_hosts(hosts);
            }
        }
        covered
    }

    pub fn remove_grant(&mut self, pattern: &Pattern, grant: Handle) {
        if self
            .grants
            .get_mut(pattern)
            .is_some_and(|grants| grants.remove(&grant) && grants.is_empty())
        {
            self.grants.remove(pattern);
        }
    }

    /// libc answers from the hosts file without asking us, so its addresses stand for their names.
    pub fn route_hosts(&mut self, hosts: &Hosts) {
        let mut candidates = HashMap::<IpAddr, Vec<(u64, u32)>>::new();
        let mut patterns: Vec<_> = self
            .grants
            .keys()
            .filter(|pattern| !self.inspected.contains(pattern))
            .chain(&self.inspected)
            .cloned()
            .collect();
        // A route has room for only so many, and to drop an inspected one would be to allow more.
        patterns.sort_by_key(|pattern| {
            (
                !self.inspected.contains(pattern),
                pattern.is_wildcard(),
                std::cmp::Reverse(pattern.as_str().len()),
            )
        });
        for pattern in &patterns {
            for (name, address) in hosts
                .under(pattern)
                .filter(|(_, address)| !pattern.is_any() || reach::is_public(*address))
            {
                if let Some(index) = self.intern(name) {
                    candidates.entry(address).or_default().push((pattern.id(), index));
                }
            }
        }
        let (session, mut tables) = (self.session, self.tables.borrow_mut());
        for address in self
            .hosts_routes
            .drain(..)
            .filter(|address| !candidates.contains_key(&IpAddr::from(*address)))
        {
            tables.routes.remove(RouteKey { session, address });
        }
        for (address, candidates) in candidates {
            self.hosts_routes.push(address.into());
            tables.write(
                RouteKey { session, address: address.into() },
                with_candidates(Route::zeroed(), candidates),
            );
        }
    }

    /// Notes that a name is in use, and says whether its addresses are stale.
    pub fn touch(&mut self, index: u32) -> bool {
        self.in_use.retain(|(other, _)| *other != index);
        self.in_use.push_front((index, Instant::now()));
        self.in_use.truncate(IN_USE.0);
        self.is_stale(index)
    }

    pub fn stale_names_in_use(&mut self) -> Vec<u32> {
        self.in_use.retain(|(_, used)| used.elapsed() < IN_USE.1);
        let had_addresses = |entry: &Entry| {
            matches!(entry.known, Known::Reachable { .. }) && entry.turn.strong_count() == 0
        };
        let indexes = self.in_use.iter().map(|(index, _)| *index);
        indexes
            .filter(|index| self.entry(*index).is_some_and(had_addresses) && self.is_stale(*index))
            .collect()
    }

    pub fn is_stale(&self, index: u32) -> bool {
        self.entry(index)
            .is_some_and(|entry| entry.fresh_until.is_none_or(|until| until <= Instant::now()))
    }

    pub fn has_receipt(&self, index: u32) -> bool {
        self.entry(index).is_some_and(|entry| entry.known != Known::NeverAsked)
    }

    /// The name, and a lock that makes those who want it refreshed share one lookup.
    pub fn turn_to_refresh(&mut self, index: u32) -> Option<(Rc<str>, Rc<Mutex<()>>)> {
        let entry = self.entries.get_mut(index as usize - 1)?;
        let turn = entry.turn.upgrade().unwrap_or_default();
        entry.turn = Rc::downgrade(&turn);
        Some((entry.name.clone(), turn))
    }

    /// Addresses that were good stay in use while the upstream servers fail.
    pub fn note_failure(&mut self, index: u32) {
        if let Some(entry) = self.entries.get_mut(index as usize - 1) {
            entry.fresh_until = Some(Instant::now() + MIN_TTL);
            if entry.known == Known::NeverAsked {
                entry.known = Known::Unanswered;
            }
        }
    }

    pub fn note_addresses(
        &mut self,
        index: u32,
        known: Known,
        addresses: &[IpAddr],
        fresh_until: Instant,
    ) {
        if let Some(entry) = self.entries.get_mut(index as usize - 1) {
            (entry.known, entry.fresh_until) =
                (known, Some(fresh_until.max(Instant::now() + MIN_TTL)));
            self.route(index, Some(addresses));
        }
    }

    /// A name without a pass always has a stand-in, so that a denial can name it.
    pub fn answer(&self, index: u32, covered: bool) -> Answer {
        match self.entry(index).map(|entry| entry.known) {
            Some(Known::Reachable { v6 }) => Answer::StandIn(index, v6),
            _ if !covered => Answer::StandIn(index, false),
            Some(Known::NoSuchName | Known::Refused) => Answer::NoSuchName,
            _ => Answer::Failure,
        }
    }

    pub fn name(&self, index: u32) -> Option<&str> {
        Some(&self.entries.get((index as usize).checked_sub(1)?)?.name)
    }

    fn entry(&self, index: u32) -> Option<&Entry> {
        self.entries.get(index as usize - 1)
    }

    fn push(&mut self, name: &str) -> u32 {
        let name = Rc::<str>::from(name);
        self.entries.push(Entry {
            name: name.clone(),
            known: Known::NeverAsked,
            fresh_until: None,
            turn: Weak::new(),
        });
        self.tables.borrow_mut().shared_names += usize::from(self.entries.len() > RESERVED_NAMES);
        self.indexes.insert(name, self.entries.len() as u32);
        self.entries.len() as u32
    }

    /// Tells the kernel which passes cover a name and, if they are given, its new addresses.
    pub fn route(&self, index: u32, addresses: Option<&[IpAddr]>) {
        let mut tables = self.tables.borrow_mut();
        let key = tables.stand_in(self.session, index);
        let mut route = tables.routes.get(key).unwrap_or(Route::zeroed());
        if let Some(addresses) = addresses {
            // The address that has been answering stays the one in use.
            let current = route.addresses[route.preferred as usize % Route::ADDRESSES];
            let start = addresses
                .iter()
                .position(|address| Address::from(*address) == current)
                .unwrap_or(0);
            let rotated = addresses[start..].iter().chain(&addresses[..start]);
            route
                .addresses
                .iter_mut()
                .zip(rotated)
                .for_each(|(slot, address)| *slot = (*address).into());
            (route.address_count, route.preferred) =
                (addresses.len().min(Route::ADDRESSES) as u32, 0);
        }
        let all_public = route.addresses[..route.address_count as usize]
            .iter()
            .all(|address| *address == Address::v4(PROXIED) || reach::is_public((*address).into()));
        let patterns =
            Pattern::covering(&self.entries[index as usize - 1].name).filter(|pattern| {
                (self.grants.contains_key(pattern) || self.inspected.contains(pattern))
                    && (all_public || !pattern.is_any())
            });
        tables.write(key, with_candidates(route, patterns.map(|pattern| (pattern.id(), index))));
    }
}

fn with_candidates(route: Route, candidates: impl IntoIterator<Item = (u64, u32)>) -> Route {
    let mut route = Route { patterns: [0; _], names: [0; _], ..route };
    for (slot, (pattern, name)) in (0..Route::CANDIDATES).zip(candidates) {
        (route.patterns[slot], route.names[slot]) = (pattern, name);
    }
    route
}
