//! Accounts, and acting with one's rights.

use std::{
    ffi::CString,
    io,
    os::fd::{AsRawFd as _, BorrowedFd},
};

use nix::{
    Error,
    unistd::{self, User},
};
use pass_common::record::Account;

/// With the groups that a login would have.
pub fn of(user: &User) -> io::Result<Account> {
    let groups = unistd::getgrouplist(&CString::new(&*user.name)?, user.gid)?;
    Ok(Account {
        name: user.name.clone(),
        uid: user.uid.as_raw(),
        gid: user.gid.as_raw(),
        groups: groups.into_iter().map(|group| group.as_raw()).collect(),
    })
}

/// Runs `work` with the rights that `account` has over files, or without one with our own.
pub fn act_as<T: Send>(
    account: Option<&Account>,
    work: impl FnOnce() -> T + Send,
) -> io::Result<T> {
    let Some(account) = account.filter(|_| unistd::geteuid().is_root()) else { return Ok(work()) };
    let act = || assume(account).map(|()| work());
    std::thread::scope(|scope| scope.spawn(act).join()).map_err(|_| io::ErrorKind::Other)?
}

/// For the calling thread alone, where libc would change every thread. The real user stays root,
/// so that the account cannot signal or trace us.
pub fn assume(Account { uid, gid, groups, .. }: &Account) -> io::Result<()> {
    // SAFETY: the list is as long as the kernel is told, and the rest are plain numbers.
    unsafe {
        Error::result(libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()))?;
        Error::result(libc::syscall(libc::SYS_setresgid, -1, *gid, -1))?;
        Error::result(libc::syscall(libc::SYS_setresuid, -1, *uid, -1))?;
    }
    Ok(())
}

/// Changes the calling thread's effective, permitted and inheritable capabilities, in that order.
pub fn change_capabilities(change: impl FnOnce([u64; 3]) -> [u64; 3]) -> io::Result<()> {
    let (header, mut halves) = ([0x2008_0522_u32, 0], [[0_u32; 3]; 2]);
    // SAFETY: version 3 of the interface reads the header, and writes two sets.
    Error::result(unsafe { libc::syscall(libc::SYS_capget, &header, &mut halves) })?;
    let sets =
        change([0, 1, 2].map(|set| u64::from(halves[1][set]) << 32 | u64::from(halves[0][set])));
    let halves = [0, 32].map(|shift| sets.map(|set| (set >> shift) as u32));
    // SAFETY: the same, and it reads the sets.
    Error::result(unsafe { libc::syscall(libc::SYS_capset, &header, &halves) })?;
    Ok(())
}

/// The supplementary groups that the other end of a Unix socket had as it connected.
pub fn peer_groups(socket: BorrowedFd) -> io::Result<Vec<u32>> {
    let (mut groups, mut len) = (vec![0_u32; 1 << 16], 4_u32 << 16);
    let place = groups.as_mut_ptr().cast();
    // SAFETY: the kernel writes at most `len` bytes to `groups`.
    Error::result(unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERGROUPS, place, &mut len)
    })?;
    Ok(groups[..len as usize / 4].into())
}
