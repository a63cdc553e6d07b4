//! Three members of etcd on loopback, with their data on the lab's disk.

use std::{
    fs::File,
    process::{Child, Command},
    time::Duration,
};

use anyhow::{Context as _, Result};
use nix::{time::clock_getcpuclockid, unistd::Pid};

use crate::native::Bench;

pub const ENDPOINTS: [&str; 3] =
    ["http://127.0.0.1:23790", "http://127.0.0.1:23791", "http://127.0.0.1:23792"];

pub struct Etcd(Vec<Child>);

impl Etcd {
    pub fn start(bench: &Bench, name: &str) -> Result<Self> {
        let program = bench.args.etcd.as_ref().context("give etcd's program with --etcd")?;
        let peers = [0, 1, 2].map(|index| format!("http://127.0.0.1:2380{index}"));
        let cluster = [0, 1, 2].map(|index| format!("m{index}={}", peers[index])).join(",");
        let mut etcd = Self(Vec::new());
        for (index, (client, peer)) in ENDPOINTS.iter().zip(&peers).enumerate() {
            let flags = format!(
                "--name m{index} --data-dir {name}-m{index} --initial-cluster {cluster} \
                 --listen-peer-urls {peer} --initial-advertise-peer-urls {peer} \
                 --listen-client-urls {client} --advertise-client-urls {client}"
            );
            let log = File::create(bench.lab.dir().join(format!("{name}-m{index}.log")))?;
            etcd.0.push(Command::new(program).args(flags.split(' ')).stderr(log).spawn()?);
        }
        Ok(etcd)
    }

    /// Of all three together.
    pub fn cpu_time(&self) -> Result<Duration> {
        let of = |member: &Child| {
            Ok(Duration::from(clock_getcpuclockid(Pid::from_raw(member.id() as i32))?.now()?))
        };
        self.0.iter().map(of).sum()
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        for member in &mut self.0 {
            let _ = member.kill();
            let _ = member.wait();
        }
    }
}
