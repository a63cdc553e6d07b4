//! Proxies that open TLS and hold a client to one method and path, each in its fastest form that
//! still enforces. They verify the origin, and keep no log and no cache.

use std::{
    fs::{self, File},
    net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context as _, Result, ensure};

use super::{
    GRANTED_PREFIX,
    origin::{CA, CA_KEY, PORT},
};
use crate::{
    host,
    native::{
        lab::Lab,
        peers::{self, Squid},
        server::GRANTED,
    },
};

pub struct Proxy {
    pub address: SocketAddr,
    /// The CA that its clients must trust.
    pub ca: PathBuf,
    pub version: String,
    child: Child,
}

impl Proxy {
    pub fn squid(lab: &Lab, workers: usize) -> Result<Self> {
        let options = host::output(Command::new("squid").arg("-v"))?;
        ensure!(options.contains("--with-openssl"), "it cannot open TLS; install squid-openssl");
        let (address, ca) = (free_address()?, lab.dir().join(CA));
        let settings = format!(
            "workers {workers}
            http_port {address} ssl-bump tls-cert={ca} tls-key={key} generate-host-certificates=on
            sslcrtd_program /usr/lib/squid/security_file_certgen
            tls_outgoing_options cafile={ca}
            acl hello at_step SslBump1
            ssl_bump peek hello
            ssl_bump bump all
            acl granted dstdomain -n {name}
            acl tls port {PORT}
            acl post method POST
            acl path urlpath_regex ^{GRANTED_PREFIX}
            http_access allow CONNECT granted tls
            http_access allow post granted tls path
            http_access deny all
            server_pconn_for_nonretriable allow all
            dns_nameservers {resolver}
            {LEAN}",
            ca = ca.display(),
            key = lab.dir().join(CA_KEY).display(),
            name = GRANTED.name,
            resolver = GRANTED.address,
            LEAN = Squid::LEAN,
        );
        let config = lab.dir().join(format!("squid-{workers}.conf"));
        fs::write(&config, settings)?;
        // Its processes meet at fixed paths, so it gets its own. They all end with the shell, which
        // is the first of their PID namespace.
        let script = r#"mount -t tmpfs tmpfs /run; mount -t tmpfs tmpfs /dev/shm
            mkdir -m 777 /run/squid; squid --foreground -d1 -f "$0" & wait"#;
        let mut command = Command::new("unshare");
        command.args(["--mount", "--pid", "--kill-child", "sh", "-ec", script]).arg(config);
        Self::start(lab, &mut command, address, ca, Squid::version()?)
    }

    pub fn mitmproxy(lab: &Lab, package: Option<&Path>) -> Result<Self> {
        let package = package.context("it is not installed")?;
        let script = "from mitmproxy.version import VERSION; print(VERSION, end='')";
        let version = host::output(&mut peers::python(package, script))?;
        let (address, home) = (free_address()?, lab.dir().join("mitmproxy"));
        let granted = format!("~m POST & ~u ^https://{}:{PORT}{GRANTED_PREFIX}", GRANTED.name);
        let mut command =
            peers::python(package, "from mitmproxy.tools.main import mitmdump; mitmdump()");
        command.arg("--quiet");
        for setting in [
            format!("listen_host={}", address.ip()),
            format!("listen_port={}", address.port()),
            format!("confdir={}", home.display()),
            format!("ssl_verify_upstream_trusted_ca={}", lab.dir().join(CA).display()),
            format!("block_list=|!( {granted} )|403"),
        ] {
            command.arg("--set").arg(setting);
        }
        Self::start(lab, &mut command, address, home.join("mitmproxy-ca-cert.pem"), version)
    }

    fn start(
        lab: &Lab,
        command: &mut Command,
        address: SocketAddr,
        ca: PathBuf,
        version: String,
    ) -> Result<Self> {
        let path = lab.dir().join(format!("proxy-{}.log", address.port()));
        let log = File::create(&path)?;
        let child = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?;
        let mut proxy = Self { address, ca, version, child };
        host::wait_until("it to listen", || {
            ensure!(proxy.child.try_wait()?.is_none(), "{}", fs::read_to_string(&path)?.trim());
            Ok(proxy.ca.exists() && TcpStream::connect(address).is_ok())
        })?;
        Ok(proxy)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Nothing else in the lab's namespace could take it in the meantime.
fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?)
}
