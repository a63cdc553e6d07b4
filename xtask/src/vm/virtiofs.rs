//! The server that shows the host's root to a guest.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::host::{self, Run};

const STANDALONE: &str = "/usr/libexec/virtiofsd";
const FROM_QEMU: &str = "/usr/lib/qemu/virtiofsd";

pub fn program() -> Option<&'static str> {
    [STANDALONE, FROM_QEMU].into_iter().find(|path| Path::new(path).exists())
}

/// Starts a server for one guest. It exits when that guest's QEMU does.
pub fn serve(socket: &Path) -> Result<Child> {
    let log_path = socket.with_extension("log");
    let log = File::create(&log_path)?;
    let mut server = command()?
        .arg(format!("--socket-path={}", socket.display()))
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()?;
    let started = Instant::now();
    while !socket.exists() {
        if server.try_wait()?.is_some() || started.elapsed() > Duration::from_secs(30) {
            let _ = server.kill();
            bail!("virtiofsd did not start: {}", fs::read_to_string(log_path)?);
        }
        sleep(Duration::from_millis(5));
    }
    Ok(server)
}

fn command() -> Result<Command> {
    let program = program().context("virtiofsd is missing: run `cargo xtask setup`")?;
    if program == STANDALONE {
        let mut command = Command::new(program);
        // Its sandbox changes root to the shared directory, which is the root already.
        command.args(["--shared-dir=/", "--cache=always", "--sandbox=none"]);
        // Only recent versions know these. overlayfs cannot cross the automounts that announced
        // submounts become.
        let help = Command::new(program).arg("--help").read()?;
        command
            .args(["--readonly", "--no-announce-submounts"].iter().filter(|f| help.contains(*f)));
        return Ok(command);
    }
    // QEMU's own server runs only as root. Any password prompt comes before the timed start.
    host::as_root("true").run()?;
    let group = Command::new("id").arg("-gn").read()?;
    let mut command = host::as_root(program);
    command.args(["-o", "source=/,cache=always,sandbox=chroot"]);
    command.arg(format!("--socket-group={group}"));
    Ok(command)
}
