//! What the suite's tests share: a probe that acts on files and processes, and places to act in.

mod actor;
mod disk;
mod probe;

pub use actor::Actor;
pub use disk::{Dir, Mount};
pub use probe::serve;

use pass_tests::{Node, Receipts};

/// Root in a session of each kind: with every capability under `session open`, and under `run`.
pub fn confined_roots() -> [Actor; 2] {
    let node = Node::shared();
    [Actor::inside(&node.session("")), Actor::under(&mut node.command("run --user root"))]
}

/// Asserts that some receipt records `operation` on `target`.
#[track_caller]
pub fn assert_recorded(receipts: &Receipts, operation: &str, target: &str) {
    let found = receipts.with("operation", operation).with("target", target);
    assert!(found.count() > 0, "no {operation} of {target} in {receipts:#?}");
}
