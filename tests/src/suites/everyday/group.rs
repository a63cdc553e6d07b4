//! Members of the group, who use no sudo.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixListener;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use pass_tests::{Node, Pass, Receipts, Reply, Run, Server, Test, guest, sh, test};
use serde_json::{Value, json};

use crate::suites::files::rig::Dir;

const CEILING: &str = r#"
denyRead = "${HOME}/private"
prohibited = [{ net = "127.0.0.66:8080" }]
secrets = "LISTED@listed.test"
allow = [
  { write = "${HOME}" },
  { net = ["127.0.0.0/24:8080", "*:443"] },
  { net = "127.0.1.0/24:8080", uses = 1 },
  { action = "refund", limits = { perTransaction = 10 } },
]"#;

pub fn tests() -> Vec<Test> {
    let tests = [
        test(member_runs_as_themselves_with_their_own_environment),
        test(nothing_takes_a_member_past_the_ceiling),
        test(ceiling_bounds_programs_sockets_and_time_and_holds_no_review),
        test(ceiling_must_exist_and_its_expiry_and_credentials_hold).on_demand(),
        test(members_update_reinstates_nothing).on_demand(),
        test(gateway_dials_with_the_members_rights).on_demand(),
        test(members_updates_count_towards_the_quota),
        test(member_sees_approves_and_revokes_only_their_own),
        test(daemon_lends_a_member_none_of_its_rights),
    ];
    tests.map(Test::on_one_kernel).into()
}

struct User {
    name: String,
    ids: String,
    home: Dir,
    node: Node,
}

impl User {
    fn new(is_member: bool) -> Self {
        Self::on("group", CEILING, is_member)
    }

    fn on(node: &str, ceiling: &str, is_member: bool) -> Self {
        let node = Node::shared_with(node, |node| {
            fs::create_dir_all(node.path("etc/secrets")).unwrap();
            for (name, text) in [
                ("ceiling.toml", ceiling),
                ("secrets/LISTED", "dummy-1"),
                ("secrets/UNLISTED", "dummy-2"),
            ] {
                fs::write(node.path(&format!("etc/{name}")), text).unwrap();
            }
            append("/etc/group", "pass-agent:x:4000:");
            if guest::is_under_landlock() { "mode = 'landlock'".into() } else { String::new() }
        });
        let (name, home) = (guest::unique("user"), Dir::scratch());
        let uid = (10_000..)
            .find(|uid| File::create_new(format!("/tmp/pass-tests/uid-{uid}")).is_ok())
            .unwrap();
        append("/etc/passwd", &format!("{name}:x:{uid}:{uid}::{home}:/bin/sh"));
        home.sh(&format!("mkdir work private; chown -R {uid}:{uid} .; chmod 700 ."));
        let ids =
            format!("--reuid {uid} --regid {uid} --groups {}", if is_member { 4000 } else { 4001 });
        Self { name, ids, home, node }
    }

    fn program(&self, words: &str) -> Command {
        let mut command = Command::new("setpriv");
        command
            .args(self.ids.split(' '))
            .args(words.split_whitespace())
            .current_dir(self.home.path("work"));
        command
            .env("HOME", self.home.to_string())
            .env("PATH", format!("{}:/usr/bin", self.home.path("bin")));
        command
    }

    fn command(&self, args: &str) -> Command {
        self.program(&format!("{} --root {} {args}", guest::AGENT, self.node.root))
    }

    fn cli(&self, args: &str) -> Reply {
        self.command(args).reply()
    }

    /// A session under the user's own name, whose shell takes [`Shell::exits`].
    fn shell(&self, flags: &str) -> Shell {
        let mut run = self.command(&format!("run --session {} {flags} -- sh", self.name));
        let mut shell = Shell(run.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
        assert_eq!(shell.exits("true"), 0);
        shell
    }

    /// A call that the command line would not make.
    fn post(&self, path: &str, body: Value) -> String {
        let curl = format!(
            "curl -sS --unix-socket {}/run/admin.sock http://localhost/v1/{path} -d",
            self.node.root
        );
        self.program(&curl).arg(body.to_string()).reply().ok().stdout
    }
}

struct Shell(Child);

impl Shell {
    fn exits(&mut self, script: &str) -> i32 {
        writeln!(self.0.stdin.as_mut().unwrap(), "{script} >/dev/null; echo $?").unwrap();
        let mut status = String::new();
        BufReader::new(self.0.stdout.as_mut().unwrap()).read_line(&mut status).unwrap();
        status.trim().parse().unwrap()
    }

