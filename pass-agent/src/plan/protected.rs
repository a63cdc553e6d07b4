//! What every session is kept from by default. `docs/files.md` explains the lists.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use pass_common::{abi::Mark, record::Protected};

use super::project;
use crate::config::Paths;

/// Entries that are looked at in one protected directory.
pub const MAX_ENTRIES: usize = 256;

/// What protects paths: marks for the kernel programs, or mounts under `--landlock`.
pub trait Guard {
    /// Whether it knows `.envrc` and the inside of `.git` at any depth by itself.
    const KNOWS_NAMES: bool;

    /// Protects an absolute path, whether or not it exists.
    fn protect(&mut self, path: &Path, flags: u64);
    /// Protects `relative` under the directory `base`, which has no symlink in it.
    fn protect_below(&mut self, base: &Path, relative: &str, flags: u64);
    /// Keeps a directory and all above it from being moved or replaced.
    fn pin(&mut self, directory: &Path);
}

/// Credential stores and browser profiles.
const SECRET_IN_HOME: &str = ".ssh .gnupg .aws .azure .kube .oci .docker/config.json .netrc .npmrc .pypirc .pgpass .my.cnf \
    .git-credentials .vault-token .password-store .s3cfg .boto .pki .gem/credentials .cargo/credentials \
    .cargo/credentials.toml .m2/settings.xml .gradle/gradle.properties .terraform.d/credentials.tfrc.json \
    .config/gh .config/glab-cli .config/gcloud .config/git/credentials .config/op .config/rclone .config/sops \
    .config/containers/auth.json .local/share/keyrings .local/share/kwalletd .cache/huggingface/token \
    .claude/.credentials.json .codex/auth.json .local/state/pass-agent .bash_history .zsh_history \
    .mozilla .thunderbird .config/mozilla .config/google-chrome .config/chromium .config/BraveSoftware .config/microsoft-edge \
    .config/vivaldi .config/opera snap/firefox snap/chromium .var/app";

/// What a shell, a desktop, an editor or an agent later runs, unconfined.
const RUN_FROM_HOME: &str = ".bashrc .bash_profile .bash_login .bash_logout .bash_aliases .profile .zshrc .zshenv .zprofile \
    .zlogin .zlogout .cshrc .tcshrc .kshrc .xinitrc .xprofile .xsession .xsessionrc .pam_environment \
    .gitconfig .tmux.conf .vimrc .vim .emacs .emacs.d .gdbinit .cargo/env .cargo/config.toml .cargo/config \
    .config/fish .config/git .config/nvim .config/direnv .config/autostart .config/systemd .config/environment.d \
    .config/Code/User .config/Cursor/User .local/share/systemd .local/share/applications .claude.json";

const SECRET_ON_NODE: &str = "shadow shadow- gshadow gshadow- ssl/private krb5.keytab \
    ssh/ssh_host_rsa_key ssh/ssh_host_ecdsa_key ssh/ssh_host_ed25519_key";

const RUN_ON_NODE: &str = "profile profile.d bash.bashrc zsh environment ld.so.preload gitconfig sudoers sudoers.d pam.d \
    crontab cron.d cron.hourly cron.daily cron.weekly cron.monthly systemd";

/// The directories that no pass opens.
pub fn of_daemon(paths: &Paths) -> [PathBuf; 4] {
    [paths.state.clone(), paths.run.clone(), paths.pins(), paths.config.with_file_name("")]
}

pub fn protect_daemon(guard: &mut impl Guard, paths: &Paths) {
    for own in of_daemon(paths) {
        guard.protect(&own, Mark::NO_READ | Mark::FOR_GOOD);
    }
    if let Ok(binary) = std::env::current_exe() {
        guard.protect(&binary, Mark::NO_WRITE);
    }
}

pub fn protect_defaults(guard: &mut impl Guard, request: &Protected) {
    protect_each(guard, Path::new("/etc"), SECRET_ON_NODE, RUN_ON_NODE);
    for home in homes(request) {
        protect_each(guard, &home, SECRET_IN_HOME, RUN_FROM_HOME);
        project::protect_settings(guard, &home);
    }
}

/// Whether the default lists hold this path or one above it, going by spelling alone.
pub fn is_listed_as_protected<'a>(path: &Path, mut homes: impl Iterator<Item = &'a Path>) -> bool {
    let is_below = |base: &Path, lists: [&str; 2]| {
        let mut listed = lists.into_iter().flat_map(str::split_whitespace);
        path.strip_prefix(base).is_ok_and(|rest| listed.any(|start| rest.starts_with(start)))
    };
    let has_dot_name = path.iter().any(|name| name.as_encoded_bytes().starts_with(b"."));
    is_below(Path::new("/etc"), [SECRET_ON_NODE, RUN_ON_NODE])
        || homes.any(|home| is_below(home, [SECRET_IN_HOME, RUN_FROM_HOME]))
        || has_dot_name && path.ancestors().any(project::is_setting)
}

fn protect_each(guard: &mut impl Guard, base: &Path, secret: &str, run_later: &str) {
    for (list, flags) in [(secret, Mark::NO_READ), (run_later, Mark::NO_WRITE)] {
        list.split_whitespace().for_each(|relative| guard.protect_below(base, relative, flags));
    }
}

/// File permissions keep a user out of other homes. They do not keep root out.
pub fn homes(request: &Protected) -> BTreeSet<PathBuf> {
    let others = request
        .any_user
        .then(|| fs::read_dir("/home").ok())
        .flatten()
        .into_iter()
        .flatten()
        .flatten();
    let all = others
        .map(|entry| entry.path())
        .chain(request.any_user.then(|| "/root".into()))
        .chain(request.homes.iter().cloned());
    all.filter_map(|home| home.canonicalize().ok()).filter(|home| home.is_dir()).collect()
}
