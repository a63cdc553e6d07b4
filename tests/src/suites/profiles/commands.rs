//! `profile`, `init`, `--fail-on-deny`, and a login that listens.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Stdio;
use std::time::Duration;

use pass_tests::{Node, Run, Server, Test, guest, sh, test};

use super::desk::{Desk, Mode};

in_both_modes!(
    login_listens_on_a_random_port_with_one_flag,
    mandate_from_init_runs_with_every_profile
);

pub fn tests() -> Vec<Test> {
    let quick = [
        test(each_profile_prints_as_a_mandate).on_any_kernel(),
        test(init_goes_by_the_project_and_replaces_nothing).on_any_kernel(),
        test(fail_on_deny_fails_only_what_would_have_passed).on_any_kernel(),
    ];
    quick.into_iter().chain(in_both_modes()).collect()
}

fn names(node: &Node) -> Vec<String> {
    let listed = node.cli("profile --json").ok().json_lines();
    listed.iter().map(|profile| profile["name"].as_str().unwrap().into()).collect()
}

fn each_profile_prints_as_a_mandate() {
    let node = Node::shared();
    let names = names(&node);
    assert_eq!(
        names,
        ["browser", "claude-code", "codex", "git-ssh", "go", "node", "python", "rust"]
    );
    for name in names {
        let file = guest::file(node.cli(&format!("profile {name}")).ok().stdout);
        node.command(&format!("mandate check {file}")).env("HOME", "/root").reply().ok();
    }
    node.cli("profile cobol").fails().warns("name one of browser, claude-code");
}

fn init_goes_by_the_project_and_replaces_nothing() {
    let (node, project) = (Node::shared(), guest::scratch("project"));
    sh(&format!(
        "mkdir -p {project}/bin; cd {project}; touch Cargo.toml go.mod; ln -s /bin/true bin/codex"
    ));
    let cli = |args: &str| {
        let mut command = node.command(args);
        command
            .current_dir(&project)
            .env("PATH", format!("{project}/bin"))
            .env("HOME", "/root")
            .reply()
    };
    let written = || fs::read_to_string(format!("{project}/pass-agent.toml")).unwrap();
    cli("init --profile cobol").fails();
    cli("init").ok();
    let first = written();
    assert!(first.contains(r#"profiles = ["codex", "rust", "go"]"#), "{first}");
    cli("mandate check pass-agent.toml").ok();
    cli("init --profile node").fails().warns("--out");
    assert_eq!(written(), first);
}

fn fail_on_deny_fails_only_what_would_have_passed() {
    let (node, server) = (Node::shared(), Server::http("127.0.0.1"));
    let fetch = format!("busybox wget -qO- http://{server}/");
    node.run(&format!("--fail-on-deny --net {server}"), &fetch).ok();
    node.run("", &format!("{fetch}; exit 0")).ok();
    node.run("--fail-on-deny", &format!("{fetch}; exit 0")).exits(3);
    node.run("--fail-on-deny", &format!("{fetch}; exit 7")).exits(7);
    assert_eq!(server.arrivals(), 1);
}

fn mandate_from_init_runs_with_every_profile(mode: Mode) {
    let desk = Desk::new(mode);
    desk.sh(&format!("{} init --profile {}", guest::AGENT, names(&desk.node).join(",")));
    let flags = "--mandate pass-agent.toml";
    desk.run(flags, "echo token > $CODEX_HOME/auth.json; touch $CARGO_HOME/file file").ok();
    let login = ".local/state/pass-agent/codex/auth.json";
    assert_eq!((desk.read(login), desk.read("project/file")), ("token\n".into(), String::new()));
    assert_eq!(desk.run("--profile claude-code", &format!("cat ~/{login}")).fails().stdout, "");

    // Or the session could widen the next one.
    let before = desk.read("project/pass-agent.toml");
    desk.run(flags, "echo >> pass-agent.toml || mv pass-agent.toml moved").fails();
    assert_eq!(desk.read("project/pass-agent.toml"), before);
}

fn login_listens_on_a_random_port_with_one_flag(mode: Mode) {
    const LOGIN: &str = r#"perl -MIO::Socket::INET -e '$| = 1;
        $server = IO::Socket::INET->new(LocalAddr => "127.0.0.1", Listen => 1);
        print "127.0.0.1:", $server->sockport, "\n";
        print scalar readline $server->accept'"#;
    let desk = Desk::new(mode);
    let visit = |flags: &str| {
        let mut login = desk.confined(flags, &format!("exec {LOGIN}"));
        let mut login = login.stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(login.stdout.take().unwrap()).lines().map(Result::unwrap);
        let address: SocketAddr = lines.next().unwrap().parse().unwrap();
        match TcpStream::connect_timeout(&address, Duration::from_secs(2)) {
            Ok(mut browser) => browser.write_all(b"GET /callback?code=dummy\n").unwrap(),
            Err(_) => guest::signal(login.id(), libc::SIGTERM),
        }
        (lines.next(), login.wait().unwrap().success())
    };
    assert_eq!(
        visit("--profile claude-code --listen *"),
        (Some("GET /callback?code=dummy".into()), true)
    );
    assert_eq!(visit("--profile claude-code"), (None, false));
}
