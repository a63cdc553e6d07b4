//! The measures that run on this machine, with a `--network-only` daemon in private namespaces.

mod api;
pub mod client;
#[cfg(feature = "biscuit")]
mod decide;
mod fleet;
pub mod flood;
pub mod gateway;
mod lab;
mod log;
mod network;
mod passes;
mod peers;
mod revoke;
mod sandboxes;
mod scale;
mod server;
mod service;

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Result, ensure};

use crate::{
    host,
    node::Node,
    table::{BASELINE, OURS},
    worker::Worker,
};
use lab::Lab;

#[derive(Clone, clap::Args)]
pub struct Args {
    agent: PathBuf,
    /// Only the measures whose name holds this
    #[arg(default_value = "")]
    filter: String,
    /// The directory that holds Sandlock's Python package
    #[arg(long)]
    sandlock: Option<PathBuf>,
    /// The directory that holds mitmproxy's Python package
    #[arg(long)]
    mitmproxy: Option<PathBuf>,
    /// etcd's program
    #[arg(long)]
    etcd: Option<PathBuf>,
    /// The directory of the crate `ring`, whose C files are the build
    #[arg(long)]
    sources: Option<PathBuf>,
    /// Draw the README's chart in this file
    #[arg(long)]
    chart: Option<PathBuf>,
}

type Measure = fn(&Bench) -> Result<()>;

const MEASURES: &[(&str, Measure)] = &[
    ("idle", service::idle),
    ("connect", network::connect),
    ("upload", network::upload),
    ("download", network::download),
    ("present", passes::present),
    ("verify", passes::verify),
    ("commit", passes::commit),
    #[cfg(feature = "biscuit")]
    ("decide", decide::decide),
    ("revoke", revoke::revoke),
    ("run", sandboxes::run_true),
    ("build", sandboxes::build),
    ("container", service::container),
    ("name-connect", network::connect_by_name),
    ("name-hello", network::hello_by_name),
    ("name-upload", network::upload_by_name),
    ("name-download", network::download_by_name),
    ("name-lookup", network::lookup),
    ("gateway-upload", gateway::upload),
    ("gateway-requests", gateway::requests),
    ("log", log::receipts),
    ("scale", scale::scale),
    ("flood", flood::flood),
    ("fleet-admission", fleet::admission),
    ("fleet-revocation", fleet::revocation),
    ("fleet-crowd", fleet::crowd),
];

/// What every measure works with. The node goes before the directory that it lives in.
struct Bench {
    node: Node,
    lab: Lab,
    args: Args,
}

pub fn run(args: &Args) -> Result<()> {
    let chosen: Vec<_> = MEASURES.iter().filter(|(name, _)| name.contains(&args.filter)).collect();
    let names = MEASURES.iter().map(|(name, _)| *name).collect::<Vec<_>>().join(", ");
    ensure!(!chosen.is_empty(), "no measure is named like {:?}; try {names} or files", args.filter);

    host::catch_interrupts()?;
    let lab = Lab::enter()?;
    host::describe(lab.dir())?;
    let config = format!("upstream_ca = '{}'", lab.dir().join(gateway::origin::CA).display());
    let bench = Bench { node: start_node(args, &lab, "root", &config)?, lab, args: args.clone() };
    chosen.iter().try_for_each(|(_, measure)| measure(&bench))?;
    args.chart.as_deref().map_or(Ok(()), crate::chart::draw)
}

fn start_node(args: &Args, lab: &Lab, name: &str, config: &str) -> Result<Node> {
    let root = lab.dir().join(name);
    fs::create_dir_all(root.join("etc"))?;
    fs::write(root.join("etc/config.toml"), config)?;
    Node::start(&args.agent, &root, &["--network-only"])
}

impl Bench {
    fn unconfined(&self) -> Result<Worker> {
        Worker::start(BASELINE, &mut Command::new(self.lab.worker()))
    }

    fn confined(&self, session: &str, grants: &str) -> Result<Worker> {
        self.confined_by(&self.node, session, grants)
    }

    fn confined_by(&self, node: &Node, session: &str, grants: &str) -> Result<Worker> {
        let run = format!("run --network-only --user nobody --session {session} {grants} --");
        Worker::start(OURS, node.command(&run).arg(self.lab.worker()))
    }

    fn another_node(&self, name: &str, config: &str) -> Result<Node> {
        start_node(&self.args, &self.lab, name, config)
    }
}
