//! One end of a connection, with so little of HTTP that a test decides every byte.

use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use pass_tests::PATIENCE;
use serde_json::{Value, json};
use socket2::Socket;

use super::rows::{MOMENT, Outcome};

pub struct Wire(Mutex<BufReader<Socket>>);

pub struct Message {
    pub head: String,
    pub body: String,
}

impl Wire {
    pub fn new(stream: impl Into<OwnedFd>) -> Self {
        Self(BufReader::new(Socket::from(stream.into())).into())
    }

    /// Serves each connection to a new port of the loopback address, which it returns.
    pub fn serve(each: impl Fn(Self) + Send + Sync + 'static) -> u16 {
        let (listener, each) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(each));
        let port = listener.local_addr().unwrap().port();
        thread::spawn(move || {
            for (stream, each) in listener.incoming().flatten().zip(std::iter::repeat(each)) {
                thread::spawn(move || each(Self::new(stream)));
            }
        });
        port
    }

    /// The peer may refuse before it has read everything, and then `receive` tells.
    pub fn send(&self, bytes: impl AsRef<[u8]>) -> &Self {
        let _ = self.0.lock().unwrap().get_mut().write_all(bytes.as_ref());
        self
    }

    /// `head` lacks the length and the end of its last line.
    pub fn send_with(&self, head: &str, body: &str) -> &Self {
        self.send(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
    }

    /// `None` if the connection ends first.
    pub fn receive(&self) -> Option<Message> {
        assert!(!self.is_silent_for(2 * PATIENCE), "nothing came");
        let (mut reader, mut head) = (self.0.lock().unwrap(), String::new());
        while !head.ends_with("\r\n\r\n") {
            reader.read_line(&mut head).ok().filter(|len| *len > 0)?;
        }
        let lower = head.to_lowercase();
        let len = lower.lines().find_map(|line| line.strip_prefix("content-length: "));
        let mut body = vec![0; len.map_or(0, |len| len.parse().unwrap())];
        reader.read_exact(&mut body).ok()?;
        Some(Message { head, body: String::from_utf8(body).unwrap() })
    }

    /// The body of a success, or else the status with the body, or `closed`.
    pub fn answer(&self) -> Outcome<String> {
        let Message { head, body } = self.receive().ok_or("closed")?;
        match &head[9..12] {
            "200" | "101" => Ok(body),
            status => Err(format!("{status} {body}")),
        }
    }

    pub fn get(&self, path: &str) -> Outcome<Value> {
        self.call(&format!("GET {path}"), "")
    }

    /// A verdict off the fast lane is a refusal too.
    pub fn post(&self, path: &str, body: impl ToString) -> Outcome<Value> {
        self.call(&format!("POST {path}"), &body.to_string())
    }

    pub fn ask(&self, grant: Value) -> Outcome<Value> {
        self.post("/v1/ask", json!({"grant": grant}))
    }

    /// It is open, and nothing comes.
    pub fn is_silent(&self) -> bool {
        self.is_silent_for(MOMENT)
    }

    pub fn wait_until_closed(&self) {
        while self.receive().is_some() {}
    }

    fn is_silent_for(&self, time: Duration) -> bool {
        let mut reader = self.0.lock().unwrap();
        reader.get_ref().set_read_timeout(Some(time)).unwrap();
        let kind = loop {
            // Moving the process to another cgroup can interrupt a read that has a timeout.
            match reader.fill_buf().err().map(|error| error.kind()) {
                Some(ErrorKind::Interrupted) => {}
                kind => break kind,
            }
        };
        reader.get_ref().set_read_timeout(None).unwrap();
        kind == Some(ErrorKind::WouldBlock)
    }

    fn call(&self, line: &str, body: &str) -> Outcome<Value> {
        let text = self.send_with(&format!("{line} HTTP/1.1\r\nHost: localhost"), body).answer()?;
        let answer: Value = serde_json::from_str(&text).unwrap();
        let lane = answer.get(0).unwrap_or(&answer).get("lane");
        if lane.is_none_or(|lane| lane == "fast") { Ok(answer) } else { Err(text) }
    }
}
