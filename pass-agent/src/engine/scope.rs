//! The key under which the kernel finds the grant for an action.

use std::{os::unix::fs::FileTypeExt as _, path::Path};

use anyhow::{Context as _, Result, ensure};
use pass_common::{
    abi::*,
    action::{Action, Destination, Transport},
    host::Host,
    record::Mode,
};

use super::Engine;

impl Engine {
    /// Fails if this node cannot enforce the action in that mode.
    pub(super) fn scope(&self, session: Handle, mode: Mode, action: &Action) -> Result<Scope> {
        match action {
            Action::Net(destination) => self.network_scope(session, destination),
            Action::Listen(port) => Ok(Scope::listen(session, port.0.unwrap_or(0))),
            Action::Unix(socket) => {
                ensure!(
                    mode == Mode::Full,
                    "--network-only does not govern Unix sockets; leave out --unix"
                );
                Ok(Scope::object(session, ScopeKind::Unix, self.unix_identity(socket.as_str())?))
            }
        }
    }

    fn network_scope(
        &self,
        session: Handle,
        Destination { transport, host, port }: &Destination,
    ) -> Result<Scope> {
        let kind = if *transport == Transport::Udp { ScopeKind::Udp } else { ScopeKind::Tcp };
        match host {
            Host::Pattern(pattern) => Ok(Scope::pattern(session, kind, pattern.id(), *port)),
            Host::Block(block) => {
                let stand_ins = ipnet::IpNet::V4(self.config.stand_in_v4);
                ensure!(
                    !stand_ins.contains(block),
                    "{host} only stands in for a name; grant the name, or change stand_in_v4"
                );
                let prefix = 128 - (block.max_prefix_len() - block.prefix_len());
                let address = Address::from(block.addr());
                let address = if prefix == 128 { address.effective() } else { address };
                Ok(Scope::block(session, kind, Endpoint { address, port: (*port).into() }, prefix))
            }
        }
    }

    fn unix_identity(&self, address: &str) -> Result<[u64; 2]> {
        if let Some(name) = address.strip_prefix('@') {
            return Ok([
                0,
                [0].into_iter().chain(name.bytes()).fold(NAME_HASH_START, hash_name_byte),
            ]);
        }
        let path = Path::new(address);
        let file = path
            .metadata()
            .with_context(|| format!("cannot find the socket {address}; start its server first"))?;
        ensure!(file.file_type().is_socket(), "{address} is not a socket");
        ensure!(
            path.canonicalize()? != self.paths.admin_socket().canonicalize()?,
            "no session may reach the admin socket"
        );
        self.kernel.identity(path)
    }
}
