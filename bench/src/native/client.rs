//! The network loops, which run inside a worker.

use std::{
    fs::File,
    io::{BufRead as _, BufReader, Read as _, Write as _},
    net::{SocketAddr, ToSocketAddrs as _, UdpSocket},
    os::fd::OwnedFd,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};

use super::server::{self, GRANTED, HANDSHAKE, Order, PATIENCE, TLS_PORT};
use crate::rounds::{Samples, repeat, time};

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub work: Work,
    pub count: usize,
    pub host: String,
    pub port: u16,
    pub proxy: Option<SocketAddr>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Work {
    /// Until the connection is open. On the TLS port, until the reply to the hello is in.
    Open,
    /// From the order to the server's last byte, on an open connection.
    Transfer(Order),
    /// Sends `count` datagrams to new destinations on loopback, each a commit. The one sample is all of it.
    Scatter,
    /// Sends until that fails.
    Flood,
    /// `getaddrinfo`.
    Lookup,
    /// One A query on a new socket.
    Query,
}

impl Job {
    pub fn new(work: Work, count: usize, host: impl ToString, port: u16) -> Self {
        Self { work, count, host: host.to_string(), port, proxy: None }
    }

    /// Whether each sample is one TCP connection.
    pub fn connects(&self) -> bool {
        matches!(self.work, Work::Open | Work::Transfer(_))
    }

    pub fn run(&self) -> Result<Samples> {
        let order = match self.work {
            Work::Lookup => return repeat(self.count, || self.look_up()),
            Work::Query => return repeat(self.count, || self.query()),
            Work::Scatter => return repeat(1, || self.scatter()),
            Work::Flood => {
                let mut stream = self.open(self.look_up()?, None)?;
                loop {
                    server::send_chunks(stream.get_mut(), 1)?;
                }
            }
            Work::Open => Order::default(),
            Work::Transfer(order) => order,
        };
        // Two ends on one core get half the rate, and the scheduler would choose at random.
        let _core = (order.bytes() > 0).then(crate::host::Core::last).transpose()?;
        // The lookup has a measure of its own, and a proxy answers it from a cache too.
        let address = self.proxy.map_or_else(|| self.look_up(), Ok)?;
        let hello = (self.port == TLS_PORT).then(|| client_hello(&self.host));
        let sample = |_| {
            let (opening, mut stream) = time(|| self.open(address, hello.as_deref()))?;
            let (transfer, ()) = time(|| transfer(&mut stream, order, hello.is_some()))?;
            // Once the server has closed, it is ready for the next connection.
            ensure!(stream.read(&mut [0])? == 0, "the server sent too much");
            Ok(if matches!(self.work, Work::Open) { opening } else { transfer })
        };
        (0..self.count).map(sample).collect()
    }

    fn look_up(&self) -> Result<SocketAddr> {
        (&*self.host, self.port).to_socket_addrs()?.next().context("the name has no address")
    }

    fn scatter(&self) -> Result<()> {
        let socket = UdpSocket::bind("127.0.0.1:0")?;
        // More than a socket remembers.
        let addresses =
            (1..=200).cycle().map(|last| SocketAddr::from(([127, 0, 0, last], self.port)));
        Ok(addresses.take(self.count).try_for_each(|to| socket.send_to(&[0], to).map(drop))?)
    }

    fn query(&self) -> Result<()> {
        let (socket, mut reply) = (UdpSocket::bind("0.0.0.0:0")?, [0; 512]);
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.connect((GRANTED.address, 53))?;
        socket.send(&query(&self.host))?;
        socket.recv(&mut reply)?;
        ensure!(reply[6..8] != [0, 0], "the reply holds no answer");
        Ok(())
    }

    fn open(&self, address: SocketAddr, hello: Option<&[u8]>) -> Result<BufReader<File>> {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_tcp_nodelay(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        // A reset leaves no TIME_WAIT, which would slow later rounds' search for a port.
        socket.set_linger(Some(Duration::ZERO))?;
        socket.connect(&address.into())?;
        // As a file it uses `write`, which spares a seccomp supervisor the `sendto` calls.
        let mut stream = BufReader::with_capacity(2048, File::from(OwnedFd::from(socket)));
        if self.proxy.is_some() {
            let request =
                format!("CONNECT {0}:{1} HTTP/1.1\r\nHost: {0}\r\n\r\n", self.host, self.port);
            stream.get_mut().write_all(request.as_bytes())?;
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head)? > 0 {}
            ensure!(head.starts_with("HTTP/1.1 200"), "the proxy said {:?}", head.lines().next());
        }
        if let Some(hello) = hello {
            stream.get_mut().write_all(hello)?;
            ensure!(server::read_record(&mut stream)?.0 == HANDSHAKE, "no reply to the hello");
        }
        Ok(stream)
    }
}

/// For the name's IPv4 address.
pub fn query(name: &str) -> Vec<u8> {
    let header = [0x12, 0x34, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    [&header[..], &server::labels(name), &[0, 1, 0, 1]].concat()
}

fn transfer(stream: &mut BufReader<File>, order: Order, is_tls: bool) -> std::io::Result<()> {
    stream.get_mut().write_all(&order.record(is_tls))?;
    server::send_chunks(stream.get_mut(), order.up)?;
    server::receive_chunks(stream, order.down)?;
    stream.read_exact(&mut [0])
}

/// As large as a current client's, with a post-quantum key share ahead of the server name.
fn client_hello(name: &str) -> Vec<u8> {
    let counted = |body: &[u8]| [&(body.len() as u16).to_be_bytes(), body].concat();
    let entry = |head: &[u8], body: &[u8]| [head, &counted(body)].concat();
    let extensions = [
        entry(&[0, 43], &[2, 3, 4]),
        entry(&[0, 10], &counted(&[0x11, 0xec])),
        entry(&[0, 13], &counted(&[4, 3, 8, 4, 8, 7])),
        entry(&[0, 51], &counted(&entry(&[0x11, 0xec], &[9; 1216]))),
        entry(&[0, 0], &counted(&entry(&[0], name.as_bytes()))),
        entry(&[0, 21], &[0; 160]),
    ];
    let (version_and_random, session) = ([3; 34], [32; 33]);
    let (suites, no_compression) = (counted(&[0x13, 1, 0x13, 2, 0x13, 3]), [1, 0]);
    let extensions = counted(&extensions.concat());
    let body = [&version_and_random[..], &session, &suites, &no_compression, &extensions].concat();
    server::record(HANDSHAKE, &entry(&[1, 0], &body))
}
