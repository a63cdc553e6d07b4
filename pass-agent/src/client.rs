//! Calling the daemon over its admin socket.

use std::{io, os::unix::net::UnixStream, time::Duration};

use anyhow::{Context as _, Result, bail};
use http_body_util::{BodyExt as _, Full};
use hyper::{Method, Request, body::Bytes, client::conn::http1};
use hyper_util::rt::TokioIo;
use serde::{Serialize, de::DeserializeOwned};

use crate::{config::Paths, protocol::Failure};

const PATIENCE: Duration = Duration::from_secs(60);

/// One connection. It starts no thread, so its owner may fork.
pub struct Client {
    runtime: tokio::runtime::Runtime,
    sender: http1::SendRequest<Full<Bytes>>,
}

impl Client {
    pub fn connect(paths: &Paths) -> Result<Self> {
        Self::connect_if_running(paths)?.with_context(|| {
            let socket = paths.admin_socket();
            format!(
                "no daemon answers at {}; start one with `sudo pass-agent daemon`",
                socket.display()
            )
        })
    }

    pub fn connect_if_running(paths: &Paths) -> Result<Option<Self>> {
        let socket = paths.admin_socket();
        let stream = match UnixStream::connect(&socket) {
            Ok(stream) => stream,
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => return Ok(None),
                io::ErrorKind::PermissionDenied => bail!(
                    "only root, outside any session, may use {}; run this with sudo",
                    socket.display()
                ),
                _ => {
                    return Err(error).with_context(|| {
                        format!("cannot reach the daemon at {}", socket.display())
                    });
                }
            },
        };
        stream.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let sender = runtime.block_on(async {
            let (sender, connection) =
                http1::handshake(TokioIo::new(tokio::net::UnixStream::from_std(stream)?)).await?;
            tokio::spawn(connection);
            anyhow::Ok(sender)
        })?;
        Ok(Some(Self { runtime, sender }))
    }

    pub fn get<T: DeserializeOwned>(&mut self, path: &str) -> Result<T> {
        self.call(Method::GET, path, Vec::new())
    }

    pub fn post<T: DeserializeOwned>(&mut self, path: &str, request: &impl Serialize) -> Result<T> {
        self.call(Method::POST, path, serde_json::to_vec(request)?)
    }

    pub fn call<T: DeserializeOwned>(
        &mut self,
        method: Method,
        path: &str,
        body: Vec<u8>,
    ) -> Result<T> {
        let request = Request::builder().method(method).uri(path).header("host", "pass.internal");
        let request = request.body(Full::from(body))?;
        let exchange = async {
            self.sender.ready().await?;
            let (head, body) = self.sender.send_request(request).await?.into_parts();
            hyper::Result::Ok((head.status, body.collect().await?.to_bytes()))
        };
        let (status, body) = (self.runtime.block_on(async { tokio::time::timeout(PATIENCE, exchange).await }))
            .context("the daemon did not answer within a minute; see whether it is stopped, or its disk stalled")?
            .context("the daemon went away before it answered; `pass-agent status` shows whether it is back")?;
        if !status.is_success() {
            return Err(serde_json::from_slice::<Failure>(&body)?.into());
        }
        serde_json::from_slice(&body)
            .context("the daemon's answer is not one of this version; restart the daemon")
    }
}
