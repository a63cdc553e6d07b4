//! The wrapper around runc or crun, which this binary is under the name `pass-agent-RUNTIME`.
//!
//! After `create`, a container's first process waits in the runtime's own code for `start`. The
//! session opens in between. `docs/containers.md` and `docs/kubernetes.md` have the rest.

mod call;
mod pod;
mod spec;

use std::{
    fs,
    os::unix::{fs::MetadataExt as _, process::CommandExt as _},
    path::{Path, PathBuf},
    process::{ExitCode, Stdio},
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use pass_common::{
    abi::RUNTIME_UNPLACED,
    action::Action,
    mandate::Mandate,
    record::{CaFiles, Container, Mode, Protected},
};

use self::{call::Call, pod::PodContainer, spec::Spec};
use crate::{
    client::Client,
    config::{Config, Paths},
    environment, installed,
    mandate_file::Variables,
    protocol::{self, CloseSession, Denials, OpenSession, SessionView, Status},
    sys::{self, cgroup::Hierarchy, mounts::Mount},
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
            let spec = Spec::read(&call.bundle().join("config.json"))?;
            let (member, named) = (spec.pod_container()?, spec.mandate(call.id())?);
            let config = match Config::read(&paths.config) {
                Err(_)
                    if member.is_none() && named.is_none() && !may_set_default(&paths.config) =>
                {
                    Config::default()
                }
                loaded => loaded?,
            };
            let mandate = match &member {
                Some(member) => Some(member.mandate(named, &config)?),
                None => named.or(config.default_mandate.clone()),
            };
            if let Some(mandate) = mandate {
                ensure!(
                    verb == "create",
                    "a container with a mandate is started with `create` and `start`, and not with `{verb}`"
                );
                return create(call, paths, spec, &config, &mandate, member.as_ref());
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

/// Whether a configuration with a mistake could be meant to have `default_mandate`. The mistake may
/// be in that very key, so half of its name is enough.
fn may_set_default(config: &Path) -> bool {
    let Ok(text) = fs::read_to_string(config) else { return true };
    let text = text.trim_start_matches('\u{feff}').to_lowercase();
    // Text in UTF-16 has NULs, and a lone CR may be meant to end a comment.
    text.contains('\0')
        || text
            .split(['\n', '\r'])
            .filter(|line| !line.trim_start().starts_with('#'))
            .any(|line| line.contains("default") || line.contains("mandate"))
}

fn create(
    call: &Call,
    paths: &Paths,
    mut spec: Spec,
    config: &Config,
    mandate_name: &str,
    member: Option<&PodContainer>,
) -> Result<ExitCode> {
    let (id, name) = (call.id(), session_name(call.id()));
    installed::check_name(id).map_err(|_| {
        anyhow::anyhow!("a container is named with letters, digits, dots, dashes and underscores")
    })?;
    let (home, workspace) = (spec.home(), spec.working_directory());
    let variables = Variables { home: Some(home.clone()), workspace: Some(workspace.clone()) };
    let mandate = installed::load(paths, mandate_name, &variables)?;
    let mandate = if member.is_some_and(PodContainer::is_pause) {
        Mandate { name: Some("pause container".into()), ..Mandate::default() }
    } else {
        mandate
    };
    let policy = config
        .compile(mandate.clone())
        .map_err(|why| anyhow!("in the mandate {mandate_name}: {why}"))?;
    let mut client = Client::connect(paths)?;
    let mode = client.get::<Status>(protocol::STATUS)?.mode;
    spec.check_isolation()?;

    let trust = CaFiles { directory: paths.trust(id), bundles: environment::usual_bundles() };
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
        let mounts = sys::mounts::table_at(&format!("/proc/{pid}/mountinfo"))?;
        spec.check_volumes(&mounts)?;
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
        let mut base: Vec<_> =
            own.map(|place| place.parse().map(Action::Write)).collect::<Result<_, _>>()?;
        let reporting = member.filter(|_| mode == Mode::Full);
        base.extend(reporting.and_then(|member| termination_log(&spec, member, pid, &mounts)));
        let workload = member.map(|member| member.workload.clone().into());
        let request = OpenSession {
            name: Some(name.into()),
            cgroup: Some(cgroup),
            mode,
            workspace: Some(workspace.to_string_lossy().into()),
            base,
            mandate: Some(mandate.clone()),
            protected: Protected {
                homes: vec![home.clone()],
                any_user: true,
                ..Protected::default()
            },
            container: Some(Container { id: id.into(), pid, workload }),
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

/// The pass for the content of a container's termination log. The pod chooses its path, so the very
/// file must be there, and not a link or a volume.
fn termination_log(
    spec: &Spec,
    member: &PodContainer,
    pid: u32,
    mounts: &[Mount],
) -> Option<Action> {
    let (source, place) = spec.termination_log(member)?;
    let identity = |path: &Path| {
        let file = fs::symlink_metadata(path).ok().filter(fs::Metadata::is_file)?;
        Some((file.dev(), file.ino()))
    };
    let inside = format!("/proc/{pid}/root{}", place.to_str()?);
    let is_in_place = mounts.iter().any(|mount| mount.point == place)
        && identity(&source)? == identity(Path::new(&inside))?;
    place.to_str()?.parse().ok().filter(|_| is_in_place).map(Action::Stream)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_broken_configuration_may_set_a_default_unless_it_clearly_does_not() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (text, may) in [
            (&b"renewel = '2m'\n  # default_mandate = 'idle'\n"[..], false),
            (b"renewel = '2m'\ndefault_mandate = 'idle'", true),
            (b"defualt_mandate = 'idle'", true),
            (b"Default-Mandat: idle", true),
            (b"# Ours\rdefault_mandate = 'idle'", true),
            (b"d\0e\0f\0", true),
            (b"\xff\xfe", true),
        ] {
            fs::write(&file, text).unwrap();
            assert_eq!(may_set_default(file.path()), may, "{}", text.escape_ascii());
        }
    }
}
