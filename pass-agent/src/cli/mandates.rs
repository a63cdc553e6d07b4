//! Reading mandate files, and `mandate check|amend|suspend|resume|withdraw`.

use std::{
    fs::File,
    io::Read as _,
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use clap::Subcommand;
use pass_common::{
    mandate::{self, Effect, Mandate, Policy},
    record::{Revoked, Update},
};

use super::{Context, grants::callers_home};
use crate::{
    client::Client,
    config::Config,
    protocol::{self, Count, SessionView, UpdateSession},
};

const MAX_INCLUDE_DEPTH: usize = 8;

#[derive(Subcommand)]
pub enum Command {
    /// Check a mandate file, and show what it comes to. Needs no daemon
    #[command(after_help = "Example:\n  pass-agent mandate check agent.toml")]
    Check { file: PathBuf },
    /// Put this file in force in every open session whose mandate has its name
    #[command(after_help = "Example:\n  sudo pass-agent mandate amend agent.toml")]
    Amend { file: PathBuf },
    /// End the passes of a mandate's sessions, and admit none until it is resumed
    #[command(after_help = "Example:\n  sudo pass-agent mandate suspend support")]
    Suspend {
        /// The mandate's name, or its file
        mandate: String,
    },
    /// Put a suspended mandate back in force
    #[command(after_help = "Example:\n  sudo pass-agent mandate resume support")]
    Resume { mandate: String },
    /// Suspend a mandate for good
    #[command(after_help = "Example:\n  sudo pass-agent mandate withdraw support")]
    Withdraw { mandate: String },
}

/// What `${HOME}` and `${WORKSPACE}` stand for.
pub struct Variables {
    pub home: Option<PathBuf>,
    pub workspace: Option<PathBuf>,
}

impl Variables {
    pub fn here() -> Self {
        Self { home: callers_home(), workspace: std::env::current_dir().ok() }
    }

    pub fn of(session: &SessionView) -> Self {
        Self {
            home: session.home.clone(),
            workspace: session.binding.holder.workspace_id.clone().map(Into::into),
        }
    }

    /// Works on the text, so that errors keep their lines. A value that could end a string is refused.
    pub fn expand(&self, text: &str) -> Result<String> {
        let mut expanded = String::with_capacity(text.len());
        for (number, line) in (1..).zip(text.split_inclusive('\n')) {
            let mut parts = line.split("${");
            expanded.push_str(parts.next().unwrap_or_default());
            for part in parts {
                let (value, rest) = match part.split_once('}') {
                    Some(("HOME", rest)) => (&self.home, rest),
                    Some(("WORKSPACE", rest)) => (&self.workspace, rest),
                    _ if line.trim_start().starts_with('#') => (&Some(PathBuf::new()), part),
                    _ => {
                        bail!("line {number}: the only variables are ${{HOME}} and ${{WORKSPACE}}")
                    }
                };
                let value = value.as_deref().and_then(Path::to_str).filter(|value| {
                    !value.contains(|c: char| c.is_control() || "\"'\\*".contains(c))
                });
                expanded.push_str(value.with_context(|| format!("line {number}: the variable has no value, or one with a quote, backslash or * in it; write the path out"))?);
                expanded.push_str(rest);
            }
        }
        Ok(expanded)
    }
}

/// Reads a mandate with its includes.
pub fn load(path: &Path, variables: &Variables) -> Result<Mandate> {
    let mut mandate =
        load_within(path, variables, &mut Vec::new(), &mut (mandate::MAX_SIZE as u64), 0)?;
    // So that it can be suspended, if it names no actor either.
    if mandate.id().is_none() {
        mandate.name = path.file_stem().map(|stem| stem.to_string_lossy().into());
    }
    Ok(mandate)
}

fn load_within(
    path: &Path,
    variables: &Variables,
    seen: &mut Vec<PathBuf>,
    room: &mut u64,
    depth: usize,
) -> Result<Mandate> {
    let mut read = || {
        ensure!(
            depth <= MAX_INCLUDE_DEPTH,
            "includes are nested more than {MAX_INCLUDE_DEPTH} deep"
        );
        let (mut text, source) =
            (String::new(), if path == "-" { Path::new("/dev/stdin") } else { path });
        File::open(source)?
            .take(*room + 1)
            .read_to_string(&mut text)
            .context("save it as UTF-8")?;
        *room = room
            .checked_sub(text.len() as u64)
            .context("a mandate with its includes may not be larger than 4 MiB")?;
        seen.extend(path.canonicalize());
        let mut mandate = Mandate::parse(&variables.expand(&text)?).map_err(|why| anyhow!(why))?;
        for include in std::mem::take(&mut mandate.include).0 {
            let include = path.with_file_name("").join(include);
            // A file that comes a second time has nothing to add, and so a cycle ends.
            if !include.canonicalize().is_ok_and(|include| seen.contains(&include)) {
                let part = load_within(&include, variables, seen, room, depth + 1)?;
                mandate.absorb(part).map_err(|why| anyhow!("{}: {why}", include.display()))?;
            }
        }
        anyhow::Ok(mandate)
    };
    read().with_context(|| format!("in {}", path.display()))
}

impl Command {
    pub fn execute(self, context: &Context) -> Result<ExitCode> {
        let revoke = |revoked| {
            let ended: Count = Client::connect(&context.paths)?.post(protocol::REVOKE, &revoked)?;
            context.output.show(&ended, |ended| {
                [format!("The mandate is out of force. Live passes ended: {}.", ended.count)]
            })
        };
        match self {
            Self::Check { file } => check(context, &file),
            Self::Amend { file } => amend(context, &file),
            Self::Suspend { mandate } => revoke(Revoked::Suspension(id_of(context, mandate)?)),
            Self::Withdraw { mandate } => revoke(Revoked::Withdrawal(id_of(context, mandate)?)),
            Self::Resume { mandate } => {
                let id =
                    if Path::new(&mandate).is_file() { id_of(context, mandate)? } else { mandate };
                let sessions: Count =
                    Client::connect(&context.paths)?.post(protocol::RESUME, &id)?;
                context.output.show(&sessions, |sessions| {
                    [format!(
                        "The mandate is in force. Sessions given their passes again: {}.",
                        sessions.count
                    )]
                })
            }
        }
    }
}

/// A name must be that of a session's mandate, so that a typing mistake does not pass for done.
fn id_of(context: &Context, name_or_file: String) -> Result<String> {
    if Path::new(&name_or_file).is_file() {
        return load(Path::new(&name_or_file), &Variables::here())?
            .id()
            .context("the mandate has no name");
    }
    let sessions: Vec<SessionView> = Client::connect(&context.paths)?.get(protocol::SESSIONS)?;
    let is_known = sessions.iter().any(|session| session.mandate.as_ref() == Some(&name_or_file));
    ensure!(
        is_known,
        "no session has a mandate named {name_or_file:?}; `pass-agent session list` shows them, or give the mandate's file"
    );
    Ok(name_or_file)
}

fn check(context: &Context, file: &Path) -> Result<ExitCode> {
    let mut mandate = load(file, &Variables::here())?;
    mandate.name_adapters(&Config::load(&context.paths.config)?.approved_adapters);
    let policy =
        Policy::try_from(mandate).map_err(|why| anyhow!("in {}: {why}", file.display()))?;
    let report = serde_json::json!({"name": policy.mandate.id(), "policy_digest": policy.digest, "mandate": policy});
    context.output.show(&report, |_| {
        let (mandate, verb) =
            (&policy.mandate, |effect| ["prohibit", "review", "allow"][effect as usize]);
        let lists = [
            (Effect::Prohibit, &mandate.prohibited),
            (Effect::Review, &mandate.review),
            (Effect::Allow, &mandate.allow),
        ];
        let tools = lists.into_iter().flat_map(|(effect, rules)| {
            rules.iter().flat_map(|rule| rule.action.iter()).map(move |name| (effect, name))
        });
        let tools = tools
            .chain(mandate.actions.iter().map(|name| (Effect::Allow, name)))
            .map(|(effect, name)| format!("  {} action {name}", verb(effect)));
        let heading = format!(
            "The mandate {} is well-formed. Its digest is {}.",
            mandate.id().unwrap_or_default(),
            policy.digest
        );
        [heading]
            .into_iter()
            .chain(policy.scopes().map(|(effect, _, scope)| format!("  {} {scope}", verb(effect))))
            .chain(tools)
            .collect::<Vec<_>>()
    })
}

fn amend(context: &Context, file: &Path) -> Result<ExitCode> {
    let (id, mut client) = (load(file, &Variables::here())?.id(), Client::connect(&context.paths)?);
    let mut sessions: Vec<SessionView> = client.get(protocol::SESSIONS)?;
    sessions.retain(|session| session.open && session.mandate == id);
    ensure!(
        !sessions.is_empty(),
        "no open session has a mandate named {:?}; to replace another, use `session update NAME --mandate`",
        id.unwrap_or_default()
    );
    for session in sessions {
        let request = UpdateSession {
            session: session.id.to_string(),
            mandate: Some(load(file, &Variables::of(&session))?),
            update: Update::default(),
        };
        let updated = client.post(protocol::UPDATE_SESSION, &request).with_context(|| {
            format!("the session {} keeps its mandate, as do any after it", session.name)
        })?;
        context.output.show(&updated, super::sessions::describe)?;
    }
    Ok(ExitCode::SUCCESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load_files(files: &[(&str, &str)], workspace: &str) -> Result<Mandate, String> {
        let directory = tempfile::tempdir().unwrap();
        files
            .iter()
            .for_each(|(name, text)| std::fs::write(directory.path().join(name), text).unwrap());
        let variables =
            Variables { home: Some("/home/user".into()), workspace: Some(workspace.into()) };
        load(&directory.path().join(files[0].0), &variables).map_err(|error| format!("{error:#}"))
    }

    #[test]
    fn includes_and_variables_add_up_and_a_cycle_ends() {
        let team = "include = 'me.toml'\nallow = { write = '${HOME}/.cache' }";
        let mandate = load_files(
            &[
                ("me.toml", "include = 'team.toml'\n[[allow]]\nwrite = \"${WORKSPACE}\""),
                ("team.toml", team),
            ],
            "/srv/a b",
        )
        .unwrap();
        let paths: Vec<_> = mandate.allow.iter().map(|rule| rule.write[0].as_str()).collect();
        assert_eq!(
            (paths, mandate.id().as_deref()),
            (vec!["/srv/a b", "/home/user/.cache"], Some("me"))
        );
    }

    #[test]
    fn a_mistake_names_its_file_and_line() {
        let error = load_files(
            &[
                ("me.toml", "include = 'team.toml'"),
                ("team.toml", "\n[[allow]]\nnet = 'api.example.com'"),
            ],
            "/srv",
        )
        .unwrap_err();
        assert!(
            ["team.toml", "line 3", "the port is missing"].iter().all(|part| error.contains(part)),
            "{error}"
        );
        assert!(
            load_files(&[("me.toml", "\nallow = { write = '${USER}' }")], "/srv")
                .unwrap_err()
                .contains("line 2")
        );
    }

    #[test]
    fn a_directory_name_cannot_add_rules() {
        let error =
            load_files(&[("me.toml", "allow = { write = [\"${WORKSPACE}\"] }")], "/srv\", \"/etc")
                .unwrap_err();
        assert!(error.contains("quote"), "{error}");
    }
}
