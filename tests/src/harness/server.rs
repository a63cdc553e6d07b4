use std::io::{ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use socket2::SockRef;

use crate::PATIENCE;

const TICK: Duration = Duration::from_millis(10);
const RESPONSE: &[u8] = b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\nConnection: close\r\n\r\nhello\n";

/// A mock server outside every session, which records all that it receives. It displays as its
/// address, and binds in the network namespace of the thread that makes it.
///
/// Each query first takes in what the kernel has queued, so "nothing arrived" needs no sleep.
pub struct Server {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

struct State {
    source: Source,
    /// One for each connection or datagram.
    arrivals: Vec<Arrival>,
    /// The most that one look reads from one connection.
    read_limit: u64,
    is_idle: bool,
}

enum Source {
    Tcp(TcpListener),
    Http(TcpListener),
    Udp(UdpSocket),
}

struct Arrival {
    bytes: Vec<u8>,
    open: Option<TcpStream>,
}

impl Server {
    /// Reads and never answers. Here and below, `at` is an address, with a port or without.
    pub fn tcp(at: &str) -> Self {
        let listener = listen(at);
        Self::serve(listener.local_addr().unwrap(), Source::Tcp(listener))
    }

    /// Answers a `GET` with `hello` and a newline. Of other requests it only reads the body.
    pub fn http(at: &str) -> Self {
        let listener = listen(at);
        Self::serve(listener.local_addr().unwrap(), Source::Http(listener))
    }

    pub fn udp(at: &str) -> Self {
        let socket = UdpSocket::bind(parse(at)).unwrap();
        socket.set_nonblocking(true).unwrap();
        Self::serve(socket.local_addr().unwrap(), Source::Udp(socket))
    }

    /// Reads slowly, so that a sender's data waits in its socket.
    pub fn slow(self) -> Self {
        self.state.lock().unwrap().read_limit = 8192;
        self
    }

    /// Takes nothing in between queries. Under emulation, waking up for that is costly.
    pub fn idle(self) -> Self {
        self.state.lock().unwrap().is_idle = true;
        self
    }

    pub fn port(&self) -> u16 {
        self.address.port()
    }

    /// How many connections or datagrams came.
    pub fn arrivals(&self) -> usize {
        self.current().arrivals.len()
    }

    /// How many payload bytes came in all.
    pub fn bytes(&self) -> usize {
        self.current().arrivals.iter().map(|arrival| arrival.bytes.len()).sum()
    }

    /// What each connection or datagram has carried so far.
    pub fn received(&self) -> Vec<String> {
        let text = |arrival: &Arrival| String::from_utf8_lossy(&arrival.bytes).into_owned();
        self.current().arrivals.iter().map(text).collect()
    }

    /// The method and path of each HTTP request, such as `GET /`.
    pub fn requests(&self) -> Vec<String> {
        let summary = |text: &String| text.split(' ').take(2).collect::<Vec<_>>().join(" ");
        self.received().iter().map(summary).collect()
    }

    /// Waits for as much as `expected` holds, then asserts that exactly that came, in order.
    #[track_caller]
    pub fn assert_received(&self, expected: &[&str]) {
        self.wait_for_bytes(expected.iter().map(|text| text.len()).sum());
        assert_eq!(self.received(), expected, "what {self} received");
    }

    #[track_caller]
    pub fn wait_for_bytes(&self, at_least: usize) {
        let started = Instant::now();
        while self.bytes() < at_least && started.elapsed() < PATIENCE {
            thread::sleep(TICK);
        }
        assert!(self.bytes() >= at_least, "{self} got {} of {at_least} bytes", self.bytes());
    }

    /// Writes to every open connection.
    pub fn send(&self, text: &str) {
        for stream in self.current().arrivals.iter_mut().filter_map(|a| a.open.as_mut()) {
            stream.write_all(text.as_bytes()).unwrap();
        }
    }

    fn serve(address: SocketAddr, source: Source) -> Self {
        let state = Arc::new(Mutex::new(State {
            source,
            arrivals: vec![],
            read_limit: u64::MAX,
            is_idle: false,
        }));
        let weak = Arc::downgrade(&state);
        thread::spawn(move || {
            while let Some(state) = weak.upgrade().filter(|state| !state.lock().unwrap().is_idle) {
                state.lock().unwrap().take_in();
                drop(state);
                thread::sleep(TICK);
            }
        });
        Self { address, state }
    }

    fn current(&self) -> MutexGuard<'_, State> {
        let mut state = self.state.lock().unwrap();
        state.take_in();
        state
    }
}

impl fmt::Display for Server {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.address.fmt(f)
    }
}

impl State {
    fn take_in(&mut self) {
        match &self.source {
            Source::Tcp(listener) | Source::Http(listener) => {
                while let Ok((stream, _)) = listener.accept() {
                    stream.set_nonblocking(true).unwrap();
                    let mut arrival = Arrival { bytes: vec![], open: Some(stream) };
                    // Finished connections give their descriptors back even in a long burst.
                    arrival.read(self.read_limit);
                    self.arrivals.push(arrival);
                }
            }
            Source::Udp(socket) => {
                let mut buffer = [0; 65536];
                while let Ok(length) = socket.recv(&mut buffer) {
                    self.arrivals.push(Arrival { bytes: buffer[..length].to_vec(), open: None });
                }
            }
        }
        for arrival in &mut self.arrivals {
            arrival.read(self.read_limit);
            if matches!(self.source, Source::Http(_)) {
                arrival.answer_get();
            }
        }
    }
}

impl Arrival {
    fn read(&mut self, limit: u64) {
        let Some(stream) = &self.open else { return };
        match stream.take(limit).read_to_end(&mut self.bytes) {
            Ok(length) if length as u64 == limit => {}
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            _ => self.open = None,
        }
    }

    fn answer_get(&mut self) {
        let complete = self.bytes.starts_with(b"GET ") && self.bytes.ends_with(b"\r\n\r\n");
        if let Some(mut stream) = self.open.take_if(|_| complete) {
            let _ = stream.write_all(RESPONSE);
        }
    }
}

fn listen(at: &str) -> TcpListener {
    let listener = TcpListener::bind(parse(at)).unwrap();
    // Room for a race of clients between two looks.
    SockRef::from(&listener).listen(4096).unwrap();
    listener.set_nonblocking(true).unwrap();
    listener
}

fn parse(at: &str) -> SocketAddr {
    at.parse::<IpAddr>().map(|ip| (ip, 0).into()).or_else(|_| at.parse()).unwrap()
}
