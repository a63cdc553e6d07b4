//! Listing sockets through `sock_diag`, TCP ones with their BPF socket storage, and destroying them.
//!
//! The netlink crates do not speak the storage attribute, which is all that we come for.

use std::{
    io::{self, Read as _},
    os::fd::{AsRawFd as _, BorrowedFd},
};

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use socket2::{Domain, Protocol, Socket, Type};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const SOCK_DESTROY: u16 = 21;
const REQUEST_STORAGES: u16 = 2;
const REQUEST_STORAGE_MAP_FD: u16 = 1;
const REPLY_STORAGES: u16 = 20;
const REPLY_STORAGE: u16 = 1;
const REPLY_STORAGE_VALUE: u16 = 3;
const NESTED: u16 = 1 << 15;
/// Every state but `SYN_RECV`, `TIME_WAIT`, `CLOSE` and `LISTEN`.
const CONNECTED_STATES: u32 = 0b1011_0011_0110;

/// A netlink socket in the network namespace where it was made.
pub struct Diag(Socket);

/// `struct inet_diag_msg`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Connection {
    family: u8,
    state_timer_retransmits: [u8; 3],
    id: [u32; 12],
    expires: u32,
    unread: u32,
    /// Bytes that the peer has not acknowledged.
    pub unsent: u32,
    uid: u32,
    /// 0 once no process has the socket open.
    pub inode: u32,
}

/// A Unix socket that listens.
pub struct Server {
    /// The socket's own, as `fstat` gives it.
    pub inode: u32,
    /// Each kind has abstract names of its own.
    pub kind: Type,
    /// An abstract one starts with a NUL.
    pub name: Vec<u8>,
    /// The inode and the device of its file.
    pub file: Option<[u32; 2]>,
}

/// `struct inet_diag_req_v2`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Request {
    family: u8,
    protocol: u8,
    padding: [u8; 2],
    states: u32,
    id: [u32; 12],
}

impl Request {
    const TCP: Self = Self {
        family: 0,
        protocol: libc::IPPROTO_TCP as u8,
        padding: [0; 2],
        states: 0,
        id: [0; 12],
    };
}

/// `struct nlmsghdr`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence_and_port: [u32; 2],
}

impl Diag {
    pub fn open() -> io::Result<Self> {
        let protocol = Protocol::from(libc::NETLINK_SOCK_DIAG);
        Socket::new(Domain::from(libc::AF_NETLINK), Type::RAW, Some(protocol)).map(Self)
    }

    /// The connections that have a value in the socket storage `map`, with that value.
    pub fn connections<T: Pod>(&self, map: BorrowedFd) -> io::Result<Vec<(Connection, T)>> {
        let map_fd = attribute(REQUEST_STORAGE_MAP_FD, &map.as_raw_fd().to_ne_bytes());
        let storages = attribute(REQUEST_STORAGES | NESTED, &map_fd);
        let mut found = Vec::new();
        for family in [libc::AF_INET, libc::AF_INET6] {
            let request =
                Request { family: family as u8, states: CONNECTED_STATES, ..Request::TCP };
            self.ask(
                SOCK_DIAG_BY_FAMILY,
                libc::NLM_F_DUMP,
                &[bytes_of(&request), &storages].concat(),
                |reply| found.extend(parse(reply)),
            )?;
        }
        Ok(found)
    }

    /// Aborts a connection: its owner gets an error, and its peer a reset.
    pub fn destroy(&self, connection: &Connection) -> io::Result<()> {
        let request =
            Request { family: connection.family, states: !0, id: connection.id, ..Request::TCP };
        match self.ask(SOCK_DESTROY, libc::NLM_F_ACK, bytes_of(&request), |_| ()) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESTALE)) => {
                Ok(())
            }
            result => result,
        }
    }

    pub fn unix_servers(&self) -> io::Result<Vec<Server>> {
        const LISTENING: u32 = 1 << 10;
        const NAME_AND_FILE: u32 = 0b11;
        // `struct unix_diag_req`, and in each reply the four words of a `unix_diag_msg`.
        let family = u32::from_ne_bytes([libc::AF_UNIX as u8, 0, 0, 0]);
        let (request, mut found) = ([family, LISTENING, 0, NAME_AND_FILE, 0, 0], Vec::new());
        self.ask(SOCK_DIAG_BY_FAMILY, libc::NLM_F_DUMP, bytes_of(&request), |reply| {
            found.extend(
                reply.split_at_checked(16).map(|(socket, attributes)| Server {
                    inode: pod_read_unaligned(&socket[4..8]),
                    kind: i32::from(socket[1]).into(),
                    name: find(attributes, 0).unwrap_or_default().into(),
                    file: find(attributes, 1)
                        .and_then(|file| bytemuck::try_pod_read_unaligned(file).ok()),
                }),
            )
        })?;
        Ok(found)
    }

    fn ask(
        &self,
        kind: u16,
        flags: i32,
        request: &[u8],
        mut each: impl FnMut(&[u8]),
    ) -> io::Result<()> {
        let len = (size_of::<Header>() + request.len()) as u32;
        let header =
            Header { len, kind, flags: (libc::NLM_F_REQUEST | flags) as u16, ..Header::zeroed() };
        self.0.send(&[bytes_of(&header), request].concat())?;

        let mut buffer = vec![0; 64 << 10];
        loop {
            let received = (&self.0).read(&mut buffer)?;
            let mut messages = &buffer[..received];
            while let Some(header) =
                messages.get(..size_of::<Header>()).map(pod_read_unaligned::<Header>)
            {
                let len = header.len as usize;
                let body =
                    messages.get(size_of::<Header>()..len).ok_or(io::ErrorKind::InvalidData)?;
                if matches!(header.kind.into(), libc::NLMSG_DONE | libc::NLMSG_ERROR) {
                    let error = body.first_chunk().map_or(0, |error| -i32::from_ne_bytes(*error));
                    return if error == 0 {
                        Ok(())
                    } else {
                        Err(io::Error::from_raw_os_error(error))
                    };
                }
                each(body);
                messages = messages.get(len.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

fn parse<T: Pod>(reply: &[u8]) -> Option<(Connection, T)> {
    let (connection, attributes) = reply.split_at_checked(size_of::<Connection>())?;
    let value = [REPLY_STORAGES, REPLY_STORAGE, REPLY_STORAGE_VALUE]
        .into_iter()
        .try_fold(attributes, find)?;
    Some((pod_read_unaligned(connection), bytemuck::try_pod_read_unaligned(value).ok()?))
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    [bytes_of(&[4 + value.len() as u16, kind]), value].concat()
}

fn find(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let [len, kind]: [u16; 2] = pod_read_unaligned(attributes.get(..4)?);
        let value = attributes.get(4..len.into())?;
        if kind & !NESTED == wanted {
            return Some(value);
        }
        attributes = attributes.get(usize::from(len).next_multiple_of(4)..)?;
    }
}
