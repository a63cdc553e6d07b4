//! Turns an action into what the kernel needs: the scope of its grant, and marks on files.
//!
//! This reads the file system, which can be slow, so it runs off the engine's thread.

mod marker;
mod program;
mod project;
mod protected;

use std::{
    os::unix::fs::FileTypeExt as _,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context as _, Result, ensure};
use ipnet::{IpNet, Ipv4Net};
use pass_common::{
    abi::*,
    action::{Action, Destination, Transport},
    host::Host,
    path::{PathScope, Program},
    reason::Reason,
    record::Mode,
};

use self::marker::Marker;
use crate::{
    config::Paths,
    kernel::{Kernel, Marks},
    protocol::{GrantRequest, OpenSession},
};

#[derive(Clone)]
pub struct Planner {
    pub kernel: Arc<Kernel>,
    pub paths: Paths,
    pub stand_ins: Ipv4Net,
}

pub struct Plan {
    /// Its session is left open.
    pub scope: Scope,
    pub marks: Marks,
}

/// An action, and whom it is planned for.
pub struct Subject {
    /// [`Handle::NONE`] for a session that is not open yet.
    pub session: Handle,
    pub mode: Mode,
    pub action: Action,
    pub is_base: bool,
}

/// All that a session starts with.
pub struct SessionPlan {
    pub protections: Marks,
    pub grants: Vec<(GrantRequest, bool, Plan)>,
}

impl Planner {
    /// Whether planning this action takes long enough to hold up the engine.
    pub fn reads_files(action: &Action) -> bool {
        !matches!(action, Action::Net(_) | Action::Listen(_) | Action::Devices)
    }

    /// Fails if this node cannot enforce the action.
    pub fn plan(&self, Subject { session, mode, action, is_base }: &Subject) -> Result<Plan> {
        let flag = action.flag().0;
        ensure!(
            *mode == Mode::Full || action.is_metered(),
            "--network-only governs TCP and UDP alone; leave out --{flag}"
        );
        let mut marker = Marker::new(&self.kernel);
        let object = |kind, key| Scope::object(Handle::NONE, kind, key, 0);
        let scope = match action {
            Action::Net(destination) => self.network_scope(destination)?,
            Action::Listen(port) => Scope::listen(Handle::NONE, port.0.unwrap_or(0)),
            Action::Unix(socket) => object(ScopeKind::Unix, self.unix_key(socket.as_str())?),
            Action::Devices => object(ScopeKind::Devices, 0),
            Action::Stream(path) => {
                object(ScopeKind::Stream, self.kernel.identify(Path::new(path.as_str()))?.key)
            }
            Action::Read(path) => object(ScopeKind::Read, marker.grant(&self.locate(path)?, 0)?),
            Action::Write(path) => {
                let place = self.locate(path)?;
                if !is_base && place.prefix.is_none() && place.path.is_dir() {
                    project::protect_all(&mut marker, &place.path);
                }
                object(
                    ScopeKind::Write,
                    marker.grant(&place, if *is_base { Mark::PRIVATE } else { 0 })?,
                )
            }
            Action::Exec(program) if *program == Program::any() => {
                object(ScopeKind::Exec, ANY_FILE)
            }
            Action::Exec(program) => {
                program::scope(&mut marker, *session, program, &self.locate(&program.path)?)?
            }
        };
        Ok(Plan { scope, marks: marker.finish() })
    }

    /// Adds the base passes that every session has, and plans each grant.
    pub fn plan_session(&self, request: &OpenSession) -> Result<SessionPlan> {
        let OpenSession { mode, grants, .. } = request;
        let mut base = request.base.clone();
        let mut marker = Marker::new(&self.kernel);
        if *mode == Mode::Full {
            ensure!(
                self.kernel.mode == Mode::Full,
                "the daemon runs with --network-only; pass that flag here too, or restart the daemon without it"
            );
            let names_programs =
                grants.iter().any(|request| matches!(request.grant, Action::Exec(_)));
            base.push(Action::Devices);
            base.extend((!names_programs).then(|| Action::Exec(Program::any())));
            protected::protect_defaults(&mut marker, &self.paths, request)?;
        } else {
            let denies = request.deny_read.len() + request.deny_write.len();
            ensure!(
                denies == 0,
                "--network-only governs TCP and UDP alone; leave out --deny-read and --deny-write"
            );
        }
        let base = base
            .into_iter()
            .map(|grant| (GrantRequest { grant, uses: None, bytes: None, ttl_ms: None }, true));
        let plan = |(request, is_base): (GrantRequest, bool)| {
            let subject = Subject {
                session: Handle::NONE,
                mode: *mode,
                action: request.grant.clone(),
                is_base,
            };
            let plan = self.plan(&subject).map_err(|error| {
                Reason::InvalidExecutionContext.because(format_args!("{error:#}"))
            })?;
            Ok((request, is_base, plan))
        };
        let grants = base
            .chain(grants.iter().map(|request| (request.clone(), false)))
            .map(plan)
            .collect::<Result<_>>()?;
        Ok(SessionPlan { protections: marker.finish(), grants })
    }

    fn network_scope(&self, Destination { transport, host, port }: &Destination) -> Result<Scope> {
        let kind = if *transport == Transport::Udp { ScopeKind::Udp } else { ScopeKind::Tcp };
        match host {
            Host::Pattern(pattern) => Ok(Scope::pattern(Handle::NONE, kind, pattern.id(), *port)),
            Host::Block(block) => {
                ensure!(
                    !IpNet::V4(self.stand_ins).contains(block),
                    "{host} only stands in for a name; grant the name, or change stand_in_v4"
                );
                let prefix = 128 - (block.max_prefix_len() - block.prefix_len());
                let address = Address::from(block.addr());
                let address = if prefix == 128 { address.effective() } else { address };
                Ok(Scope::block(
                    Handle::NONE,
                    kind,
                    Endpoint { address, port: (*port).into() },
                    prefix,
                ))
            }
        }
    }

    /// A socket is known by its entry, which stays the same when its server makes it anew.
    fn unix_key(&self, address: &str) -> Result<u64> {
        if let Some(name) = address.strip_prefix('@') {
            return Ok(self.kernel.hash_name(&[b"\0", name.as_bytes()].concat()));
        }
        let path = self.real_path(address)?;
        ensure!(path.metadata()?.file_type().is_socket(), "{address} is not a socket");
        Ok(self.kernel.identify(&path)?.entry)
    }

    fn locate<'a>(&self, scope: &'a PathScope) -> Result<Located<'a>> {
        let (path, prefix) = scope
            .prefix()
            .map_or((scope.as_str(), None), |(directory, start)| (directory, Some(start)));
        Ok(Located { path: self.real_path(path)?, prefix })
    }

    fn real_path(&self, path: &str) -> Result<PathBuf> {
        let real = Path::new(path).canonicalize().with_context(|| {
            format!("cannot find {path}; create it first, or grant the names that start like it with '{path}*'")
        })?;
        let is_ours = protected::of_daemon(&self.paths)
            .iter()
            .flat_map(|own| own.canonicalize())
            .any(|own| real.starts_with(own));
        ensure!(!is_ours, "{path} is the daemon's own, and out of every session's reach");
        Ok(real)
    }
}

/// A path that exists, with no symlink in it.
struct Located<'a> {
    path: PathBuf,
    /// If it stands for the names in that directory that start with this.
    prefix: Option<&'a str>,
}
