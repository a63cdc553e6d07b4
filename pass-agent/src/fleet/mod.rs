//! What the nodes of a fleet keep in etcd, and the transactions on it. `docs/fleet.md` lists the keys.

mod calls;
mod facts;
mod index;
mod nodes;
mod nonces;
mod slices;
mod store;

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
    path::PathBuf,
};

use anyhow::Result;
use tokio::sync::watch;

use self::store::Store;
pub use self::{
    calls::{Answer, Forwarded},
    facts::{Fact, Published},
    nodes::Report,
    nonces::Claim,
    store::Feed,
};
use crate::{config::FleetConfig, sys};

pub struct Fleet {
    store: Store,
    pub config: FleetConfig,
    /// The id of this node, which starts the ids of its sessions.
    pub node: String,
    name: String,
    /// Tells this daemon from the node's earlier ones, and from a copy of the node.
    run: String,
    seat: Cell<Option<nodes::Seat>>,
    /// Holds the revision of the last report, by which the next daemon tells that etcd has gone back.
    seat_file: PathBuf,
    /// The revision up to which the fleet's facts are in force here.
    pub applied: watch::Sender<i64>,
    /// The names of root's sessions on this node as it has last listed them, so that calls for them are served at once.
    pub own_names: RefCell<HashSet<String>>,
}

impl Fleet {
    /// Reaches out to nobody yet.
    pub async fn new(config: FleetConfig, node: String, seat_file: PathBuf) -> Result<Self> {
        let host = || anyhow::Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned());
        Ok(Self {
            store: Store::new(config.clone()).await?,
            name: config.name.clone().map_or_else(host, Ok)?,
            config,
            node,
            run: token(),
            seat: Cell::new(None),
            seat_file,
            applied: watch::Sender::new(0),
            own_names: RefCell::default(),
        })
    }
}

fn token() -> String {
    format!("{:032x}", u128::from_ne_bytes(sys::random()))
}
