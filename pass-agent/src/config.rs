//! Where things are, and the configuration file.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use ipnet::Ipv4Net;
use jiff::{Span, SpanRelativeTo, Timestamp};
use pass_common::{
    abi::{GRANT_SLOTS, Ring, SESSION_SLOTS},
    canonical::{Digest, MAX_INTEGER},
};
use serde::{Deserialize, Deserializer, de::Error as _};

/// Everything that the daemon leaves on a node.
#[derive(Clone)]
pub struct Paths {
    /// The directory that holds it all, if it was moved.
    pub root: Option<PathBuf>,
    pub config: PathBuf,
    pub state: PathBuf,
    pub run: PathBuf,
    /// A BPF file system.
    pub bpf: PathBuf,
    /// The name of the cgroup that holds the sessions of `run`.
    pub cgroup: String,
}

impl Paths {
    pub fn new(root: Option<&Path>) -> io::Result<Self> {
        // Without `.` or a trailing slash, so that each spelling of a root finds the same cgroup.
        let root = root
            .map(std::path::absolute)
            .transpose()?
            .map(|root| root.components().collect::<PathBuf>());
        let place =
            |moved: &str, usual: &str| root.as_ref().map_or(usual.into(), |root| root.join(moved));
        let suffix = root.as_ref().map(|root| {
            format!("-{:016x}", Digest::of(root.as_os_str().as_encoded_bytes()).short())
        });
        Ok(Self {
            config: place("etc", "/etc/pass-agent").join("config.toml"),
            state: place("lib", "/var/lib/pass-agent"),
            run: place("run", "/run/pass-agent"),
            bpf: place("bpf", "/sys/fs/bpf"),
            cgroup: format!("pass-agent{}", suffix.unwrap_or_default()),
            root,
        })
    }

    pub fn pins(&self) -> PathBuf {
        self.bpf.join("pass-agent")
    }

    pub fn log(&self) -> PathBuf {
        self.state.join("log")
    }

    pub fn node_key(&self) -> PathBuf {
        self.state.join("node.key")
    }

    pub fn node_public_key(&self) -> PathBuf {
        self.state.join("node.pub.pem")
    }

    pub fn admin_socket(&self) -> PathBuf {
        self.run.join("admin.sock")
    }

    pub fn pid_file(&self) -> PathBuf {
        self.run.join("daemon.pid")
    }
}

/// `docs/configuration.md` explains each key and its default.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    #[serde(deserialize_with = "duration")]
    pub renewal: Duration,
    #[serde(deserialize_with = "duration")]
    pub max_lifetime: Duration,
    #[serde(deserialize_with = "size")]
    pub segment_size: u64,
    #[serde(deserialize_with = "size")]
    pub receipt_room: u64,
    pub max_sessions: usize,
    pub max_passes: usize,
    pub max_passes_per_session: usize,
    pub max_names_per_session: usize,
    pub stand_in_v4: Ipv4Net,
    pub resolv_conf: PathBuf,
    pub hosts: PathBuf,
    #[serde(rename = "issuer")]
    pub issuers: Vec<IssuerEntry>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct IssuerEntry {
    pub key: PathBuf,
    pub key_id: Option<String>,
    pub id: Option<String>,
    #[serde(default, deserialize_with = "time")]
    pub not_before: Option<Timestamp>,
    #[serde(default, deserialize_with = "time")]
    pub not_after: Option<Timestamp>,
    #[serde(default)]
    pub unbound: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            renewal: Duration::from_mins(5),
            max_lifetime: Duration::from_hours(1),
            segment_size: 64_000_000,
            receipt_room: 12_000_000,
            max_sessions: 1000,
            max_passes: 100_000,
            max_passes_per_session: 20_000,
            max_names_per_session: 120_000,
            stand_in_v4: Ipv4Net::new_assert([28, 0, 0, 0].into(), 14),
            resolv_conf: "/etc/resolv.conf".into(),
            hosts: "/etc/hosts".into(),
            issuers: Vec::new(),
        }
    }
}

