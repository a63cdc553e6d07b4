//! What one member can take of a node.

use pass_tests::{Cgroup, Node, Test, test};
use serde_json::{Value, json};

use super::rig::{
    NOBODY, admin, assert_recovers, capped_for_members, commit_for, inside, member, root, under,
};
use super::rows::{Outcome, assert_fills, assert_refused, assert_sizes};

const FULL: &str = "CAPACITY_EXCEEDED";
/// Users that every system has.
const OTHERS: [u32; 2] = [1, 2];

pub fn tests() -> Vec<Test> {
    vec![
        test(a_member_has_64_sessions_and_500_passes_in_each),
        test(the_last_quarter_of_the_passes_is_roots),
        test(a_members_request_has_short_lists),
        test(members_leave_a_depth_for_root),
        test(a_members_search_comes_in_pages).deadline(600),
    ]
}

fn a_member_has_64_sessions_and_500_passes_in_each() {
    let mut node = capped_for_members("");
    let sessions = assert_fills(64, FULL, |_| open(&node, NOBODY, json!({})));
    assert_fills(500, FULL, |_| ask(&node, &sessions[0]));
    ask(&node, &sessions[1]).unwrap();
    open(&node, OTHERS[0], json!({})).unwrap();
    assert_recovers(&mut node);
}

fn the_last_quarter_of_the_passes_is_roots() {
    let node = capped_for_members("max_passes = 200");
    let session = open(&node, NOBODY, json!({})).unwrap();
    // Base passes count towards the three quarters.
    let base = session["base"].as_array().unwrap().len();
    assert_fills(150 - base, FULL, |_| ask(&node, &session));
    assert_refused(ask(&node, &session), "kept for root");
    under(&node, "allow = { net = '127.0.0.1:8080' }");
}

fn a_members_request_has_short_lists() {
    let node = capped_for_members("");
    let open = |request| open(&node, NOBODY, request).map(drop);
    let base =
        |count| open(json!({"base": vec![json!({"exec": {"path": "/usr/bin/true"}}); count]}));
    let bundles =
        |count| open(json!({"trust": {"directory": "/", "bundles": vec!["/none"; count]}}));
    let homes = |count| open(json!({"protected": {"homes": vec!["/none"; count]}}));
    assert_sizes(&[
        ("base passes", 32, "32 base passes", &base),
        ("bundles", 16, "16 bundles", &bundles),
        ("homes", 4, "4 homes", &homes),
    ]);
}

fn members_leave_a_depth_for_root() {
    let node = capped_for_members("");
    let cgroups = std::iter::successors(Some(Cgroup::create()), |above| Some(above.child()));
    let cgroups: Vec<_> = cgroups.take(7).collect();
    let at = |uid, depth: usize| inside(&cgroups[depth], || open(&node, uid, json!({})));
    assert_fills(2, FULL, |depth| at(NOBODY, depth));
    assert_fills(2, FULL, |depth| at(OTHERS[0], 2 + depth));
    assert_fills(1, FULL, |depth| at(OTHERS[1], 4 + depth));
    assert_fills(1, FULL, |depth| {
        let request = json!({"mode": "network-only", "cgroup": cgroups[5 + depth].child().path});
        root(&node).post("/v1/sessions", request)
    });
}

fn a_members_search_comes_in_pages() {
    let node = capped_for_members("");
    let (session, root) = (open(&node, NOBODY, json!({})).unwrap(), root(&node));
    let body = commit_for(&root, session["id"].as_str().unwrap(), 20_001).unwrap();
    (0..20_001).for_each(|_| _ = root.post("/v1/commit", &body).unwrap());
    let mut after = json!(0);
    for expected in [20_000, 1] {
        let page =
            member(&node).post("/v1/receipts", json!({"filter": {}, "after": after})).unwrap();
        assert_eq!(page.as_array().unwrap().len(), expected);
        let last: Value = page[expected - 1][1].as_str().unwrap().parse().unwrap();
        after = last["receipt_sequence"].clone();
    }
}

/// It lasts as long as this process, which stands for `run`.
fn open(node: &Node, uid: u32, mut request: Value) -> Outcome<Value> {
    request["mode"] = "landlock".into();
    let rules = json!(["refund", {"net": "127.0.0.1:8080", "onRequest": true}]);
    request["mandate"] = json!({"allow": rules});
    admin(node, uid, NOBODY).post("/v1/sessions", request)
}

fn ask(node: &Node, session: &Value) -> Outcome<Value> {
    let path = format!("/v1/ask?session={}", session["name"].as_str().unwrap());
    member(node).post(&path, json!({"grant": {"net": "127.0.0.1:8080"}}))
}
