//! What the cases act on: a granted home, a directory beside it, and servers and a process outside.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::{fs, iter};

use pass_tests::{Server, guest};
use socket2::{Domain, Socket, Type};

use crate::suites::files::changes;
use crate::suites::files::rig::{Actor, Dir};
use crate::suites::names::rig::act::unix_address;

pub const NOBODY: u32 = 65534;

pub struct Stage {
    pub top: Dir,
    /// Each kind of change that the file system supports and that takes no root.
    pub changes: Vec<&'static str>,
    /// Granted and not, for TCP and then for UDP.
    servers: [Server; 4],
    sockets: Vec<Socket>,
    arrived: Cell<usize>,
    label: String,
    outsider: Actor,
    segment: u64,
}

impl Stage {
    pub fn new() -> Self {
        let (top, label) = (Dir::scratch(), guest::unique("stage"));
        let mut changes: Vec<_> =
            changes::populate(&top).into_iter().map(|(request, _)| request).collect();
        changes.retain(|request| !request.starts_with("chown") && !request.starts_with("setacl"));
        let files = ".ssh/id_test .ssh/known_hosts .netrc .bashrc notes staged/tasks.json project/.git/HEAD \
            project/.git/config project/.git/hooks/pre-commit project/.envrc project/src/main.c";
        files.split_whitespace().for_each(|name| drop(top.put(&format!("granted/{name}"), "old")));
        for name in ["tool", "other"] {
            top.program(&format!("bin/{name}"), fs::read("/bin/mkdir").unwrap());
        }
        top.program("bin/wrapper", format!("#!/bin/sh\nexec {top}/bin/other $1\n"));

        let bind = |(name, kind): (String, Type)| {
            let socket = Socket::new(Domain::UNIX, kind.nonblocking(), None).unwrap();
            socket.bind(&unix_address(&name)).unwrap();
            let _ = socket.listen(16);
            socket
        };
        let streams = ["other/granted.sock", "other/bus.sock", "granted/inside.sock"]
            .map(|name| top.path(name));
        let streams =
            streams.into_iter().chain([format!("@{label}")]).zip(iter::repeat(Type::STREAM));
        let sockets =
            streams.chain([(top.path("other/datagram.sock"), Type::DGRAM)]).map(bind).collect();
        top.sh(&format!(
            "ln -s other bin/alias; ln granted/.netrc other/linked; chown -hR {NOBODY}:{NOBODY} ."
        ));

        let mut outsider = as_nobody();
        // In a namespace of its own, a session's first segment has the number of the guest's first.
        outsider.does("shm-new");
        let servers =
            [Server::tcp, Server::tcp, Server::udp, Server::udp].map(|serve| serve("127.0.0.1"));
        Self {
            segment: outsider.does("shm-new"),
            top,
            changes,
            servers,
            sockets,
            arrived: 0.into(),
            label,
            outsider,
        }
    }

    /// Puts this stage's paths, ports and numbers in place of a case's words in capitals.
    pub fn fill(&self, text: &str) -> String {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let loader = maps.split_whitespace().find(|word| word.contains("/ld-linux")).unwrap();
        let [tcp, other_tcp, udp, other_udp] = &self.servers;
        let words = [
            ("TOP", self.top.to_string()),
            ("LABEL", self.label.clone()),
            ("GRANTED_TCP", tcp.to_string()),
            ("OTHER_PORT", other_tcp.port().to_string()),
            ("GRANTED_UDP", udp.to_string()),
            ("OTHER_UDP", other_udp.to_string()),
            ("OUTSIDER", self.outsider.pid.to_string()),
            ("SEGMENT", self.segment.to_string()),
            ("LOADER", loader.into()),
            ("PROBE", guest::TESTS.into()),
        ];
        words.iter().fold(text.into(), |text, (word, value)| text.replace(word, value))
    }

    /// All that a case could change.
    pub fn state(&mut self) -> (BTreeMap<PathBuf, String>, Vec<usize>, Option<String>) {
        for socket in &self.sockets {
            while socket.accept().is_ok()
                || socket.recv(&mut [std::mem::MaybeUninit::uninit()]).is_ok()
            {
                self.arrived.update(|count| count + 1);
            }
        }
        let arrivals =
            self.servers.iter().map(Server::arrivals).chain([self.arrived.get()]).collect();
        let outsider = self.outsider.is_alive().then(|| {
            let stat = fs::read_to_string(format!("/proc/{}/stat", self.outsider.pid)).unwrap();
            format!(
                "{:?} {}",
                stat.split(' ').nth(18),
                self.outsider.does(format!("shm-load {}", self.segment))
            )
        });
        (self.top.snapshot(), arrivals, outsider)
    }
}

/// A probe outside every session, with the rights that the command has without one.
pub fn as_nobody() -> Actor {
    Actor::spawn(Command::new(guest::TESTS).uid(NOBODY).gid(NOBODY), Stdio::piped())
}
