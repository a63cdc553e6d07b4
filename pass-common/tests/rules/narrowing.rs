//! Narrowing never widens, judged by plain scans of the mandate's rules.

use pass_common::{
    action::Action,
    mandate::{Effect, Mandate, Policy, Rule},
    path::Program,
    reason::Reason::*,
    spelling::List,
};
use proptest::{collection::vec, option, prelude::*, sample::select};
use serde_json::{Value, json};

use crate::{node::tool, support::*};

fn kernel_action() -> impl Strategy<Value = Action> {
    let hosts = vec![
        "*",
        "*.example.com",
        "a.example.com",
        "*.a.example.com",
        "b.a.example.com",
        "other.test",
        "192.0.2.0/24",
        "192.0.2.0/28",
        "192.0.2.7",
        "[2001:db8::/32]",
        "[2001:db8::1]",
    ];
    let net = (select(vec!["tcp", "tls", "udp"]), select(hosts), select(vec![443, 5432]))
        .prop_filter_map("no such destination", |(scheme, host, port)| {
            format!("{scheme}://{host}:{port}").parse().ok().map(Action::Net)
        });
    let path = || {
        select(vec!["/", "/a", "/a*", "/ab", "/a/b", "/a/b*", "/a/bc*", "/a/bc/d", "/z"])
            .prop_map(|path| path.parse().unwrap())
    };
    let args = option::weighted(0.3, Just(vec!["-v".to_owned()]));
    prop_oneof![
        4 => net,
        1 => select(vec!["*", "8080", "8081"]).prop_map(|port| Action::Listen(port.parse().unwrap())),
        2 => path().prop_map(Action::Read),
        2 => path().prop_map(Action::Write),
        2 => (path(), args).prop_map(|(path, args)| Action::Exec(Program { path, args, sha256: None })),
    ]
}

fn kernel_policy() -> impl Strategy<Value = Policy> {
    let rule = || {
        (kernel_action(), option::of(1..5u64))
            .prop_map(|(action, uses)| Rule { uses, ..Rule::naming(action) })
    };
    let rules = |most| vec(rule(), 0..most).prop_map(List);
    (rules(10), rules(3), rules(3)).prop_filter_map(
        "contradictory",
        |(allow, review, prohibited)| {
            Mandate { allow, review, prohibited, ..Mandate::default() }.try_into().ok()
        },
    )
}

const ASSETS: [&str; 5] = ["docs/a", "docs/b", "keys/a", "keys/../keys/a", "docs/../keys/a"];

fn tool_rule() -> impl Strategy<Value = Value> {
    let assets = select(vec!["*", "docs/*", "keys/*", "docs/a"]);
    (select(vec!["get", "put", "*"]), assets, 1..9u32).prop_map(|(action, assets, most)| {
        json!({"action": action, "assets": assets, "limits": {"perTransaction": most}})
    })
}

/// Goes by where the asset leads.
fn speaks_of(rule: &Value, name: &str, asset: &str) -> bool {
    let (assets, asset) = (rule["assets"].as_str().unwrap(), asset.rsplit("../").next().unwrap());
    (rule["action"] == name || rule["action"] == "*")
        && assets.strip_suffix('*').map_or(assets == asset, |start| asset.starts_with(start))
}

proptest! {
    #![proptest_config(crate::seeded(256))]

    #[test]
    fn the_index_agrees_with_a_scan(policy in kernel_policy(), actions in vec(kernel_action(), 16)) {
        for action in actions {
            let scanned = policy.scopes().filter(|(.., scope)| scope.covers(&action));
            let mut scanned: Vec<_> = scanned.map(|(effect, _, scope)| (effect, scope)).collect();
            let mut found: Vec<_> =
                policy.matches(&action).map(|found| (found.effect, found.scope.unwrap().clone())).collect();
            for list in [&mut scanned, &mut found] {
                list.sort();
                list.dedup();
            }
            prop_assert_eq!(found, scanned, "{}", action);
        }
    }

    #[test]
    fn a_kernel_grant_lies_within_a_rule(policy in kernel_policy(), actions in vec(kernel_action(), 8)) {
        let mut node = Node::new();
        node.attach(policy.clone());
        for (number, action) in actions.iter().enumerate() {
            let checked = node.preflight(action).err();
            let granted = node.present(&node.pass_on(&number.to_string(), &terms(action.clone(), Some(9), None)));
            prop_assert_eq!(checked, granted.err());
            let Ok(grant) = granted else { continue };
            let uses = node.state.grants[&grant].lease.uses;
            let covering = |wanted| {
                policy.scopes().filter(move |(effect, _, scope)| *effect == wanted && scope.covers(action))
            };
            prop_assert!(covering(Effect::Allow).any(|(_, rule, _)| uses <= rule.uses.unwrap_or(9)));
            // What may not be written may still be read.
            let spares = |scope: &Action| matches!((scope, action), (Action::Write(_), Action::Read(_)));
            prop_assert!(covering(Effect::Prohibit).all(|(.., scope)| spares(&scope)), "{action}");
        }
    }

    #[test]
    fn a_tool_action_lies_within_a_rule(
        allow in vec(tool_rule(), 1..5),
        review in vec(tool_rule(), 0..2),
        prohibited in vec(tool_rule(), 0..2),
        name in select(vec!["get", "put"]),
        value in 1..9u32,
    ) {
        let node = Node::under(&json!({"allow": allow, "review": review, "prohibited": prohibited}));
        for asset in ASSETS {
            let action = tool(&json!({"action": name, "asset": asset, "value": value}));
            if node.preflight(&Action::Tool(action)).is_ok() {
                let fits = |rule: &Value| rule["limits"]["perTransaction"].as_u64() >= Some(value.into());
                prop_assert!(allow.iter().any(|rule| speaks_of(rule, name, asset) && fits(rule)));
                let mut narrowing = prohibited.iter().chain(&review);
                prop_assert!(!narrowing.any(|rule| speaks_of(rule, name, asset)), "{asset}");
            }
        }
    }
}

#[test]
fn a_rule_lends_its_uses_and_bytes_once_and_ends_with_its_ttl() {
    let rule = json!({"net": "*.example.com:443", "uses": 3, "bytes": 100, "ttl": "10s"});
    let mut node = Node::under(&json!({"allow": rule}));
    let action = Action::Net("api.example.com:443".parse().unwrap());
    let grant = node.present(&node.pass_on("p", &terms(action.clone(), None, None))).unwrap();
    let held = &node.state.grants[&grant];
    assert_eq!((held.lease.uses, held.lease.bytes), (3, Some(100)));
    assert_eq!(held.deadline_boot_ns, node.now.boot_ns + 10 * SECOND_NS);
    assert_eq!(node.preflight(&action).err(), Some(BudgetExhausted));
    node.settle(grant, 1);
    assert_eq!(node.preflight(&action).unwrap().uses, Some(2));
    node.wait(10);
    assert_eq!(node.preflight(&action).err(), Some(BudgetExhausted));
}
