//! `run` through the real sudo.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use pass_tests::{Node, Run, Test, guest, test};

use crate::suites::files::rig::Dir;

pub fn tests() -> Vec<Test> {
    vec![test(command_that_is_only_on_the_callers_path_is_explained).on_any_kernel()]
}

fn command_that_is_only_on_the_callers_path_is_explained() {
    let (node, bin) = (Node::shared(), Dir::scratch());
    let agent = bin.program("my-agent", "#!/bin/sh\nid -un\n");
    fs::write("/etc/sudoers.d/pass-tests", "Defaults !fqdn\ndaemon ALL=(ALL) NOPASSWD: ALL\n")
        .unwrap();
    let sudo = |before: &str| {
        let run = format!(
            "sudo {before} {} --root {} run --landlock -- my-agent",
            guest::AGENT,
            node.root
        );
        Command::new("/bin/sh")
            .args(["-c", &run])
            .env("PATH", format!("{bin}:/usr/bin"))
            .uid(1)
            .gid(1)
            .reply()
    };
    sudo("")
        .exits(125)
        .warns("only on your own PATH")
        .warns(&agent)
        .warns(r#"sudo env "PATH=$PATH""#);
    assert_eq!(sudo(r#"env "PATH=$PATH""#).ok().stdout, "daemon\n");
}
