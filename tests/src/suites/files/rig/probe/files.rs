//! Requests on files and programs.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, IntoRawFd};
use std::os::unix::fs::{chown, symlink};
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::process::{self, Command};
use std::{env, ptr};

use libc::{AT_FDCWD, MAP_SHARED, O_RDWR, PROT_READ, PROT_WRITE};

use super::{Arguments, Held, in_child, store};

/// Version 2, then tag, permissions and id for the owner, user 1, the group, the mask and others.
const ACL: [u32; 11] = [2, 0x6_0001, !0, 0x4_0002, 1, 0x4_0004, !0, 0x4_0010, !0, 0x4_0020, !0];

const NO_DUMP: u64 = 0x40;

pub fn perform(verb: &str, args: &Arguments, held: &mut Held) -> io::Result<u64> {
    let done = |result: io::Result<()>| result.map(|()| 0);
    let (path, raw) = (|index| args.word(index), |index| args.pointer(index));
    let open = |flags: i32| sys!(SYS_openat, AT_FDCWD, raw(0), flags | libc::O_CLOEXEC, 0o644);
    let (name, file) = (c"user.note".as_ptr(), held.file);
    match verb {
        "pid" => Ok(process::id().into()),
        // Another request so many times, with the round's number in place of `#`.
        "repeat" => (0..args.number(0)).try_fold(0, |_, round| {
            let numbered = |word: &CString| {
                CString::new(word.to_str().unwrap().replace('#', &round.to_string())).unwrap()
            };
            let rest = Arguments(args.0[2..].iter().map(numbered).collect());
            perform(args.0[1].to_str().unwrap(), &rest, held)
        }),
        "cd" => done(env::set_current_dir(path(0))),
        "read" => File::open(path(0))?.read(&mut [0; 512]).map(|length| length as u64),
        "list" => Ok(fs::read_dir(path(0))?.count() as u64),
        "create" => done(File::create_new(path(0))?.write_all(b"new")),
        "append" => done(File::options().append(true).open(path(0))?.write_all(b"+")),
        "put" => {
            done(File::options().write(true).open(path(0))?.write_all(path(1).as_encoded_bytes()))
        }
        "truncate" => sys!(SYS_truncate, raw(0), 1),
        "open-truncating" => sys!(SYS_close, open(libc::O_RDONLY | libc::O_TRUNC)?),
        "mkdir" => done(fs::create_dir(path(0))),
        "mkfifo" => sys!(SYS_mknodat, AT_FDCWD, raw(0), libc::S_IFIFO | 0o644),
        "bind" => UnixListener::bind(path(0)).map(|_| 0),
        "symlink" => done(symlink(path(0), path(1))),
        "link" => done(fs::hard_link(path(0), path(1))),
        "rename" => done(fs::rename(path(0), path(1))),
        "exchange" => {
            sys!(SYS_renameat2, AT_FDCWD, raw(0), AT_FDCWD, raw(1), libc::RENAME_EXCHANGE)
        }
        "unlink" => done(fs::remove_file(path(0))),
        "rmdir" => done(fs::remove_dir(path(0))),
        "chmod" => sys!(SYS_fchmodat, AT_FDCWD, raw(0), 0o700),
        "chown" => done(chown(path(0), Some(1), None)),
        "touch" => sys!(SYS_utimensat, AT_FDCWD, raw(0)),
        "setxattr" => sys!(SYS_setxattr, raw(0), name, c"x".as_ptr(), 1),
        "removexattr" => sys!(SYS_removexattr, raw(0), name),
        "setacl" => {
            let acl = ACL;
            sys!(SYS_setxattr, raw(0), c"system.posix_acl_access".as_ptr(), acl.as_ptr(), 44)
        }
        "removeacl" => sys!(SYS_removexattr, raw(0), c"system.posix_acl_access".as_ptr()),
        #[cfg(target_arch = "x86_64")]
        "chattr-32" => set_flags_as_32_bit(&File::open(path(0))?),
        "chattr" => {
            let (file, mut flags) = (File::open(path(0))?, 0);
            sys!(SYS_ioctl, file.as_raw_fd(), libc::FS_IOC_GETFLAGS, &raw mut flags)?;
            flags |= NO_DUMP;
            sys!(SYS_ioctl, file.as_raw_fd(), libc::FS_IOC_SETFLAGS, &raw const flags)
        }

        "hold" | "hold-unnamed" => {
            held.file = open(if verb == "hold" { O_RDWR } else { O_RDWR | libc::O_TMPFILE })?;
            Ok(0)
        }
        "name-held" => {
            let link = format!("/proc/self/fd/{file}\0");
            sys!(SYS_linkat, AT_FDCWD, link.as_ptr(), AT_FDCWD, raw(0), libc::AT_SYMLINK_FOLLOW)
        }
        "write" => sys!(SYS_write, file, c"w".as_ptr(), 1),
        "pwrite" => sys!(SYS_pwrite64, file, c"p".as_ptr(), 1, length(file)?),
        "ftruncate" => sys!(SYS_ftruncate, file, length(file)? + 1),
        "fallocate" => sys!(SYS_fallocate, file, 0, 0, length(file)? + 1),
        "fchmod" => sys!(SYS_fchmod, file, 0o600),
        "sendfile" => sys!(SYS_sendfile, file, open(libc::O_RDONLY)?, 0, 1),
        "copy-range" => sys!(SYS_copy_file_range, open(libc::O_RDONLY)?, 0, file, 0, 1),
        "splice" => {
            let (reader, mut writer) = io::pipe()?;
            writer.write_all(b"s")?;
            sys!(SYS_splice, reader.as_raw_fd(), 0, file, 0, 1)
        }
        "map" | "map-to-read" => {
            let protection = if verb == "map" { PROT_READ | PROT_WRITE } else { PROT_READ };
            held.mapping = sys!(SYS_mmap, 0, 1, protection, MAP_SHARED, file)?;
            Ok(0)
        }
        "mprotect" => sys!(SYS_mprotect, held.mapping, 1, PROT_READ | PROT_WRITE),
        "store" => Ok(store(held.mapping)),

        "run" => {
            let mut command = Command::new(path(0));
            command.args((1..args.0.len()).map(path)).stdout(io::stderr());
            let status = command.status()?;
            Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(0) as u64)
        }
        "run-from-memory" | "run-by-descriptor" => {
            let program = if verb == "run-from-memory" {
                let (bytes, copy) = (fs::read(path(0))?, sys!(SYS_memfd_create, c"copy".as_ptr())?);
                sys!(SYS_write, copy, bytes.as_ptr(), bytes.len())?;
                copy
            } else {
                File::open(path(0))?.into_raw_fd() as u64
            };
            let words: Vec<_> = (0..args.0.len()).map(raw).chain([ptr::null()]).collect();
            in_child(|| {
                sys!(SYS_execveat, program, c"".as_ptr(), words.as_ptr(), 0, libc::AT_EMPTY_PATH)
            })
        }
        _ => super::held::perform(verb, args, held),
    }
}

/// Any process can make a system call of i386, whose ioctls have a hook of their own.
#[cfg(target_arch = "x86_64")]
fn set_flags_as_32_bit(file: &File) -> io::Result<u64> {
    let low = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_32BIT;
    let flags = sys!(SYS_mmap, 0, 4, PROT_READ | PROT_WRITE, low, -1_i32)?;
    let mut number_then_result = 54_i32;
    // SAFETY: the page was just mapped, and the call only reads it. LLVM keeps `rbx` for itself,
    // so that is put back.
    unsafe {
        (flags as *mut u32).write(NO_DUMP as u32);
        std::arch::asm!(
            "xchg {file}, rbx", "int 0x80", "xchg {file}, rbx",
            file = inout(reg) i64::from(file.as_raw_fd()) => _,
            inout("eax") number_then_result,
            in("ecx") libc::FS_IOC32_SETFLAGS as u32,
            in("edx") flags as u32,
            out("r8") _, out("r9") _, out("r10") _, out("r11") _,
        );
    }
    u64::try_from(number_then_result).map_err(|_| io::Error::from_raw_os_error(-number_then_result))
}

fn length(file: u64) -> io::Result<u64> {
    sys!(SYS_lseek, file, 0, libc::SEEK_END)
}
