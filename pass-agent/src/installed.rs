//! The mandates that are installed under a name: the node's own, and the fleet's.

use std::{fs::File, io::ErrorKind};

use anyhow::{Context as _, Result, anyhow, ensure};
use pass_common::mandate::Mandate;

use crate::{
    config::{Config, Paths},
    mandate_file::{self, Variables, load_source},
    protocol::Source,
    sys,
};

/// The mandate that a container names: the fleet's, or else the node's own.
pub fn load(paths: &Paths, name: &str, variables: &Variables) -> Result<Mandate> {
    check_name(name)?;
    match std::fs::read(paths.shared_mandates().join(name)) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        shared => return load_source(&serde_json::from_slice(&shared?)?, variables),
    }
    let directory = paths.config.with_file_name("mandates");
    let files = ["toml", "json"].map(|kind| directory.join(format!("{name}.{kind}")));
    let file = files.iter().find(|file| file.exists());
    let missing = || format!("there is no mandate {name:?}; install it as {}", files[0].display());
    mandate_file::load(file.with_context(missing)?, variables)
}

pub fn check_name(name: &str) -> Result<()> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte);
    ensure!(
        (1..=200).contains(&name.len()) && !name.starts_with('.') && name.bytes().all(is_plain),
        "{name:?} cannot name a mandate; use up to 200 letters, digits, dots, dashes and underscores"
    );
    Ok(())
}

/// Returns the mandate's name.
pub fn check_source(source: &Source, config: &Config) -> Result<String> {
    let policy = config.compile(load_source(source, &Variables::for_checking())?);
    policy.map_err(|why| anyhow!(why))?.mandate.id().context("the mandate has no name")
}

/// Installs the fleet's mandate of this name, or removes it.
pub fn share(paths: &Paths, name: &str, source: Option<&Source>) -> Result<()> {
    check_name(name)?;
    let directory = paths.shared_mandates();
    std::fs::create_dir_all(&directory)?;
    let file = directory.join(name);
    match source {
        Some(source) => drop(sys::publish(&file, |file| Ok(serde_json::to_writer(file, source)?))?),
        None if file.exists() => std::fs::remove_file(file)?,
        None => {}
    }
    Ok(File::open(directory)?.sync_all()?)
}

pub fn remove_shared(paths: &Paths) -> Result<()> {
    let directory = paths.shared_mandates();
    Ok(if directory.exists() { std::fs::remove_dir_all(directory) } else { Ok(()) }?)
}
