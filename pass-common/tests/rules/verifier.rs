//! Minting, and the `validate` stage.

use jiff::Timestamp;
use pass_common::{
    canonical::Digest,
    pass::{self, MAX_SIZE, Pass, UNLIMITED},
    reason::Reason::{self, *},
    verifier::{Issuer, Verifier},
};
use proptest::{collection::vec, option, prelude::*};
use serde_json::{Value, json};

use crate::{spellings, support::*, tamper};

fn verdict(verifier: &Verifier, file: impl AsRef<[u8]>, now: Timestamp) -> Reason {
    verifier.verify(file.as_ref(), now).map_or_else(|refusal| refusal.reason, |_| Authorized)
}

proptest! {
    #![proptest_config(crate::seeded(48))]

    #[test]
    fn minted_passes_verify_and_match_the_schema(
        id in "\\PC{1,40}",
        action in spellings::action(),
        uses in option::of(1..=UNLIMITED),
        bytes in option::of(1..=UNLIMITED),
    ) {
        let node = Node::new();
        let pass = node.pass_on(&id, &terms(action, uses, bytes));
        let file = pass.sign(&key(1)).unwrap();
        let value: Value = serde_json::from_str(file.as_str()).unwrap();
        prop_assert_eq!(tamper::schema_fault(&value), None);
        for form in [file.as_str().into(), file.base64url(), format!("\u{feff}{value:#}\r\n")] {
            let verified = node.verifier.verify(form.as_bytes(), START).unwrap();
            prop_assert_eq!(json!(*verified), json!(pass));
            let logged: Value = serde_json::from_str(verified.signed().as_str()).unwrap();
            prop_assert_eq!(&logged, &value);
        }
    }

    #[test]
    fn noise_is_malformed(noise in vec(any::<u8>(), 0..200)) {
        prop_assert_eq!(verdict(&Node::new().verifier, noise, START), MalformedPass);
    }
}

#[test]
fn every_change_to_a_signed_pass_is_refused() {
    let node = Node::new();
    let file = serde_json::from_str(&signed(&node.pass("p"))).unwrap();
    tamper::assert_every_change_is_refused(&node.verifier, &file, START);
}

#[test]
fn a_changed_pass_with_fresh_hashes_has_a_bad_signature() {
    let node = Node::new();
    let mut pass = node.pass("p");
    let original: Value = serde_json::from_str(&signed(&pass)).unwrap();
    pass.budget.limit = 2;
    let mut forged: Value = serde_json::from_str(&signed(&pass)).unwrap();
    forged["envelope"]["signature_b64"] = original["envelope"]["signature_b64"].clone();
    assert_eq!(verdict(&node.verifier, forged.to_string(), START), BadSignature);
    assert_eq!(verdict(&node.verifier, pass.sign(&key(2)).unwrap().as_str(), START), BadSignature);
}

#[test]
fn the_schema_refuses_missing_and_unknown_members() {
    let file: Value = serde_json::from_str(&signed(&Node::new().pass("p"))).unwrap();
    let (mut missing, mut unknown) = (file.clone(), file);
    missing["pass"].as_object_mut().unwrap().remove("nonce");
    unknown["pass"]["authority"]["granted"]["constraints"]["max_cost"] = 1.into();
    assert!(tamper::schema_fault(&missing).is_some());
    assert!(tamper::schema_fault(&unknown).is_some());
}

#[test]
fn oversized_cut_and_ambiguous_files_are_malformed() {
    let node = Node::new();
    let file = signed(&node.pass("p"));
    let padded = |size: usize| format!("{file}{}", " ".repeat(size - file.len()));
    assert_eq!(verdict(&node.verifier, padded(MAX_SIZE), START), Authorized);
    let repeated = file.replace(r#""nonce":"p""#, r#""nonce":"p","nonce":"p""#);
    let deep = format!(r#""metadata":{}{}"#, "[".repeat(40), "]".repeat(40));
    for bad in [
        padded(MAX_SIZE + 1),
        repeated,
        file.replace(r#""metadata":{}"#, &deep),
        file.replace(r#""limit":1"#, r#""limit":9007199254740993"#),
        file[..file.len() - 1].into(),
    ] {
        assert_eq!(verdict(&node.verifier, &bad, START), MalformedPass, "{}", bad.trim());
    }
}

#[test]
fn a_good_signature_does_not_excuse_a_bad_shape() {
    let faults: [fn(&mut Pass); 7] = [
        |pass| pass.schema_version.push('1'),
        |pass| pass.nonce.clear(),
        |pass| pass.pass_id = "p".repeat(257),
        |pass| pass.budget.unit = "dollar".into(),
        |pass| pass.validity.expires_at = START,
        |pass| pass.validity.expires_at = at(3601),
        |pass| pass.action_binding.allowed_fingerprint = Digest::of("another action"),
    ];
    let node = Node::new();
    for (index, fault) in faults.iter().enumerate() {
        let mut pass = node.pass("p");
        fault(&mut pass);
        assert_eq!(verdict(&node.verifier, signed(&pass), START), MalformedPass, "fault {index}");
    }
}

#[test]
fn rotated_keys_are_trusted_each_in_its_window() {
    let name = |seed| pass::key_id(&key(seed).verifying_key());
    let issuer =
        |seed| Issuer { key_id: Some(name(seed)), ..Issuer::new(key(seed).verifying_key()) };
    let verifier = trusting([
        Issuer { not_after: Some(at(100)), ..issuer(1) },
        Issuer { not_before: Some(at(50)), ..issuer(2) },
    ]);
    let file = |seed, issued| {
        let mut pass = Node::new().pass("p");
        (pass.issuer.key_ref, pass.validity.issued_at) = (name(seed), at(issued));
        pass.sign(&key(seed)).unwrap().as_str().to_owned()
    };
    for (seed, issued, now, expected) in [
        (1, 0, 99, Authorized),
        (1, 0, 100, UntrustedIssuer),
        (2, 50, 49, UntrustedIssuer),
        (2, 50, 50, Authorized),
        (2, 49, 60, UntrustedIssuer),
        (2, 50, 200, Authorized),
        (3, 50, 60, UntrustedIssuer),
    ] {
        let found = verdict(&verifier, file(seed, issued), at(now));
        assert_eq!(found, expected, "key {seed}, issued at {issued}, verified at {now}");
    }
    let outlived = verifier.verify(file(1, 0).as_bytes(), START).unwrap();
    assert_eq!(outlived.ends_at(), at(100), "a grant ends with its issuer's key");
}
