//! The gateway's own connections to servers. No two sessions share one.

use std::{
    cell::{OnceCell, RefCell},
    collections::HashMap,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, anyhow};
use hyper::{
    Request, Response,
    body::Incoming,
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::TokioIo;
use pass_common::{host::Host, http::Origin};
use rustls::{
    ClientConfig, RootCertStore,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, pem::PemObject as _},
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpSocket, TcpStream},
    task::{AbortHandle, spawn_local},
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::{
    Here,
    relay::{Relay, Watch},
};
use crate::{config::Config, resolver::Resolver, sys::netns::Namespace};

/// For each of a name's addresses, and for the TLS handshake.
const PATIENCE: Duration = Duration::from_secs(10);
const IDLE: Duration = Duration::from_secs(30);
const IDLE_CONNECTIONS: usize = 128;

pub struct Dialler {
    resolver: Rc<Resolver>,
    further_roots: Vec<PathBuf>,
    /// Offering HTTP/2, and not. Reading the roots takes a while, so it waits for the first need.
    tls: OnceCell<[TlsConnector; 2]>,
}

/// What a connection is good for.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Route {
    pub origin: Origin,
    /// The pass is for any host, and so for public addresses alone.
    pub public_only: bool,
    /// With TLS the server chooses, unless this is false. Without, it is what the client spoke.
    pub http2: bool,
}

/// A session's connections from one network namespace.
pub struct Pool {
    namespace: Arc<Namespace>,
    idle: RefCell<HashMap<Route, Vec<(Connection, Instant)>>>,
    addresses: RefCell<HashMap<(Host, bool), Found>>,
}

type Found = (Vec<IpAddr>, Instant);

pub enum Connection {
    /// Aborting its task resets it, and so drops what it has yet to send.
    One(http1::SendRequest<Relay>, AbortHandle),
    Two(http2::SendRequest<Relay>),
}

#[expect(deprecated, reason = "the other provider is slow to build, and adds only larger keys")]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

impl Dialler {
    pub fn new(config: &Config, resolver: Rc<Resolver>) -> Self {
        Self { resolver, further_roots: config.upstream_ca.0.clone(), tls: OnceCell::new() }
    }

    fn connector(&self, http2: bool) -> &TlsConnector {
        let build = || {
            let mut roots = RootCertStore::empty();
            let further = self
                .further_roots
                .iter()
                .flat_map(CertificateDer::pem_file_iter)
                .flatten()
                .flatten();
            roots.add_parsable_certificates(
                rustls_native_certs::load_native_certs().certs.into_iter().chain(further),
            );
            let versions = ClientConfig::builder_with_provider(provider())
                .with_safe_default_protocol_versions();
            let config = versions
                .expect("ring has the usual versions")
                .with_root_certificates(roots)
                .with_no_client_auth();
            [&["http/1.1"][..], &["h2", "http/1.1"]].map(|protocols| {
                let mut config = config.clone();
                config.alpn_protocols = protocols.iter().map(|&protocol| protocol.into()).collect();
                // A ticket would be shared between sessions.
                config.resumption = rustls::client::Resumption::disabled();
                Arc::new(config).into()
            })
        };
        &self.tls.get_or_init(build)[usize::from(http2)]
    }
}

impl Pool {
    pub fn new(namespace: Arc<Namespace>) -> Rc<Self> {
        Rc::new(Self { namespace, idle: RefCell::default(), addresses: RefCell::default() })
    }

    pub fn has(&self, route: &Route) -> bool {
        self.idle
            .borrow()
            .get(route)
            .is_some_and(|idle| idle.iter().any(|(connection, _)| connection.is_open()))
    }

    pub fn take(&self, route: &Route) -> Option<Connection> {
        let mut all = self.idle.borrow_mut();
        let idle = all.get_mut(route)?;
        idle.retain(|(connection, _)| connection.is_open());
        match idle.last_mut()? {
            (Connection::Two(shared), used) => {
                *used = Instant::now();
                Some(Connection::Two(shared.clone()))
            }
            _ => idle.pop().map(|(connection, _)| connection),
        }
    }

    pub async fn connect(self: &Rc<Self>, dialler: &Dialler, route: &Route) -> Result<Connection> {
        let Route { origin, public_only, http2 } = route;
        let stream = self.dial(dialler, &origin.host, origin.port, *public_only).await?;
        socket2::SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        let connection = if origin.is_tls {
            let name = match &origin.host {
                Host::Pattern(name) => ServerName::try_from(name.as_str().to_owned())?,
                Host::Block(block) => block.addr().into(),
            };
            let stream = timeout(PATIENCE, dialler.connector(*http2).connect(name, stream)).await?;
            let stream = stream.context(
                "the server was not verified; if its CA is a private one, add that to upstream_ca",
            )?;
            let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
            Connection::over(stream, http2).await?
        } else {
            Connection::over(stream, *http2).await?
        };
        if let Connection::Two(shared) = &connection {
            self.keep(route.clone(), Connection::Two(shared.clone()));
        }
        Ok(connection)
    }

