//! The daemon, over one kept connection to its admin socket.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use pass_tests::{Node, PATIENCE};
use serde_json::Value;

pub struct Daemon {
    pub node: Node,
    connection: Option<BufReader<UnixStream>>,
}

impl Daemon {
    pub fn start() -> Self {
        // Small segments keep restarts short, and make them begin from snapshots.
        Self { node: Node::with_config("segment_size = '2MB'"), connection: None }
    }

    pub fn is_up(&self) -> bool {
        self.node.is_listening()
    }

    pub fn restart(&mut self) {
        self.connection = None;
        self.node.start();
    }

    /// Makes a call that must succeed.
    #[track_caller]
    pub fn post(&mut self, path: &str, body: &Value) -> Value {
        let connection = self.connection.get_or_insert_with(|| {
            let stream = UnixStream::connect(self.node.path("run/admin.sock")).unwrap();
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
            BufReader::new(stream)
        });
        let body = body.to_string();
        let head = format!("POST /v1/{path} HTTP/1.1\r\ncontent-length: {}\r\n\r\n", body.len());
        connection.get_mut().write_all((head + &body).as_bytes()).unwrap();

        let lines = connection.lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
        let mut reply = vec![0; length.expect("the daemon hung up").parse().unwrap()];
        connection.read_exact(&mut reply).unwrap();
        let reply = serde_json::from_slice(&reply).unwrap();
        assert!(head[0].ends_with("200 OK"), "{path} {body}: {reply}");
        reply
    }
}
