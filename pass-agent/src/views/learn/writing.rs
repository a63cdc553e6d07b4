//! A proposal as commented TOML. Whatever an agent chose stays inside its string or its comment.

use serde_json::{Value, json};

use super::{Entry, Proposal};
use crate::{text, views::words::NOT_ENFORCING};

/// Of the comments. `--json` has them all.
const MAX_SET_APART: usize = 15;
const MAX_NOTES: usize = 15;
const RULES: [&str; 3] = ["allow", "review", "prohibited"];
const PATHS: [&str; 6] = ["write", "read", "exec", "unix", "denyRead", "denyWrite"];
/// The keys that say what a rule is for, which are written before its bounds.
const NAMING: [&str; 10] =
    ["net", "listen", "unix", "read", "write", "exec", "action", "http", "dns", "adapter"];

impl Proposal {
    pub fn lines(&self) -> Vec<String> {
        let mode = if self.observing { format!(" ({NOT_ENFORCING})") } else { String::new() };
        let mut lines = vec![comment(&format!(
            "Learned from the session {}{mode}. Read it before you use it.",
            self.session
        ))];
        lines.push(match &self.adds_to {
            None => format!("name = {}", quote(&self.session)),
            Some(name) if self.allow.is_empty() => {
                comment(&format!("The mandate {name} needs no new rule."))
            }
            Some(name) => comment(&format!(
                "Copy these rules into the mandate {name}, or name this file in its `include`."
            )),
        });
        for (key, items) in &self.kept {
            lines.push(format!("{key} = {}", self.member(key, &Value::Array(items.clone()))));
        }
        if !self.allow.is_empty() {
            lines.extend(
                ["", "# Budgets leave room for a larger run.", "allow = ["].map(String::from),
            );
            lines.extend(self.allow.iter().map(|entry| format!("  {}", self.entry(entry))));
            lines.push("]".into());
        }
        if !self.set_apart.is_empty() {
            lines.extend(["", "# Set apart for review. None of this is allowed unless you move it into `allow`."].map(String::from));
            lines.extend(at_most(
                MAX_SET_APART,
                self.set_apart.iter().map(|entry| format!("# {}", self.entry(entry))),
            ));
        }
        lines.extend((!self.notes.is_empty()).then(String::new));
        lines.extend(at_most(MAX_NOTES, self.notes.iter().map(|note| comment(note))));
        lines
    }

    fn entry(&self, Entry { rule, why }: &Entry) -> String {
        format!("{},  {}", self.member("allow", &json!(rule)), comment(why))
    }

    /// A member of a mandate or of a rule, as a person would write it.
    fn member(&self, key: &str, value: &Value) -> String {
        match value {
            Value::String(path) if PATHS.contains(&key) => self.path(path),
            Value::String(size) if key == "bytes" && size.ends_with("000000") => {
                quote(&format!("{}MB", &size[..size.len() - 6]))
            }
            Value::Array(items) if items.len() == 1 && key != "args" => self.member(key, &items[0]),
            Value::Array(items) => list(items.iter().map(|item| self.member(key, item))),
            Value::Object(rule) if RULES.contains(&key) => {
                let mut members: Vec<_> = rule.iter().collect();
                members.sort_by_key(|(key, _)| (!NAMING.contains(&key.as_str()), *key == "bytes"));
                table(members.into_iter().map(|(key, value)| (key, self.member(key, value))))
            }
            other => plain(other),
        }
    }

    /// With the variable that stands for the most of it, so that the mandate serves other checkouts.
    fn path(&self, path: &str) -> String {
        let variables = [("${WORKSPACE}", &self.places.workspace), ("${HOME}", &self.places.home)];
        let fitting = variables.into_iter().filter_map(|(variable, value)| {
            // A mandate does not load if a variable's value has one of these.
            let is_plain =
                |value: &&str| !value.contains(|c: char| c.is_control() || "\"'\\*".contains(c));
            let rest = path
                .strip_prefix(value.as_deref().filter(is_plain).filter(|value| *value != "/")?)?;
            (rest.is_empty() || rest.starts_with('/')).then_some((variable, rest))
        });
        let (variable, rest) =
            fitting.rev().min_by_key(|(_, rest)| rest.len()).unwrap_or(("", path));
        format!("\"{variable}{}", &quote(rest)[1..])
    }
}

fn plain(value: &Value) -> String {
    match value {
        Value::String(text) => quote(text),
        Value::Array(items) => list(items.iter().map(plain)),
        Value::Object(members) => table(members.iter().map(|(key, value)| (key, plain(value)))),
        other => other.to_string(),
    }
}

fn list(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", items.collect::<Vec<_>>().join(", "))
}

fn table<'a>(members: impl Iterator<Item = (&'a String, String)>) -> String {
    let members = members.map(|(key, value)| {
        let is_bare = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric());
        format!("{} = {value}", if is_bare { key.clone() } else { quote(key) })
    });
    format!("{{ {} }}", members.collect::<Vec<_>>().join(", "))
}

/// Variables are put in before the TOML is parsed, so `${` is escaped too.
fn quote(text: &str) -> String {
    let escaped = text.replace('\\', r"\\").replace('"', "\\\"").replace("${", r"\u0024{");
    format!("\"{}\"", text::escape_hidden(&escaped, |c| format!("\\U{:08x}", u32::from(c))))
}

fn comment(text: &str) -> String {
    format!("# {}", text::for_terminal(text).replace("${", r"\u{24}{"))
}

fn at_most(
    limit: usize,
    lines: impl ExactSizeIterator<Item = String>,
) -> impl Iterator<Item = String> {
    let more = lines.len().saturating_sub(limit);
    lines.take(limit).chain((more > 0).then(|| format!("# And {more} more, which --json shows.")))
}
