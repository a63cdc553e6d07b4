//! How other threads have the engine do something.

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::{Arc, mpsc},
};

use anyhow::{Context as _, Result};
use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::sync::oneshot;

use super::Engine;

/// Runs in a turn, and gives what is to be done after that turn's flush.
type Job = Box<dyn FnOnce(&mut Engine) -> Box<dyn FnOnce()> + Send>;

#[derive(Clone)]
pub struct Jobs {
    sender: mpsc::Sender<Job>,
    bell: Arc<EventFd>,
}

pub struct Inbox {
    receiver: mpsc::Receiver<Job>,
    bell: Arc<EventFd>,
}

impl Jobs {
    /// Returns what `job` returns, once all that it recorded is on disk and in the maps.
    pub async fn call<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> Result<T> {
        self.send(job).await.context("the daemon is stopping")
    }

    /// Queues `job` at once. The caller need not wait for the answer.
    pub fn send<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Engine) -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (reply, answer) = oneshot::channel();
        let job: Job = Box::new(|engine| {
            let result = job(engine);
            Box::new(|| drop(reply.send(result)))
        });
        // Either fails only if the engine is gone, which drops the reply too.
        let _ = self.sender.send(job).map(|()| self.bell.write(1));
        answer
    }
}

impl Inbox {
    pub fn new() -> Result<(Self, Jobs)> {
        let bell = Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?);
        let (sender, receiver) = mpsc::channel();
        Ok((Self { receiver, bell: bell.clone() }, Jobs { sender, bell }))
    }

    pub fn take(&self) -> Vec<Job> {
        // Silence the bell first, so that a job which this misses rings it again.
        let _ = self.bell.read();
        self.receiver.try_iter().collect()
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
