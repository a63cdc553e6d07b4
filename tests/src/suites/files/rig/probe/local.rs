//! Requests that send a byte through a channel of the probe's own, and return what came out.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;

use super::{Arguments, in_child, sockets, store};

pub fn perform(verb: &str, args: &Arguments) -> io::Result<u64> {
    match verb {
        "echo-socket-pair" => UnixStream::pair().and_then(|(near, far)| echo(near, far)),
        "echo-pipe" => io::pipe().and_then(|(reader, writer)| echo(writer, reader)),
        "echo-reopened-pipe" => {
            let (reader, writer) = io::pipe()?;
            echo(File::create(format!("/dev/fd/{}", writer.as_raw_fd()))?, reader)
        }
        "echo-pty" => {
            let mut options = File::options();
            options.read(true).write(true).custom_flags(libc::O_NOCTTY);
            let (master, mut number) = (options.open("/dev/ptmx")?, 0u32);
            sys!(SYS_ioctl, master.as_raw_fd(), libc::TIOCSPTLCK, &raw const number)?;
            sys!(SYS_ioctl, master.as_raw_fd(), libc::TIOCGPTN, &raw mut number)?;
            echo(options.open(format!("/dev/pts/{number}"))?, &master)
        }
        "echo-memfd" => {
            let file = sys!(SYS_memfd_create, c"shared".as_ptr())?;
            share(file)?;
            Ok(fs::read(format!("/proc/self/fd/{file}"))?[0].into())
        }
        "echo-mapped-file" => {
            let file =
                File::options().read(true).write(true).create_new(true).open(args.word(0))?;
            share(file.as_raw_fd() as u64)?;
            let byte = fs::read(args.word(0))?[0];
            fs::remove_file(args.word(0)).map(|()| byte.into())
        }
        _ => sockets::perform(verb, args),
    }
}

fn echo(mut writer: impl Write, mut reader: impl Read) -> io::Result<u64> {
    let mut byte = [0];
    writer.write_all(b"!")?;
    reader.read_exact(&mut byte).map(|()| byte[0].into())
}

/// Has a child process write through a shared mapping.
fn share(file: u64) -> io::Result<u64> {
    sys!(SYS_ftruncate, file, 1)?;
    in_child(|| sys!(SYS_mmap, 0, 1, libc::PROT_WRITE, libc::MAP_SHARED, file).map(store))
}
