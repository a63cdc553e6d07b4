//! From an observed run to a mandate that holds.

use std::fs;

use pass_tests::{DENIED, Node, Receipts, Run, Server, Test, guest, sh, test};

use super::rig::{LOCAL, run};
use crate::suites::files::rig::Dir;
use crate::suites::names::rig::{Rig, https::Site};

pub fn tests() -> Vec<Test> {
    vec![
        test(build_and_install_run_again_under_the_learned_mandate)
            .on_demand()
            .on_one_kernel()
            .deadline(400),
        test(learn_proposes_a_change_that_the_mandate_can_include).on_any_kernel(),
    ]
}

fn build_and_install_run_again_under_the_learned_mandate() {
    const WHEEL: &str = "demo-1.0-py3-none-any.whl";
    let rig = Rig::new();
    let (index, other) = (rig.host("packages"), rig.host("other"));
    let site = Site::new(&rig.address, &[&index, &other]);
    site.put("demo-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n");
    site.put(
        "demo-1.0.dist-info/WHEEL",
        "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    );
    site.put("demo-1.0.dist-info/RECORD", "");
    (0..100).for_each(|number| site.put(&format!("demo/part{number}.py"), ""));
    site.put("simple/demo/index.html", format!("<!DOCTYPE html><a href=\"/{WHEEL}\">{WHEEL}</a>"));
    sh(&format!("cd {}; zip -qr {WHEEL} demo-1.0.dist-info demo", site.root));

    let makefile = format!(
        "all: build/hello vendor\n\tbuild/hello\n\
         build/hello: hello.c\n\tmkdir -p build\n\tgcc -o $@ $<\n\
         vendor:\n\tpython3 -m pip install -q demo --prefix vendor --no-compile --no-cache-dir \
         --disable-pip-version-check --index-url https://{index}/simple --cert {}\n",
        site.ca
    );
    // Each run has a fresh checkout in another place, as in CI.
    let in_checkout = |flags: &str, script: &str| {
        let checkout = Dir::scratch();
        checkout.put("hello.c", "int puts(const char *);\nint main(void) { puts(\"built\"); }\n");
        checkout.put("Makefile", &makefile);
        let mut command = run(&rig.node, flags, &["sh", "-c", script]);
        (
            command.env("PIP_CONFIG_FILE", "/dev/null").current_dir(checkout.to_string()).reply(),
            checkout,
        )
    };
    let build = |session: &str, flags: &str| {
        let (reply, checkout) = in_checkout(&format!("--session {session} {flags}"), "make -s");
        assert_eq!(reply.ok().stdout, "built\n");
        assert_eq!(checkout.sh("find vendor -name 'part*.py' | wc -l"), "100\n");
        Receipts(
            rig.node
                .cli(&format!(
                    "receipts list --session {session} --lane observed,slow,block --json"
                ))
                .ok()
                .json_lines(),
        )
    };

    let (first, second) = (guest::unique("observed"), guest::unique("enforced"));
    assert!(build(&first, "--observe").count() > 100);
    let mandate = rig.node.cli(&format!("learn --session {first}")).ok().stdout;
    println!("{mandate}");
    assert!(mandate.lines().count() < 40 && mandate.contains(&format!("net = \"{index}:443\"")));
    let flags = format!("--mandate {}", guest::file(&mandate));
    let mut denied = build(&second, &flags).0;
    // libc tries nscd's socket where there is one, and does without. `run` does not report that either.
    denied.retain(|receipt| !receipt["target"].as_str().unwrap().contains("/nscd/"));
    assert!(denied.is_empty(), "{denied:#?}");

    let requests = site.requests();
    let (reply, checkout) =
        in_checkout(&flags, &format!("{} https://{other}/; echo > hello.c", site.curl()));
    reply.fails().warns(&format!("denied connect {other}:443"));
    assert!(site.requests() == requests && checkout.text("hello.c").contains("built"));
}

fn learn_proposes_a_change_that_the_mandate_can_include() {
    let (node, [known, added, prohibited]) = (Node::shared(), [LOCAL; 3].map(Server::tcp));
    let engine = Server::tcp("127.8.1.1:2375");
    let observing = node.session("--observe");
    let mut probe = observing.probe();
    [&known, &added, &prohibited, &engine]
        .iter()
        .for_each(|server| _ = probe.tcp(server.address, "observed").unwrap());
    let (existing, learn) =
        (guest::scratch("mandate"), format!("learn --session {}", observing.name));
    let rules = format!("allow = {{ net = '{known}' }}\nprohibited = {{ net = '{prohibited}' }}\n");
    fs::write(&existing, &rules).unwrap();

    let change = node.cli(&format!("{learn} --mandate {existing}")).ok().stdout;
    let parts = [
        "not enforcing",
        &format!("\n  {{ net = \"{added}\", uses = 20 }}"),
        &format!("\n# {{ net = \"{engine}\" }}"),
    ];
    assert!(
        parts.iter().all(|part| change.contains(part)) && !change.contains(&known.to_string()),
        "{change}"
    );
    fs::write(&existing, format!("{rules}include = '{}'", guest::file(change))).unwrap();
    let mut probe = node.session(&format!("--mandate {existing}")).probe();
    [&known, &added].iter().for_each(|server| _ = probe.tcp(server.address, "enforced").unwrap());
    assert_eq!(
        [prohibited.address, engine.address].map(|to| probe.tcp(to, "enforced")),
        [DENIED; 2]
    );
    added.assert_received(&["observed", "enforced"]);
    engine.assert_received(&["observed"]);

    assert_eq!(node.json(&format!("{learn} --mandate {existing}"))["allow"], serde_json::json!([]));
    node.cli("learn --session mistyped").exits(1).warns("no session \"mistyped\"");
    node.cli(&format!("{learn} --mandate {}", guest::file("allow = 7 7"))).exits(1).warns("line 1");
}
