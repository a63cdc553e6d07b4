//! The CA that the rig's nodes trust for the servers that their gateways dial.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::ServerConfig;

use super::{HOME, https};

pub fn certificate() -> String {
    format!("{HOME}/ca.pem")
}

/// The settings of a server with these names, which offers these protocols.
pub fn server(names: &[&str], protocols: &[&str]) -> ServerConfig {
    let key = KeyPair::from_pem(&fs::read_to_string(format!("{HOME}/ca.key")).unwrap()).unwrap();
    let mut config = https::server_config(&Issuer::new(params(), key), names, https::provider());
    config.alpn_protocols = protocols.iter().map(|&protocol| protocol.into()).collect();
    config
}

pub fn params() -> CertificateParams {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![rcgen::KeyUsagePurpose::KeyCertSign];
    params.distinguished_name.push(DnType::CommonName, "Test CA");
    params
}

pub(super) fn create() {
    let key = KeyPair::generate().unwrap();
    fs::write(certificate(), params().self_signed(&key).unwrap().pem()).unwrap();
    fs::write(format!("{HOME}/ca.key"), key.serialize_pem()).unwrap();
}
