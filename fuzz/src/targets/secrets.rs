//! Putting a credential into a request, and keeping it out of the reply.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use hyper::header::{AUTHORIZATION, HeaderValue};
use pass_common::http::Origin;

use super::Target;
use crate::{
    agent::secrets::Secrets,
    check::{lines, seeds},
    environment::placeholder,
    vault::Vault,
};

pub const MASK: Target = Target {
    name: "mask",
    share: 3,
    run: mask,
    seeds: || {
        seeds([
            "135\nsk/Live+01\nsk/ sk/Live+01 sk\\/Live+01 c2svTGl2ZSswMQ==",
            "1\nabab\nababab a",
        ])
    },
};

pub const FILL: Target = Target {
    name: "fill",
    share: 1,
    run: fill,
    seeds: || {
        seeds(["Bearer {}", "git:{}", "{}:"].map(|text| text.replace("{}", &placeholder("A"))))
    },
};

fn secrets(value: &str) -> (Secrets, Origin) {
    let secrets = Secrets::read(&Vault(value.into()), &["A@a.test".parse().unwrap()]);
    (secrets, Origin::new(true, "a.test").unwrap())
}

/// The sizes of the chunks, the secret, and the reply.
fn mask(input: &[u8]) -> Option<()> {
    let [sizes, secret, reply] = lines(input)?;
    // As the vault takes them.
    let is_plain = secret.bytes().all(|byte| matches!(byte, b' '..=b'~'));
    (is_plain && (4..64).contains(&secret.len()) && !sizes.is_empty()).then_some(())?;
    let (secrets, origin) = secrets(secret);
    let mask = secrets.mask(&origin, None).unwrap();
    for (mut mask, slack) in [(mask.clone(), 0), (mask.for_messages(), 3)] {
        let (mut rest, mut out) = (reply.as_bytes(), Vec::new());
        let mut sizes = sizes.bytes().cycle();
        while !rest.is_empty() {
            let size = usize::from(sizes.next().unwrap() % 16).clamp(1, rest.len());
            out.extend(mask.push(rest.split_off(..size).unwrap()));
        }
        out.extend(mask.finish());
        assert_eq!(out.len(), reply.len());
        assert!(out.iter().zip(reply.bytes()).all(|(sent, got)| *sent == got || *sent == b'*'));
        // Each copy goes whole, also where it overlaps another.
        for start in
            (0..out.len()).filter(|at| reply.as_bytes()[*at..].starts_with(secret.as_bytes()))
        {
            assert!(out[start..][slack..secret.len()].iter().all(|byte| *byte == b'*'));
        }
    }
    Some(())
}

fn fill(input: &[u8]) -> Option<()> {
    const SECRET: &str = "sk-0123456789";
    let (secrets, origin) = secrets(SECRET);
    let basic = format!("Basic {}", BASE64_STANDARD.encode(input));
    for value in [input, basic.as_bytes()].into_iter().flat_map(HeaderValue::from_bytes) {
        let [exact, loose] =
            [true, false].map(|is_exact| secrets.fill(&origin, &AUTHORIZATION, &value, is_exact));
        // An exact request has no room for text of the agent's.
        assert!(exact.is_none_or(|exact| loose.is_some() && exact.len() <= 46));
        let Some(filled) = loose else { continue };
        // A server may send the header back.
        let mut echo = hyper::HeaderMap::from_iter([(AUTHORIZATION, filled.clone())]);
        secrets.mask(&origin, None).unwrap().headers(&mut echo);
        assert_ne!(echo[AUTHORIZATION], filled);
    }
    Some(())
}
