//! The fleet that the node belongs to: `[fleet]` in the configuration.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result, bail, ensure};
use pass_common::spelling::{List, Period};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject as _};
use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FleetConfig {
    pub endpoints: List<String>,
    ca: Option<PathBuf>,
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    /// The host's name, if it is absent.
    pub name: Option<String>,
    pub prefix: String,
    pub timeout: Period,
}

impl Default for FleetConfig {
    fn default() -> Self {
        Self {
            endpoints: List::default(),
            ca: None,
            cert: None,
            key: None,
            name: None,
            prefix: "/pass-agent".into(),
            timeout: Period(Duration::from_secs(15)),
        }
    }
}

impl FleetConfig {
    /// The files of etcd's CA, the node's certificate and its key.
    pub fn tls(&self) -> Option<[&Path; 3]> {
        Some([self.ca.as_deref()?, self.cert.as_deref()?, self.key.as_deref()?])
    }

    /// How often the node reports to etcd.
    pub fn beat(&self) -> Duration {
        self.timeout.0 / 5
    }

    /// Checks it all, and takes its files to be in `directory` unless their paths are absolute.
    pub(super) fn settle(&mut self, directory: &Path) -> Result<()> {
        let files = [&mut self.ca, &mut self.cert, &mut self.key].into_iter().flatten();
        let count = files.map(|file| *file = directory.join(&*file)).count();
        ensure!(count == 0 || count == 3, "mutual TLS takes all of ca, cert and key");
        ensure!(
            !self.endpoints.is_empty(),
            "name etcd's members, as in endpoints = [\"https://etcd-1.example.com:2379\"]"
        );
        for endpoint in &mut self.endpoints.0 {
            *endpoint = check_endpoint(endpoint, count == 3)?;
        }
        ensure!(
            (Duration::from_secs(1)..=Duration::from_hours(1)).contains(&self.timeout.0),
            "timeout must be from \"1s\" to \"1h\""
        );
        ensure!(
            self.name.as_ref().is_none_or(|name| (1..=253).contains(&name.len())),
            "a name has 1 to 253 bytes"
        );
        let Some([ca, cert, key]) = self.tls() else { return Ok(()) };
        for file in [ca, cert] {
            CertificateDer::from_pem_file(file).with_context(|| {
                format!("cannot read a certificate in PEM from {}", file.display())
            })?;
        }
        PrivateKeyDer::from_pem_file(key)
            .with_context(|| format!("cannot read a private key in PEM from {}", key.display()))?;
        Ok(())
    }
}

/// Whoever can pose as etcd, or as a node to it, has every node's authority.
fn check_endpoint(text: &str, has_tls: bool) -> Result<String> {
    let text = text.trim().trim_end_matches('/').to_lowercase();
    let url = text.parse::<hyper::Uri>().ok().filter(|url| url.path() == "/");
    let (scheme, host) = url.as_ref().map(|url| (url.scheme_str(), url.host())).unwrap_or_default();
    let address = host.and_then(|host| host.trim_matches(['[', ']']).parse::<IpAddr>().ok());
    match scheme {
        Some("https") => ensure!(has_tls, "{text} needs ca, cert and key, for mutual TLS"),
        Some("http") => ensure!(
            !has_tls && address.is_some_and(|address| address.is_loopback()),
            "{text} has no TLS, which is only for a loopback address and no ca; write https://"
        ),
        _ => bail!("{text:?} is no endpoint; write one such as https://etcd-1.example.com:2379"),
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_goes_without_mutual_tls() {
        let settle = |text: &str| {
            let mut config: FleetConfig = toml::from_str(text).unwrap();
            config.settle(Path::new("/etc")).map(|()| config.endpoints.0.join(" "))
        };
        assert_eq!(settle("endpoints = ' HTTP://[::1]:2379/'").unwrap(), "http://[::1]:2379");
        for (text, why) in [
            ("endpoints = 'http://etcd.example.com:2379'", "has no TLS"),
            ("endpoints = 'https://etcd.example.com:2379'", "needs ca, cert and key"),
            ("endpoints = 'https://etcd.example.com:2379'\nca = 'ca.pem'", "all of ca"),
            ("endpoints = 'etcd.example.com:2379'", "is no endpoint"),
            ("endpoints = 'http://127.0.0.1:2379'\ntimeout = '10ms'", "timeout must"),
            ("", "name etcd's members"),
        ] {
            assert!(settle(text).unwrap_err().to_string().contains(why), "{text}");
        }
    }
}
