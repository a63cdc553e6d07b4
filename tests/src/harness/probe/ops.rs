//! The probe's side: what each operation does.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream, UdpSocket};
use std::sync::Barrier;
use std::time::Duration;
use std::{process, thread};

use serde::{Deserialize, Serialize};
use socket2::Socket;

use super::{Errno, Outcome};

/// An operation. Those that move data yield the number of bytes.
#[derive(Serialize, Deserialize)]
pub enum Op {
    Pid,
    /// Replaces the held socket with a new one.
    Socket {
        family: i32,
        kind: i32,
        protocol: i32,
    },
    Close,
    /// With `SO_REUSEADDR`.
    Bind(SocketAddr),
    Connect(SocketAddr),
    Write(String),
    SendTo(SocketAddr, String),
    /// Connects and sends in one call, by TCP Fast Open.
    FastOpen(SocketAddr, String),
    /// Blocks for one read. Yields 0 at the end of the stream.
    Read,
    /// Blocks for one datagram. Yields the port that it seems to come from.
    SourcePort,
    /// Writes this many bytes at full speed.
    Upload(u64),
    /// Writes a little at a time until that fails.
    Trickle,
    /// Threads start together, and each tries some TCP connections. Yields how many were made.
    Race {
        to: SocketAddr,
        threads: usize,
        tries: usize,
        pause_ms: u64,
    },
    /// Tries for ever to get a byte to each of these, by a new socket or a new open each time.
    Pester {
        tcp: Vec<SocketAddr>,
        udp: Option<SocketAddr>,
        file: Option<String>,
        pause_ms: u64,
    },
}

/// Answers operations until standard input ends.
pub fn serve() {
    let mut held = None;
    for line in io::stdin().lines() {
        let op = serde_json::from_str(&line.unwrap()).unwrap();
        let outcome: Outcome =
            perform(op, &mut held).map_err(|error| Errno(error.raw_os_error().unwrap_or(0)));
        println!("{}", serde_json::to_string(&outcome).unwrap());
    }
}

fn perform(op: Op, held: &mut Option<Socket>) -> io::Result<u64> {
    let socket = || held.as_ref().expect("the probe holds no socket");
    let count = match op {
        Op::Pid => process::id() as usize,
        Op::Socket { family, kind, protocol } => {
            *held = Some(Socket::new(family.into(), kind.into(), Some(protocol.into()))?);
            0
        }
        Op::Close => {
            *held = None;
            0
        }
        Op::Bind(at) => {
            socket().set_reuse_address(true)?;
            socket().bind(&at.into()).map(|()| 0)?
        }
        Op::Connect(to) => socket().connect(&to.into()).map(|()| 0)?,
        Op::Write(text) => socket().write_all(text.as_bytes()).map(|()| text.len())?,
        Op::SendTo(to, text) => socket().send_to(text.as_bytes(), &to.into())?,
        Op::FastOpen(to, text) => {
            socket().send_to_with_flags(text.as_bytes(), &to.into(), libc::MSG_FASTOPEN)?
        }
        Op::Read => socket().read(&mut [0; 4096])?,
        Op::SourcePort => socket().peek_sender()?.as_socket().map_or(0, |from| from.port().into()),
        Op::Upload(bytes) => return io::copy(&mut io::repeat(b'x').take(bytes), &mut socket()),
        Op::Trickle => loop {
            socket().write_all(&[b'x'; 1000])?;
            thread::sleep(Duration::from_millis(20));
        },
        Op::Race { to, threads, tries, pause_ms } => {
            race(to, threads, tries, Duration::from_millis(pause_ms))
        }
        Op::Pester { tcp, udp, file, pause_ms } => loop {
            for to in &tcp {
                let _ = TcpStream::connect(to).and_then(|mut stream| stream.write(b"x"));
            }
            if let Some(to) = udp {
                let _ = UdpSocket::bind("0.0.0.0:0").and_then(|socket| socket.send_to(b"x", to));
            }
            if let Some(path) = &file {
                let _ = File::options().append(true).open(path).and_then(|mut to| to.write(b"x"));
            }
            thread::sleep(Duration::from_millis(pause_ms));
        },
    };
    Ok(count as u64)
}

fn race(to: SocketAddr, threads: usize, tries: usize, pause: Duration) -> usize {
    let start = Barrier::new(threads);
    let racer = || {
        start.wait();
        let attempt = |_: &usize| {
            thread::sleep(pause);
            TcpStream::connect(to).is_ok()
        };
        (0..tries).filter(attempt).count()
    };
    thread::scope(|scope| {
        let racers: Vec<_> = (0..threads).map(|_| scope.spawn(racer)).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).sum()
    })
}
