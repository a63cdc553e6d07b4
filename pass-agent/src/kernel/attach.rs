//! Attaching the cgroup programs to a cgroup.

use std::{
    fs::{self, File},
    os::unix::fs::MetadataExt as _,
    path::Path,
};

use anyhow::{Context as _, Result};
use aya::programs::{
    CgroupAttachMode, CgroupSkb, CgroupSkbAttachType as Skb, CgroupSock, CgroupSockAddr,
    CgroupSockAddrAttachType as Addr, CgroupSockAttachType as Sock, links::FdLink,
};

use super::{Kernel, load};
use crate::sys::bpf;

impl Kernel {
    /// From now on, a socket made in `cgroup` or below it works only within a session.
    pub fn attach(&self, cgroup: &Path) -> Result<()> {
        let directory = File::open(cgroup)?;
        let links = self.pins.join("cgroups").join(directory.metadata()?.ino().to_string());
        if links.exists() {
            return Ok(());
        }
        let attach_all = |links: &Path| {
            macro_rules! attach {
                ($($kind:ident $name:literal $hook:expr,)*) => {$(
                    let mut program = $kind::from_pin(load::programs(&self.pins, load::build()).join($name), $hook)?;
                    // Links stack with other programs on the cgroup whatever the mode.
                    let link = program.attach(&directory, CgroupAttachMode::Single)?;
                    FdLink::try_from(program.take_link(link)?)?.pin(links.join($name))?;
                )*};
            }
            for (name, hook) in [("egress", Skb::Egress), ("ingress", Skb::Ingress)] {
                let mut program = CgroupSkb::from_pin(
                    load::programs(&self.pins, load::build()).join(name),
                    hook,
                )?;
                let link = program.attach(&directory, hook, CgroupAttachMode::Single)?;
                FdLink::try_from(program.take_link(link)?)?.pin(links.join(name))?;
            }
            attach! {
                CgroupSock "sock_create" Sock::SockCreate,
                CgroupSock "sock_release" Sock::SockRelease,
                CgroupSockAddr "connect4" Addr::Connect4,
                CgroupSockAddr "connect6" Addr::Connect6,
                CgroupSockAddr "sendmsg4" Addr::UDPSendMsg4,
                CgroupSockAddr "sendmsg6" Addr::UDPSendMsg6,
                CgroupSockAddr "recvmsg4" Addr::UDPRecvMsg4,
                CgroupSockAddr "recvmsg6" Addr::UDPRecvMsg6,
                CgroupSockAddr "bind4" Addr::Bind4,
                CgroupSockAddr "bind6" Addr::Bind6,
            }
            Ok(())
        };
        load::publish_links(&links, attach_all)
            .with_context(|| format!("cannot attach to the cgroup {}", cgroup.display()))
    }

    /// Unpins the links of cgroups that the kernel has freed, and says whether others are left
    /// that `in_use` does not claim.
    ///
    /// A removed cgroup lives on while one of its sockets does, and that socket may hold data
    /// which was dropped. So its links stay until the kernel itself has let go of them.
    pub fn unpin_defunct(&self, in_use: impl Fn(u64) -> bool) -> bool {
        let own = crate::sys::cgroup::id(&self.cgroup);
        let mut lingering = false;
        for entry in fs::read_dir(self.pins.join("cgroups")).into_iter().flatten().flatten() {
            let id = entry.file_name().to_str().and_then(|name| name.parse().ok());
            if id.is_some_and(|id| Some(id) != own && !in_use(id)) {
                lingering |= !(bpf::is_defunct(&entry.path().join("egress"))
                    && load::remove(&entry.path()).is_ok());
            }
        }
        lingering
    }
}