    /// From the session's own network namespace, so that an address means what it does there.
    pub async fn dial(
        &self,
        dialler: &Dialler,
        host: &Host,
        port: u16,
        public_only: bool,
    ) -> Result<TcpStream> {
        let mut failure = anyhow!("the name has no address that the pass may reach");
        for address in self.addresses(dialler, host, public_only).await {
            let socket = self.namespace.enter(if address.is_ipv4() {
                TcpSocket::new_v4
            } else {
                TcpSocket::new_v6
            })?;
            match timeout(PATIENCE, socket.connect(SocketAddr::new(address, port))).await {
                Ok(Ok(stream)) => return Ok(stream.set_nodelay(true).map(|()| stream)?),
                Ok(Err(error)) => failure = error.into(),
                Err(_) => failure = anyhow!("the server does not answer"),
            }
        }
        Err(failure)
    }

    /// An error that holds the request says that none of it was sent.
    pub async fn send(
        self: &Rc<Self>,
        route: &Route,
        connection: Connection,
        request: Request<Relay>,
        watch: &Watch,
    ) -> Result<Response<Incoming>, TrySendError<Request<Relay>>> {
        match connection {
            Connection::Two(mut sender) => sender.try_send_request(request).await,
            Connection::One(mut sender, task) => {
                let (reply, pool, route, ended) = (
                    sender.try_send_request(request),
                    Rc::downgrade(self),
                    route.clone(),
                    watch.ended(),
                );
                spawn_local(async move {
                    let is_reusable = tokio::select! {
                        biased;
                        ready = sender.ready() => ready.is_ok(),
                        () = ended => return task.abort(),
                    };
                    if let Some(pool) = pool.upgrade().filter(|_| is_reusable) {
                        pool.keep(route, Connection::One(sender, task));
                    }
                });
                reply.await
            }
        }
    }

    fn keep(self: &Rc<Self>, route: Route, connection: Connection) {
        let mut idle = self.idle.borrow_mut();
        if idle.is_empty() {
            spawn_local(Self::close_idle(Rc::downgrade(self)));
        }
        if idle.values().map(Vec::len).sum::<usize>() < IDLE_CONNECTIONS {
            match idle.entry(route).or_default() {
                shared if matches!(connection, Connection::Two(_)) => {
                    *shared = vec![(connection, Instant::now())]
                }
                own => own.push((connection, Instant::now())),
            }
        }
    }

    async fn close_idle(pool: std::rc::Weak<Self>) -> Option<()> {
        loop {
            tokio::time::sleep(IDLE / 2).await;
            let pool = pool.upgrade()?;
            let mut idle = pool.idle.borrow_mut();
            idle.values_mut().for_each(|own| {
                own.retain(|(connection, used)| connection.is_open() && used.elapsed() < IDLE)
            });
            idle.retain(|_, own| !own.is_empty());
            (!idle.is_empty()).then_some(())?;
        }
    }

    async fn addresses(&self, dialler: &Dialler, host: &Host, public_only: bool) -> Vec<IpAddr> {
        let (name, key) = match host {
            Host::Block(block) => return vec![block.addr()],
            Host::Pattern(name) => (name.as_str(), (host.clone(), public_only)),
        };
        self.addresses.borrow_mut().retain(|_, (_, until)| Instant::now() < *until);
        if let Some((known, _)) = self.addresses.borrow().get(&key) {
            return known.clone();
        }
        let Some((found, until)) = dialler.resolver.addresses(name, public_only).await else {
            return Vec::new();
        };
        if self.addresses.borrow().len() < IDLE_CONNECTIONS {
            self.addresses.borrow_mut().insert(key, (found.clone(), until));
        }
        found
    }
}

impl Connection {
    async fn over(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        http2: bool,
    ) -> Result<Self> {
        Ok(if http2 {
            let (sender, driver) = http2::Builder::new(Here)
                // A reply that nobody reads must leave room for the others.
                .initial_stream_window_size(4 << 20)
                .initial_connection_window_size(64 << 20)
                .handshake(TokioIo::new(stream))
                .await?;
            spawn_local(driver);
            Self::Two(sender)
        } else {
            let (sender, driver) = http1::handshake(TokioIo::new(stream)).await?;
            Self::One(sender, spawn_local(driver.with_upgrades()).abort_handle())
        })
    }

    pub fn is_http2(&self) -> bool {
        matches!(self, Self::Two(_))
    }

    fn is_open(&self) -> bool {
        match self {
            Self::One(sender, _) => sender.is_ready(),
            Self::Two(sender) => !sender.is_closed(),
        }
    }
}
