//! The daemon's own requests: to webhooks, and to the collector.

use std::time::Duration;

use ureq::tls::{Certificate, RootCerts, TlsConfig};

use crate::{config::Config, gateway};

/// Trusts what the gateway does, and reaches names through the company's proxy unless they bypass it.
pub fn agent(config: &Config, url: &str) -> ureq::Agent {
    let roots = gateway::roots(&config.further_roots());
    let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(gateway::provider());
    let mut builder = ureq::Agent::config_builder()
        .timeout_global(Some(Duration::from_secs(30)))
        .max_redirects(0)
        .tls_config(tls.build());
    if config.proxy.is_some() {
        builder = builder.proxy(proxy(config, url));
    }
    builder.build().into()
}

fn proxy(config: &Config, url: &str) -> Option<ureq::Proxy> {
    let name = url.parse::<hyper::Uri>().ok()?.host()?.to_lowercase();
    let proxy = config
        .proxy_for(&name)
        .filter(|_| pass_common::host::is_host_name(&name) && name != "localhost")?;
    let (host, port) = proxy.address.rsplit_once(':')?;
    let builder =
        ureq::Proxy::builder(ureq::ProxyProtocol::Http).host(host).port(port.parse().ok()?);
    match &proxy.user {
        Some(user) => {
            builder.username(user).password(proxy.password.as_deref().unwrap_or_default())
        }
        None => builder,
    }
    .build()
    .ok()
}
