//! `run`: a session with one command in it.

use std::{
    env,
    ffi::OsString,
    fs::{self, File},
    io::{self, Read as _, Seek as _},
    os::unix::process::CommandExt as _,
    path::Path,
    process::{Command, ExitCode, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use clap::Args;
use nix::{
    sys::signal::{SigSet, SigmaskHow, Signal},
    unistd::{Uid, User},
};
use pass_common::record::{Mode, Trust};

use super::{
    COULD_NOT_START, Context, ModeFlags, base, complain,
    grants::{GrantFlags, SessionFlags},
    output, summary,
};
use crate::{
    client::Client,
    config::Paths,
    environment,
    kernel::{self, requirements},
    protocol::{self, CloseSession, Denials, OpenSession, SessionView},
    sys::{self, process},
    text,
};

/// Run a command that can do only what the flags grant. Starts the daemon if none runs
#[derive(Args)]
#[command(
    after_help = "Example:\n  sudo pass-agent run --net api.example.com:443 --uses 1 -- curl https://api.example.com/"
)]
pub struct Run {
    /// Name the session, so that other commands can refer to it
    #[arg(long, value_name = "NAME")]
    session: Option<String>,
    /// Run as this user, and not as the one who called sudo
    #[arg(long)]
    user: Option<String>,
    #[command(flatten)]
    mode: ModeFlags,
    #[arg(required = true, last = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    grants: GrantFlags,
    #[command(flatten)]
    session_flags: SessionFlags,
}

impl Run {
    pub fn execute(self, context: &Context) -> Result<ExitCode> {
        requirements::root().map_err(|fix| anyhow!(fix))?;
        let (paths, mode, user) =
            (&context.paths, self.mode.mode(), find_user(self.user.as_deref())?);
        ensure!(
            mode == Mode::Full || user.as_ref().is_some_and(|user| !user.uid.is_root()),
            "--network-only cannot hold root, who could undo it; run this through sudo, or add --user nobody"
        );
        let homes =
            user.as_ref().map(|user| user.dir.clone()).into_iter().chain(env::home_dir()).collect();
        let request = self.session_flags.request(
            self.grants,
            homes,
            user.as_ref().is_none_or(|user| user.uid.is_root()),
        )?;
        let mut client =
            Client::connect_if_running(paths)?.map_or_else(|| start_daemon(paths, mode), Ok)?;
        let temporary =
            (mode == Mode::Full).then(|| base::temporary_directory(user.as_ref())).transpose()?;
        let temporary = temporary.as_ref().map(|directory| directory.path());
        let has_actor = request.mandate.as_ref().is_some_and(|mandate| mandate.actor.is_some());
        let request = OpenSession {
            name: self.session,
            mode,
            base: temporary
                .map(|temporary| base::actions(temporary, &self.command[0], &request))
                .unwrap_or_default(),
            agent: request.agent.or((!has_actor).then(|| self.command[0].to_string_lossy().into())),
            observing: self.mode.observe,
            // Under --root the daemon's own place for it may be closed to the user.
            trust: Some(Trust {
                directory: env::temp_dir()
                    .join(format!("pass-agent-trust-{:032x}", u128::from_ne_bytes(sys::random()))),
                bundles: environment::usual_bundles(),
            }),
            principal: Some(user.as_ref().map_or("root", |user| &user.name).into()),
            ..request
        };
        let session: SessionView = client.post(protocol::SESSIONS, &request)?;
        drop(client);
        if session.observing && !context.output.json {
            eprintln!("pass-agent: observing the session {}, and NOT ENFORCING", session.name);
        }

        let status = supervise(paths, &session, user.as_ref(), &self.command, temporary);
        // The daemon may have been restarted meanwhile.
        let request = CloseSession { session: session.id.to_string(), drain: true };
        match Client::connect(paths)
            .and_then(|mut client| client.post::<Denials>(protocol::CLOSE_SESSION, &request))
        {
            Ok(closed) if context.output.json => {
                output::write_json(&mut io::stderr(), &serde_json::to_string(&closed)?)?
            }
            Ok(closed) => summary::lines(&closed)
                .iter()
                .for_each(|line| eprintln!("pass-agent: {}", text::for_terminal(line))),
            Err(error) => complain(
                &error.context("cannot close the session, so its passes run to their deadlines"),
            ),
        }
        status.map(ExitCode::from)
    }
}

