//! Standard streams that are sockets, as under systemd, sshd or a container's monitor.

use std::os::fd::AsFd as _;

use anyhow::Result;
use bytemuck::Zeroable as _;
use pass_common::abi::Tag;
use socket2::{SockAddr, SockRef, Type};

use super::Tags;
use crate::{config::Paths, sys::process};

/// Lets sessions write to those of a process's that are connected to a peer which `is_lent`.
pub fn lend_streams(paths: &Paths, pid: u32, is_lent: impl Fn(&SockAddr) -> bool) -> Result<()> {
    for stream in (0..3).flat_map(|number| process::descriptor(pid, number)) {
        let socket = SockRef::from(&stream);
        // A UDP socket could send anywhere, connected or not.
        let is_bound = |peer: &SockAddr| {
            peer.is_unix() || socket.r#type().is_ok_and(|kind| kind == Type::STREAM)
        };
        if socket.peer_addr().is_ok_and(|peer| is_bound(&peer) && is_lent(&peer)) {
            Tags::open(&paths.pins())?
                .set(&stream.as_fd(), Tag { state: Tag::STREAM, ..Tag::zeroed() })?;
        }
    }
    Ok(())
}
