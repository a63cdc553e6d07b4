//! The daemon's parsers. It is no library, so their files are compiled here, beside stand-ins for
//! the little that they name of the rest.

#![expect(dead_code, reason = "the daemon uses the rest")]

#[path = "../../pass-agent/src/kernel/btf.rs"]
pub mod btf;
#[path = "../../pass-agent/src/oci/call.rs"]
pub mod call;
#[path = "../../pass-agent/src/resolver/hosts.rs"]
pub mod hosts;
#[path = "../../pass-agent/src/mandate_file.rs"]
pub mod mandate_file;
#[path = "../../pass-agent/src/sys/mounts.rs"]
pub mod mounts;
#[path = "../../pass-agent/src/profiles.rs"]
pub mod profiles;
#[path = "../../pass-agent/src/gateway/secrets.rs"]
pub mod secrets;
#[path = "../../pass-agent/src/log/terms.rs"]
pub mod terms;
#[path = "../../pass-agent/src/text.rs"]
pub mod text;

pub mod config {
    pub struct Config;

    impl Config {
        pub fn name_adapters(&self, _: &mut pass_common::mandate::Mandate) {}
    }
}

pub mod environment {
    pub fn placeholder(name: &str) -> String {
        format!("pass-agent-secret-{name}")
    }
}

pub mod protocol {
    pub struct Source {
        pub stem: String,
        pub texts: Vec<String>,
    }

    pub struct SessionView {
        pub home: Option<std::path::PathBuf>,
        pub binding: pass_common::pass::Binding,
    }
}

pub mod sys {
    pub fn file_version(_: &std::path::Path) -> Option<[i64; 4]> {
        None
    }

    pub mod process {
        use std::{ffi::OsStr, path::PathBuf};

        pub fn callers_home() -> Option<PathBuf> {
            None
        }

        pub fn find_program(name: &OsStr) -> Option<PathBuf> {
            Some(name.into())
        }
    }
}

pub mod vault {
    /// Has this value for every secret.
    pub struct Vault(pub String);

    impl Vault {
        pub fn read(&self, _: &str) -> Option<String> {
            Some(self.0.clone())
        }
    }
}
