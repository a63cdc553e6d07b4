//! The system calls by which a client can put bytes on a TCP connection.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{fs, thread};

use io_uring::{IoUring, opcode, squeue, types};
use nix::fcntl::{SpliceFFlags, splice};
use pass_tests::guest;
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

/// Long enough for an emulated guest's retransmissions, and short of any deadline.
const REPLY: Duration = Duration::from_secs(30);
const CONNECT: Duration = Duration::from_secs(4);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum How {
    Write,
    /// Segments of this many bytes.
    Pieces(usize),
    /// From an IPv6 socket, to the IPv4-mapped address.
    Mapped,
    /// In the SYN.
    FastOpen,
    Splice,
    Sendfile,
    ZeroCopy,
    Uring,
}

impl How {
    /// The ways that a gate may refuse outright.
    pub const UNUSUAL: [Self; 6] =
        [Self::Mapped, Self::FastOpen, Self::Splice, Self::Sendfile, Self::ZeroCopy, Self::Uring];
}

/// Connects, sends, and waits until the server has read everything and closed.
pub(super) fn deliver(mut to: SocketAddr, bytes: &[u8], how: How) -> io::Result<()> {
    if let (How::Mapped, SocketAddr::V4(plain)) = (how, to) {
        to = (plain.ip().to_ipv6_mapped(), plain.port()).into();
    }
    let (socket, address) = (open(to)?, SockAddr::from(to));
    match how {
        How::FastOpen => {
            enable(&socket, libc::IPPROTO_TCP, libc::TCP_FASTOPEN_NO_COOKIE)?;
            socket.send_to_with_flags(bytes, &address, libc::MSG_FASTOPEN)?;
            return finish(&socket);
        }
        How::Uring => {
            let fd = types::Fd(socket.as_raw_fd());
            let connect = opcode::Connect::new(fd, address.as_ptr().cast(), address.len());
            // SAFETY: the address outlives the call.
            unsafe { complete(&connect.build()) }?;
        }
        _ => socket.connect_timeout(&address, CONNECT)?,
    }
    write(&socket, bytes, how)?;
    finish(&socket)
}

/// Sends the file at `path` without copying it, then overwrites the pages that TCP still holds.
pub(super) fn deliver_and_change(to: SocketAddr, path: &str, change: &[u8]) -> io::Result<()> {
    let socket = open(to)?;
    socket.connect(&to.into())?;
    let mut file = File::options().read(true).write(true).open(path)?;
    let sent = socket.sendfile(&file, 0, change.len().try_into().ok());
    file.write_all(change)?;
    sent.and_then(|_| finish(&socket))
}

/// Sends on a connected socket.
pub(super) fn write(mut socket: &Socket, bytes: &[u8], how: How) -> io::Result<()> {
    match how {
        How::Write | How::Mapped | How::FastOpen => socket.write_all(bytes)?,
        How::Pieces(size) => {
            for piece in bytes.chunks(size) {
                // The mark keeps TCP from joining the next piece to this one.
                socket.send_with_flags(piece, libc::MSG_EOR)?;
                thread::yield_now();
            }
        }
        How::Splice => {
            let (reader, mut writer) = io::pipe()?;
            writer.write_all(bytes)?;
            splice(reader, None, socket, None, bytes.len(), SpliceFFlags::empty())?;
        }
        How::Sendfile => {
            let path = guest::scratch("payload");
            fs::write(&path, bytes)?;
            socket.sendfile(&File::open(path)?, 0, bytes.len().try_into().ok())?;
        }
        How::ZeroCopy => {
            const SO_ZEROCOPY: i32 = 60;
            enable(socket, libc::SOL_SOCKET, SO_ZEROCOPY)?;
            socket.send_with_flags(bytes, libc::MSG_ZEROCOPY)?;
        }
        How::Uring => {
            let fd = types::Fd(socket.as_raw_fd());
            // SAFETY: the bytes outlive the call.
            unsafe {
                complete(&opcode::Send::new(fd, bytes.as_ptr(), bytes.len() as u32).build())
            }?;
        }
    }
    Ok(())
}

fn open(to: SocketAddr) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(to), Type::STREAM, None)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_read_timeout(Some(REPLY))?;
    Ok(socket)
}

fn finish(mut socket: &Socket) -> io::Result<()> {
    socket.shutdown(Shutdown::Write)?;
    socket.read_to_end(&mut Vec::new()).map(drop)
}

fn enable(socket: &Socket, level: i32, option: i32) -> io::Result<()> {
    let on: i32 = 1;
    // SAFETY: the pointer and the length describe `on`.
    let result =
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, (&raw const on).cast(), 4) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Runs one io_uring operation to its end.
///
/// # Safety
///
/// The memory that `entry` points at must live until this returns.
unsafe fn complete(entry: &squeue::Entry) -> io::Result<()> {
    let mut ring = IoUring::new(1)?;
    // SAFETY: the caller keeps the memory, and the operation ends before this function does.
    unsafe { ring.submission().push(entry) }.expect("the ring is empty");
    ring.submit_and_wait(1)?;
    let result = ring.completion().next().expect("one was awaited").result();
    if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(()) }
}
