//! The variables that a session's processes need: placeholders for secrets, and whom to trust.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use pass_common::http::Secret;

/// In a session's trust directory: its CA alone, and its CA after the usual ones.
pub const CA: &str = "ca.pem";
pub const BUNDLE: &str = "bundle.pem";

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

/// `trust` is the session's trust directory, if it has TLS hosts that are inspected.
pub fn variables(secrets: &[Secret], trust: Option<&Path>) -> BTreeMap<String, String> {
    let bundle = trust.map(|directory| directory.join(BUNDLE).display().to_string());
    let trusting =
        BUNDLE_VARIABLES.into_iter().filter_map(|name| Some((name.into(), bundle.clone()?)));
    secrets
        .iter()
        .map(|secret| (secret.name.clone(), placeholder(&secret.name)))
        .chain(trusting)
        .collect()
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
