//! A pass from another implementation. It is not ours to ship, so it lies beside the checkout.

use std::{fs, path::Path};

use ed25519_dalek::{VerifyingKey, pkcs8::DecodePublicKey as _};
use jiff::Timestamp;
use pass_common::{reason::Reason, verifier::Issuer};

use crate::{support::trusting, tamper};

#[test]
fn the_published_pass_verifies_at_its_time_and_only_unchanged() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/vectors");
    if !folder.is_dir() {
        println!("{} is absent, so the published pass was not checked", folder.display());
        return;
    }
    let read = |name| fs::read_to_string(folder.join(name)).unwrap();
    let key = VerifyingKey::from_public_key_pem(&read("published-pass.pub.pem")).unwrap();
    let (verifier, text) = (trusting([Issuer::new(key)]), read("published-pass.json"));
    let its_time: Timestamp = "2026-09-29T01:32:30Z".parse().unwrap();

    let pass = verifier.verify(text.as_bytes(), its_time).unwrap();
    assert_eq!(pass.check_window(its_time), Ok(()));
    assert_eq!(pass.check_window(Timestamp::now()).unwrap_err().reason, Reason::PassExpired);

    let file = serde_json::from_str(&text).unwrap();
    assert_eq!(tamper::schema_fault(&file), None);
    tamper::assert_every_change_is_refused(&verifier, &file, its_time);
}
