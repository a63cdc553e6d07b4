//! The machine that tests run on. It is thrown away afterwards, so they may do anything to it.

use std::io::{BufRead, Write};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, fs, io, process, thread};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use crate::builds::{Programs, embedded_programs, make_other_build, other_build};
use crate::{Cgroup, sh};

/// The binary under test, where every user can run it.
pub const AGENT: &str = "/tmp/pass-tests/pass-agent";
/// This binary, likewise.
pub const TESTS: &str = "/tmp/pass-tests/pass-tests";
/// In a power-cut test, the ext4 filesystem that both boots see.
pub const DISK: &str = "/run/disk";

pub(crate) const HOME: &str = "/tmp/pass-tests";
pub(crate) const LANDLOCK: &str = "PASS_TESTS_LANDLOCK";
const NOTEBOOK: &str = "/dev/vdb";

/// Readies a fresh guest, and refuses to go on anywhere else.
pub fn prepare(agent: &str) {
    assert_is_throwaway();
    fs::create_dir_all(HOME).unwrap();
    // Copies start faster, and do not change when the host rebuilds.
    fs::copy(agent, AGENT).unwrap_or_else(|error| panic!("cannot copy {agent}: {error}"));
    fs::copy(env::current_exe().unwrap(), TESTS).unwrap();
    // Sessions that run as another user must reach the tools in root's home.
    sh("chmod o+rx ~root");
    // Lets every group make ping sockets, as systemd does.
    fs::write("/proc/sys/net/ipv4/ping_group_range", "0 2147483647").unwrap();
    Cgroup::for_process(process::id()).enter();
}

/// Whether this is the host's kernel, behind namespaces. Daemons then run with `--network-only`.
pub fn is_sandbox() -> bool {
    fs::exists("/run/pass-sandbox").unwrap()
}

/// Whether the test is registered `.under_landlock()`, or this is the demo on the host.
pub fn is_under_landlock() -> bool {
    env::var_os(LANDLOCK).is_some()
}

/// Whether the test is registered `.under_systemd()`.
pub fn has_systemd() -> bool {
    fs::exists("/run/systemd/private").unwrap()
}

pub(crate) fn assert_is_throwaway() {
    if !is_sandbox() {
        assert_is_guest();
    }
}

fn assert_is_guest() {
    let command_line = fs::read_to_string("/proc/cmdline").unwrap();
    assert!(command_line.contains("pass_agent.guest"), "this runs only in a guest of cargo xtask");
}

/// A name that nothing else in this boot has.
pub fn unique(stem: &str) -> String {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    format!("{stem}-{}-{}", process::id(), NEXT.fetch_add(1, Ordering::Relaxed))
}

/// A file that `cargo xtask setup` made. A guest has the host's files, but not its environment.
pub fn cached(path: &str) -> String {
    let home = option_env!("HOME").unwrap_or_default();
    let cache = option_env!("XDG_CACHE_HOME").map_or(format!("{home}/.cache"), String::from);
    format!("{cache}/pass-agent/{path}")
}

pub fn python() -> String {
    cached("python/bin/python")
}

/// An unused path, free of spaces, on tmpfs.
pub fn scratch(stem: &str) -> String {
    format!("{HOME}/{}", unique(stem))
}

/// Writes a scratch file and returns its path.
pub fn file(contents: impl AsRef<[u8]>) -> String {
    let path = scratch("file");
    fs::write(&path, contents).unwrap();
    path
}

/// Adds the end of a program's log to the output of a failing test.
pub fn show_end(program: &str, log: &str) {
    let text = fs::read_to_string(log).unwrap_or_default();
    let lines: Vec<_> = text.lines().collect();
    for line in &lines[lines.len().saturating_sub(30)..] {
        eprintln!("{program}: {line}");
    }
}

/// Prints a line at once, whether or not the test goes on to fail.
pub fn announce(line: &str) {
    fs::write("/run/vm/stdout", format!("{line}\n")).unwrap();
}

/// Gives the loopback interface another address, such as `fd00:1::1`.
pub fn add_address(address: &str) {
    let flags = if address.contains(':') { "nodad" } else { "" };
    sh(&format!("ip address replace {address} dev lo {flags}"));
}

/// Sends a signal to one process.
#[track_caller]
pub fn signal(pid: u32, signal: i32) {
    // SAFETY: kill takes no pointers.
    let result = unsafe { libc::kill(pid as i32, signal) };
    assert_eq!(result, 0, "cannot signal {pid}: {}", io::Error::last_os_error());
}

/// Stops the guest at once. Whatever was not synced is lost.
pub fn power_cut() -> ! {
    assert_is_guest();
    fs::write("/proc/sysrq-trigger", "b").unwrap();
    loop {
        thread::park();
    }
}

/// Keeps `notes` for the boot after a power cut, on a device of their own, so that keeping them
/// flushes nothing on [`DISK`].
pub fn remember(notes: &impl Serialize) {
    assert_is_guest();
    let mut device = fs::File::options().write(true).open(NOTEBOOK).unwrap();
    device.write_all((serde_json::to_string(notes).unwrap() + "\n").as_bytes()).unwrap();
    device.sync_all().unwrap();
}

/// What an earlier boot gave to [`remember`].
pub fn recall<T: DeserializeOwned>() -> T {
    let mut lines = io::BufReader::new(fs::File::open(NOTEBOOK).unwrap()).lines();
    serde_json::from_str(&lines.next().unwrap().unwrap()).unwrap()
}

/// The wall clock moved by some seconds, until this is dropped. The test must run alone.
pub struct ClockJump(i64);

impl ClockJump {
    pub fn by(seconds: i64) -> Self {
        shift_clock(seconds);
        Self(seconds)
    }
}

impl Drop for ClockJump {
    fn drop(&mut self) {
        shift_clock(-self.0);
    }
}

fn shift_clock(seconds: i64) {
    assert_is_guest();
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: both calls get a pointer to a live timespec.
    let result = unsafe {
        libc::clock_gettime(libc::CLOCK_REALTIME, &mut time);
        time.tv_sec += seconds;
        libc::clock_settime(libc::CLOCK_REALTIME, &time)
    };
    assert_eq!(result, 0, "cannot set the clock: {}", io::Error::last_os_error());
}

/// A small filesystem that a test can fill.
pub struct SmallDisk {
    pub path: String,
}

impl SmallDisk {
    pub fn new(megabytes: u32) -> Self {
        let path = scratch("disk");
        sh(&format!("mkdir {path}; mount -t tmpfs -o size={megabytes}m tmpfs {path}"));
        Self { path }
    }

    /// Takes all the space that is left.
    pub fn fill(&self) {
        let mut filler = fs::File::create(format!("{}/filler", self.path)).unwrap();
        let error = io::copy(&mut io::repeat(1), &mut filler).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::StorageFull);
    }

    /// Gives back what [`fill`](Self::fill) took.
    pub fn free(&self) {
        fs::remove_file(format!("{}/filler", self.path)).unwrap();
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = process::Command::new("umount").args(["--lazy", &self.path]).status();
    }
}
