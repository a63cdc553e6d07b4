//! The wrapper around runc or crun, which this binary is under the name `pass-agent-RUNTIME`.
//!
//! After `create`, a container's first process waits in the runtime's own code for `start`. The
//! session opens in between. `docs/containers.md` has the rest.

mod call;
mod spec;

use std::{
    fs,
    os::unix::process::CommandExt as _,
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use pass_common::{
    abi::RUNTIME_UNPLACED,
    action::Action,
    record::{Container, Mode, Protected, Trust},
};

use self::{call::Call, spec::Spec};
use crate::{
    client::Client,
    config::{Config, Paths},
    environment,
    mandate_file::{self, Variables},
    protocol::{self, CloseSession, Denials, OpenSession, SessionView, Status},
    sys::{self, cgroup::Hierarchy},
    text,
};

/// Where a container finds its trust directory.
const TRUST: &str = "/run/pass-agent-trust";

/// The runtime to wrap, if the binary was started under a wrapper's name.
pub fn wrapped() -> Option<&'static str> {
    let name = PathBuf::from(std::env::args_os().next()?);
    ["runc", "crun"].into_iter().find(|runtime| name.ends_with(format!("pass-agent-{runtime}")))
}

pub fn main(runtime: &str) -> ExitCode {
    let call = Call::parse(runtime, std::env::args_os().skip(1).collect());
    handle(&call).unwrap_or_else(|error| {
        call.complain(&format!("pass-agent: {}", text::for_terminal(&format!("{error:#}"))));
        ExitCode::FAILURE
    })
}

fn handle(call: &Call) -> Result<ExitCode> {
    let paths = &Paths::new(std::env::var_os("PASS_AGENT_ROOT").as_deref().map(Path::new))?;
    match call.verb() {
        verb @ ("create" | "run" | "restore") => {
            let (spec, config) =
                (Spec::read(&call.bundle().join("config.json"))?, Config::load(&paths.config)?);
            if let Some(mandate) = spec.mandate(call.id())?.or(config.default_mandate.clone()) {
                ensure!(
                    verb == "create",
                    "a container with a mandate is started with `create` and `start`, and not with `{verb}`"
                );
                return create(call, paths, spec, &config, &mandate);
            }
        }
        "exec" => {
            // Without the mark the runtime is confined too, and fails where that matters.
            let _ = mark_as_runtime(paths);
            if let Some(process) = call.option("--process", "-p")
                && let Ok(saved) = fs::read(saved_variables(paths, call.id()))
            {
                spec::add_variables_to_process(
                    Path::new(&process),
                    &serde_json::from_slice(&saved)?,
                )?;
            }
        }
        "delete" if saved_variables(paths, call.id()).exists() => {
            let status = call.command()?.status()?;
            if status.success() {
                close(paths, call.id());
                fs::remove_file(saved_variables(paths, call.id()))?;
            }
            return Ok(exit_code(status));
        }
        _ => {}
    }
    Err(call.command()?.exec()).context("cannot run the runtime")
}

