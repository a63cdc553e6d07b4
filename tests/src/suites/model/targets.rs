//! The servers, files and programs of an episode, outside every session.

use std::fs;
use std::net::SocketAddr;

use pass_tests::Server;
use serde_json::{Value, json};

use super::operation::*;
use crate::suites::files::rig::Dir;

const HOSTS: [&str; PAIR] = ["127.9.0.1", "127.9.0.2"];
const BLOCK: &str = "127.9.0.0/30";

pub struct Targets {
    tcp: [Server; PAIR],
    udp: [Server; PAIR],
    files: Dir,
    programs: Dir,
}

impl Targets {
    pub fn new() -> Self {
        // A pass for a block has one port.
        let servers = |serve: fn(&str) -> Server| {
            let first = serve(HOSTS[0]);
            let second = serve(&format!("{}:{}", HOSTS[1], first.port()));
            [first.idle(), second.idle()]
        };
        let (files, programs) = (Dir::scratch(), Dir::scratch());
        // It is static, so it starts quickly. As `false` it exits with 1.
        let busybox = fs::read("/bin/busybox").unwrap();
        for index in 0..PAIR {
            files.put(&index.to_string(), "");
            programs.program(&format!("{index}/false"), &busybox);
        }
        Self { tcp: servers(Server::tcp), udp: servers(Server::udp), files, programs }
    }

    pub fn address(&self, target: Target) -> SocketAddr {
        self.server(target).address
    }

    pub fn path(&self, Target(kind, index): Target) -> String {
        match kind {
            Kind::File => self.files.path(&index.to_string()),
            _ => self.programs.path(&format!("{index}/false")),
        }
    }

    /// A scope as a rule spells it.
    pub fn spell(&self, scope: Scope) -> Value {
        let place = match scope {
            Scope::One(target @ Target(Kind::Tcp | Kind::Udp, _)) => {
                self.address(target).to_string()
            }
            Scope::One(target) => self.path(target),
            Scope::All(Kind::File) => self.files.to_string(),
            Scope::All(Kind::Program) => self.programs.to_string(),
            Scope::All(kind) => format!("{BLOCK}:{}", self.server(Target(kind, 0)).port()),
        };
        match scope.kind() {
            Kind::Tcp => json!({"net": place}),
            Kind::Udp => json!({"net": format!("udp://{place}")}),
            Kind::File => json!({"write": place}),
            Kind::Program => json!({"exec": place}),
        }
    }

    /// What each connection, datagram or write has brought. A program tells by its exit status.
    pub fn arrived(&self, target: Target) -> Vec<String> {
        match target.0 {
            Kind::Tcp | Kind::Udp => self.server(target).received(),
            Kind::File => {
                fs::read_to_string(self.path(target)).unwrap().chars().map(String::from).collect()
            }
            Kind::Program => Vec::new(),
        }
    }

    fn server(&self, Target(kind, index): Target) -> &Server {
        if kind == Kind::Tcp { &self.tcp[index] } else { &self.udp[index] }
    }
}

impl Drop for Targets {
    fn drop(&mut self) {
        for dir in [&self.files, &self.programs] {
            let _ = fs::remove_dir_all(dir.to_string());
        }
    }
}
