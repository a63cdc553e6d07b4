//! The mock servers. Clients come one at a time, so one thread serves each port.
//!
//! A client may send a ClientHello and read a reply. Then it sends an [`Order`], the payload moves,
//! and the server sends one last byte and closes. Nothing is encrypted: a cipher would cost more
//! than any gate, and hide the differences between them.

use std::{
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket},
    sync::{
        LazyLock,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy)]
pub struct Host {
    pub name: &'static str,
    pub address: Ipv4Addr,
}

pub const GRANTED: Host = Host { name: "api.test", address: Ipv4Addr::new(10, 77, 0, 2) };
pub const UNGRANTED: Host = Host { name: "other.test", address: Ipv4Addr::new(10, 77, 0, 3) };
pub const TLS_PORT: u16 = 443;
pub const PLAIN_PORT: u16 = 7000;

pub const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
pub const PATIENCE: Duration = Duration::from_secs(5);
/// The size of each read and write of a payload.
const CHUNK: usize = 128 << 10;
/// Whole TLS records, so that a gate which follows the stream finds nothing amiss.
static PAYLOAD: LazyLock<Vec<u8>> =
    LazyLock::new(|| record(APPLICATION_DATA, &[7; (16 << 10) - 5]).repeat(CHUNK >> 14));
static UNGRANTED_VISITS: AtomicUsize = AtomicUsize::new(0);

/// How many chunks go each way.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Order {
    pub up: u8,
    pub down: u8,
}

impl Order {
    pub fn bytes(self) -> u64 {
        (u64::from(self.up) + u64::from(self.down)) * CHUNK as u64
    }

    /// A stream to a name that starts like TLS must start with a hello.
    pub fn record(self, is_tls: bool) -> Vec<u8> {
        record(if is_tls { APPLICATION_DATA } else { 0 }, &[self.up, self.down])
    }
}

/// Starts the servers in this thread's network namespace.
pub fn start() -> Result<()> {
    for host in [GRANTED, UNGRANTED] {
        for port in [TLS_PORT, PLAIN_PORT] {
            let listener = TcpListener::bind((host.address, port))?;
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    UNGRANTED_VISITS.fetch_add((host.name == UNGRANTED.name).into(), SeqCst);
                    // The client sees any failure too, and reports it.
                    let _ = serve(stream);
                }
            });
        }
    }
    let dns = UdpSocket::bind((GRANTED.address, 53))?;
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, client)) = dns.recv_from(&mut query) {
            let _ = answer(&query[..length]).map(|reply| dns.send_to(&reply, client));
        }
    });
    Ok(())
}

/// How many connections have reached [`UNGRANTED`].
pub fn ungranted_visits() -> usize {
    UNGRANTED_VISITS.load(SeqCst)
}

pub fn record(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind, 3, 3], &(body.len() as u16).to_be_bytes()[..], body].concat()
}

pub fn read_record(stream: &mut impl Read) -> io::Result<(u8, Vec<u8>)> {
    let mut header = [0; 5];
    stream.read_exact(&mut header)?;
    let mut body = vec![0; u16::from_be_bytes([header[3], header[4]]).into()];
    stream.read_exact(&mut body).map(|()| (header[0], body))
}

pub fn send_chunks(stream: &mut impl Write, count: u8) -> io::Result<()> {
    (0..count).try_for_each(|_| stream.write_all(&PAYLOAD))
}

pub fn receive_chunks(stream: &mut impl Read, count: u8) -> io::Result<()> {
    let mut chunk = vec![0; if count == 0 { 0 } else { CHUNK }];
    (0..count).try_for_each(|_| stream.read_exact(&mut chunk))
}

/// A name as DNS writes it.
pub fn labels(name: &str) -> Vec<u8> {
    let labels = name.split('.').chain([""]);
    labels.flat_map(|label| [label.len() as u8].into_iter().chain(label.bytes())).collect()
}

fn serve(mut stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    let (kind, mut body) = read_record(&mut stream)?;
    if kind == HANDSHAKE {
        stream.write_all(&record(HANDSHAKE, &[2; 1200]))?;
        body = read_record(&mut stream)?.1;
    }
    let [up, down] = body[..] else { return Err(io::ErrorKind::InvalidData.into()) };
    let _core = (up > 0 || down > 0).then(crate::host::Core::first).transpose()?;
    receive_chunks(&mut stream, up)?;
    send_chunks(&mut stream, down)?;
    stream.write_all(&[1])
}

/// An address for an A query about one of our hosts, and no records for anything else.
fn answer(query: &[u8]) -> Option<Vec<u8>> {
    let name_end = 13 + query.get(12..)?.iter().position(|byte| *byte == 0)?;
    let question = query.get(12..name_end + 4)?;
    let is_asked = |host: &Host| {
        question.eq_ignore_ascii_case(&[&labels(host.name)[..], &[0, 1, 0, 1]].concat())
    };
    let host = [GRANTED, UNGRANTED].into_iter().find(is_asked);
    let header = [0x81, 0x80, 0, 1, 0, host.is_some().into(), 0, 0, 0, 0];
    let mut reply = [&query[..2], &header, question].concat();
    if let Some(host) = host {
        // The question's name, type A, class IN, an hour to live, four bytes.
        reply.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0x0e, 0x10, 0, 4]);
        reply.extend(host.address.octets());
    }
    Some(reply)
}