impl Config {
    /// An absent file means the defaults.
    pub fn load(path: &Path) -> Result<Self> {
        let text = match fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            result => {
                result.with_context(|| format!("cannot read {} as UTF-8 text", path.display()))?
            }
        };
        let mut config = Self::parse(&text).with_context(|| format!("fix {}", path.display()))?;
        for issuer in &mut config.issuers {
            issuer.key = path.with_file_name("").join(&issuer.key);
        }
        Ok(config)
    }

    fn parse(text: &str) -> Result<Self> {
        let config: Self = toml::from_str(text)?;
        ensure!(
            config.max_sessions < SESSION_SLOTS,
            "max_sessions can be {} at most",
            SESSION_SLOTS - 1
        );
        ensure!(config.max_passes <= GRANT_SLOTS, "max_passes can be {GRANT_SLOTS} at most");
        ensure!(
            (64_000..=Ring::Receipts.session_limit() as u64).contains(&config.receipt_room),
            "receipt_room must be from \"64kB\" to \"12MiB\""
        );
        ensure!(config.renewal >= Duration::from_secs(1), "renewal must be at least \"1s\"");
        ensure!(
            config.stand_in_count() > config.max_names_per_session as u64,
            "stand_in_v4 holds {} addresses, too few for max_names_per_session; widen the one or lower the other",
            config.stand_in_count()
        );
        Ok(config)
    }

    pub fn stand_in_count(&self) -> u64 {
        1 << (32 - self.stand_in_v4.prefix_len())
    }
}

/// Reads `30s`, `5 min`, `1h30m`, `2 days` and ISO 8601's `PT30S`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let span = text.trim().to_lowercase().parse::<Span>().ok();
    let duration = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok());
    (duration.and_then(|duration| Duration::try_from(duration).ok()))
        .filter(|duration| {
            (Duration::from_millis(1)..=Duration::from_hours(24 * 3650)).contains(duration)
        })
        .ok_or_else(|| {
            format!("{text:?} is not a duration; write one with its unit, such as 30s, 5m or 2h")
        })
}

/// Reads `1500`, `10MB` (10^6 bytes each) and `1.5 GiB`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<bytesize::ByteSize>().map(|size| size.as_u64());
    (size.ok().filter(|size| (1..=MAX_INTEGER).contains(size)))
        .ok_or_else(|| format!("{text:?} is not a size; write one such as 1500, 10MB or 1GiB"))
}

/// Reads RFC 3339, with a `T` or a space.
pub fn parse_time(text: &str) -> Result<Timestamp, String> {
    let advice = "write one with its zone, such as 2027-01-31T12:00:00Z";
    text.trim().parse().map_err(|_| format!("{text:?} is not a time; {advice}"))
}

/// Gives the text of a TOML value, quoted or not, to the parser that the flags use.
fn spelled<'de, D: Deserializer<'de>, T>(
    reader: D,
    parse: fn(&str) -> Result<T, String>,
) -> Result<T, D::Error> {
    match toml::Value::deserialize(reader)? {
        toml::Value::String(text) => parse(&text),
        toml::Value::Datetime(time) => parse(&time.to_string()),
        other => parse(&other.to_string()),
    }
    .map_err(D::Error::custom)
}

fn duration<'de, D: Deserializer<'de>>(reader: D) -> Result<Duration, D::Error> {
    spelled(reader, parse_duration)
}

fn size<'de, D: Deserializer<'de>>(reader: D) -> Result<u64, D::Error> {
    spelled(reader, parse_size)
}

fn time<'de, D: Deserializer<'de>>(reader: D) -> Result<Option<Timestamp>, D::Error> {
    spelled(reader, parse_time).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_as_people_save_it_means_the_same() {
        let clean = "renewal = \"2m\"\nsegment_size = \"8MB\"\n[[issuer]]\nkey = \"a\"\nnot_after = \"2027-01-31T12:00:00Z\"\n";
        let typed = "\u{feff}renewal=\"2 Minutes\"\r\nsegment_size = 8_000_000\r\n[[issuer]]\r\nkey='a'\r\nnot_after = 2027-01-31 13:00:00+01:00";
        assert_eq!(Config::parse(typed).unwrap(), Config::parse(clean).unwrap());
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, cause) in [
            ("renewel = \"2m\"", "unknown field `renewel`"),
            ("renewal = 30", "with its unit"),
            ("max_passes = 1000000", "131072 at most"),
            ("stand_in_v4 = \"28.0.0.0/24\"", "too few"),
            ("[[issuer]]\nkey = \"a\"\nnot_after = 2027-01-31", "with its zone"),
        ] {
            let error = format!("{:#}", Config::parse(text).unwrap_err());
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn sizes_and_durations_take_the_usual_spellings() {
        assert_eq!(
            ["1MB", "1 mb", "1000kB", "1000000"].map(parse_size),
            [const { Ok(1_000_000) }; 4]
        );
        assert_eq!(
            ["90s", "1m30s", "1.5 min", "PT90S"].map(parse_duration),
            [const { Ok(Duration::from_secs(90)) }; 4]
        );
        assert!(["0s", "-1s", "soon"].into_iter().all(|text| parse_duration(text).is_err()));
    }
}