    fn reaches(&mut self, server: &Server) -> bool {
        let before = server.arrivals();
        let succeeded = self.exits(&format!("curl -s http://{server}/")) == 0;
        assert_eq!(server.arrivals(), before + usize::from(succeeded));
        succeeded
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}

fn append(file: &str, line: &str) {
    File::options()
        .append(true)
        .open(file)
        .unwrap()
        .write_all(format!("{line}\n").as_bytes())
        .unwrap();
}

fn member_runs_as_themselves_with_their_own_environment() {
    let (user, server) = (User::new(true), Server::http("127.0.0.11:8080"));
    let script = format!(
        "#!/bin/sh\nid -un >made; echo $MINE; curl -sS http://{server}/; touch ../beside; cat /proc/self/cgroup\n"
    );
    user.home.program("bin/agent", script);
    let reply = user
        .command(&format!("run --write . --net {server} -- agent"))
        .env("MINE", "kept")
        .reply()
        .ok();
    assert!(reply.stdout.starts_with("kept\nhello\n"), "{reply:#?}");
    assert_eq!(user.home.text("work/made"), format!("{}\n", user.name));
    assert!(!user.home.has("beside"));
    let callers = fs::read_to_string("/proc/self/cgroup").unwrap();
    assert!(
        reply.stdout.contains(&format!("{}/pass-agent-", callers.lines().last().unwrap())),
        "{reply:#?}"
    );

    let stranger = User::new(false);
    stranger.cli("run --write . -- touch made").exits(125).warns("group pass-agent");
    assert!(!stranger.home.has("work/made"));
}

/// Promises 1 and 2.
fn nothing_takes_a_member_past_the_ceiling() {
    let user = User::new(true);
    let [above, prohibited, counted] =
        ["127.0.2.1:8080", "127.0.0.66:8080", "127.0.1.1:8080"].map(Server::http);
    let wide = guest::file(format!("allow = [{{ net = '{above}' }}]"));
    user.home.put(".ssh/id_test", "dummy");
    for (flags, why) in [
        (format!("--net {above}"), "ceiling"),
        (format!("--mandate {wide}"), "ceiling"),
        (format!("--net {prohibited}"), "prohibit"),
        ("--net 127.0.0.0/24:8080".into(), "prohibit"),
        ("--write /var/tmp".into(), "ceiling"),
        ("--read ../.ssh".into(), "ceiling"),
        ("--read ../private".into(), "prohibit"),
        ("--observe".into(), "ceiling"),
        ("--network-only".into(), "ceiling"),
        ("--user root".into(), "sudo"),
        ("--secret UNLISTED@listed.test".into(), "ceiling"),
        ("--secret LISTED@other.test".into(), "ceiling"),
        (format!("--mandate {}", guest::file("subject = 'root'\nallow = []")), "own account"),
    ] {
        assert_eq!(user.cli(&format!("run {flags} -- echo ran")).exits(125).warns(why).stdout, "");
    }
    if !guest::is_under_landlock() {
        assert_eq!(user.cli("run --landlock -- echo ran").exits(125).warns("full mode").stdout, "");
    }
    let base = user.post("sessions", json!({"base": [{"write": "/var/tmp"}]}));
    assert!(base.contains("cannot have write /var/tmp"), "{base}");

    let (mut shell, name) =
        (user.shell(&format!("--net {counted} --uses 5 --secret LISTED@listed.test")), &user.name);
    assert!(shell.reaches(&counted) && !shell.reaches(&counted));
    let issue = |flags: &str| {
        Pass::new(user.cli(&format!("issue --session {name} {flags}")).ok().stdout).path
    };
    let present =
        |flags: String| user.cli(&format!("present {} --session {name} --json", issue(&flags)));
    present(format!("--net {above}")).blocked("ACTION_NOT_ALLOWED");
    present(format!("--net {counted}")).blocked("BUDGET_EXHAUSTED");
    assert!(!shell.reaches(&above) && !shell.reaches(&counted) && !shell.reaches(&prohibited));
    assert_eq!(user.cli("review list --json").ok().json_lines().len(), 0);
    for (value, status) in [(10, 0), (11, 3)] {
        let action = guest::file(json!({"action": "refund", "value": value}).to_string());
        user.cli(&format!(
            "commit {} {action} --session {name}",
            issue(&format!("--action {action}"))
        ))
        .exits(status);
    }
}

fn ceiling_bounds_programs_sockets_and_time_and_holds_no_review() {
    let ceiling = r#"allow = [
      { write = "${HOME}" },
      { exec = ["/usr/bin/dash", "/usr/bin/curl", "/usr/bin/true"] },
      { net = "127.0.0.13:8080", ttl = "10s" },
    ]"#;
    let (user, server) = (User::on("narrow", ceiling, true), Server::http("127.0.0.13:8080"));
    let (outside, inside) = (guest::scratch("socket"), user.home.path("socket"));
    let _listeners = [&outside, &inside].map(|path| UnixListener::bind(path).unwrap());
    user.cli(&format!("run --unix {inside} -- true")).ok();
    for flags in [format!("--unix {outside}"), "--exec /usr/bin/touch".into()] {
        user.cli(&format!("run {flags} -- true")).exits(125).warns("ceiling");
    }

