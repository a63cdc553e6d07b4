//! The command line that an engine gives a runtime.

use std::{ffi::OsString, fs, io::Write as _, path::PathBuf, process::Command};

use anyhow::{Context as _, Result};

use crate::sys::process;

/// The global options that take their value as the next word.
const WITH_VALUE: [&str; 7] =
    ["--root", "--log", "--log-format", "--log-level", "--criu", "--rootless", "--cgroup-manager"];
/// Engines may give a runtime no `PATH`.
const USUAL_PLACES: [&str; 4] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin"];

pub struct Call {
    runtime: String,
    words: Vec<OsString>,
    /// How many words come before the verb.
    globals: usize,
}

impl Call {
    pub fn parse(runtime: &str, words: Vec<OsString>) -> Self {
        let mut globals = 0;
        while let Some(word) =
            words.get(globals).filter(|word| word.as_encoded_bytes().starts_with(b"-"))
        {
            globals += if WITH_VALUE.iter().any(|option| word == option) { 2 } else { 1 };
        }
        Self { runtime: runtime.into(), globals: globals.min(words.len()), words }
    }

    pub fn verb(&self) -> &str {
        self.words.get(self.globals).and_then(|verb| verb.to_str()).unwrap_or_default()
    }

    /// Engines put it last.
    pub fn id(&self) -> &str {
        self.words.last().and_then(|id| id.to_str()).unwrap_or_default()
    }

    pub fn option(&self, long: &str, short: &str) -> Option<String> {
        let mut words = self.words.iter().filter_map(|word| word.to_str());
        while let Some(word) = words.next() {
            if word == long || word == short {
                return words.next().map(Into::into);
            } else if let Some(value) =
                word.strip_prefix(long).and_then(|rest| rest.strip_prefix('='))
            {
                return Some(value.into());
            }
        }
        None
    }

    pub fn bundle(&self) -> PathBuf {
        self.option("--bundle", "-b").unwrap_or(".".into()).into()
    }

    /// The real runtime, with the very same words.
    pub fn command(&self) -> Result<Command> {
        let mut command = self.with(&[])?;
        command.args(&self.words[self.globals..]);
        Ok(command)
    }

    /// The real runtime, with the same global options.
    pub fn with(&self, words: &[&str]) -> Result<Command> {
        let usual = || {
            USUAL_PLACES
                .into_iter()
                .map(|place| PathBuf::from(place).join(&self.runtime))
                .find(|path| path.exists())
        };
        let program = process::find_program(self.runtime.as_ref()).or_else(usual);
        let mut command = Command::new(
            program.with_context(|| format!("there is no {} to wrap; install it", self.runtime))?,
        );
        command.args(&self.words[..self.globals]).args(words);
        Ok(command)
    }

    pub fn first_process(&self) -> Result<u32> {
        let pid = match self.option("--pid-file", "--pid-file") {
            Some(file) => fs::read_to_string(file)?,
            None => serde_json::from_slice::<serde_json::Value>(
                &self.with(&["state", self.id()])?.output()?.stdout,
            )?["pid"]
                .to_string(),
        };
        pid.trim().parse().context("the runtime does not say which process is the container's")
    }

    /// Engines show their users the last error in the runtime's log.
    pub fn complain(&self, message: &str) {
        eprintln!("{message}");
        let entry =
            serde_json::json!({"level": "error", "msg": message, "time": jiff::Timestamp::now()});
        let log = self
            .option("--log", "--log")
            .and_then(|log| fs::File::options().create(true).append(true).open(log).ok());
        log.into_iter().for_each(|mut log| drop(writeln!(log, "{entry}")));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_verb_is_found_behind_the_options_of_each_engine() {
        for line in [
            "--root /run/x --log /l.json --log-format json --systemd-cgroup create --bundle /b --pid-file /p c1",
            "--log-format=json --log /l.json create -b /b --pid-file=/p c1",
            "--root create create --bundle=/b --pid-file /p c1",
        ] {
            let call = Call::parse("runc", line.split(' ').map(Into::into).collect());
            assert_eq!(
                (call.verb(), call.id(), call.bundle()),
                ("create", "c1", "/b".into()),
                "{line}"
            );
        }
        assert_eq!(Call::parse("runc", vec!["--root".into()]).verb(), "");
    }
}
