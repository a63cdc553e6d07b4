//! The variables that a session's processes need: placeholders for secrets, and whom to trust.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use pass_common::{http::Secret, mandate::Mandate};

use crate::config::Config;

/// In a session's trust directory: its CA alone, and its CA after the usual ones.
pub const CA: &str = "ca.pem";
pub const BUNDLE: &str = "bundle.pem";
/// There too, under `--landlock`: until when its file passes hold.
pub const DEADLINE: &str = "deadline";

/// Each names the one file of certificates that some clients trust.
const BUNDLE_VARIABLES: [&str; 9] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "CARGO_HTTP_CAINFO",
    "AWS_CA_BUNDLE",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
];
const PROXY_VARIABLES: [&str; 4] = ["HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "ALL_PROXY"];
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

/// It is worth nothing: the gateway goes by the session that sends it.
pub fn placeholder(name: &str) -> String {
    format!("pass-agent-secret-{name}")
}

/// `trust` is the session's trust directory, if it has a CA to trust.
pub fn variables(
    config: &Config,
    mandate: Option<&Mandate>,
    secrets: &[Secret],
    trust: Option<&Path>,
) -> BTreeMap<String, String> {
    let bundle = trust.map(|directory| directory.join(BUNDLE).display().to_string());
    let trusting =
        BUNDLE_VARIABLES.into_iter().filter_map(|name| Some((name.into(), bundle.clone()?)));
    // The daemon goes to the proxy for the session, and the caller's values may hold the password.
    let proxies = PROXY_VARIABLES.into_iter().filter(|_| config.proxy.is_some());
    let emptied = proxies
        .flat_map(|name| [name.into(), name.to_lowercase()])
        .map(|name| (name, String::new()));
    let own = mandate.into_iter().flat_map(|mandate| mandate.environment.clone());
    let placeholders =
        secrets.iter().map(|secret| (secret.name.clone(), placeholder(&secret.name)));
    own.chain(emptied).chain(placeholders).chain(trusting).collect()
}

/// For a directory that the session's user can read wherever the daemon's own are.
pub fn temporary_trust_directory() -> PathBuf {
    std::env::temp_dir()
        .join(format!("pass-agent-trust-{:032x}", u128::from_ne_bytes(crate::sys::random())))
}

/// The files that this process's clients would trust, so that a session's still do.
pub fn usual_bundles() -> Vec<PathBuf> {
    let named = BUNDLE_VARIABLES.map(|name| std::path::absolute(std::env::var_os(name)?).ok());
    let system = SYSTEM_BUNDLES.into_iter().map(PathBuf::from).find(|path| path.exists());
    let mut bundles: Vec<_> = system
        .filter(|_| named[0].is_none())
        .into_iter()
        .chain(named.into_iter().flatten())
        .collect();
    bundles.sort();
    bundles.dedup();
    bundles
}
