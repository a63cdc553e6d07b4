//! Other ways to hold a program to one host name, each in its fastest form that still enforces.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpStream},
    path::Path,
    process::{Child, Command},
};

use anyhow::{Context as _, Result, ensure};

use super::{
    lab::Lab,
    server::{GRANTED, TLS_PORT},
};
use crate::{host, worker::Worker};

pub const SQUID: &str = "Squid";
pub const SANDLOCK: &str = "Sandlock";

/// A proxy that tunnels to [`GRANTED`] alone. It keeps no log and no cache.
pub struct Squid(Child);

impl Squid {
    pub const ADDRESS: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 3128));
    /// The settings that turn off all it does besides forwarding.
    pub const LEAN: &str = "access_log none
        cache_log /dev/null
        cache deny all
        cache_mem 0
        client_db off
        pinger_enable off
        pid_filename none
        visible_hostname proxy.test
        max_filedescriptors 1024
        read_ahead_gap 1 MB\n";

    pub fn start(lab: &Lab) -> Result<Self> {
        let (config, log) = (lab.dir().join("squid.conf"), lab.dir().join("squid.log"));
        let settings = format!(
            "http_port {}
            acl granted dstdomain -n {}
            acl tls port {TLS_PORT}
            http_access allow CONNECT granted tls
            http_access deny all
            {}",
            Self::ADDRESS,
            GRANTED.name,
            Self::LEAN,
        );
        fs::write(&config, settings)?;
        let mut command = Command::new("squid");
        let child =
            command.args(["-N", "-d1", "-f"]).arg(config).stderr(File::create(&log)?).spawn();
        let mut squid = Self(child.context("cannot start squid; install squid-openssl")?);
        host::wait_until(SQUID, || {
            ensure!(squid.0.try_wait()?.is_none(), "{}", fs::read_to_string(&log)?.trim());
            Ok(TcpStream::connect(Self::ADDRESS).is_ok())
        })?;
        Ok(squid)
    }

    pub fn version() -> Result<String> {
        let said = host::output(Command::new("squid").arg("-v"))?;
        Ok(said.lines().next().and_then(|line| line.rsplit(' ').next()).unwrap_or("?").into())
    }
}

impl Drop for Squid {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Python only starts the sandbox: the supervisor is the package's native library. It resolves the
/// name once, puts it in a hosts file of its own, and then checks each connection's address.
pub fn sandlock(lab: &Lab, package: Option<&Path>) -> Result<Worker> {
    const START: &str = "
import os, sys, sandlock
rule, command = sys.argv[1], sys.argv[2:]
paths = ['/usr', '/lib', '/lib64', '/etc', os.path.dirname(command[0])]
sandbox = sandlock.Sandbox(fs_readable=list(filter(os.path.exists, paths)), net_allow=[rule])
sys.exit(sandbox.run_interactive(command))";
    let mut command = python(package.context("it is not installed")?, START);
    command.arg(format!("tcp://{}:{TLS_PORT}", GRANTED.name)).arg(lab.worker());
    Worker::start(SANDLOCK, &mut command)
}

pub fn sandlock_version(package: Option<&Path>) -> Result<String> {
    let script = "import sandlock; print(sandlock.__version__, end='')";
    host::output(&mut python(package.context("it is not installed")?, script))
}

pub fn python(package: &Path, script: &str) -> Command {
    let mut command = Command::new("python3");
    // Without -B, root would leave compiled files in the user's cache.
    command.env("PYTHONPATH", package).args(["-B", "-c", script]);
    command
}
