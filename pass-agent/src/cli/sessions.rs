//! `session open`, `list` and `close`.

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Subcommand;

use super::{
    Context, ModeFlags,
    grants::{GrantFlags, ProtectionFlags, callers_home},
    output::word,
    summary,
};
use crate::{
    client::Client,
    protocol::{self, CloseSession, Closed, OpenSession, SessionView, Status},
};

#[derive(Subcommand)]
pub enum Command {
    /// Confine a cgroup and all below it. Its passes are renewed until it is closed
    #[command(
        after_help = "Example:\n  sudo pass-agent session open build --cgroup /sys/fs/cgroup/build --net api.example.com:443"
    )]
    Open {
        name: String,
        /// A cgroup v2 directory
        #[arg(long, value_name = "PATH")]
        cgroup: PathBuf,
        #[command(flatten)]
        mode: ModeFlags,
        #[command(flatten)]
        grants: Box<GrantFlags>,
        #[command(flatten)]
        protections: ProtectionFlags,
    },
    /// Show the sessions and their live passes
    #[command(after_help = "Example:\n  sudo pass-agent session list")]
    List,
    /// End a session's passes. Its processes stay denied until its cgroup is removed
    #[command(after_help = "Example:\n  sudo pass-agent session close build")]
    Close { name: String },
}

impl Command {
    pub fn execute(self, context: &Context) -> Result<ExitCode> {
        let mut client = Client::connect(&context.paths)?;
        match self {
            Self::Open { name, cgroup, mode, grants, protections } => {
                // Whoever started the daemon in a reduced mode asked for that by name.
                let mode = if mode.network_only {
                    mode.mode()
                } else {
                    client.get::<Status>(protocol::STATUS)?.mode
                };
                let request = OpenSession {
                    name: Some(name),
                    cgroup: Some(std::path::absolute(cgroup)?),
                    mode,
                    principal: Some(std::env::var("SUDO_USER").unwrap_or("root".into())),
                    grants: grants.requests(),
                    deny_read: protections.deny_read,
                    deny_write: protections.deny_write,
                    homes: callers_home().into_iter().collect(),
                    any_user: true,
                    ..OpenSession::default()
                };
                context.output.show(&client.post(protocol::SESSIONS, &request)?, describe)
            }
            Self::List => {
                let sessions: Vec<SessionView> = client.get(protocol::SESSIONS)?;
                sessions.iter().try_fold(ExitCode::SUCCESS, |_, session| {
                    context.output.show(session, describe)
                })
            }
            Self::Close { name } => {
                let closed: Closed = client
                    .post(protocol::CLOSE_SESSION, &CloseSession { session: name, drain: false })?;
                context.output.show(&closed, |closed| {
                    [format!("Closed {}.", closed.id)].into_iter().chain(summary::lines(closed))
                })
            }
        }
    }
}

fn describe(session: &SessionView) -> Vec<String> {
    let SessionView { id, name, cgroup, mode, open, grants, base, .. } = session;
    let state = if *open { "open" } else { "closed" };
    let mut lines = vec![format!("{name}  {state}  {}  {}  {id}", word(mode), cgroup.display())];
    for (grant, dashes) in
        grants.iter().map(|grant| (grant, "--")).chain(base.iter().map(|grant| (grant, "base ")))
    {
        let (flag, value) = grant.grant.flag();
        let left = |count: Option<u64>, unit| {
            count.map(|count| format!(", {count} {unit} left")).unwrap_or_default()
        };
        let (uses, bytes) = (left(grant.uses_left, "uses"), left(grant.bytes_left, "bytes"));
        lines.push(format!(
            "  {}  {dashes}{flag} {value}  until {:.0}{uses}{bytes}",
            grant.pass_id, grant.expires_at
        ));
    }
    lines
}
