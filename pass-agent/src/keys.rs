//! Ed25519 keys in PEM files, and the issuers that the node trusts.

use std::{
    fs::{self, File},
    io::Write as _,
    os::unix::fs::PermissionsExt as _,
    path::Path,
};

use anyhow::{Context as _, Result, anyhow};
use ed25519_dalek::{
    SigningKey, VerifyingKey,
    pkcs8::{
        DecodePrivateKey as _, DecodePublicKey as _, EncodePrivateKey as _, EncodePublicKey as _,
        KeypairBytes, spki::der::pem::LineEnding,
    },
};
use pass_common::{
    pass::key_id,
    record::TrustedKey,
    state::Membership,
    statement::PublicKey,
    verifier::{Issuer, Trust, Verifier},
};

use crate::{
    config::{Config, IssuerEntry, Paths, Purpose},
    sys,
};

pub fn read_private(path: &Path) -> Result<SigningKey> {
    let advice =
        "is not an Ed25519 private key in PKCS#8 PEM; `pass-agent keygen --out FILE` makes one";
    SigningKey::from_pkcs8_pem(&read_pem(path)?).map_err(|_| anyhow!("{} {advice}", path.display()))
}

pub fn read_public(path: &Path) -> Result<VerifyingKey> {
    let advice = "is not an Ed25519 public key in PEM; use the .pub.pem file that `keygen` wrote";
    VerifyingKey::from_public_key_pem(&read_pem(path)?)
        .map_err(|_| anyhow!("{} {advice}", path.display()))
}

/// Reads the key at `private`, or makes one. A key that exists is never replaced.
pub fn ensure(private: &Path, public: &Path) -> Result<SigningKey> {
    if !private.exists() {
        // Without the public half, which OpenSSL would not read.
        let pair = KeypairBytes { secret_key: sys::random(), public_key: None };
        create(private, &pair.to_pkcs8_pem(LineEnding::LF)?, 0o600)?;
    }
    let key = read_private(private)?;
    if !public.exists() {
        create(public, &key.verifying_key().to_public_key_pem(LineEnding::LF)?, 0o644)?;
    }
    anyhow::ensure!(
        read_public(public)? == key.verifying_key(),
        "{} belongs to another key than {}; move it away",
        public.display(),
        private.display()
    );
    Ok(key)
}

pub fn ensure_node(paths: &Paths) -> Result<SigningKey> {
    fs::create_dir_all(&paths.state)
        .with_context(|| format!("cannot create {}; run this as root", paths.state.display()))?;
    ensure(&paths.node_key(), &paths.node_public_key())
}

/// Trusts the node's own key, the configured issuers and the fleet's, in this order.
pub fn verifier(
    config: &Config,
    node: VerifyingKey,
    fleet: Option<&Membership>,
) -> Result<Verifier> {
    let (own_id, trust) = (
        Some(key_id(&node)),
        Trust { passes: true, credentials: true, approvals: true, verdicts: false },
    );
    let own =
        Issuer { key_id: own_id.clone(), id: own_id, trust, is_node: true, ..Issuer::new(node) };
    let listed = issuers(config)?.into_iter().filter_map(issuer);
    let issuers = [own].into_iter().chain(listed).chain(shared(fleet)).collect();
    Ok(Verifier { issuers, max_lifetime: config.max_lifetime.0.try_into()? })
}

pub fn shared(fleet: Option<&Membership>) -> impl Iterator<Item = Issuer> {
    fleet.into_iter().flat_map(|fleet| fleet.issuers.values().cloned()).filter_map(issuer)
}

pub fn issuers(config: &Config) -> Result<Vec<TrustedKey>> {
    config.issuers.iter().cloned().map(trusted).collect()
}

pub fn trusted(entry: IssuerEntry) -> Result<TrustedKey> {
    let key = read_public(&entry.key)?;
    let has = |purpose| {
        entry.trust.as_ref().map_or(purpose == Purpose::Passes, |trust| trust.contains(&purpose))
    };
    Ok(TrustedKey {
        trust: Trust {
            passes: has(Purpose::Passes),
            credentials: has(Purpose::Credentials),
            approvals: has(Purpose::Approvals),
            verdicts: has(Purpose::Verdicts),
        },
        key: PublicKey(key.to_bytes()),
        key_id: entry.key_id.unwrap_or_else(|| key_id(&key)),
        id: entry.id,
        not_before: entry.not_before.map(|time| time.0),
        not_after: entry.not_after.map(|time| time.0),
        unbound: entry.unbound,
    })
}

fn issuer(listed: TrustedKey) -> Option<Issuer> {
    let TrustedKey { key, key_id, id, not_before, not_after, unbound, trust } = listed;
    let (key, key_id) = (key.verifying().ok()?, Some(key_id));
    Some(Issuer { key, key_id, id, not_before, not_after, unbound, trust, is_node: false })
}

fn read_pem(path: &Path) -> Result<String> {
    let text = fs::read_to_string(path)
        .with_context(|| format!("cannot read the key {}", path.display()))?;
    let lines =
        text.trim_start_matches('\u{feff}').lines().map(str::trim).filter(|line| !line.is_empty());
    Ok(lines.collect::<Vec<_>>().join("\n"))
}

/// The file appears whole or not at all, even through a power cut.
fn create(path: &Path, text: &str, mode: u32) -> Result<()> {
    let write = || -> Result<()> {
        let directory = std::path::absolute(path)?.with_file_name("");
        let mut file = tempfile::NamedTempFile::new_in(&directory)?;
        file.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
        file.write_all(text.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist_noclobber(path)?;
        Ok(File::open(directory)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
