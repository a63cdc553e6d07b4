//! The company's proxy: `[proxy]` in the configuration.

use std::{
    fmt, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, bail, ensure};
use base64::{Engine as _, engine::general_purpose::STANDARD};
use pass_common::{
    host::{Host, Pattern},
    spelling::List,
};
use percent_encoding::percent_decode_str;
use serde::Deserialize;

#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "Written")]
pub struct Proxy {
    /// `HOST:PORT`.
    pub address: String,
    pub user: Option<String>,
    pub password: Option<String>,
    password_file: Option<PathBuf>,
    bypass: Vec<Pattern>,
    pub ca: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    url: String,
    user: Option<String>,
    password_file: Option<PathBuf>,
    #[serde(default)]
    bypass: List<String>,
    ca: Option<PathBuf>,
}

impl Proxy {
    pub fn is_bypassed(&self, name: &str) -> bool {
        self.bypass.iter().any(|pattern| pattern.covers(name))
    }

    /// The value of `Proxy-Authorization`.
    pub fn authorization(&self) -> Option<String> {
        self.token().map(|token| format!("Basic {token}"))
    }

    pub fn token(&self) -> Option<String> {
        Some(STANDARD.encode(format!(
            "{}:{}",
            self.user.as_ref()?,
            self.password.as_deref().unwrap_or_default()
        )))
    }

    pub(super) fn read_password(&mut self, directory: &Path) -> Result<()> {
        if let Some(file) = self.password_file.as_ref().map(|file| directory.join(file)) {
            let text = fs::read_to_string(&file)
                .with_context(|| format!("cannot read {}", file.display()))?;
            self.password =
                Some(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).into());
        }
        Ok(())
    }
}

impl TryFrom<Written> for Proxy {
    type Error = anyhow::Error;

    fn try_from(Written { url, user, password_file, bypass, ca }: Written) -> Result<Self> {
        const EXAMPLE: &str = "a proxy's url looks like http://proxy.example.com:3128";
        let url: hyper::Uri = url.trim().parse().ok().context(EXAMPLE)?;
        ensure!(
            url.scheme_str().is_none_or(|scheme| scheme == "http")
                && matches!(url.path(), "" | "/"),
            EXAMPLE
        );
        let authority = url.authority().context(EXAMPLE)?;
        // Every user can read the configuration.
        ensure!(
            !authority.as_str().rsplit_once('@').is_some_and(|(login, _)| login.contains(':')),
            "the password belongs in a file that only root reads; name that as password_file"
        );
        let named = authority
            .as_str()
            .rsplit_once('@')
            .map(|(user, _)| percent_decode_str(user).decode_utf8_lossy().into());
        let user = user.or(named);
        ensure!(user.is_some() || password_file.is_none(), "password_file goes with user");

        let mut patterns = Vec::new();
        // As in NO_PROXY, a name stands for those below it too.
        for entry in
            bypass.iter().flat_map(|list| list.split([',', ' '])).filter(|entry| !entry.is_empty())
        {
            let name = entry.trim_start_matches("*.").trim_start_matches('.');
            match name.parse() {
                Ok(Host::Pattern(own)) => {
                    patterns.extend(Pattern::covering(&format!("any.{}", own.as_str())).nth(1));
                    patterns.extend((!entry.starts_with("*.")).then_some(own));
                }
                // No address goes through the proxy anyway.
                Ok(Host::Block(_)) => {}
                Err(_) => bail!(
                    "{entry:?} cannot be bypassed; write a name with no port, such as corp.example.com"
                ),
            }
        }
        let address = format!("{}:{}", authority.host(), authority.port_u16().unwrap_or(80));
        Ok(Self { address, user, password: None, password_file, bypass: patterns, ca })
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Proxy").field("address", &self.address).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bypass_list_reads_as_no_proxy_does() {
        let text = "url = ' HTTP://proxy.test:3128/ '\nbypass = 'localhost, .Corp.test,*.lab.test 10.0.0.0/8'";
        let proxy: Proxy = toml::from_str(text).unwrap();
        assert_eq!(proxy.address, "proxy.test:3128");
        for name in ["localhost", "corp.test", "a.b.corp.test", "a.lab.test"] {
            assert!(proxy.is_bypassed(name), "{name}");
        }
        for name in ["lab.test", "acorp.test", "corp.test.example.com"] {
            assert!(!proxy.is_bypassed(name), "{name}");
        }
    }

    #[test]
    fn password_file_may_be_saved_by_any_editor() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("password"), "\u{feff}open sesame\r\n").unwrap();
        let mut proxy: Proxy =
            toml::from_str("url = 'Aladdin@proxy.test:80'\npassword_file = 'password'").unwrap();
        proxy.read_password(directory.path()).unwrap();
        assert_eq!(proxy.authorization().unwrap(), "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ==");
    }
}
