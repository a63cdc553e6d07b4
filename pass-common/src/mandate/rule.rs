//! One rule of a mandate, with its own bounds.

use std::{collections::BTreeSet, fmt};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{self, value::MapAccessDeserializer},
};

use crate::{
    action::{Action, Destination, ListenPort, UnixSocket},
    canonical::Digest,
    pass::UNLIMITED,
    path::{PathScope, Program},
    spelling::{Amount, List, Period, Size},
};

/// A table, or just the name of a tool action.
#[serde_with::apply(
    Option => #[serde(skip_serializing_if = "Option::is_none")],
    List => #[serde(skip_serializing_if = "List::is_empty")],
)]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self", default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Rule {
    pub net: List<Destination>,
    pub listen: List<ListenPort>,
    pub unix: List<UnixSocket>,
    pub read: List<PathScope>,
    pub write: List<PathScope>,
    pub exec: List<PathScope>,
    pub args: Option<Vec<String>>,
    pub sha256: Option<Digest>,
    /// Names of tool actions, or `*`.
    pub action: List<String>,

    /// For each thing that the rule names, over the whole session.
    pub uses: Option<u64>,
    pub bytes: Option<Size>,
    /// From when the session got the mandate.
    pub ttl: Option<Period>,
    /// The session gets no pass until it asks.
    #[serde(alias = "on_request")]
    pub on_request: Option<bool>,

    pub assets: Option<Names>,
    pub venues: Option<Names>,
    pub limits: Option<Limits>,
    /// False for an action that moves nothing, and so needs to state no value.
    #[serde(alias = "has_value")]
    pub has_value: Option<bool>,
    /// Parameters that the action must have.
    pub requires: List<String>,
    /// Parameters that may appear only as `sha256:HEX`.
    pub hashed: List<String>,
    /// An outside verifier must decide.
    pub verifier: Option<bool>,
}

#[serde_with::apply(Option => #[serde(skip_serializing_if = "Option::is_none")])]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Limits {
    #[serde(alias = "per_transaction")]
    pub per_transaction: Option<Amount>,
    pub daily: Option<Amount>,
    #[serde(alias = "review_above")]
    pub review_above: Option<Amount>,
    #[serde(alias = "daily_review_above")]
    pub daily_review_above: Option<Amount>,
    pub unit: Option<String>,
    /// Limits with the same key share one daily total, whatever their mandates.
    #[serde(alias = "aggregate_key")]
    pub aggregate_key: Option<String>,
}

/// Exact names, and starts of names that end in `*`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "List<String>")]
pub struct Names {
    pub(super) exact: BTreeSet<String>,
    pub(super) starts: BTreeSet<String>,
}

pub(super) fn climbs(name: &str) -> bool {
    name.split(['/', '\\']).any(|part| part == "..")
}

impl Names {
    pub fn contains(&self, name: &str) -> bool {
        // A start does not reach past a `..`, which many resources would follow back out.
        let may_start = || !self.starts.is_empty() && (self.starts.contains("") || !climbs(name));
        let ends = name.char_indices().map(|(index, _)| index).chain([name.len()]);
        self.exact.contains(name)
            || may_start() && ends.take(512).any(|end| self.starts.contains(&name[..end]))
    }

    /// For rules that narrow: a service may ignore letter case, and a name with a `..` could lead
    /// under any start.
    pub fn may_contain(&self, name: &str) -> bool {
        let begins = |start: &String| {
            name.get(..start.len()).is_some_and(|head| head.eq_ignore_ascii_case(start))
        };
        self.exact.iter().any(|exact| exact.eq_ignore_ascii_case(name))
            || self.starts.iter().any(begins)
            || self.has_starts() && climbs(name)
    }

    pub(super) fn has_starts(&self) -> bool {
        !self.starts.is_empty()
    }

    pub(super) fn replace(&mut self, name: &str, others: &[String]) {
        if self.exact.remove(name) {
            self.exact.extend(others.iter().cloned());
        }
    }
}

