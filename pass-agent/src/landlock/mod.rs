//! `--landlock`: a session's file, program and Unix socket passes, where there is no BPF LSM.
//!
//! The daemon has decided on them as on any pass. Here they become a view of the files, Landlock
//! rules and a seccomp filter. The first process of the session's own PID namespace sets those up,
//! starts the command, and stays to answer the filter. When it goes, every other process does.

mod broker;
mod filter;
mod keeper;
mod layers;
mod refusals;
mod rules;
mod view;

use std::{
    fs::{self, File},
    io::{PipeWriter, Write as _},
    os::{fd::AsFd as _, unix::fs::FileExt as _},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, Result};
use nix::{
    sched::CloneFlags,
    sys::{
        prctl,
        signal::{self, SigSet, Signal},
        time::TimeSpec,
        wait,
    },
    time::{ClockId, ClockNanosleepFlags, clock_nanosleep},
    unistd::{self, Pid},
};
use pass_common::{action::Action, record::Account, state::Denial};

use self::{layers::Layers, refusals::Refusals};
use crate::{
    config::Paths,
    protocol::SessionView,
    sys::{self, account, process},
};

/// The status of a command that was stopped because a pass ended, as after `SIGKILL`.
pub const STOPPED: u8 = 137;
pub const NO_USER_NAMESPACE: &str = "without root, --landlock takes a user namespace, and this system allows none; use sudo, or see `pass-agent doctor`";

pub struct Enclosure {
    actions: Vec<Action>,
    layers: Layers,
    /// The command's, if root starts it. Anyone else has a user namespace in place of root.
    account: Option<Account>,
    ids: [u32; 2],
    /// Where the daemon says until when the passes hold.
    deadline: File,
    refusals: Refusals,
}

impl Enclosure {
    pub fn new(
        paths: &Paths,
        session: &SessionView,
        homes: Vec<PathBuf>,
        account: Option<Account>,
    ) -> Result<Arc<Self>> {
        rules::check_streams()?;
        let fixed =
            session.fixed.as_ref().context("the daemon is of another version; restart it")?;
        let actions: Vec<_> =
            session.grants.iter().chain(&session.base).map(|grant| grant.grant.clone()).collect();
        let layers = account::act_as(account.as_ref(), || {
            Layers::find(paths, &actions, &fixed.protected, homes)
        })??;
        Ok(Arc::new(Self {
            actions,
            layers,
            account,
            ids: [unistd::geteuid().as_raw(), unistd::getegid().as_raw()],
            deadline: File::open(&fixed.deadline)
                .with_context(|| format!("cannot read {}", fixed.deadline.display()))?,
            refusals: Refusals::new()?,
        }))
    }

    pub fn namespaces(&self) -> CloneFlags {
        let user =
            if self.account.is_none() { CloneFlags::CLONE_NEWUSER } else { CloneFlags::empty() };
        user | CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWIPC
    }

    /// The life of the first process. `start` is given how confining its process went, and becomes
    /// the command. Its status goes to `early` once no process of the session is left.
    pub fn serve(
        self: &Arc<Self>,
        signals: &SigSet,
        mut early: PipeWriter,
        start: impl FnOnce(Result<()>) -> i32,
    ) -> Result<u8> {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        if self.account.is_none() {
            let [uid, gid] = self.ids.map(|id| format!("{id} {id} 1"));
            [("setgroups", "deny"), ("uid_map", &uid), ("gid_map", &gid)]
                .into_iter()
                .try_for_each(|(file, text)| fs::write(format!("/proc/self/{file}"), text))
                .context(NO_USER_NAMESPACE)?;
        }
        view::build(&self.layers).context("cannot give the command its view of the files")?;
        prctl::set_dumpable(false)?;

        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        let command = process::fork(None, CloneFlags::empty(), || {
            let confine = || filter::install(rules::restrict(&self.actions)?, theirs.as_fd());
            start(confine())
        })?;
        drop(theirs);
        // Without one, the command has failed and says why.
        if let Some(listener) = filter::listener(ours.as_fd())? {
            self.keep_up(move |enclosure| broker::serve(enclosure, listener))?;
            self.keep_up(|enclosure| keeper::keep(&enclosure))?;
            self.keep_up(|enclosure| enclosure.await_deadline())?;
        }

        let status = process::wait_forwarding(command, signals, None)?;
        let _ = signal::kill(Pid::from_raw(-1), Signal::SIGKILL);
        while wait::waitpid(None, Some(wait::WaitPidFlag::__WALL)).is_ok() {}
        // Taking the namespaces down is slow, and neither `run` nor a pipe's reader need wait for it.
        let nowhere = File::open("/dev/null")?;
        unistd::dup2_stdout(&nowhere).and_then(|()| unistd::dup2_stderr(&nowhere))?;
        early.write_all(&[status])?;
        Ok(status)
    }

    /// What was refused, once the session's processes are gone.
    pub fn finish(&self) -> Result<Vec<Denial>> {
        // The first process may have been killed before it had seen the last change.
        account::act_as(self.account.as_ref(), || keeper::set_aside(self))??;
        self.refusals.all()
    }

    /// The session does not outlive any of these threads.
    fn keep_up(
        self: &Arc<Self>,
        work: impl FnOnce(Arc<Self>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let enclosure = self.clone();
        std::thread::Builder::new().spawn(move || {
            if let Ok(Err(error)) =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| work(enclosure)))
            {
                eprintln!("pass-agent: {}", crate::text::for_terminal(&format!("{error:#}")));
            }
            std::process::exit(STOPPED.into())
        })?;
        Ok(())
    }

    /// A running daemon stops the session itself. This is for when it is away.
    fn await_deadline(&self) -> Result<()> {
        const SECOND: u64 = 1_000_000_000;
        let read = || {
            let mut bytes = [0; 8];
            self.deadline.read_exact_at(&mut bytes, 0).map(|()| u64::from_ne_bytes(bytes))
        };
        let sleep_until = |boot_ns| {
            let time = TimeSpec::from_duration(Duration::from_nanos(boot_ns));
            while clock_nanosleep(
                ClockId::CLOCK_BOOTTIME,
                ClockNanosleepFlags::TIMER_ABSTIME,
                &time,
            )
            .is_err()
            {}
        };
        loop {
            let deadline = read()?;
            sleep_until(deadline);
            // After the machine's sleep, the daemon has had no time to renew yet.
            if sys::boot_ns() > deadline.saturating_add(SECOND) {
                sleep_until(sys::boot_ns() + 2 * SECOND);
            }
            if read()? <= sys::boot_ns() {
                return Ok(());
            }
        }
    }
}
