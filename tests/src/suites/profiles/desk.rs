//! A developer's account: a home with tools in it, and a project.

use std::fs::{self, File};
use std::io::Write as _;
use std::net::{SocketAddr, TcpListener};
use std::process::{self, Command, Stdio};

use pass_tests::{Node, Receipts, Reply, Run, guest, sh};

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Full,
    Landlock,
}

pub struct Desk {
    pub user: String,
    pub home: String,
    /// Where commands start. At first it is `~/project`.
    pub directory: String,
    pub node: Node,
    mode: Mode,
    is_member: bool,
    variables: Vec<(String, String)>,
}

/// A path among the tools that `.needing("toolchains")` provides.
pub fn tool(path: &str) -> String {
    let all = guest::cached("toolchains");
    // They lie in the home of whoever runs the tests.
    sh(&format!(
        "for at in $(realpath {all} {all}/*); do
            until [ $at = / ]; do [ -n \"$(find $at -maxdepth 0 -perm -o+x)\" ] || chmod o+x $at; at=$(dirname $at); done
        done"
    ));
    format!("{all}/{path}")
}

/// For a server that cannot be given a socket.
pub fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// Adds an account, and returns its name and home.
fn account() -> (String, String) {
    let (user, home, id) = (guest::unique("dev"), guest::scratch("home"), 100_000 + process::id());
    for (file, line) in [
        ("passwd", format!("{user}:*:{id}:{id}::{home}:/bin/sh\n")),
        ("group", format!("{user}:x:{id}:\n")),
    ] {
        let mut file = File::options().append(true).open(format!("/etc/{file}")).unwrap();
        file.write_all(line.as_bytes()).unwrap();
    }
    sh(&format!("install -d -o {id} -g {id} {home} {home}/project"));
    (user, home)
}

impl Desk {
    pub fn new(mode: Mode) -> Self {
        Self::on(Node::shared(), mode)
    }

    pub fn on(node: Node, mode: Mode) -> Self {
        let (user, home) = account();
        let variables = [("PATH", "/usr/bin:/bin"), ("HOME", &home), ("LANG", "C.UTF-8")];
        let variables = variables.map(|(name, value)| (name.into(), value.into())).into();
        let directory = format!("{home}/project");
        Self { user, home, directory, node, mode, is_member: false, variables }
    }

    /// One who uses no sudo, under a ceiling that the test writes.
    pub fn of_member(mode: Mode) -> Self {
        Self { is_member: true, ..Self::on(Node::with_config("group = 'users'"), mode) }
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.variables.push((name.into(), value.into()));
    }

    /// Puts links to `programs` in a directory of the home, and that on `PATH`.
    pub fn install(&mut self, directory: &str, programs: &[(&str, &str)]) {
        let directory = format!("{}/{directory}", self.home);
        let links =
            programs.iter().map(|(name, real)| format!("; ln -s {real} {directory}/{name}"));
        self.sh(&format!("mkdir -p {directory}{}", links.collect::<String>()));
        self.variables[0].1.insert_str(0, &format!("{directory}:"));
    }

    /// A script of the user's, outside every session and not yet started.
    pub fn unconfined(&self, script: &str) -> Command {
        let (mut command, user) = (self.command("setpriv"), &self.user);
        command.args(["--reuid", user, "--regid", user, "--clear-groups", "sh", "-ec", script]);
        command
    }

    /// Runs such a script, which must succeed.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.unconfined(script).reply().ok().stdout
    }

    /// `pass-agent run --fail-on-deny FLAGS -- sh -ec SCRIPT` as the user, not yet started.
    pub fn confined(&self, flags: &str, script: &str) -> Command {
        let (mut command, user) = (self.command("setpriv"), self.user.as_str());
        let run = [&self.node.program, "--root", &self.node.root, "run", "--fail-on-deny"];
        if self.is_member {
            command.args(["--reuid", user, "--regid", user, "--groups", "users"]).args(run);
        } else {
            command.args(run).args(["--user", user]);
        }
        command.args((self.mode == Mode::Landlock).then_some("--landlock"));
        command.args(flags.split_whitespace()).args(["--", "sh", "-ec", script]);
        command
    }

    pub fn run(&self, flags: &str, script: &str) -> Reply {
        self.confined(flags, script).reply()
    }

    pub fn read(&self, path: &str) -> String {
        let path = format!("{}/{path}", self.home);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {path}: {error}"))
    }

    pub fn denials(&self, session: &str) -> Receipts {
        let listed = self.node.cli(&format!("receipts list --session {session} --json"));
        Receipts(listed.ok().json_lines()).denied()
    }

    /// With the whole home granted, none of these paths in it can be changed or moved away.
    #[track_caller]
    pub fn assert_fixed(&self, profile: &str, paths: &[&str]) {
        let list = paths.join(" ");
        let look = || self.sh(&format!("cd; stat -c '%N %i %s' {list}"));
        let before = look();
        let script = format!(
            "cd; echo granted > note
            for path in {list}; do
                ln -sf /bin/false $path || rm -f $path || mv ${{path%/*}} moved || mv ${{path%%/*}} moved || :
            done"
        );
        self.run(&format!("--profile {profile} --write {}", self.home), &script);
        assert_eq!((self.read("note"), look()), ("granted\n".into(), before));
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(self.variables.clone());
        command.current_dir(&self.directory).stdin(Stdio::null());
        command
    }
}
