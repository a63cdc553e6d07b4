//! Answering another process's system calls.

use std::{
    io,
    os::fd::{AsRawFd as _, FromRawFd as _, OwnedFd},
};

use nix::Error;
use seccompiler::sock_filter;

const RECEIVE: u32 = 0xc050_2100;
const SEND: u32 = 0xc018_2101;
const SET_FLAGS: u32 = 0x4008_2104;

pub struct Listener(OwnedFd);

/// A call whose thread waits for its answer.
pub struct Call {
    id: u64,
    pub thread: u32,
    pub number: i64,
    pub arguments: [u64; 6],
}

pub enum Answer {
    Done(Result<(), Error>),
    /// The kernel carries it out. What its pointers and descriptors name may change before that.
    Continue,
}

/// Filters the calling thread and all that it starts, and returns the filter's listener.
pub fn install(program: &[sock_filter]) -> io::Result<OwnedFd> {
    // Once we have taken a call, no signal restarts it, so that we never carry one out twice.
    let flags =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    let program =
        libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut().cast() };
    // SAFETY: the kernel copies the program, and nothing else owns the descriptor that comes back.
    unsafe {
        let listener =
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program);
        Ok(OwnedFd::from_raw_fd(Error::result(listener)? as i32))
    }
}

impl Listener {
    pub fn new(listener: OwnedFd) -> Self {
        const ON_THE_CALLERS_CPU: u64 = 1;
        // SAFETY: takes a plain number. Linux knows it from 6.6 on.
        unsafe { libc::ioctl(listener.as_raw_fd(), SET_FLAGS as _, ON_THE_CALLERS_CPU) };
        Self(listener)
    }

    /// Fails with `ENOENT` if the caller has gone meanwhile.
    pub fn receive(&self) -> Result<Call, Error> {
        // `struct seccomp_notif`: the id, the thread, and from the third word a `seccomp_data`.
        let mut words = [0_u64; 10];
        // SAFETY: the buffer has the size that the request says.
        Error::result(unsafe { libc::ioctl(self.0.as_raw_fd(), RECEIVE as _, &mut words) })?;
        let [id, thread, number, _, arguments @ ..] = words;
        let first_half = |word: u64| bytemuck::cast::<_, [u32; 2]>(word)[0];
        Ok(Call { id, thread: first_half(thread), number: first_half(number).into(), arguments })
    }

    /// Whether no process has the filter any more.
    pub fn is_deserted(&self) -> bool {
        use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
        let source = PollFd::new(std::os::fd::AsFd::as_fd(&self.0), PollFlags::empty());
        poll(&mut [source], PollTimeout::ZERO) == Ok(1)
    }

    pub fn answer(&self, call: &Call, answer: Answer) {
        let (error, flags) = match answer {
            Answer::Done(result) => (result.err().map_or(0, |error| -(error as i32)), 0),
            Answer::Continue => (0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32),
        };
        let reply = libc::seccomp_notif_resp { id: call.id, val: 0, error, flags };
        // SAFETY: the reply has the size that the request says. It fails only if the caller has gone.
        unsafe { libc::ioctl(self.0.as_raw_fd(), SEND as _, &reply) };
    }
}
