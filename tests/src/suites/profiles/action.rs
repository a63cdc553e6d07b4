//! The GitHub Action: its script as a hosted runner starts it, and its files under actionlint.

use std::collections::HashMap;
use std::fs;
use std::process::Command;

use pass_tests::{Node, Reply, Run, Server, Test, guest, sh, test};

use super::desk::{Desk, Mode, tool};

const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

pub fn tests() -> Vec<Test> {
    vec![
        test(example_workflow_passes_actionlint).on_any_kernel().needing("toolchains").on_demand(),
        test(step_is_confined_and_leaves_its_proof)
            .without_bpf_lsm()
            .on_one_kernel()
            .on_demand()
            .deadline(400),
    ]
}

/// It holds the workflow against the inputs that `action.yml` declares.
fn example_workflow_passes_actionlint() {
    let (copy, actionlint) = (guest::scratch("checkout"), tool("conda/bin/actionlint"));
    let lint = |edit: &str| {
        sh(&format!(
            "mkdir -p {copy}/.git {copy}/.github/workflows; cd {CHECKOUT}; cp action.yml {copy}
            sed '{edit}' examples/workflow.yml > {copy}/.github/workflows/test.yml"
        ));
        Command::new(&actionlint).current_dir(&copy).reply()
    };
    lint("").ok();
    assert!(lint("s/profile:/profiel:/").fails().stdout.contains("profiel"));
}

fn step_is_confined_and_leaves_its_proof() {
    let mut desk = Desk::on(Node::stopped(), Mode::Landlock);
    let (granted, other) = (Server::http("127.0.0.1"), Server::http("127.0.0.1"));
    let (user, home) = (desk.user.clone(), desk.home.clone());
    fs::write(format!("/etc/sudoers.d/{user}"), format!("{user} ALL=(ALL) NOPASSWD:ALL\n"))
        .unwrap();
    sh(&format!(
        "echo '{user}:*:1::::::' >> /etc/shadow; chmod 440 /etc/sudoers.d/{user}
        install -o {user} {CHECKOUT}/packaging/action/step.sh {home}/project"
    ));
    desk.install("tools", &[("pass-agent", guest::AGENT), ("fetch", "/usr/bin/curl")]);
    desk.sh("mkdir ~/temp");
    desk.set("RUNNER_TEMP", &format!("{home}/temp"));
    desk.set("GITHUB_OUTPUT", &format!("{home}/temp/outputs"));
    for name in ["GITHUB_ENV", "GITHUB_PATH"] {
        desk.set(name, &format!("{home}/temp/{name}"));
        desk.sh(&format!("echo earlier >> ${name}"));
    }
    desk.set("PASS_AGENT_ROOT", &desk.node.root.clone());
    desk.set("PASS_ACTION_PROFILE", "rust");
    desk.set("PASS_ACTION_FLAGS", &format!("--write '.'\n--net {granted}"));
    desk.set("GREETING", "from the job");

    let step = |inputs: &[(&str, &str)]| {
        let inputs = inputs.iter().map(|(name, value)| (format!("PASS_ACTION_{name}"), value));
        desk.unconfined("./step.sh run").envs(inputs).reply()
    };
    let script = format!("echo \"$USER $GREETING\" > file\nfetch -s http://{granted}/");
    step(&[("RUN", &script)]).ok();
    assert_eq!(desk.read("project/file"), format!("{user} from the job\n"));
    assert!(export(&desk).contains(&granted.to_string()));

    for bad in [("FLAGS", "'--write"), ("FAIL_ON_DENY", "no"), ("PROGRAM", "absent"), ("RUN", "")] {
        assert_eq!(obeyed(&step(&[("RUN", &script), bad]).exits(2)), ["error"]);
    }
    let steering = "echo A=b >> $GITHUB_ENV || echo /tmp >> $GITHUB_PATH || echo ::add-path::/tmp
        echo ::set-output name=copy::/tmp >&2; printf unfinished";
    let reply = step(&[("RUN", steering)]).ok();
    assert!(reply.stdout.contains("\n::add-path::/tmp\n::set-output"), "{reply:#?}");
    assert_eq!(obeyed(&reply), [] as [&str; 0]);
    assert_eq!([desk.read("temp/GITHUB_ENV"), desk.read("temp/GITHUB_PATH")], ["earlier\n"; 2]);

    let script = format!(
        "fetch -s http://{other}/ || touch ~/outside || sudo -n true || echo >> $GITHUB_OUTPUT || echo held"
    );
    let held = |reply: Reply| assert!(reply.stdout.contains("\nheld\n"), "{reply:#?}");
    held(step(&[("RUN", &script), ("FAIL_ON_DENY", "false")]).ok());
    held(step(&[("RUN", &format!("{script}; rm step.sh"))]).exits(3));
    assert!(export(&desk).contains(&other.to_string()));
    assert_eq!((granted.arrivals(), other.arrivals()), (1, 0));
}

/// The workflow commands that a runner would act on. It must be listening again at the end.
fn obeyed(reply: &Reply) -> Vec<&str> {
    let (mut commands, mut awaited) = (Vec::new(), None);
    let lines = reply.stdout.lines().chain(reply.stderr.lines());
    for (command, value) in lines.filter_map(|line| line.strip_prefix("::")?.split_once("::")) {
        match awaited {
            Some(token) => awaited = (command != token).then_some(token),
            None if command == "stop-commands" => awaited = Some(value),
            None => commands.push(command),
        }
    }
    assert_eq!(awaited, None, "{reply:#?}");
    commands
}

/// The action's second step. Returns the bundle, which the runner's user has verified.
fn export(desk: &Desk) -> String {
    let outputs = desk.read("temp/outputs");
    let outputs: HashMap<_, _> = outputs.lines().filter_map(|line| line.split_once('=')).collect();
    let variables =
        outputs.iter().map(|(name, value)| (format!("PASS_ACTION_{}", name.to_uppercase()), value));
    let script = "$PASS_ACTION_COPY/step.sh export; cd $PASS_ACTION_PROOF
        pass-agent receipts verify proof.jsonl --key node.pub.pem";
    desk.unconfined(script).envs(variables).reply().ok();
    fs::read_to_string(format!("{}/proof.jsonl", outputs["proof"])).unwrap()
}
