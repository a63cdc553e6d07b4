//! The guest's three networks. The node refuses DNS answers that point at itself, so mock servers
//! live in `far`, which the guest's own namespace and `container` each reach over a veth.

use std::fs::File;
use std::{panic, thread};

use nix::sched::{CloneFlags, setns, unshare};
use pass_tests::{Server, sh};

/// The node's own address, and its far neighbour's IPv6 one.
pub const NODE: &str = "10.77.0.1";
pub const FAR_V6: &str = "fd77::2";
/// Not private, not set aside for documentation, and since RFC 7526 in nobody's use.
pub const PUBLIC: &str = "192.88.99.7";
pub const LINK_LOCAL: &str = "169.254.7.7";

pub(super) fn build() {
    sh(&format!(
        "ip netns add far; ip netns add container
        ip -batch - <<END
        link add to-far type veth peer name to-node netns far
        address add {NODE}/24 dev to-far
        address add fd77::1/64 dev to-far nodad
        link set to-far up
        route add 10.77.0.0/16 via 10.77.0.2
        route add {PUBLIC} via 10.77.0.2
        route add {LINK_LOCAL} via 10.77.0.2
        neighbour add 10.77.0.99 lladdr 02:00:00:00:00:99 dev to-far\nEND
        ip -netns far -batch - <<END
        link add to-container type veth peer name to-far netns container
        address add 10.77.0.2/24 dev to-node
        address add {FAR_V6}/64 dev to-node nodad
        address add 10.78.0.2/24 dev to-container
        link set lo up
        link set to-node up
        link set to-container up
        address add {PUBLIC} dev lo
        address add {LINK_LOCAL} dev lo
        route add local 10.77.1.0/24 dev lo
        route add local 10.77.2.0/23 dev lo
        route add local 10.77.16.0/20 dev lo\nEND
        ip -netns container -batch - <<END
        address add 10.78.0.1/24 dev to-far
        link set lo up
        link set to-far up
        route add default via 10.78.0.2\nEND"
    ));
}

/// Runs `work` in the mock servers' namespace, where its sockets and children stay.
pub fn far<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    inside("far", work)
}

/// Runs `work` in a namespace like a container's.
pub fn container<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    inside("container", work)
}

/// A recording TCP server in the far namespace. Port 0 is any.
pub fn far_server(address: &str, port: u16) -> Server {
    far(|| Server::tcp(&std::net::SocketAddr::new(address.parse().unwrap(), port).to_string()))
}

/// Makes a far address stop answering, without so much as a reset.
pub fn silence(address: &str) {
    sh(&format!("ip route add {address} via 10.77.0.99"));
}

/// Keeps the mounts that this test makes from now on to itself and its children.
pub fn private_mounts() {
    unshare(CloneFlags::CLONE_NEWNS).unwrap();
    sh("mount --make-rprivate /");
}

fn inside<T: Send>(namespace: &str, work: impl FnOnce() -> T + Send) -> T {
    let namespace = File::open(format!("/run/netns/{namespace}")).unwrap();
    let visit = || {
        setns(namespace, CloneFlags::CLONE_NEWNET).unwrap();
        work()
    };
    thread::scope(|scope| scope.spawn(visit).join()).unwrap_or_else(|e| panic::resume_unwind(e))
}
