//! One connection to the API, with so little of HTTP that the client adds almost nothing.

use std::{
    io::{BufRead as _, BufReader, Read, Write},
    os::unix::net::UnixStream,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use serde_json::{Value, json};

use super::server::GRANTED;
use crate::node::Node;

pub struct Api<S = UnixStream> {
    stream: BufReader<S>,
    session: &'static str,
}

impl Api {
    pub fn connect(node: &Node, session: &'static str) -> Result<Self> {
        let stream = node.admin_socket()?;
        stream.set_read_timeout(Some(Duration::from_secs(60)))?;
        Ok(Self::over(stream, session))
    }
}

impl<S: Read + Write> Api<S> {
    pub fn over(stream: S, session: &'static str) -> Self {
        Self { stream: BufReader::new(stream), session }
    }

    /// A pass for one connection to the granted host.
    pub fn issue(&mut self, port: u16) -> Result<String> {
        self.issue_for(json!({ "net": format!("{}:{port}", GRANTED.address) }), 1)
    }

    pub fn issue_for(&mut self, grant: Value, uses: u64) -> Result<String> {
        let request = json!({ "session": self.session, "grant": grant, "uses": uses });
        self.post("/v1/passes/issue", &request.to_string())
    }

    pub fn present(&mut self, pass: &str) -> Result<()> {
        self.authorize("/v1/passes/present", pass)
    }

    pub fn authorize(&mut self, path: &str, body: &str) -> Result<()> {
        self.send(path, body).and_then(|()| self.receive_authorization())
    }

    pub fn receive_authorization(&mut self) -> Result<()> {
        let verdict = self.receive()?;
        ensure!(verdict.contains("\"AUTHORIZED\""), "the pass was refused: {verdict}");
        Ok(())
    }

    pub fn post(&mut self, path: &str, body: &str) -> Result<String> {
        self.send(path, body).and_then(|()| self.receive()).with_context(|| format!("at {path}"))
    }

    pub fn send(&mut self, path: &str, body: &str) -> Result<()> {
        let head = format!("POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length:");
        self.stream
            .get_mut()
            .write_all(format!("{head} {}\r\n\r\n{body}", body.len()).as_bytes())?;
        Ok(())
    }

    fn receive(&mut self) -> Result<String> {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") && self.stream.read_line(&mut head)? > 0 {}
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut reply = String::new();
        (&mut self.stream).take(length.unwrap_or("0").parse()?).read_to_string(&mut reply)?;
        ensure!(head.starts_with("HTTP/1.1 200"), "the daemon answered {head}{reply}");
        Ok(reply)
    }
}
