//! Requests that send a byte through a socket.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::thread;

use socket2::{Domain, Socket, Type};

use super::Arguments;
use crate::suites::names::rig::act::unix_address;

pub fn perform(verb: &str, args: &Arguments) -> io::Result<u64> {
    let text = || args.0[0].to_str().unwrap();
    let address = || text().parse::<SocketAddr>().unwrap();
    let unix = |kind| Socket::new(Domain::UNIX, kind, None);
    let sent = match verb {
        "tcp" => TcpStream::connect(text())?.write(b"!")?,
        "tcp-from-thread" => thread::scope(|scope| {
            scope.spawn(|| TcpStream::connect(text())?.write(b"!")).join().unwrap()
        })?,
        "udp" => UdpSocket::bind("0.0.0.0:0")?.send_to(b"!", address())?,
        "fast-open" => Socket::new(Domain::IPV4, Type::STREAM, None)?.send_to_with_flags(
            b"!",
            &address().into(),
            libc::MSG_FASTOPEN,
        )?,
        "socket" => {
            return sys!(
                SYS_close,
                sys!(SYS_socket, args.number(0), args.number(1), args.number(2))?
            );
        }
        "join-group" => {
            let socket = UdpSocket::bind("0.0.0.0:0")?;
            socket
                .join_multicast_v4(&Ipv4Addr::new(239, 0, 0, 78), &Ipv4Addr::LOCALHOST)
                .map(|()| 0)?
        }
        "ring" => {
            let mut parameters = [0_u64; 15];
            return sys!(SYS_close, sys!(SYS_io_uring_setup, 1, parameters.as_mut_ptr())?);
        }
        "unix" => unix(Type::STREAM).and_then(|socket| {
            socket.connect(&unix_address(text())).and_then(|()| socket.send(b"!"))
        })?,
        "unix-datagram" => unix(Type::DGRAM)?.send_to(b"!", &unix_address(text()))?,
        "datagram-pair" => Socket::pair(Domain::UNIX, Type::DGRAM, None)
            .and_then(|(near, _far)| near.send(b"!"))?,
        "own-tcp" => {
            let server = TcpListener::bind("127.0.0.1:0")?;
            TcpStream::connect(server.local_addr()?)?.write_all(b"!")?;
            server.accept()?.0.read(&mut [0])?
        }
        "own-unix" => {
            let (server, client, address) =
                (unix(Type::STREAM)?, unix(Type::STREAM)?, unix_address(text()));
            server
                .bind(&address)
                .and_then(|()| server.listen(1))
                .and_then(|()| client.connect(&address))?;
            client.send(b"!")?;
            server.accept()?.0.read(&mut [0])?
        }
        _ => panic!("the probe knows no `{verb}`"),
    };
    Ok(sent as u64)
}
