//! The four agents in `examples/`, each under its mandate.

use std::fs;
use std::process::Command;

use pass_tests::{Node, Run, Test, guest, test};

use super::rig::{Background, EXAMPLES, rule, run};
use crate::suites::files::rig::Dir;
use crate::suites::names::rig::{Rig, dns, https::Site};

const PYTHON: &str = "/usr/bin/python3";

pub fn tests() -> Vec<Test> {
    vec![
        test(coding_agent_works_in_its_checkout_and_no_further).on_one_kernel(),
        test(ci_job_builds_and_uploads_once).on_one_kernel(),
        test(support_agent_refunds_within_its_limits).on_any_kernel(),
        test(trading_agent_needs_its_credential).on_any_kernel(),
    ]
}

/// A mock server that the guest's own DNS gives for these names.
fn site(rig: &Rig, names: &[&str]) -> Site {
    names.iter().for_each(|name| dns::publish(name, &[rig.address.parse().unwrap()]));
    Site::new(&rig.address, names)
}

fn script(rig: &Rig, site: &Site, checkout: &Dir, name: &str, then: &str) -> Command {
    let script = format!("{EXAMPLES}/{name}.sh; {then}");
    let mut command =
        run(&rig.node, &format!("--mandate {EXAMPLES}/{name}.toml"), &["sh", "-ec", &script]);
    command.env("CURL_CA_BUNDLE", &site.ca).current_dir(checkout.to_string());
    command
}

fn coding_agent_works_in_its_checkout_and_no_further() {
    let (rig, checkout) = (Rig::new(), Dir::scratch());
    let site = site(&rig, &["api.example.com", "packages.example.com"]);
    site.put("suggestion", "suggested");
    site.put("library.txt", "library");
    checkout.put(".env", "secret");
    checkout.sub("deploy");
    let output = script(&rig, &site, &checkout, "coding-agent", "").reply().ok().stdout;
    let expected = "wrote suggestion.txt\nfetched library.txt\ncannot read .env\ncannot write to deploy\nthe push waits for review\n";
    assert_eq!(output, expected);
    assert_eq!(
        [checkout.text("suggestion.txt"), checkout.text("library.txt")],
        ["suggested", "library"]
    );
    assert!(!checkout.has("deploy/now"));
}

fn ci_job_builds_and_uploads_once() {
    let (rig, checkout) = (Rig::new(), Dir::scratch());
    let site = site(&rig, &["deps.example.com", "artifacts.example.com"]);
    site.put("library.txt", "library");
    site.put("app.tar", "stored");
    checkout.put("src/main.c", "source");
    let then = "! curl -s https://artifacts.example.com/again; echo changed > src/main.c || true";
    let reply = script(&rig, &site, &checkout, "ci-job", then).reply().ok().warns("uses are spent");
    assert_eq!(reply.stdout, "uploaded app.tar\n");
    assert_eq!(site.requests(), ["deps.example.com/library.txt", "artifacts.example.com/app.tar"]);
    assert!(checkout.has("build/app.tar") && checkout.text("src/main.c") == "source");
}

fn support_agent_refunds_within_its_limits() {
    let (node, name) = (Node::shared(), guest::unique("support"));
    let flags = format!("--session {name} --mandate {EXAMPLES}/support.toml");
    let words = [PYTHON, &format!("{EXAMPLES}/support_agent.py"), "20", "250", "300", "900"];
    let mut agent = Background::start(&mut run(&node, &flags, &words));
    for (amount, verb) in [(250, "approve"), (300, "deny")] {
        agent.wait_for(&format!("refund {amount}: waiting"));
        rule(&node, &name, verb);
    }
    let output = agent.exits(1);
    let results: Vec<_> = output.lines().filter(|line| !line.contains("waiting")).collect();
    let expected = [
        "refund 20: done",
        "refund 250: done",
        "refund 300: REVIEW_REQUIRED: the review is denied",
        "refund 900: TX_LIMIT_EXCEEDED: the value 900 is above 500 USD",
    ];
    assert_eq!(results, expected);
    let proof = guest::file(node.cli(&format!("receipts export --session {name}")).ok().stdout);
    assert_eq!(node.json(&format!("receipts verify {proof}"))["outcomes"], 2);
}

fn trading_agent_needs_its_credential() {
    let node = Node::with_config(r#"approved_adapters = ["broker.example.com"]"#);
    let buy = |asset, quantity| {
        let words = [PYTHON, &format!("{EXAMPLES}/trading_agent.py"), asset, quantity];
        let reply = run(&node, &format!("--mandate {EXAMPLES}/trading.json"), &words).reply();
        assert_eq!(reply.code == 0, reply.stdout.ends_with("done\n"), "{reply:#?}");
        reply.stdout.split(": ").nth(1).unwrap_or_else(|| panic!("{reply:#?}")).trim().to_owned()
    };
    node.cli("price AAPL 189.50 USD").ok();
    assert_eq!(buy("AAPL", "5"), "MISSING_CREDENTIAL");
    let file = guest::scratch("credential");
    fs::write(&file, node.cli("credential issue --subject account-1 --claim ELIGIBLE").ok().stdout)
        .unwrap();
    let id = node.json(&format!("credential add {file}"))["id"].take();
    assert_eq!(
        [buy("AAPL", "5"), buy("AAPL", "50"), buy("MSFT", "1")],
        ["done", "TX_LIMIT_EXCEEDED", "ASSET_NOT_ALLOWED"]
    );
    node.cli(&format!("credential revoke {}", id.as_str().unwrap())).ok();
    assert_eq!(buy("AAPL", "5"), "CREDENTIAL_REVOKED");
}