    let mut shell = user.shell(&format!("--write . --net {server}"));
    assert!(shell.reaches(&server));
    assert!(shell.exits("touch made") != 0 && !user.home.has("work/made"));
    std::thread::sleep(Duration::from_secs(10));
    assert!(!shell.reaches(&server));

    fs::write(user.node.path("etc/ceiling.toml"), "review = [{ net = '127.0.0.13:8080' }]")
        .unwrap();
    user.node.cli("config check").exits(1).warns("nothing to review");
    user.cli("run -- true").exits(125).warns("nothing to review");
}

/// Promise 13.
fn ceiling_must_exist_and_its_expiry_and_credentials_hold() {
    let (user, server) = (User::on("changing", "", true), Server::http("127.0.0.14:8080"));
    let (file, flag) = (user.node.path("etc/ceiling.toml"), format!("--net {server}"));
    let set = |terms: &str| fs::write(&file, format!("{terms}\nallow = {{ net = '{server}' }}"));
    let fetch = |path: &str| user.cli(&format!("run {flag} -- curl -s {server}/{path}"));
    fs::remove_file(&file).unwrap();
    assert_eq!(user.cli("run -- echo ran").exits(125).warns("ceiling").stdout, "");

    set("expires = '2020-01-01T00:00:00Z'").unwrap();
    fetch("expired").fails().warns("expired");
    set("expires = '2200-01-01T00:00:00Z'").unwrap();
    fetch("in-time").ok();

    set("requiredCredentials = 'TRAINED'").unwrap();
    let certify = |subject: &str| {
        let issue = format!("credential issue --subject {subject} --claim TRAINED");
        user.node
            .json(&format!("credential add {}", guest::file(user.node.cli(&issue).ok().stdout)))
    };
    certify("someone-else");
    fetch("untrained").fails().warns("TRAINED");
    let (credential, mut shell) = (certify(&user.name), user.shell(&flag));
    assert!(shell.reaches(&server));
    user.node.cli(&format!("credential revoke {}", credential["id"].as_str().unwrap())).ok();
    assert!(!shell.reaches(&server));
    assert_eq!(server.requests(), ["GET /in-time", "GET /"]);
}

fn members_update_reinstates_nothing() {
    let (user, server) = (User::new(true), Server::http("127.0.0.15:8080"));
    let (mandate, name) = (guest::file(format!("allow = {{ net = '{server}' }}")), &user.name);
    let mut shell = user.shell(&format!("--mandate {mandate}"));
    assert!(shell.reaches(&server));
    user.node.cli(&format!("revoke --session {name}")).ok();
    let update = format!("session update {name} --mandate {mandate}");
    // Under `--landlock` no session takes a new mandate.
    let is_taken = !guest::is_under_landlock();
    assert_eq!((user.cli(&update).code == 0, shell.reaches(&server)), (is_taken, false));
    assert_eq!((user.node.cli(&update).code == 0, shell.reaches(&server)), (is_taken, is_taken));
}

/// Promise 14. A routing rule for the account stands for a firewall's.
fn gateway_dials_with_the_members_rights() {
    let (barred, other, server) =
        (User::new(true), User::new(true), Server::http("127.0.0.16:8080"));
    // The rule for local addresses comes first, unless it is moved.
    sh(&format!(
        "uid=$(id -u {}); ip rule add pref 1 uidrange $uid-$uid to 127.0.0.16 prohibit
        ip rule add pref 2 table local; ip rule del pref 0",
        barred.name
    ));
    let status = |user: &User, path: &str| {
        let mut run = user.command("run --http");
        run.arg(format!("GET http://{server}/*"));
        run.args(["--", "curl", "-sw", "%{http_code}", &format!("{server}/{path}")]).reply().stdout
    };
    let (refusal, answer) = (status(&barred, "barred"), status(&other, "other"));
    assert!(refusal.ends_with("502") && answer == "hello\n200", "{refusal} {answer}");
    assert_eq!(server.requests(), ["GET /other"]);
}

fn members_updates_count_towards_the_quota() {
    let user = User::on("quota", CEILING, true);
    let config = user.node.path("etc/config.toml");
    append(&config, "\nsession_quota = '200kB'");
    guest::signal(user.node.json("status")["pid"].as_u64().unwrap() as u32, libc::SIGHUP);
    let (_shell, update) = (user.shell(""), json!({"predicates": {"long": "x".repeat(15_000)}}));
    let post = || user.post("sessions/update", json!({"session": user.name, "update": update}));
    let accepted = (0..30).take_while(|_| !post().contains("session_quota")).count();
    assert!((5..15).contains(&accepted), "{accepted}");
}

fn member_sees_approves_and_revokes_only_their_own() {
    let (owner, other, server) =
        (User::new(true), User::new(true), Server::http("127.0.0.12:8080"));
    let (mut shell, _theirs, name) = (owner.shell(""), other.shell(""), &owner.name);
    assert!(!shell.reaches(&server));
    let review = owner.cli("review list --json").ok().json();
    let id = review["item"]["id"].as_str().unwrap();

    assert_eq!(other.cli("review list --json").ok().stdout, "");
    let ruling =
        json!({"review_id": id, "action_hash": review["item"]["action_hash"], "decision": "once"});
    assert!(other.post("rulings/root", ruling).contains("you have no review"));
    assert!(!shell.reaches(&server));
    owner.cli(&format!("review approve {id} --for-session")).ok();
    assert!(shell.reaches(&server));

    let listed = owner.cli("session list --json").ok().json();
    let [session, pass] =
        [&listed["id"], &listed["grants"][0]["pass_id"]].map(|id| id.as_str().unwrap());
    assert_eq!(other.cli("session list --json").ok().json()["name"], other.name);
    for attempt in [
        format!("revoke {pass}"),
        format!("revoke --session {name}"),
        format!("revoke --session {session}"),
        "revoke --epoch".into(),
        format!("revoke --identity {name}"),
        format!("session close {name}"),
        format!("session update {name} --epoch 9"),
        format!("issue --session {name} --net {server}"),
        format!("check --session {name} --net {server}"),
    ] {
        other.cli(&attempt).exits(1);
    }
    assert!(shell.reaches(&server));
    let receipts = |user: &User| {
        Receipts(user.cli("receipts list --json").ok().json_lines()).with("target", &server)
    };
    assert_eq!((receipts(&owner).committed().count(), receipts(&other).count()), (2, 0));

    owner.cli(&format!("revoke {pass}")).ok();
    assert!(!shell.reaches(&server));
}

fn daemon_lends_a_member_none_of_its_rights() {
    let (user, other) = (User::new(true), User::new(true));
    let secret = other.home.program("work/secret", "-----BEGIN dummy secret\n");
    let digest = sh(&format!("sha256sum {secret}"));
    let refusal = user
        .cli(&format!("run --exec {secret}@sha256:{:064} -- true", 0))
        .exits(125)
        .warns("ermission denied");
    assert!(!refusal.stderr.contains(&digest[..64]));

    let mut run = user.command("run --secret LISTED@listed.test -- sh -c");
    let bundle = run.arg("cat $SSL_CERT_FILE").env("SSL_CERT_FILE", &secret).reply().ok().stdout;
    assert!(bundle.contains("CERTIFICATE") && !bundle.contains("dummy secret"));

    let (daemon, log) = (user.node.json("status")["pid"].clone(), user.node.path("lib/log"));
    let segment = sh(&format!(
        "find /proc/{daemon}/fd -lname '{log}/*.jsonl' -printf '/proc/self/fd/%f' -quit"
    ));
    let bundle = run.env("SSL_CERT_FILE", &segment).reply().ok().stdout;
    assert!(!segment.is_empty() && !bundle.contains("snapshot"));

    let (cgroup, _shell) = (pass_tests::Cgroup::create().path, user.shell(""));
    user.cli(&format!("session open theirs --cgroup {cgroup}")).exits(1).warns("only root");
    let victim = other.shell("");
    let moved = user.post("sessions/join", json!({"session": user.name, "pid": victim.0.id()}));
    assert!(moved.contains("only the child"), "{moved}");
}
