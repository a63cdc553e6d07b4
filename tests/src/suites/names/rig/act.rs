//! A client that does one thing and exits: this binary, run again inside a session or outside.

use std::collections::HashSet;
use std::io::{self, IoSliceMut, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::os::fd::{FromRawFd, RawFd};
use std::process::Command;
use std::time::Duration;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use pass_tests::{Errno, Run, Session, guest};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use socket2::{Domain, SockAddr, Socket, Type};

use super::send::{self, How};
use super::{dns, https};

#[derive(Serialize, Deserialize)]
pub enum Act {
    /// Yields the first address that libc finds.
    Resolve(String),
    /// Sends a DNS message and yields the reply.
    Query {
        server: SocketAddr,
        tcp: bool,
        message: Vec<u8>,
    },
    /// Looks up this many names under `zone`, and yields how many distinct addresses they got.
    Flood {
        zone: String,
        names: usize,
    },
    /// Resolves `HOST:PORT` and sends the bytes over TCP.
    Send {
        to: String,
        bytes: Vec<u8>,
        how: How,
    },
    /// Sends a file over TCP, and then overwrites it.
    SendAndChange {
        to: String,
        path: String,
        change: Vec<u8>,
    },
    Datagram {
        to: String,
        bytes: Vec<u8>,
    },
    /// Yields the echoes.
    WebSocket {
        host: String,
        ca: String,
        frames: Vec<Vec<u8>>,
    },
    /// Sends [`WORD`] to a path, or to `@name`.
    Unix {
        address: String,
        datagram: bool,
    },
    /// Sends [`WORD`] on an inherited socket, or on the one that is passed in over it.
    Borrowed {
        fd: RawFd,
        passed: bool,
        how: How,
    },
    /// Greets each connection with [`WORD`], for good.
    Listen(u16),
    /// Binds TCP and UDP servers, dials them, and yields what they received.
    OwnServers {
        bind: IpAddr,
        dial: IpAddr,
    },
}

pub const WORD: &str = "word";

/// Where a client runs.
pub trait Actor {
    fn program(&self) -> Command;

    fn command(&self, act: &Act) -> Command {
        let mut command = self.program();
        command.args(["names", &serde_json::to_string(act).unwrap()]);
        command
    }

    #[track_caller]
    fn act<T: DeserializeOwned>(&self, act: Act) -> Result<T, Errno> {
        serde_json::from_value(self.command(&act).reply().ok().json()).unwrap()
    }

    #[track_caller]
    fn resolve(&self, name: &str) -> IpAddr {
        self.act(Act::Resolve(name.into())).expect("the lookup failed")
    }

    /// Succeeds once the server has read all of the bytes.
    #[track_caller]
    fn send(&self, to: &str, bytes: impl AsRef<[u8]>) -> Result<(), Errno> {
        self.send_by(How::Write, to, bytes)
    }

    #[track_caller]
    fn send_by(&self, how: How, to: &str, bytes: impl AsRef<[u8]>) -> Result<(), Errno> {
        self.act(Act::Send { to: to.into(), bytes: bytes.as_ref().into(), how })
    }
}

/// Outside every session.
pub struct Outside;

impl Actor for Outside {
    fn program(&self) -> Command {
        Command::new(guest::TESTS)
    }
}

impl Actor for Session {
    fn program(&self) -> Command {
        self.cgroup.command(guest::TESTS)
    }
}

/// How the gate refuses a connection or a datagram.
pub const DENIED: Result<(), Errno> = Err(Errno(libc::EPERM));

/// `@name` is abstract.
pub fn unix_address(address: &str) -> SockAddr {
    SockAddr::unix(address.strip_prefix('@').map_or(address.into(), |name| format!("\0{name}")))
        .unwrap()
}

pub(super) fn perform(json: &str) {
    let outcome = outcome(serde_json::from_str(json).unwrap());
    println!("{}", json!(outcome.map_err(|error| Errno(error.raw_os_error().unwrap_or(0)))));
}

fn outcome(act: Act) -> io::Result<Value> {
    Ok(match act {
        Act::Resolve(name) => json!(first(&format!("{name}:0"))?.ip()),
        Act::Query { server, tcp, message } => json!(query(server, tcp, &message)?),
        Act::Flood { zone, names } => json!(flood(&zone, names)?),
        Act::Send { to, bytes, how } => json!(send::deliver(first(&to)?, &bytes, how)?),
        Act::SendAndChange { to, path, change } => {
            json!(send::deliver_and_change(first(&to)?, &path, &change)?)
        }
        Act::Datagram { to, bytes } => json!(udp(first(&to)?)?.send(&bytes).map(drop)?),
        Act::WebSocket { host, ca, frames } => json!(https::web_socket(&host, &ca, &frames)?),
        Act::Unix { address, datagram } => json!(unix(&unix_address(&address), datagram)?),
        Act::Borrowed { fd, passed, how } => {
            let fd = if passed { receive(fd)? } else { fd };
            // SAFETY: the descriptor was left or sent to this process, and has no other owner here.
            json!(send::write(&unsafe { Socket::from_raw_fd(fd) }, WORD.as_bytes(), how)?)
        }
        Act::Listen(port) => {
            let listener = TcpListener::bind(("::", port))?;
            loop {
                let _ = listener.accept()?.0.write_all(WORD.as_bytes());
            }
        }
        Act::OwnServers { bind, dial } => json!(own_servers(bind, dial)?),
    })
}

fn first(host_and_port: &str) -> io::Result<SocketAddr> {
    Ok(host_and_port.to_socket_addrs()?.next().expect("a lookup that succeeds finds an address"))
}

fn udp(to: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(to), Type::DGRAM, None)?;
    socket.set_read_timeout(Some(Duration::from_secs(5)))?;
    socket.connect(&to.into())?;
    Ok(socket.into())
}

