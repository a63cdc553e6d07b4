//! A mock HTTPS server with a CA of its own.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use pass_tests::guest;
use rcgen::{CertificateParams, CertifiedIssuer, Issuer, KeyPair};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, ServerConfig, ServerConnection, StreamOwned};

use super::{authority, network};

/// Each half of `/halves`.
pub const HALF: usize = 500_000;

/// Serves on port 443 of a far address:
///
/// | path | answer |
/// | --- | --- |
/// | `/` | `hello` |
/// | `/to/HOST` | a redirect to that host |
/// | `/halves` | [`HALF`] bytes, and as many again after [`Site::release`] |
/// | `/socket` | an upgrade to a WebSocket that echoes |
/// | any other | a file that [`Site::put`] stored |
pub struct Site {
    /// The CA's certificate, as a PEM file.
    pub ca: String,
    pub root: String,
    shared: Arc<Shared>,
}

struct Shared {
    root: String,
    bytes: Mutex<Vec<u8>>,
    requests: Mutex<Vec<String>>,
    release: Barrier,
}

impl Site {
    /// It takes only P-256, which most clients send no key share for, so they send a second hello.
    pub fn new(address: &str, names: &[&str]) -> Self {
        let ca = CertifiedIssuer::self_signed(authority::params(), KeyPair::generate().unwrap())
            .unwrap();
        let provider = CryptoProvider { kx_groups: vec![ring::kx_group::SECP256R1], ..provider() };
        let config = Arc::new(server_config(&ca, names, provider));
        let root = guest::scratch("site");
        let shared = Arc::new(Shared {
            root: root.clone(),
            bytes: Mutex::default(),
            requests: Mutex::default(),
            release: Barrier::new(2),
        });
        let site = Self { ca: guest::file(ca.pem()), root, shared: shared.clone() };
        site.put("index.html", "hello");
        let listener = network::far(|| TcpListener::bind((address, 443)).unwrap());
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (tls, shared) =
                    (ServerConnection::new(config.clone()).unwrap(), shared.clone());
                thread::spawn(move || shared.serve(StreamOwned::new(tls, Tap(stream, &shared))));
            }
        });
        site
    }

    pub fn put(&self, path: &str, contents: impl AsRef<[u8]>) {
        let path = Path::new(&self.root).join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Each request so far, as its TLS server name followed by its path.
    pub fn requests(&self) -> Vec<String> {
        self.shared.requests.lock().unwrap().clone()
    }

    /// Whether `text` was anywhere in the bytes that came over the wire.
    pub fn saw(&self, text: &str) -> bool {
        String::from_utf8_lossy(&self.shared.bytes.lock().unwrap()).contains(text)
    }

    /// Lets a download of `/halves` finish.
    pub fn release(&self) {
        self.shared.release.wait();
    }

    /// A curl command line that trusts this site, with no URL yet.
    pub fn curl(&self) -> String {
        format!("curl -qsSfL --max-time 100 --cacert {}", self.ca)
    }
}

pub(super) fn server_config(
    ca: &Issuer<KeyPair>,
    names: &[&str],
    provider: CryptoProvider,
) -> ServerConfig {
    let names: Vec<_> = names.iter().map(|&name| name.to_owned()).collect();
    let (mut leaf, key) = (CertificateParams::new(names).unwrap(), KeyPair::generate().unwrap());
    leaf.use_authority_key_identifier_extension = true;
    let chain = vec![leaf.signed_by(&key, ca).unwrap().into()];
    let config = ServerConfig::builder_with_provider(provider.into())
        .with_safe_default_protocol_versions()
        .unwrap();
    config
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::Pkcs8(key.serialize_der().into()))
        .unwrap()
}

/// Opens `/socket` on `host`, and returns the echo of each frame.
pub(super) fn web_socket(host: &str, ca: &str, frames: &[Vec<u8>]) -> io::Result<Vec<Vec<u8>>> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(ca).unwrap()).unwrap();
    let config = ClientConfig::builder_with_provider(provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    let tls = ClientConnection::new(config.into(), host.to_owned().try_into().unwrap()).unwrap();
    let mut stream = BufReader::new(StreamOwned::new(tls, TcpStream::connect((host, 443))?));
    write!(stream.get_mut(), "GET /socket HTTP/1.1\r\nUpgrade: websocket\r\n\r\n")?;
    assert!(read_head(&mut stream)?.starts_with("HTTP/1.1 101"));
    let echo = |frame: &Vec<u8>| {
        stream.get_mut().write_all(frame)?;
        let mut echo = vec![0; frame.len()];
        stream.read_exact(&mut echo).map(|()| echo)
    };
    frames.iter().map(echo).collect()
}

#[expect(deprecated, reason = "the other provider is slow to build, and adds only larger keys")]
pub(super) fn provider() -> CryptoProvider {
    ring::default_provider()
}

fn read_head(stream: &mut impl BufRead) -> io::Result<String> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        if stream.read_line(&mut head)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(head)
}

impl Shared {
    fn serve(&self, stream: StreamOwned<ServerConnection, Tap>) -> io::Result<()> {
        let mut reader = BufReader::new(stream);
        loop {
            let head = read_head(&mut reader)?;
            let path = head.split([' ', '?']).nth(1).unwrap_or_default();
            let stream = reader.get_mut();
            let name = stream.conn.server_name().unwrap_or_default();
            self.requests.lock().unwrap().push(format!("{name}{path}"));
            self.respond(path, stream)?;
            if head.contains("Connection:close") {
                stream.conn.send_close_notify();
                return stream.flush();
            }
        }
    }

    fn respond(&self, path: &str, stream: &mut (impl Read + Write)) -> io::Result<()> {
        let mut head = |status: &str, length: usize| {
            stream.write_all(
                format!("HTTP/1.1 {status}\r\nContent-Length: {length}\r\n\r\n").as_bytes(),
            )
        };
        if let Some(host) = path.strip_prefix("/to/") {
            head(&format!("302 Found\r\nLocation: https://{host}/"), 0)
        } else if path == "/halves" {
            head("200 OK", 2 * HALF)?;
            stream.write_all(&vec![b'1'; HALF])?;
            stream.flush()?;
            self.release.wait();
            stream.write_all(&vec![b'2'; HALF])?;
            stream.flush()
        } else if path == "/socket" {
            head("101 Switching Protocols\r\nUpgrade: websocket", 0)?;
            let mut buffer = [0; 4096];
            while let length @ 1.. = stream.read(&mut buffer)? {
                stream.write_all(&buffer[..length])?;
            }
            Ok(())
        } else {
            let index = if path.ends_with('/') { "index.html" } else { "" };
            let Ok(body) = fs::read(format!("{}{path}{index}", self.root)) else {
                return head("404 Not Found", 0);
            };
            // pip insists on this type for an index, and the others do not look.
            head("200 OK\r\nContent-Type: text/html", body.len())?;
            stream.write_all(&body)
        }
    }
}

/// A connection that records what it reads.
struct Tap<'a>(TcpStream, &'a Shared);

impl Read for Tap<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        self.1.bytes.lock().unwrap().extend(&buffer[..length]);
        Ok(length)
    }
}

impl Write for Tap<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