fn create(
    call: &Call,
    paths: &Paths,
    mut spec: Spec,
    config: &Config,
    mandate: &str,
) -> Result<ExitCode> {
    let (id, name) = (call.id(), session_name(call.id()));
    let is_plain = |name: &str| {
        !name.starts_with('.')
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    ensure!(
        is_plain(mandate) && is_plain(id),
        "a mandate and a container are named with letters, digits, dots, dashes and underscores"
    );
    let directory = paths.config.with_file_name("mandates");
    let file = ["toml", "json"]
        .into_iter()
        .map(|kind| directory.join(format!("{mandate}.{kind}")))
        .find(|file| file.exists());
    let file = file.with_context(|| {
        format!(
            "there is no mandate {mandate:?}; install it as {}/{mandate}.toml",
            directory.display()
        )
    })?;
    let (home, workspace) = (spec.home(), spec.working_directory());
    let mandate = mandate_file::load(
        &file,
        &Variables { home: Some(home.clone()), workspace: Some(workspace.clone()) },
    )?;
    let policy =
        config.compile(mandate.clone()).map_err(|why| anyhow!("in {}: {why}", file.display()))?;
    let mut client = Client::connect(paths)?;
    let mode = client.get::<Status>(protocol::STATUS)?.mode;
    spec.check_isolation()?;

    let trust = Trust { directory: paths.trust(id), bundles: environment::usual_bundles() };
    let has_ca = config.company_ca().is_some()
        || config.inspected_under(&policy, &mandate.secrets, []).iter().any(|origin| origin.is_tls);
    let variables = environment::variables(
        config,
        Some(&mandate),
        &mandate.secrets,
        has_ca.then_some(Path::new(TRUST)),
    );
    // A restarted container's last session must be gone before this one has any files.
    close(paths, id);
    if has_ca {
        sys::make_readable_directory(&trust.directory)?;
        spec.mount_read_only(&trust.directory, TRUST);
    }
    if !variables.is_empty() {
        spec.save_with(&variables)?;
    }
    fs::create_dir_all(paths.run.join("containers"))?;
    fs::write(saved_variables(paths, id), serde_json::to_vec(&variables)?)?;

    mark_as_runtime(paths).context("cannot reach the daemon's maps")?;
    let status = call.command()?.status()?;
    if !status.success() {
        return Ok(exit_code(status));
    }
    let mut open = || {
        let pid = call.first_process()?;
        spec.check_volumes(&sys::mounts::table_at(&format!("/proc/{pid}/mountinfo"))?)?;
        let hierarchy = Hierarchy::find()?;
        let cgroup = hierarchy.of_process(pid as i32)?;
        ensure!(
            !hierarchy.of_process(std::process::id() as i32)?.starts_with(&cgroup),
            "a container with a mandate needs a cgroup of its own"
        );
        let is_directory = |place: &&str| {
            fs::symlink_metadata(format!("/proc/{pid}/root{place}"))
                .is_ok_and(|found| found.is_dir())
        };
        let own = spec.own_directories().filter(|_| mode == Mode::Full).filter(is_directory);
        let request = OpenSession {
            name: Some(name.into()),
            cgroup: Some(cgroup),
            mode,
            workspace: Some(workspace.to_string_lossy().into()),
            base: own.map(|place| place.parse().map(Action::Write)).collect::<Result<_, _>>()?,
            mandate: Some(mandate.clone()),
            protected: Protected {
                homes: vec![home.clone()],
                any_user: true,
                ..Protected::default()
            },
            container: Some(Container { id: id.into(), pid, workload: None }),
            trust: Some(trust.clone()),
            ..OpenSession::default()
        };
        crate::kernel::lend_streams(paths, pid, |_| true)?;
        client.post::<SessionView>(protocol::SESSIONS, &request).map(drop)
    };
    if let Err(error) = open() {
        let _ = call.with(&["delete", "--force", id])?.stdout(Stdio::null()).status();
        bail!("the container has no session, so it does not start: {error:#}");
    }
    Ok(ExitCode::SUCCESS)
}

/// As the engines show it.
fn session_name(id: &str) -> &str {
    if id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) { &id[..12] } else { id }
}

/// What `exec` must add to a process's environment. It also shows that the container has a session.
fn saved_variables(paths: &Paths, id: &str) -> PathBuf {
    paths.run.join("containers").join(id.replace('/', "-"))
}

/// The daemon would do it too, within a second of the cgroup's removal.
fn close(paths: &Paths, id: &str) {
    if saved_variables(paths, id).exists() {
        let request = CloseSession { session: session_name(id).into(), drain: false };
        let _ = Client::connect(paths)
            .and_then(|mut client| client.post::<Denials>(protocol::CLOSE_SESSION, &request));
    }
}

fn mark_as_runtime(paths: &Paths) -> std::io::Result<()> {
    sys::bpf::mark_self(&paths.pins().join("maps/RUNTIMES"), RUNTIME_UNPLACED)
}

fn exit_code(status: std::process::ExitStatus) -> ExitCode {
    status.code().map_or(ExitCode::FAILURE, |code| (code as u8).into())
}
