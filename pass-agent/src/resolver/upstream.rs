//! The daemon's own lookups, by the node's resolver settings.

use std::{cell::RefCell, net::IpAddr, path::PathBuf, rc::Rc, time::Instant};

use anyhow::Result;
use hickory_resolver::{
    TokioResolver,
    config::{LookupIpStrategy, ResolveHosts, ResolverConfig},
    net::runtime::TokioRuntimeProvider,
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
    current: RefCell<Option<(Stamp, Rc<TokioResolver>)>>,
}

impl Upstream {
    pub fn new(path: PathBuf) -> Self {
        Self { path, current: RefCell::new(None) }
    }

    /// The name's addresses, which may be none, and until when they hold. `None` is no answer.
    pub async fn lookup(&self, name: &str) -> Option<(Vec<IpAddr>, Instant)> {
        let resolver = self
            .resolver()
            .inspect_err(|error| tracing::error!("cannot use {}: {error:#}", self.path.display()))
            .ok()?;
        match resolver.lookup_ip(Name::from_ascii(name).ok()?).await {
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
        match self.resolver().ok()?.lookup(name, record_type.parse().ok()?).await {
            Ok(found) => Some(Answer::Records(found.answers().to_vec())),
            Err(error) if error.is_nx_domain() => Some(Answer::NoSuchName),
            Err(error) => error.is_no_records_found().then_some(Answer::Empty),
        }
    }

    fn resolver(&self) -> Result<Rc<TokioResolver>> {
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
        let config = ResolverConfig::from_parts(None, config.search, config.name_servers);
        let resolver = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default())
            .with_options(options)
            .build()?;
        Ok(self.current.borrow_mut().insert((version, Rc::new(resolver))).1.clone())
    }
}
