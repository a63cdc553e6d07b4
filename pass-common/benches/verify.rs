//! The whole of `Verifier::verify`, beside the one signature check that it cannot do without.

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use ed25519_dalek::{Signer as _, SigningKey};
use jiff::Timestamp;
use pass_common::{
    action::Action,
    canonical::Digest,
    pass::{self, Binding, Pass, Terms, Validity},
    verifier::{DEFAULT_MAX_LIFETIME, Issuer, Verifier},
};

const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);

fn pass_file(key: &SigningKey, predicates: usize) -> String {
    let grant = Action::Net("api.example.com:443".parse().unwrap());
    let terms = Terms { grant, uses: Some(1), bytes: None, aggregate_key: None };
    let expires_at = NOW + DEFAULT_MAX_LIFETIME;
    let validity = Validity { issued_at: NOW, not_before: NOW, expires_at };
    let mut pass =
        Pass::new("p".into(), &key.verifying_key(), Binding::default(), &terms, validity);
    let predicate = |number: usize| (Digest::of(number.to_string()).to_string(), number.into());
    pass.state_binding.predicates.extend((0..predicates).map(predicate));
    pass.sign(key).unwrap().as_str().into()
}

fn verify(criterion: &mut Criterion) {
    let key = SigningKey::from_bytes(&[1; 32]);
    let public = key.verifying_key();
    let mut group = criterion.benchmark_group("verify");

    // What is signed is a hash, so this is the floor for a pass of any size.
    let message = pass::signed_message(&Digest::of("a pass"));
    let signature = key.sign(&message);
    group.bench_function("bare signature", |bencher| {
        bencher.iter(|| public.verify_strict(black_box(&message), &signature).unwrap());
    });

    let issuers = vec![Issuer::new(public)];
    let verifier = Verifier { issuers, max_lifetime: DEFAULT_MAX_LIFETIME };
    for (name, predicates) in [("small", 0), ("large", 800)] {
        let file = pass_file(&key, predicates);
        group.bench_function(format!("{name} pass, {} bytes", file.len()), |bencher| {
            bencher.iter(|| verifier.verify(black_box(file.as_bytes()), NOW).unwrap());
        });
    }
    group.finish();
}

criterion_group!(benches, verify);
criterion_main!(benches);
