//! `preflight` under a small mandate and under a large one.

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use jiff::Timestamp;
use pass_common::{
    action::Action,
    decision::{Now, Question, preflight},
    gate::Gate,
    pass::Binding,
    tool::ToolAction,
    verifier::{DEFAULT_MAX_LIFETIME, Verifier},
};
use serde_json::{Value, json};

const NOW: Now = Now { wall: Timestamp::constant(1_800_000_000, 0), boot_ns: 1 };

fn compare(criterion: &mut Criterion, name: &str, action: &Action, rule: fn(usize) -> Value) {
    for count in [10, 10_000] {
        let rules: Value = (0..count).rev().map(rule).collect();
        let policy = serde_json::from_value(json!({ "allow": rules })).unwrap();
        let verifier = Verifier { issuers: Vec::new(), max_lifetime: DEFAULT_MAX_LIFETIME };
        let gate = Gate::new(verifier, Binding::default(), Some(policy), NOW.wall);
        let session = &gate.state().sessions[&gate.session().0];
        let question = Question { action, is_indirect: false, review: None, now: NOW };
        criterion.bench_function(&format!("preflight/{count} {name} rules"), |bencher| {
            bencher.iter(|| preflight(gate.state(), session, black_box(&question)).unwrap());
        });
    }
}

fn mandate(criterion: &mut Criterion) {
    let buy =
        Action::Tool(ToolAction::parse(r#"{"action":"buy","asset":"0/a","value":5}"#).unwrap());
    compare(
        criterion,
        "tool",
        &buy,
        |number| json!({ "action": "buy", "assets": format!("{number}/a"), "limits": { "daily": 10 } }),
    );
    compare(
        criterion,
        "tool prefix",
        &buy,
        |number| json!({ "action": "buy", "assets": format!("{number}/*"), "limits": { "daily": 10 } }),
    );
    let connect = Action::Net("api.h0.example.com:443".parse().unwrap());
    compare(
        criterion,
        "net",
        &connect,
        |number| json!({ "net": format!("*.h{number}.example.com:443") }),
    );
}

criterion_group!(benches, mandate);
criterion_main!(benches);
