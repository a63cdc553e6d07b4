//! The way from one node to etcd's members, which a test can cut as a lost route does: in silence.

use std::{
    io::{Read as _, Write as _},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

pub struct Wire {
    pub ends: [SocketAddr; 3],
    /// Towards etcd, and back.
    is_cut: [Arc<AtomicBool>; 2],
}

impl Wire {
    pub fn to(members: [SocketAddr; 3]) -> Self {
        let is_cut: [Arc<AtomicBool>; 2] = Default::default();
        let ends = members.map(|member| {
            let (listener, is_cut) = (TcpListener::bind("127.0.0.1:0").unwrap(), is_cut.clone());
            let end = listener.local_addr().unwrap();
            thread::spawn(move || {
                for near in listener.incoming().flatten() {
                    let Ok(far) = TcpStream::connect(member) else { continue };
                    carry(near.try_clone().unwrap(), far.try_clone().unwrap(), is_cut[0].clone());
                    carry(far, near, is_cut[1].clone());
                }
            });
            end
        });
        Self { ends, is_cut }
    }

    pub fn cut(&self) {
        self.is_cut.iter().for_each(|way| way.store(true, Relaxed));
    }

    /// Requests on open connections still arrive.
    pub fn cut_replies(&self) {
        self.is_cut[1].store(true, Relaxed);
    }

    /// What was sent meanwhile arrives now, however late that is.
    pub fn mend(&self) {
        self.is_cut.iter().for_each(|way| way.store(false, Relaxed));
    }
}

fn carry(mut from: TcpStream, mut to: TcpStream, is_cut: Arc<AtomicBool>) {
    to.set_nodelay(true).unwrap();
    thread::spawn(move || {
        let mut buffer = [0; 16 << 10];
        loop {
            let len = from.read(&mut buffer).unwrap_or(0);
            while is_cut.load(Relaxed) {
                thread::sleep(Duration::from_millis(10));
            }
            if len == 0 || to.write_all(&buffer[..len]).is_err() {
                return to.shutdown(Shutdown::Write);
            }
        }
    });
}
