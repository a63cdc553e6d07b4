//! The archive that a guest boots from: busybox, a few modules, our scripts and their settings.

use std::collections::BTreeSet;
use std::env;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use super::Vm;
use crate::arch::Arch;
use crate::host::{self, Run};
use crate::setup::Image;

/// What it takes to reach the host's files and our output. The rest loads on demand.
const MODULES: [&str; 5] = ["virtio_pci", "virtio_console", "virtio_blk", "virtiofs", "overlay"];

/// The host's variables that a guest inherits.
const INHERITED: [&str; 5] = ["HOME", "TERM", "NO_COLOR", "RUST_BACKTRACE", "RUST_LOG"];

pub fn build(vm: &Vm, image: &Image, scratch: &Path) -> Result<PathBuf> {
    let tree = scratch.join("initramfs");
    fs::create_dir_all(tree.join("vm"))?;
    let tools = if vm.arch == Arch::Arm64 { &image.root } else { Path::new("/") };
    fs::copy(tools.join("bin/busybox"), tree.join("vm/busybox"))?;
    fs::write(tree.join("init"), include_str!("init.sh"))?;
    fs::set_permissions(tree.join("init"), Permissions::from_mode(0o755))?;
    fs::write(tree.join("vm/main.sh"), include_str!("main.sh"))?;
    fs::write(tree.join("vm/guest.service"), include_str!("guest.service"))?;
    fs::write(tree.join("vm/settings"), settings(vm, image))?;
    fs::write(tree.join("vm/visible"), visible_paths(vm)?)?;
    fs::write(tree.join("vm/command"), command_script(vm)?)?;
    copy_modules(image, &tree.join("modules"))?;
    Command::new("sh")
        .args(["-c", "find . | cpio --quiet -o -H newc -R 0:0 > ../initramfs.cpio"])
        .current_dir(tree)
        .run()?;
    Ok(scratch.join("initramfs.cpio"))
}

/// Copies the boot modules under names that sort in loading order.
fn copy_modules(image: &Image, dir: &Path) -> Result<()> {
    fs::create_dir(dir)?;
    let plan = host::tool("modprobe")
        .args(["--show-depends", "--all", "--config", "/dev/null", "--set-version", &image.release])
        .arg("--dirname")
        .arg(&image.root)
        .args(MODULES)
        .read()?;
    let mut seen = BTreeSet::new();
    for module in plan.lines().filter_map(|line| line.trim().strip_prefix("insmod ")) {
        if seen.insert(module) {
            // With these flags xz passes an uncompressed module through.
            let plain = fs::File::create(dir.join(format!("{:02}.ko", seen.len())))?;
            Command::new("xz").args(["-dcf", module]).stdout(plain).run()?;
        }
    }
    Ok(())
}

fn settings(vm: &Vm, image: &Image) -> String {
    let modules = quote(&image.modules().to_string_lossy());
    let (interactive, systemd, foreign) = (vm.is_interactive(), vm.systemd, vm.arch == Arch::Arm64);
    format!("modules={modules}\ninteractive={interactive}\nsystemd={systemd}\nforeign={foreign}\n")
}

/// Host paths that the guest's fresh `/tmp` and `/run` would otherwise hide, parents first.
fn visible_paths(vm: &Vm) -> Result<String> {
    let wanted = [host::workspace(), host::target_dir(), env::current_dir()?];
    let hidden = |path: &PathBuf| {
        path.ancestors().skip(1).any(|dir| dir == Path::new("/tmp") || dir == Path::new("/run"))
    };
    let paths: BTreeSet<_> = wanted
        .into_iter()
        .chain(vm.command.iter().map(PathBuf::from))
        .chain(vm.environment.iter().map(|(_, value)| value.into()))
        .chain(env::split_paths(&host::search_path()))
        .filter_map(|path| path.canonicalize().ok())
        .filter(hidden)
        .collect();
    Ok(paths.iter().map(|path| format!("{}\n", path.display())).collect())
}

fn command_script(vm: &Vm) -> Result<String> {
    let (path, shell) = match vm.arch {
        Arch::X86_64 => (host::search_path(), "bash"),
        Arch::Arm64 => ("/run/vm/bin".into(), "sh"),
    };
    let mut script = format!("export PATH={}\n", quote(&path));
    let inherited = INHERITED.into_iter().filter_map(|name| Some((name, env::var_os(name)?)));
    for (name, value) in inherited.chain(vm.environment.clone()) {
        script += &format!("export {name}={}\n", quote(&value.to_string_lossy()));
    }
    let words: Vec<_> = vm.command.iter().map(|word| quote(&word.to_string_lossy())).collect();
    let command = if vm.is_interactive() { shell.into() } else { words.join(" ") };
    let cwd = quote(&env::current_dir()?.to_string_lossy());
    Ok(format!("{script}cd {cwd} && exec {command}\n"))
}

fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
