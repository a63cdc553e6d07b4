//! The daemon's own lookups, by the node's resolver settings.

use std::{cell::RefCell, net::IpAddr, path::PathBuf, rc::Rc, time::Instant};

use anyhow::Result;
use hickory_resolver::{
    TokioResolver,
    config::{LookupIpStrategy, ResolveHosts, ResolverConfig},
    net::{NetError, runtime::TokioRuntimeProvider},
    proto::rr::Name,
    system_conf::parse_resolv_conf,
};

use super::Answer;
use crate::sys;
use pass_common::dns::DnsQuery;

/// Changes whenever the settings file does.
type Stamp = Option<[i64; 4]>;

pub struct Upstream {
    path: PathBuf,
    current: RefCell<Option<(Stamp, Rc<[TokioResolver]>)>>,
}

impl Upstream {
    pub fn new(path: PathBuf) -> Self {
        Self { path, current: RefCell::new(None) }
    }

    /// The name's addresses, which may be none, and until when they hold. `None` is no answer.
    pub async fn lookup(&self, name: &str) -> Option<(Vec<IpAddr>, Instant)> {
        let asked = Name::from_ascii(name).ok()?;
        match self.ask(async |server| server.lookup_ip(asked.clone()).await).await? {
            Ok(found) => Some((found.iter().collect(), found.valid_until())),
            Err(error) if error.is_no_records_found() => Some((Vec::new(), Instant::now())),
            Err(error) => {
                tracing::debug!("cannot resolve {name}: {error}");
                None
            }
        }
    }

    pub(super) async fn query(&self, DnsQuery { record_type, name }: &DnsQuery) -> Option<Answer> {
        let name = Name::from_ascii(format!("{name}.")).ok()?;
        let kind = record_type.parse().ok()?;
        match self.ask(async |server| server.lookup(name.clone(), kind).await).await? {
            Ok(found) => Some(Answer::Records(found.answers().to_vec())),
            Err(error) if error.is_nx_domain() => Some(Answer::NoSuchName),
            Err(error) => error.is_no_records_found().then_some(Answer::Empty),
        }
    }

    /// As libc does: the next server is asked only if this one gives no answer. A fallback must
    /// neither see the company's names, nor win a race with its own view of them.
    async fn ask<T>(
        &self,
        ask: impl AsyncFn(&TokioResolver) -> Result<T, NetError>,
    ) -> Option<Result<T, NetError>> {
        let servers = self
            .servers()
            .inspect_err(|error| tracing::error!("cannot use {}: {error:#}", self.path.display()))
            .ok()?;
        let mut answer = None;
        for server in servers.iter() {
            if answer
                .insert(ask(server).await)
                .as_ref()
                .err()
                .is_none_or(NetError::is_no_records_found)
            {
                break;
            }
        }
        answer
    }

    fn servers(&self) -> Result<Rc<[TokioResolver]>> {
        let version = sys::file_version(&self.path);
        if let Some((_, resolver)) =
            self.current.borrow().as_ref().filter(|(built_from, _)| *built_from == version)
        {
            return Ok(resolver.clone());
        }
        // With no server listed, libc asks the local one.
        let text = std::fs::read(&self.path).unwrap_or_default();
        let (config, mut options) = parse_resolv_conf(&text)
            .or_else(|_| parse_resolv_conf([b"nameserver 127.0.0.1\n", &*text].concat()))?;
        options.ip_strategy = LookupIpStrategy::Ipv4AndIpv6;
        options.use_hosts_file = ResolveHosts::Never;
        // Each session keeps its own answers, so that none can watch or flush another's.
        options.cache_size = 0;
        options.max_active_requests = 1 << 12;
        // libc does not add the host name's domain to a search list that is given.
        let search = &config.search;
        let build = |server| {
            let config = ResolverConfig::from_parts(None, search.clone(), vec![server]);
            TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
                .with_options(options.clone())
                .build()
        };
        let servers = config.name_servers.into_iter().map(build).collect::<Result<_, _>>()?;
        Ok(self.current.borrow_mut().insert((version, servers)).1.clone())
    }
}

#[cfg(test)]
mod tests {
    use hickory_proto::op::{Message, OpCode, ResponseCode};
    use hickory_resolver::config::{NameServerConfig, ResolverOpts};
    use tokio::net::UdpSocket;

    use super::*;

    /// A server that gives this code to one query, and a resolver that asks it.
    async fn server(code: ResponseCode) -> (tokio::task::JoinHandle<()>, TokioResolver) {
        let socket = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let mut config = NameServerConfig::udp([127, 0, 0, 1].into());
        config.connections[0].port = socket.local_addr().unwrap().port();
        let serving = tokio::spawn(async move {
            let mut bytes = [0; 512];
            let (len, client) = socket.recv_from(&mut bytes).await.unwrap();
            let query = Message::from_vec(&bytes[..len]).unwrap();
            let mut reply = Message::error_msg(query.metadata.id, OpCode::Query, code);
            reply.queries = query.queries;
            socket.send_to(&reply.to_vec().unwrap(), client).await.unwrap();
        });
        let (config, mut options) =
            (ResolverConfig::from_parts(None, vec![], vec![config]), ResolverOpts::default());
        options.attempts = 0;
        let builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        (serving, builder.with_options(options).build().unwrap())
    }

    #[tokio::test]
    async fn a_later_server_is_asked_only_when_the_earlier_ones_fail() {
        let [failing, answering, last] = [
            server(ResponseCode::Refused).await,
            server(ResponseCode::NXDomain).await,
            server(ResponseCode::NoError).await,
        ];
        let upstream = Upstream::new("/proc/absent".into());
        upstream.current.replace(Some((None, [failing.1, answering.1, last.1].into())));
        let answer = upstream.query(&"TXT intranet.test".parse().unwrap()).await;
        assert!(matches!(answer, Some(Answer::NoSuchName)));
        assert_eq!(
            [failing.0, answering.0, last.0].map(|task| task.is_finished()),
            [true, true, false]
        );
    }
}
