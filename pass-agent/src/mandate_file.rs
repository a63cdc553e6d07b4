//! Reading a mandate's file, with its variables and includes.

use std::{
    fs::File,
    io::Read as _,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use pass_common::mandate::{self, Ceiling, Mandate};

use crate::{config::Config, profiles, protocol::SessionView, sys::process::callers_home};

const MAX_INCLUDE_DEPTH: usize = 8;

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
    with_profiles(mandate, variables).with_context(|| format!("in {}", path.display()))
}

/// Adds the rules of the profiles that a mandate names.
pub fn with_profiles(mut mandate: Mandate, variables: &Variables) -> Result<Mandate> {
    let mut seen = Vec::new();
    while let Some(name) = mandate.profiles.0.pop() {
        let text = profiles::text(&name)?;
        if !seen.contains(&text) {
            seen.push(text);
            let part =
                Mandate::parse(&variables.expand(text)?).and_then(|part| mandate.absorb(part));
            part.map_err(|why| anyhow!("in the profile {name}: {why}"))?;
        }
    }
    Ok(mandate)
}

/// The group's ceiling, as it holds for one member.
pub fn load_ceiling(
    path: &Path,
    variables: &Variables,
    member: &str,
    config: &Config,
) -> Result<Ceiling> {
    // Daily totals go by the name.
    let mut mandate =
        Mandate { name: Some(format!("ceiling of {member}")), ..load(path, variables)? };
    config.name_adapters(&mut mandate);
    Ceiling::try_from(mandate).map_err(|why| anyhow!("in {}: {why}", path.display()))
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
        let is_blank = text.trim_start_matches('\u{feff}').trim().is_empty();
        ensure!(depth > 0 || !is_blank, "the file is empty; to allow nothing, write allow = []");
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
