//! The files in `examples/`.

use std::process::Command;

use pass_tests::{DENIED, Node, Pass, Run, Server, Test, test};

use super::rig::{LOCAL, key, node, under};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples");

pub fn tests() -> Vec<Test> {
    vec![
        test(pass_minted_in_python_is_admitted_and_used).on_any_kernel(),
        test(example_mandates_are_well_formed).on_any_kernel(),
    ]
}

fn pass_minted_in_python_is_admitted_and_used() {
    let (node, server) = (node(), Server::tcp(LOCAL));
    let session = under(&node, &format!("allow = {{ net = '{server}', onRequest = true }}"));
    let id = session.describe()["id"].as_str().unwrap().to_owned();
    let mut mint = Command::new(pass_tests::guest::python());
    mint.arg(format!("{EXAMPLES}/mint_pass.py"));
    mint.args([&key(&node, "issuer"), "issuer", &id, &server.to_string()]);
    let pass = Pass::new(mint.reply().ok().stdout);

    let mut probe = session.probe();
    assert_eq!(probe.tcp(server.address, "before"), DENIED);
    session.present(&pass).ok();
    probe.tcp(server.address, "minted").unwrap();
    session.present(&pass).blocked("NONCE_REPLAYED");
    assert_eq!(probe.tcp(server.address, "spent"), DENIED);
    server.assert_received(&["minted"]);
}

fn example_mandates_are_well_formed() {
    for (file, name) in [("trading.json", "trading"), ("coding-agent.toml", "coding-agent")] {
        let mut check = Node::stopped().command("mandate check --json");
        assert_eq!(check.arg(format!("{EXAMPLES}/{file}")).reply().ok().json()["name"], name);
    }
}