impl From<List<String>> for Names {
    fn from(List(names): List<String>) -> Self {
        let starts =
            names.iter().filter_map(|name| name.strip_suffix('*')).map(Into::into).collect();
        Self { starts, exact: names.into_iter().filter(|name| !name.ends_with('*')).collect() }
    }
}

impl Serialize for Names {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_seq(
            self.exact.iter().cloned().chain(self.starts.iter().map(|start| format!("{start}*"))),
        )
    }
}

impl Rule {
    /// A rule for just this, with no bounds. Streams and devices are no rule's business.
    pub fn naming(action: Action) -> Self {
        let mut rule = Self::default();
        match action {
            Action::Net(destination) => rule.net.0.push(destination),
            Action::Listen(port) => rule.listen.0.push(port),
            Action::Unix(socket) => rule.unix.0.push(socket),
            Action::Read(path) => rule.read.0.push(path),
            Action::Write(path) => rule.write.0.push(path),
            Action::Exec(Program { path, sha256, args }) => {
                (rule.exec, rule.sha256, rule.args) = (List(vec![path]), sha256, args)
            }
            Action::Tool(tool) => rule.action.0.push(tool.name()),
            Action::Stream(_) | Action::Devices => {}
        }
        rule
    }

    /// What the rule names that the kernel enforces.
    pub fn kernel_actions(&self) -> impl Iterator<Item = Action> {
        let program =
            |path| Action::Exec(Program { path, sha256: self.sha256, args: self.args.clone() });
        (self.net.iter().cloned().map(Action::Net))
            .chain(self.listen.iter().copied().map(Action::Listen))
            .chain(self.unix.iter().cloned().map(Action::Unix))
            .chain(self.read.iter().cloned().map(Action::Read))
            .chain(self.write.iter().cloned().map(Action::Write))
            .chain(self.exec.iter().cloned().map(program))
    }

    /// A bound that applies to nothing would give a false sense of safety, so it is a mistake.
    fn check(self) -> Result<Self, &'static str> {
        let (names_tool, names_kernel) =
            (!self.action.is_empty(), self.kernel_actions().next().is_some());
        let has_lists = !self.requires.is_empty() || !self.hashed.is_empty();
        let judges_tools = self.assets.is_some()
            || self.venues.is_some()
            || self.limits.is_some()
            || self.has_value.is_some()
            || has_lists;
        if names_tool == names_kernel {
            Err("a rule names either an action, or any of net, listen, unix, read, write and exec")
        } else if names_kernel && judges_tools {
            Err(
                "assets, venues, limits, hasValue, requires and hashed apply to an action; move them to its rule",
            )
        } else if self.exec.is_empty() && (self.args.is_some() || self.sha256.is_some()) {
            Err("args and sha256 go with exec")
        } else if self.bytes.is_some() && self.net.is_empty() && self.listen.is_empty() {
            Err("bytes goes with net or listen")
        } else if self.uses.is_some_and(|uses| !(1..UNLIMITED).contains(&uses)) {
            Err("uses is a whole number from 1")
        } else {
            Ok(self)
        }
    }
}

impl Serialize for Rule {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, out)
    }
}

impl<'de> Deserialize<'de> for Rule {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        struct NameOrTable;

        impl<'de> de::Visitor<'de> for NameOrTable {
            type Value = Rule;

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str(
                    r#"an action's name, or a table such as { net = "api.example.com:443" }"#,
                )
            }

            fn visit_str<E: de::Error>(self, name: &str) -> Result<Rule, E> {
                // As a name it would match nothing, and a prohibition would silently not hold.
                if name.starts_with('/') || name.parse::<Destination>().is_ok() {
                    return Err(E::custom(format_args!(
                        "{name:?} is not an action's name; write a table such as {{ net = … }} or {{ write = … }}"
                    )));
                }
                Ok(Rule { action: List(vec![name.into()]), ..Rule::default() })
            }

            fn visit_map<A: de::MapAccess<'de>>(self, table: A) -> Result<Rule, A::Error> {
                Rule::deserialize(MapAccessDeserializer::new(table))?
                    .check()
                    .map_err(de::Error::custom)
            }
        }

        reader.deserialize_any(NameOrTable)
    }
}
