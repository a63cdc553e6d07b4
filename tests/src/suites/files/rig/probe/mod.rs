//! The probe: this binary, run again, performing one request a line. `\xNN` stands for a byte.

/// A raw system call, as an [`io::Result`].
macro_rules! sys {
    ($call:ident $(, $argument:expr)*) => {
        $crate::suites::files::rig::probe::system_call(libc::$call, &[$($argument as usize),*])
    };
}

mod files;
mod held;
mod local;
mod sockets;
mod system;

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::{fs, io};

use pass_tests::Errno;
use pass_tests::probe::Outcome;

pub fn serve() {
    // Some requests would harm a real machine.
    let boot = fs::read_to_string("/proc/cmdline").unwrap();
    assert!(boot.contains("pass_agent.guest"), "this runs only in a guest of cargo xtask");
    let mut held = Held::default();
    for line in io::stdin().lines().map(Result::unwrap) {
        let mut words = line.split(' ');
        let verb = words.next().expect("a split yields a word");
        let arguments = Arguments(words.map(unescape).collect());
        let outcome: Outcome = files::perform(verb, &arguments, &mut held)
            .map_err(|error| Errno(error.raw_os_error().unwrap_or(libc::EIO)));
        println!("{}", serde_json::to_string(&outcome).unwrap());
    }
}

/// What outlasts a request.
#[derive(Default)]
struct Held {
    file: u64,
    mapping: u64,
    socket: Option<socket2::Socket>,
}

struct Arguments(Vec<CString>);

impl Arguments {
    fn pointer(&self, index: usize) -> *const libc::c_char {
        self.0[index].as_ptr()
    }

    fn word(&self, index: usize) -> &OsStr {
        OsStr::from_bytes(self.0[index].as_bytes())
    }

    fn number(&self, index: usize) -> i64 {
        self.0[index].to_str().unwrap().parse().unwrap()
    }
}

fn unescape(word: &str) -> CString {
    let mut parts = word.split("\\x");
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        bytes.push(u8::from_str_radix(&part[..2], 16).unwrap());
        bytes.extend(&part.as_bytes()[2..]);
    }
    CString::new(bytes).unwrap()
}

fn system_call(number: libc::c_long, arguments: &[usize]) -> io::Result<u64> {
    let at = |index| arguments.get(index).copied().unwrap_or(0);
    // SAFETY: the probe's requests pass only pointers to live values of the size that the call
    // expects, and the probe is a single thread that exists to make these calls.
    let result = unsafe { libc::syscall(number, at(0), at(1), at(2), at(3), at(4), at(5)) };
    u64::try_from(result).map_err(|_| io::Error::last_os_error())
}

/// Changes the first byte of a writable mapping.
fn store(address: u64) -> u64 {
    // SAFETY: callers pass a writable mapping that they made and never unmap.
    unsafe { (address as *mut u8).write_volatile(b'!') };
    1
}

/// Runs `work` in a child process, for calls that would change the probe for good.
fn in_child(work: impl FnOnce() -> io::Result<u64>) -> io::Result<u64> {
    let child = sys!(SYS_clone, libc::SIGCHLD)?;
    if child == 0 {
        sys!(SYS_exit_group, work().err().and_then(|error| error.raw_os_error()).unwrap_or(0))?;
    }
    let mut status = 0;
    sys!(SYS_wait4, child, &raw mut status)?;
    match status {
        0 => Ok(0),
        _ => Err(io::Error::from_raw_os_error(libc::WEXITSTATUS(status))),
    }
}
