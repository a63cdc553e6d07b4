//! The mock upstream DNS server, and the little of RFC 1035 that it and the tests speak. It shares
//! no library with the daemon. Its zone and its record of queries are files, which every test sees.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::thread;

use super::HOME;

pub const UPSTREAM: &str = "10.77.0.2";
pub const A: u16 = 1;
pub const TXT: u16 = 16;
pub const AAAA: u16 = 28;
pub const HTTPS: u16 = 65;

const HEADER: usize = 12;

/// Gives `name` these addresses, to be cached for a second.
pub fn publish(name: &str, addresses: &[IpAddr]) {
    let path = format!("{HOME}/zone-{name}");
    fs::write(format!("{path}.new"), serde_json::to_string(addresses).unwrap()).unwrap();
    fs::rename(format!("{path}.new"), path).unwrap();
}

/// Whether any message that reached the server held `label`, in any letter case.
pub fn saw(label: &str) -> bool {
    count(label) > 0
}

pub fn count(label: &str) -> usize {
    let all = fs::read(format!("{HOME}/queries")).unwrap().to_ascii_lowercase();
    let wanted = [&[label.len() as u8], label.as_bytes()].concat();
    all.windows(wanted.len()).filter(|bytes| *bytes == wanted).count()
}

pub fn query(name: &str, kind: u16) -> Vec<u8> {
    let mut message = vec![0x12, 0x34, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in name.split('.').chain([""]) {
        message.push(label.len() as u8);
        message.extend(label.bytes());
    }
    [&message[..], &kind.to_be_bytes(), &[0, 1]].concat()
}

/// The address in a reply whose last record answers an A query.
pub fn address_in(reply: &[u8]) -> Option<Ipv4Addr> {
    let answered = reply[3] & 0xf == 0 && reply[6..8] != [0, 0];
    reply.last_chunk::<4>().filter(|_| answered).map(|&octets| octets.into())
}

pub fn write_framed(mut stream: &TcpStream, message: &[u8]) -> io::Result<()> {
    stream.write_all(&[&(message.len() as u16).to_be_bytes(), message].concat())
}

pub fn read_framed(mut stream: &TcpStream) -> io::Result<Vec<u8>> {
    let mut length = [0; 2];
    stream.read_exact(&mut length)?;
    let mut message = vec![0; u16::from_be_bytes(length).into()];
    stream.read_exact(&mut message).map(|()| message)
}

pub(super) fn is_ready() -> bool {
    fs::exists(format!("{HOME}/queries")).unwrap()
}

pub(super) fn serve() {
    let udp = UdpSocket::bind((UPSTREAM, 53)).unwrap();
    let tcp = TcpListener::bind((UPSTREAM, 53)).unwrap();
    let log = File::options().create(true).append(true).open(format!("{HOME}/queries")).unwrap();
    let respond = &|query: &[u8], limit| {
        (&log).write_all(query).unwrap();
        reply(query, limit).unwrap_or_default()
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut buffer = [0; 4096];
            while let Ok((length, peer)) = udp.recv_from(&mut buffer) {
                let _ = udp.send_to(&respond(&buffer[..length], 512), peer);
            }
        });
        for stream in tcp.incoming().flatten() {
            scope.spawn(move || {
                while let Ok(query) = read_framed(&stream) {
                    let _ = write_framed(&stream, &respond(&query, usize::MAX));
                }
            });
        }
    });
}

fn reply(query: &[u8], limit: usize) -> Option<Vec<u8>> {
    let (mut labels, mut at) = (Vec::new(), HEADER);
    while let length @ 1.. = usize::from(*query.get(at)?) {
        labels.push(String::from_utf8_lossy(query.get(at + 1..=at + length)?).to_lowercase());
        at += 1 + length;
    }
    let mut reply = query.get(..at + 5)?.to_vec();
    let kind = u16::from_be_bytes([query[at + 1], query[at + 2]]);
    reply[2..HEADER].copy_from_slice(&[0x81, 0x80, 0, 1, 0, 0, 0, 0, 0, 0]);
    let Ok(zone) = fs::read(format!("{HOME}/zone-{}", labels.join("."))) else {
        reply[3] |= 3; // No such name.
        return Some(reply);
    };
    let record = |address| {
        let data = match (address, kind) {
            (IpAddr::V4(address), A) => address.octets().to_vec(),
            (IpAddr::V6(address), AAAA) => address.octets().to_vec(),
            _ => return None,
        };
        let head = [0xc0, HEADER as u8, 0, kind as u8, 0, 1, 0, 0, 0, 1, 0, data.len() as u8];
        Some([&head, &data[..]].concat())
    };
    let addresses: Vec<IpAddr> = serde_json::from_slice(&zone).unwrap();
    let records: Vec<_> = addresses.into_iter().filter_map(record).collect();
    if reply.len() + records.concat().len() > limit {
        reply[2] |= 2; // Truncated.
    } else {
        reply[7] = records.len() as u8;
        reply.extend(records.concat());
    }
    Some(reply)
}