fn supervise(
    paths: &Paths,
    session: &SessionView,
    user: Option<&User>,
    command: &[OsString],
    temporary: Option<&Path>,
) -> Result<u8> {
    if session.mode == Mode::Full {
        kernel::lend_streams(paths, std::process::id(), |_| true)?;
    }
    use Signal::*;
    let signals = SigSet::from_iter([
        SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH,
    ]);
    let callers_mask = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let child = process::fork_into(&session.cgroup, || {
        let Err(error) = become_command(session, user, command, temporary, callers_mask);
        complain(&error);
        COULD_NOT_START.into()
    });
    let status = process::wait_forwarding(
        child.context("cannot start a process in the session's cgroup")?,
        &signals,
    )?;
    Ok(status)
}

fn become_command(
    session: &SessionView,
    user: Option<&User>,
    words: &[OsString],
    temporary: Option<&Path>,
    mask: SigSet,
) -> Result<std::convert::Infallible> {
    process::drop_privileges(user).context("cannot give up privileges")?;
    mask.thread_set_mask()?;
    let mut command = Command::new(&words[0]);
    command.envs(&session.environment).envs(temporary.map(|directory| ("TMPDIR", directory)));
    if let Some(user) = user {
        command.env("HOME", &user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
    }
    let error = command.args(&words[1..]).exec();
    let advice = if error.kind() == io::ErrorKind::NotFound {
        "; sudo may have changed PATH, so give its full path"
    } else {
        ""
    };
    bail!("cannot run {}: {error}{advice}", words[0].display())
}

/// `None` leaves the command with root, who called us directly.
fn find_user(name: Option<&str>) -> Result<Option<User>> {
    let Some(name) = name.map(String::from).or_else(|| env::var("SUDO_UID").ok()) else {
        return Ok(None);
    };
    let user = match name.parse() {
        Ok(uid) => User::from_uid(Uid::from_raw(uid))?,
        Err(_) => User::from_name(&name)?,
    };
    user.map(Some)
        .with_context(|| format!("there is no user {name:?}; name one, as in --user nobody"))
}

/// Starts a daemon that outlives this command, and waits until it serves.
fn start_daemon(paths: &Paths, mode: Mode) -> Result<Client> {
    // A daemon of ours would lock out a service that is only restarting.
    let systemctl = |verb: &str| {
        let done = Command::new("systemctl").args([verb, "pass-agent.service"]).output();
        done.is_ok_and(|done| done.status.success())
    };
    if paths.root.is_none()
        && systemctl("is-enabled")
        && systemctl("start")
        && let Some(client) = Client::connect_if_running(paths)?
    {
        return Ok(client);
    }

    let path = paths.state.join("daemon.log");
    let log = fs::create_dir_all(&paths.state)
        .and_then(|()| File::options().create(true).read(true).append(true).open(&path));
    let mut log = log.with_context(|| format!("cannot open {}", path.display()))?;
    let start = log.seek(io::SeekFrom::End(0))?;

    let mut command = Command::new(env::current_exe()?);
    command.arg("daemon").args((mode == Mode::NetworkOnly).then_some("--network-only"));
    command.args(paths.root.iter().flat_map(|root| ["--root".as_ref(), root.as_os_str()]));
    process::detach(
        command
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log.try_clone()?),
    );
    let mut daemon = command.spawn().context("cannot start the daemon")?;

    let deadline = Instant::now() + Duration::from_mins(2);
    while Instant::now() < deadline {
        // If ours has gone, another `run` may have got there first.
        let is_lost = daemon.try_wait()?.is_some() && !crate::daemon::lock::is_held(paths)?;
        if let Some(client) = Client::connect_if_running(paths)? {
            return Ok(client);
        }
        if is_lost {
            let mut said = String::new();
            log.seek(io::SeekFrom::Start(start)).and_then(|_| log.read_to_string(&mut said))?;
            bail!("the daemon did not start: {}", said.trim().trim_start_matches("pass-agent: "));
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    bail!("the daemon is still not serving after two minutes; see {}", path.display())
}
