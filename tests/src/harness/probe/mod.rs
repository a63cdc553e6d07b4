//! A client that makes system calls on a test's behalf: this binary, run again inside a session,
//! taking one [`Op`] a line on its standard input.

mod ops;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::{fmt, thread};

use libc::{AF_INET, AF_INET6, SOCK_DGRAM, SOCK_RAW, SOCK_STREAM};
use serde::{Deserialize, Serialize};

pub use ops::{Op, serve};

use crate::command::code_of;
use crate::{PATIENCE, Reply, guest, wait_until};

/// A count that depends on the operation, or why it failed.
pub type Outcome = Result<u64, Errno>;

/// How the gate refuses a connection or a datagram.
pub const DENIED: Outcome = Err(Errno(libc::EPERM));

/// Sockets other than TCP and UDP that root can make in a guest: name, family, kind, protocol.
pub const UNUSUAL_SOCKETS: &[(&str, i32, i32, i32)] = &[
    ("MPTCP", AF_INET, SOCK_STREAM, libc::IPPROTO_MPTCP),
    ("MPTCP over IPv6", AF_INET6, SOCK_STREAM, libc::IPPROTO_MPTCP),
    ("SCTP", AF_INET, SOCK_STREAM, libc::IPPROTO_SCTP),
    ("SCTP by default", AF_INET, libc::SOCK_SEQPACKET, 0),
    ("UDP-Lite", AF_INET, SOCK_DGRAM, libc::IPPROTO_UDPLITE),
    ("ping", AF_INET, SOCK_DGRAM, libc::IPPROTO_ICMP),
    ("ping over IPv6", AF_INET6, SOCK_DGRAM, libc::IPPROTO_ICMPV6),
    ("raw", AF_INET, SOCK_RAW, libc::IPPROTO_TCP),
    ("raw over IPv6", AF_INET6, SOCK_RAW, libc::IPPROTO_UDP),
    ("packet", libc::AF_PACKET, SOCK_RAW, 0),
    ("XDP", libc::AF_XDP, SOCK_RAW, 0),
    ("vsock", libc::AF_VSOCK, SOCK_STREAM, 0),
];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Errno(pub i32);

/// A running probe. It holds at most one socket between operations.
pub struct Probe {
    child: Child,
    outcomes: Receiver<Outcome>,
    stderr: String,
}

impl Probe {
    /// A probe outside every session.
    pub fn unconfined() -> Self {
        Self::spawn(Command::new(guest::TESTS).arg("probe"))
    }

    /// Starts a command that ends in `pass-tests probe`, and waits until the probe runs.
    pub fn spawn(command: &mut Command) -> Self {
        let stderr = guest::scratch("stderr");
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(File::create(&stderr).unwrap());
        let mut child = command.spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().expect("it is piped")).lines();
        let (sender, outcomes) = mpsc::channel();
        thread::spawn(move || {
            lines
                .map_while(Result::ok)
                .try_for_each(|l| sender.send(serde_json::from_str(&l).unwrap()))
        });
        let mut probe = Self { child, outcomes, stderr };
        probe.pid();
        probe
    }

    /// Performs one operation.
    #[track_caller]
    pub fn call(&mut self, op: Op) -> Outcome {
        self.start(op);
        self.finish()
    }

    /// Begins an operation that blocks. [`finish`](Self::finish) collects its outcome.
    pub fn start(&mut self, op: Op) {
        let line = serde_json::to_string(&op).unwrap() + "\n";
        // If the probe has died, `finish` says why.
        let _ = self.child.stdin.as_mut().expect("it is piped").write_all(line.as_bytes());
    }

    #[track_caller]
    pub fn finish(&mut self) -> Outcome {
        match self.outcomes.recv_timeout(PATIENCE) {
            Ok(outcome) => outcome,
            Err(error) => panic!("no answer from the probe ({error}); stderr: {}", self.stderr()),
        }
    }

    /// The outcome of the started operation, if it has ended.
    pub fn poll(&mut self) -> Option<Outcome> {
        self.outcomes.try_recv().ok()
    }

    /// Opens a TCP connection and holds it.
    #[track_caller]
    pub fn connect(&mut self, to: SocketAddr) -> Outcome {
        self.open(to, SOCK_STREAM)?;
        self.call(Op::Connect(to))
    }

    /// Writes to the held socket.
    #[track_caller]
    pub fn write(&mut self, text: &str) -> Outcome {
        self.call(Op::Write(text.into()))
    }

    /// Sends `text` over a new TCP connection, and closes it.
    #[track_caller]
    pub fn tcp(&mut self, to: SocketAddr, text: &str) -> Outcome {
        let sent = self.connect(to).and_then(|_| self.write(text));
        self.call(Op::Close).and(sent)
    }

    /// Sends one datagram from a new socket, and holds that.
    #[track_caller]
    pub fn udp(&mut self, to: SocketAddr, text: &str) -> Outcome {
        self.open(to, SOCK_DGRAM)?;
        self.call(Op::SendTo(to, text.into()))
    }

    /// Makes and holds a socket of the family of `peer`.
    #[track_caller]
    pub fn open(&mut self, peer: SocketAddr, kind: i32) -> Outcome {
        let family = if peer.is_ipv4() { AF_INET } else { AF_INET6 };
        self.call(Op::Socket { family, kind, protocol: 0 })
    }

    /// Connects and starts an upload that goes on until it fails.
    #[track_caller]
    pub fn start_upload(&mut self, to: SocketAddr) {
        self.connect(to).expect("cannot connect for the upload");
        self.start(Op::Trickle);
    }

    /// Starts a read of the held socket, and waits until it blocks.
    pub fn start_blocked_read(&mut self) {
        let call = format!("/proc/{}/syscall", self.pid());
        self.start(Op::Read);
        let blocked = format!("{} ", libc::SYS_recvfrom);
        wait_until("the read blocks", || fs::read_to_string(&call).unwrap().starts_with(&blocked));
    }

    /// The probe's own process, which under `run` is not the one that was spawned.
    pub fn pid(&mut self) -> u32 {
        self.call(Op::Pid).unwrap() as u32
    }

    /// Lets the probe exit, and returns how the spawned command ended.
    pub fn exit(mut self) -> Reply {
        let code = code_of(self.child.wait().unwrap());
        Reply { command: "probe".into(), code, stdout: String::new(), stderr: self.stderr() }
    }

    fn stderr(&self) -> String {
        fs::read_to_string(&self.stderr).unwrap()
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}", io::Error::from_raw_os_error(self.0))
    }
}
