//! Destroys sockets whose packets are being dropped, so that clients get an error and not a hang.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::Result;
use pass_common::abi::{Handle, Tag};

use crate::{
    kernel::{Kernel, Tags},
    sys::{
        diag::{Connection, Diag},
        netns::Namespace,
    },
};

/// A closed socket that has sent nothing for this long is given up.
const STALLED: Duration = Duration::from_secs(5);

pub struct Reaper(mpsc::Sender<Arc<Namespace>>);

impl Reaper {
    pub fn start(kernel: Arc<Kernel>) -> Result<Self> {
        let (sender, requests) = mpsc::channel::<Arc<Namespace>>();
        let tags = kernel.tags()?;
        std::thread::Builder::new().name("reaper".into()).spawn(move || {
            while let Ok(first) = requests.recv() {
                let start = Instant::now();
                let waiting = [first].into_iter().chain(requests.try_iter());
                for namespace in waiting
                    .map(|namespace| (namespace.inode, namespace))
                    .collect::<HashMap<_, _>>()
                    .values()
                {
                    if let Err(error) = sweep(&kernel, &tags, namespace) {
                        tracing::warn!(
                            "cannot destroy dead sockets, so their clients may hang: {error}"
                        );
                    }
                }
                // However often sockets die, sweeping takes a fifth of one CPU at most.
                std::thread::sleep(start.elapsed() * 4);
            }
        })?;
        Ok(Self(sender))
    }

    pub fn sweep(&self, namespace: Arc<Namespace>) {
        // The thread ends only after this sender does.
        let _ = self.0.send(namespace);
    }
}

/// Waits while sockets that the session's programs have closed are still sending.
pub fn drain(kernel: &Kernel, session: Handle, namespaces: &[Arc<Namespace>]) -> Result<()> {
    let tags = kernel.tags()?;
    let diags = namespaces
        .iter()
        .map(|namespace| namespace.enter(Diag::open))
        .collect::<io::Result<Vec<_>>>()?;
    let (mut least, mut progressed) = (u64::MAX, Instant::now());
    while progressed.elapsed() < STALLED {
        let mut unsent = 0;
        for diag in &diags {
            let is_sending = |(connection, tag): &(Connection, Tag)| {
                tag.session == session
                    && connection.inode == 0
                    && tag.state == Tag::GRANTED
                    && !is_dead(kernel, tag)
            };
            let connections = diag.connections(tags.as_fd())?.into_iter().filter(is_sending);
            // The closing FIN counts as a byte, and is not worth a round trip.
            unsent += connections
                .map(|(connection, _)| u64::from(connection.unsent.saturating_sub(1)))
                .sum::<u64>();
        }
        if unsent == 0 {
            break;
        }
        if unsent < least {
            (least, progressed) = (unsent, Instant::now());
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(())
}

fn sweep(kernel: &Kernel, tags: &Tags, namespace: &Namespace) -> io::Result<()> {
    let diag = namespace.enter(Diag::open)?;
    let connections = diag.connections::<Tag>(tags.as_fd())?;
    connections
        .iter()
        .filter(|(_, tag)| is_dead(kernel, tag))
        .try_for_each(|(connection, _)| diag.destroy(connection))
}

fn is_dead(kernel: &Kernel, tag: &Tag) -> bool {
    tag.state == Tag::DEAD || tag.state == Tag::GRANTED && !kernel.is_live(tag.session, tag.grant)
}
