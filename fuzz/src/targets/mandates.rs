//! Mandates in TOML and JSON, with their variables.

use pass_common::{
    canonical::Digest,
    mandate::{Ceiling, Mandate, Policy},
};
use serde_json::Value;

use super::Target;
use crate::{
    agent::mandate_file::{Variables, with_profiles},
    check::{self, seeds, survives_the_log},
    profiles,
};

pub const MANDATE: Target = Target {
    name: "mandate",
    share: 4,
    run: mandate,
    seeds: || {
        let files = [
            include_str!("../../../examples/ci-job.toml"),
            include_str!("../../../examples/coding-agent.toml"),
            include_str!("../../../examples/support.toml"),
            include_str!("../../../examples/trading.json"),
            "expires = 2027-01-31T12:00:00Z\ntimezone = 'Asia/Tokyo'\nsecrets = 'A@a.test'\n[[allow]]\n\
             http = 'POST https://a.test/*'\nfields = { a = [1, 2.5] }\nttl = '1h'\nbytes = '1MB'",
        ];
        let cases = super::json::CASES
            .lines()
            .filter_map(|line| Some(line.parse::<Value>().ok()?.get("mandate")?.to_string()));
        [seeds(files), seeds(profiles::ALL.map(|(_, text)| text)), seeds(cases)].concat()
    },
};

fn mandate(input: &[u8]) -> Option<()> {
    let text = str::from_utf8(input).ok()?;
    let variables = Variables { home: Some("/home/a b".into()), workspace: Some("/srv".into()) };
    let expanded = variables.expand(text).ok()?;
    assert_eq!(expanded.matches('\n').count(), text.matches('\n').count());
    assert!(expanded == text || text.contains("${"));

    let mandate = with_profiles(Mandate::parse(&expanded).ok()?, &variables).ok()?;
    let mandate = Mandate { schema: None, ..mandate };
    let _ = Ceiling::try_from(mandate.clone());
    let policy = Policy::try_from(mandate.clone()).ok()?;
    survives_the_log(&mandate);
    Digest::of_value(&mandate).unwrap();
    for (_, _, action) in policy.scopes().take(4) {
        check::action(&action);
        assert!(policy.matches(&action).next().is_some(), "no rule matches {action}");
    }
    Some(())
}
