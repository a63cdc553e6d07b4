//! What the suite's tests share: a network, an upstream DNS server and a node that uses it. The
//! first test to need them sets them up, and they last until the guest stops.

pub mod act;
pub mod authority;
pub mod dns;
pub mod https;
pub mod network;
pub mod send;
pub mod tls;

use std::fs::{self, File};
use std::mem::ManuallyDrop;
use std::net::IpAddr;
use std::process::Command;
use std::thread;

use pass_tests::{Cgroup, Node, guest, wait_until};

const HOME: &str = "/tmp/pass-tests/names";
const LASTING: &str = "/sys/fs/cgroup/pass-tests/names";

/// Two names that the guest's hosts file gives one address.
pub const LISTED: [&str; 2] = ["left.hosts.test", "rite.hosts.test"];
pub const LISTED_ADDRESS: &str = "10.77.3.1";

/// One test's share of the rig.
pub struct Rig {
    /// Dropping a node would unload it.
    pub node: ManuallyDrop<Node>,
    /// A label that only this test's names hold.
    pub label: String,
    /// An address in the far namespace that only this test uses.
    pub address: String,
}

impl Rig {
    pub fn new() -> Self {
        fs::create_dir_all(HOME).unwrap();
        let node = ManuallyDrop::new(Node::at(&format!("{HOME}/node")));
        let turn = File::create(format!("{HOME}/lock")).unwrap();
        turn.lock().unwrap();
        if fs::create_dir(LASTING).is_ok() {
            set_up(&node);
        }
        let free = |host: &u8| fs::create_dir(format!("{HOME}/host-{host}")).is_ok();
        let address = format!("10.77.1.{}", (1..255).find(free).expect("too many tests"));
        Self { node, label: guest::unique("zone"), address }
    }

    /// A name in this test's zone, unknown to the upstream server.
    pub fn name(&self, host: &str) -> String {
        format!("{host}.{}.test", self.label)
    }

    /// A name in this test's zone that has this test's address.
    pub fn host(&self, host: &str) -> String {
        self.host_at(host, &[&self.address])
    }

    pub fn host_at(&self, host: &str, addresses: &[impl AsRef<str>]) -> String {
        let addresses: Vec<IpAddr> =
            addresses.iter().map(|address| address.as_ref().parse().unwrap()).collect();
        dns::publish(&self.name(host), &addresses);
        self.name(host)
    }

    /// The configuration of a node that asks the mock upstream server, and trusts the mock CA.
    pub fn config() -> String {
        format!(
            "resolv_conf = '{HOME}/resolv.conf'\nupstream_ca = '{}'\n",
            authority::certificate()
        )
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if thread::panicking() {
            let log = fs::read_to_string(format!("{HOME}/output")).unwrap_or_default();
            let lines: Vec<_> = log.lines().collect();
            for line in &lines[lines.len().saturating_sub(15)..] {
                eprintln!("shared daemon: {line}");
            }
        }
    }
}

/// The processes that this suite starts from the test binary.
pub fn helper(argument: &str) {
    match argument {
        "dns" => dns::serve(),
        json => act::perform(json),
    }
}

fn set_up(node: &Node) {
    network::build();
    authority::create();
    let settings = format!("nameserver {}\n", dns::UPSTREAM);
    fs::write(format!("{HOME}/resolv.conf"), &settings).unwrap();
    // Clients ask the same server, so a query that escaped the daemon would be seen there. The
    // host's file may be a link to nowhere.
    let _ = fs::remove_file("/etc/resolv.conf");
    fs::write("/etc/resolv.conf", settings).unwrap();
    let listed = LISTED.join(" ");
    let hosts = format!("127.0.0.1 localhost guest\n::1 localhost\n{LISTED_ADDRESS} {listed}\n");
    fs::write("/etc/hosts", hosts).unwrap();

    let lasting = Cgroup { path: LASTING.into() };
    network::far(|| leave_running(lasting.command(guest::TESTS).args(["names", "dns"])));
    node.configure(&Rig::config());
    let mut daemon = node.command("daemon");
    lasting.place(&mut daemon);
    leave_running(&mut daemon);
    wait_until("the upstream server listens", dns::is_ready);
    wait_until("the daemon serves", || node.cli("status").code == 0);
}

#[expect(clippy::zombie_processes, reason = "it outlives this process")]
fn leave_running(command: &mut Command) {
    let log = File::options().create(true).append(true).open(format!("{HOME}/output")).unwrap();
    command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
}