fn query(server: SocketAddr, tcp: bool, message: &[u8]) -> io::Result<Vec<u8>> {
    if tcp {
        let stream = TcpStream::connect(server)?;
        dns::write_framed(&stream, message)?;
        return dns::read_framed(&stream);
    }
    let (socket, mut reply) = (udp(server)?, [0; 512]);
    // Resolvers ask again, and the first query from a new namespace may be what gets it served.
    let mut ask = || socket.send(message).and_then(|_| socket.recv(&mut reply));
    let length = ask().or_else(|_| ask())?;
    Ok(reply[..length].to_vec())
}

fn flood(zone: &str, names: usize) -> io::Result<usize> {
    /// Queries in flight, few enough for any socket buffer.
    const WINDOW: usize = 50;
    let socket = udp(first(&format!("{}:53", dns::UPSTREAM))?)?;
    let (mut addresses, mut reply) = (HashSet::new(), [0; 512]);
    for start in (0..names).step_by(WINDOW) {
        let window = start..names.min(start + WINDOW);
        for index in window.clone() {
            socket.send(&dns::query(&format!("n{index}.{zone}"), dns::A))?;
        }
        for _ in window {
            let length = socket.recv(&mut reply)?;
            addresses.extend(dns::address_in(&reply[..length]));
        }
    }
    Ok(addresses.len())
}

fn unix(address: &SockAddr, datagram: bool) -> io::Result<()> {
    let socket =
        Socket::new(Domain::UNIX, if datagram { Type::DGRAM } else { Type::STREAM }, None)?;
    if datagram {
        return socket.send_to(WORD.as_bytes(), address).map(drop);
    }
    socket.connect(address)?;
    (&socket).write_all(WORD.as_bytes())
}

fn receive(channel: RawFd) -> io::Result<RawFd> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let mut buffers = [IoSliceMut::new(&mut byte)];
    let message = recvmsg::<()>(channel, &mut buffers, Some(&mut space), MsgFlags::empty())?;
    match message.cmsgs()?.next() {
        Some(ControlMessageOwned::ScmRights(fds)) => Ok(fds[0]),
        _ => Err(io::ErrorKind::NotFound.into()),
    }
}

fn own_servers(bind: IpAddr, dial: IpAddr) -> io::Result<[String; 2]> {
    let (mut streamed, mut datagram) = (String::new(), [0; WORD.len()]);
    let listener = TcpListener::bind((bind, 0))?;
    let mut client = TcpStream::connect((dial, listener.local_addr()?.port()))?;
    client.write_all(WORD.as_bytes())?;
    let mut served = listener.accept()?.0;
    served.read_exact(&mut datagram)?;
    served.write_all(&datagram)?;
    drop(served);
    client.read_to_string(&mut streamed)?;

    let server = UdpSocket::bind((bind, 0))?;
    server.set_read_timeout(Some(Duration::from_secs(5)))?;
    let client = udp((dial, server.local_addr()?.port()).into())?;
    client.send(WORD.as_bytes())?;
    let (_, peer) = server.recv_from(&mut datagram)?;
    server.send_to(&datagram, peer)?;
    let mut echo = [0; WORD.len()];
    client.recv(&mut echo)?;
    Ok([streamed, String::from_utf8_lossy(&echo).into()])
}
