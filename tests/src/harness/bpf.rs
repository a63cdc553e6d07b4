//! The `bpf` system call, for looking at the product's programs from outside.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const PROG_LOAD: i32 = 5;
const OBJ_PIN: i32 = 6;
const OBJ_GET: i32 = 7;
const PROG_GET_NEXT_ID: i32 = 11;
const PROG_GET_FD_BY_ID: i32 = 13;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const RAW_TRACEPOINT_OPEN: i32 = 17;
const LINK_UPDATE: i32 = 29;

pub fn program_after(id: u32) -> Option<u32> {
    let mut ids = [id, 0];
    call(PROG_GET_NEXT_ID, &mut ids).ok().map(|_| ids[1])
}

pub fn program(id: u32) -> io::Result<OwnedFd> {
    open(PROG_GET_FD_BY_ID, &mut [id])
}

/// Loads a cgroup program that allows everything.
pub fn idle_program(kind: u32, attach_type: u32) -> OwnedFd {
    // `r0 = 1; exit`.
    let code: [u64; 2] = [1 << 32 | 0xb7, 0x95];
    let mut request = [0; 18];
    request[..6]
        .copy_from_slice(&[[kind, 2], words(code.as_ptr()), words(c"GPL".as_ptr())].concat());
    request[17] = attach_type;
    open(PROG_LOAD, &mut request).unwrap()
}

/// The start of `struct bpf_prog_info` or `struct bpf_link_info`.
pub fn info<const WORDS: usize>(object: &OwnedFd) -> [u32; WORDS] {
    let mut info = [0; WORDS];
    let [low, high] = words(info.as_mut_ptr());
    call(OBJ_GET_INFO_BY_FD, &mut [number(object), 4 * WORDS as u32, low, high]).unwrap();
    info
}

pub fn pinned(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    open(OBJ_GET, &mut words(path.as_ptr()))
}

pub fn pin(object: &OwnedFd, path: &Path) {
    let path = CString::new(path.as_os_str().as_bytes()).unwrap();
    let [low, high] = words(path.as_ptr());
    call(OBJ_PIN, &mut [low, high, number(object)]).unwrap();
}

/// Links an LSM program to the hook that it was loaded for.
pub fn attach(program: &OwnedFd) -> io::Result<OwnedFd> {
    open(RAW_TRACEPOINT_OPEN, &mut [0, 0, number(program)])
}

/// Makes a cgroup's link run another program.
pub fn relink(link: &OwnedFd, program: &OwnedFd) -> io::Result<()> {
    call(LINK_UPDATE, &mut [number(link), number(program)]).map(drop)
}

fn number(descriptor: &OwnedFd) -> u32 {
    descriptor.as_raw_fd() as u32
}

fn words<T>(pointer: *const T) -> [u32; 2] {
    let address = pointer.expose_provenance() as u64;
    [address as u32, (address >> 32) as u32]
}

fn open(command: i32, attributes: &mut [u32]) -> io::Result<OwnedFd> {
    // SAFETY: the kernel has just made the descriptor, and nothing else owns it.
    call(command, attributes).map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) })
}

fn call(command: i32, attributes: &mut [u32]) -> io::Result<i32> {
    let size = size_of_val(attributes);
    // SAFETY: the commands above touch only the attributes, and live buffers that these describe.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_mut_ptr(), size) };
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
}
