//! How each distribution changes its kernel's command line.

use super::requirements::read;

/// `active` are the modules that are on now. `lsm=` replaces the list, so they are kept in it.
pub fn steps_to_full_mode(active: &str) -> Vec<String> {
    steps(&read("/etc/os-release"), &read("/proc/sys/kernel/osrelease"), active)
}

fn steps(os_release: &str, kernel: &str, active: &str) -> Vec<String> {
    let lsm = format!("lsm={active},bpf");
    let ids = os_release
        .lines()
        .filter_map(|line| line.strip_prefix("ID=").or_else(|| line.strip_prefix("ID_LIKE=")));
    let ids: Vec<_> = ids.flat_map(|ids| ids.trim_matches(['"', '\'']).split(' ')).collect();
    let is = |family: &[&str]| ids.iter().any(|id| family.contains(id));
    let append = format!(r#"echo 'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX {lsm}"' | sudo tee"#);
    let mut steps = if kernel.to_lowercase().contains("microsoft") {
        let edit = format!(
            r"In Windows, add this under [wsl2] in %UserProfile%\.wslconfig: kernelCommandLine = {lsm}"
        );
        return vec![edit, "wsl.exe --shutdown".into()];
    } else if is(&["debian", "ubuntu"]) {
        vec![format!("{append} /etc/default/grub.d/bpf-lsm.cfg"), "sudo update-grub".into()]
    } else if is(&["fedora", "rhel", "centos", "amzn"]) {
        vec![format!("sudo grubby --update-kernel=ALL --args={lsm}")]
    } else if is(&["suse", "opensuse"]) {
        vec![
            format!("{append} -a /etc/default/grub"),
            "sudo grub2-mkconfig -o /boot/grub2/grub.cfg".into(),
        ]
    } else if is(&["arch"]) {
        vec![
            format!("{append} -a /etc/default/grub"),
            "sudo grub-mkconfig -o /boot/grub/grub.cfg".into(),
        ]
    } else {
        vec![format!("In your boot loader, add this to the kernel's command line: {lsm}")]
    };
    steps.push("sudo reboot".into());
    steps
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_family_gets_its_own_tool_and_keeps_its_modules() {
        for (os_release, kernel, tool) in [
            ("ID=ubuntu\nID_LIKE=debian\n", "6.8.0-45-generic", "update-grub"),
            ("ID=ubuntu\n", "6.6.87.2-microsoft-standard-WSL2", ".wslconfig"),
            ("ID=\"rocky\"\nID_LIKE=\"rhel centos fedora\"\n", "6.12.0", "grubby"),
            ("ID=\"opensuse-leap\"\nID_LIKE=\"suse opensuse\"\n", "6.4.0", "grub2-mkconfig"),
            ("ID=arch\n", "6.12.0", "grub-mkconfig"),
            ("", "6.12.0", "boot loader"),
        ] {
            let steps = steps(os_release, kernel, "landlock,apparmor").join("\n");
            assert!(steps.contains(tool) && steps.contains("lsm=landlock,apparmor,bpf"), "{steps}");
        }
    }
}
