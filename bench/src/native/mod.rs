//! The measures that run on this machine, with a `--network-only` daemon in private namespaces.

pub mod client;
pub mod gateway;
mod lab;
mod network;
mod passes;
mod peers;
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

#[derive(clap::Args)]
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
}

type Measure = fn(&Bench) -> Result<()>;

const MEASURES: [(&str, Measure); 14] = [
    ("idle", service::idle),
    ("connect", network::connect),
    ("upload", network::upload),
    ("download", network::download),
    ("present", passes::present),
    ("verify", passes::verify),
    ("commit", passes::commit),
    ("run", passes::run_true),
    ("container", service::container),
    ("name-hello", network::hello_by_name),
    ("name-upload", network::upload_by_name),
    ("name-lookup", network::lookup),
    ("gateway-upload", gateway::upload),
    ("gateway-requests", gateway::requests),
];

/// What every measure works with. The node goes before the directory that it lives in.
struct Bench {
    node: Node,
    lab: Lab,
    sandlock: Option<PathBuf>,
    mitmproxy: Option<PathBuf>,
}

pub fn run(args: &Args) -> Result<()> {
    let chosen: Vec<_> = MEASURES.iter().filter(|(name, _)| name.contains(&args.filter)).collect();
    let names = MEASURES.map(|(name, _)| name).join(", ");
    ensure!(!chosen.is_empty(), "no measure is named like {:?}; try {names} or files", args.filter);

    host::catch_interrupts()?;
    let lab = Lab::enter()?;
    host::describe(lab.dir())?;
    let (root, ca) = (lab.dir().join("root"), lab.dir().join(gateway::origin::CA));
    fs::create_dir_all(root.join("etc"))?;
    fs::write(root.join("etc/config.toml"), format!("upstream_ca = '{}'\n", ca.display()))?;
    let node = Node::start(&args.agent, &root, &["--network-only"])?;
    let bench =
        Bench { node, lab, sandlock: args.sandlock.clone(), mitmproxy: args.mitmproxy.clone() };
    chosen.iter().try_for_each(|(_, measure)| measure(&bench))
}

impl Bench {
    fn unconfined(&self) -> Result<Worker> {
        Worker::start(BASELINE, &mut Command::new(self.lab.worker()))
    }

    fn confined(&self, session: &str, grants: &str) -> Result<Worker> {
        let mut command = self.run(&format!("--session {session} {grants}"));
        Worker::start(OURS, command.arg(self.lab.worker()))
    }

    /// `pass-agent run`, up to its command.
    fn run(&self, flags: &str) -> Command {
        self.node.command(&format!("run --network-only --user nobody {flags} --"))
    }
}
