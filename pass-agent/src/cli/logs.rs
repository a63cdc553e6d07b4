//! The logs that a command reads: this node's own, or copies of several nodes'.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::Args;
use pass_common::chain::Head;

use super::Context;
use crate::{
    client::Client,
    keys, log,
    protocol::{self, NodeView, Status},
    views::verification::Evidence,
};

#[derive(Args)]
pub struct Logs {
    /// Read this log's directory, and not this node's. Give it once for each node
    #[arg(long = "log", value_name = "DIR")]
    directories: Vec<PathBuf>,
    /// The public key of a node that wrote one of them. A fleet knows those of its nodes
    #[arg(long = "key", value_name = "PEM", requires = "directories")]
    keys: Vec<PathBuf>,
}

impl Logs {
    pub fn new(directory: Option<PathBuf>, key: Option<PathBuf>) -> Self {
        Self { directories: directory.into_iter().collect(), keys: key.into_iter().collect() }
    }

    pub fn directories(&self, context: &Context) -> Vec<PathBuf> {
        if self.directories.is_empty() {
            vec![context.paths.log()]
        } else {
            self.directories.clone()
        }
    }

    /// Each with the key that has signed its head, and with what its node has published.
    /// Unless `must_be_whole`, a copy may be older than that.
    pub fn find(self, context: &Context, must_be_whole: bool) -> Result<Vec<Evidence>> {
        let nodes = if self.keys.is_empty() { fleet_nodes(context) } else { Vec::new() };
        let own = context.paths.node_public_key();
        let mut known =
            self.keys.iter().map(|key| keys::read_public(key)).collect::<Result<Vec<_>>>()?;
        if self.keys.is_empty() {
            known.extend(
                (nodes.is_empty() || own.exists()).then(|| keys::read_public(&own)).transpose()?,
            );
            known.extend(nodes.iter().filter_map(|node| node.key.verifying().ok()));
        }
        let is_copy = !self.directories.is_empty();

        let evidence = |directory: PathBuf| {
            let head = log::saved_head(&directory).ok().flatten().filter(|_| is_copy);
            let signer =
                known.iter().find(|key| head.as_ref().is_some_and(|head| head.verify(key).is_ok()));
            // With no signer, verifying says what is wrong.
            let key = *signer.or(known.first()).context("no key is known; give --key")?;
            let published = nodes.iter().find(|node| node.key.0 == key.to_bytes());
            let reaches =
                |kept: &Head| must_be_whole || head.as_ref().is_none_or(|own| kept.seq <= own.seq);
            let kept =
                published.map(|node| node.head.clone()).into_iter().filter(reaches).collect();
            Ok(Evidence { directory, key, kept })
        };
        self.directories(context).into_iter().map(evidence).collect()
    }
}

/// None on a lone node, with no daemon, and for anyone but root.
fn fleet_nodes(context: &Context) -> Vec<NodeView> {
    let Ok(Some(mut client)) = Client::connect_if_running(&context.paths) else {
        return Vec::new();
    };
    if !client.get::<Status>(protocol::STATUS).is_ok_and(|status| status.fleet.is_some()) {
        return Vec::new();
    }
    let nodes = client.get(protocol::NODES).context("the fleet's checkpoints are left out");
    nodes.inspect_err(super::complain).unwrap_or_default()
}
