//! Wraps the installed files as a Debian package or as a tarball.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::VERSION;
use super::tree::{self, copy};
use crate::arch::Arch;
use crate::host::{self, Run};

pub fn deb(usr: &Path, arch: Arch, out: &Path) -> Result<PathBuf> {
    let scratch = tempfile::tempdir()?;
    let root = scratch.path();
    copy(usr, &root.join("usr"))?;
    copy(&usr.join(tree::CONFIG), &root.join("etc/pass-agent/config.toml"))?;
    copy(&usr.join(tree::CEILING), &root.join("etc/pass-agent/ceiling.toml"))?;
    fs::create_dir(root.join("etc/pass-agent/mandates"))?;
    let size = shell(root, "du --summarize --apparent-size -k . | cut -f1").read()?;

    copy(&host::workspace().join("packaging/debian"), &root.join("DEBIAN"))?;
    shell(root, "find usr -type f | LC_ALL=C sort | xargs md5sum >DEBIAN/md5sums").run()?;
    // Debian sorts a tilde before the release, as Cargo does a hyphen.
    let version = VERSION.replace('-', "~");
    let values = [("@VERSION@", &*version), ("@ARCH@", arch.debian()), ("@SIZE@", &size)];
    substitute(&root.join("DEBIAN/control"), &values)?;

    let deb = out.join(format!("pass-agent_{version}_{}.deb", arch.debian()));
    pack(root, r#"dpkg-deb --root-owner-group -Zxz --build . "$1" >/dev/null"#, &deb)?;
    Ok(deb)
}

/// Its one directory is laid out like `/usr/local`.
pub fn tarball(usr: &Path, arch: Arch, out: &Path) -> Result<PathBuf> {
    let scratch = tempfile::tempdir()?;
    let name = format!("pass-agent-{VERSION}-{}-linux", arch.machine());
    let prefix = scratch.path().join(&name);
    copy(usr, &prefix)?;
    for file in [tree::UNIT, tree::SLEEP_UNIT, tree::CONFIG, tree::CEILING] {
        substitute(&prefix.join(file), &[("/usr/", "/usr/local/")])?;
    }
    let zsh = prefix.join("share/zsh");
    fs::rename(zsh.join("vendor-completions"), zsh.join("site-functions"))?;

    let tarball = out.join(name + ".tar.gz");
    let tar = r#"tar --sort=name --owner=0 --group=0 --numeric-owner -czf "$1" *"#;
    pack(scratch.path(), tar, &tarball)?;
    Ok(tarball)
}

/// Runs `archiver` once modes and times owe nothing to the builder's umask or clock.
fn pack(root: &Path, archiver: &str, archive: &Path) -> Result<()> {
    let time = match std::env::var("SOURCE_DATE_EPOCH") {
        Ok(time) => time,
        Err(_) => shell(&host::workspace(), "git log -1 --format=%ct").read()?,
    };
    let settle = format!("chmod -R u=rwX,go=rX .; find . -exec touch -h -d @{time} {{}} +");
    shell(root, &format!("{settle}; {archiver}")).arg(archive).env("SOURCE_DATE_EPOCH", time).run()
}

fn substitute(file: &Path, values: &[(&str, &str)]) -> Result<()> {
    let text = fs::read_to_string(file)?;
    Ok(fs::write(file, values.iter().fold(text, |text, (old, new)| text.replace(old, new)))?)
}

fn shell(dir: &Path, script: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.current_dir(dir).args(["-ec", script, "sh"]);
    shell
}
