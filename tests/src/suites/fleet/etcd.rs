//! An etcd cluster on loopback that takes only clients with a certificate of its CA.

use std::{
    fs::{self, File},
    net::{SocketAddr, TcpListener},
    process::{Child, Command},
};

use pass_tests::{Reply, Run, guest, wait_until};
use rcgen::{CertificateParams, Issuer, KeyPair};

use crate::suites::names::rig::authority;

pub struct Etcd {
    pub directory: String,
    pub clients: [SocketAddr; 3],
    peers: [SocketAddr; 3],
    members: [Option<Child>; 3],
    /// In bytes. With 0, etcd takes its default.
    quota: u64,
}

impl Etcd {
    pub fn start() -> Self {
        let directory = guest::scratch("etcd");
        fs::create_dir(&directory).unwrap();
        certify(&directory);
        let held = [(); 6].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [a, b, c, d, e, f] = held.map(|listener| listener.local_addr().unwrap());
        let mut etcd = Self {
            directory,
            clients: [a, b, c],
            peers: [d, e, f],
            members: [None, None, None],
            quota: 0,
        };
        etcd.start_all();
        etcd
    }

    pub fn start_member(&mut self, index: usize) {
        let (directory, client) = (&self.directory, self.clients[index]);
        let flags = format!(
            "{} --listen-peer-urls http://{} --listen-client-urls https://{client} \
             --advertise-client-urls https://{client} --client-cert-auth --trusted-ca-file ca.pem \
             --cert-file cert.pem --key-file key.pem --heartbeat-interval 50 --election-timeout 500 \
             --quota-backend-bytes {}",
            self.identity(index),
            self.peers[index],
            self.quota
        );
        let log =
            File::options().create(true).append(true).open(format!("{directory}/{index}.log"));
        let mut command = Command::new(guest::cached("etcd-debian/usr/bin/etcd"));
        command.current_dir(directory).args(flags.split_whitespace()).stderr(log.unwrap());
        self.members[index] = Some(command.spawn().unwrap());
    }

    pub fn kill_member(&mut self, index: usize) {
        if let Some(mut member) = self.members[index].take() {
            member.kill().unwrap();
            member.wait().unwrap();
        }
    }

    pub fn leader(&self) -> usize {
        let mut leader = None;
        wait_until("etcd has a leader", || {
            leader = (0..3).find(|index| {
                let reply = self.control_on(&[self.clients[*index]], "endpoint status");
                self.members[*index].is_some() && reply.stdout.split(", ").nth(4) == Some("true")
            });
            leader.is_some()
        });
        leader.unwrap()
    }

    /// The keys under this path of the fleet's.
    pub fn keys(&self, path: &str) -> Vec<String> {
        let listed = self.control(&format!("get /pass-agent/{path} --prefix --keys-only")).ok();
        listed.stdout.split_whitespace().map(Into::into).collect()
    }

    /// Drops all history.
    pub fn compact(&self) {
        let revision =
            self.control("put /other x -w json").ok().json()["header"]["revision"].clone();
        self.control(&format!("compact {revision} --physical")).ok();
    }

    pub fn save_snapshot(&self) {
        self.control_on(&self.clients[..1], "snapshot save snapshot.db").ok();
    }

    pub fn restore_snapshot(&mut self) {
        for index in 0..3 {
            self.kill_member(index);
            fs::remove_dir_all(format!("{}/data-{index}", self.directory)).unwrap();
            self.control(&format!("snapshot restore snapshot.db {}", self.identity(index))).ok();
        }
        self.start_all();
    }

    /// Starts again with no data.
    pub fn replace(&mut self) {
        for index in 0..3 {
            self.kill_member(index);
            fs::remove_dir_all(format!("{}/data-{index}", self.directory)).unwrap();
        }
        self.start_all();
    }

    /// Starts each member again with this much room, or with 0 the usual.
    pub fn set_quota(&mut self, bytes: u64) {
        self.quota = bytes;
        (0..3).for_each(|index| self.kill_member(index));
        (0..3).for_each(|index| self.start_member(index));
    }

    /// Whether `text` was ever written to it.
    pub fn has_seen(&self, text: &str) -> bool {
        let found = Command::new("grep")
            .args(["-rqF", text, "data-0"])
            .current_dir(&self.directory)
            .reply();
        assert!(found.code < 2, "{found:#?}");
        found.code == 0
    }

    pub fn control(&self, args: &str) -> Reply {
        self.control_on(&self.clients, args)
    }

    fn start_all(&mut self) {
        (0..3).for_each(|index| self.start_member(index));
        wait_until("etcd serves", || self.control("put /other x").code == 0);
    }

    fn identity(&self, index: usize) -> String {
        let cluster = [0, 1, 2].map(|index| format!("m{index}=http://{}", self.peers[index]));
        format!(
            "--name m{index} --data-dir data-{index} --initial-advertise-peer-urls http://{} --initial-cluster {}",
            self.peers[index],
            cluster.join(",")
        )
    }

    fn control_on(&self, members: &[SocketAddr], args: &str) -> Reply {
        let urls: Vec<_> = members.iter().map(|member| format!("https://{member}")).collect();
        let flags =
            "--cacert ca.pem --cert cert.pem --key key.pem --dial-timeout 1s --command-timeout 3s";
        let mut command = Command::new(guest::cached("etcd-debian/usr/bin/etcdctl"));
        command
            .current_dir(&self.directory)
            .args(flags.split(' '))
            .args(["--endpoints", &urls.join(",")]);
        command.args(args.split_whitespace()).reply()
    }
}

impl Drop for Etcd {
    fn drop(&mut self) {
        (0..3).for_each(|index| self.kill_member(index));
    }
}

/// Makes a CA, and one certificate of it for servers and clients alike.
pub fn certify(directory: &str) {
    let (ca_key, key) = (KeyPair::generate().unwrap(), KeyPair::generate().unwrap());
    let ca = authority::params().self_signed(&ca_key).unwrap();
    let issuer = Issuer::new(authority::params(), ca_key);
    let cert =
        CertificateParams::new(["127.0.0.1".into()]).unwrap().signed_by(&key, &issuer).unwrap();
    for (name, text) in [("ca", ca.pem()), ("cert", cert.pem()), ("key", key.serialize_pem())] {
        fs::write(format!("{directory}/{name}.pem"), text).unwrap();
    }
}
