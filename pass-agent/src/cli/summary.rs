//! What a session was denied, and the flag that would allow each thing.

use pass_common::{
    action::{Action, Destination},
    reason::Reason,
    state::Denial,
};

use crate::{engine::PROTECTED, protocol::Denials, text};

/// libc tries these first, and then does its own lookup. Granting one would let DNS out unseen.
const NAME_SERVICES: [&str; 5] = [
    "/run/nscd/",
    "/run/systemd/resolve/",
    "/run/systemd/userdb/",
    "/var/lib/sss/pipes/nss",
    "/run/avahi-daemon/",
];
/// Parts of the names of sockets whose servers run any command they are given.
const AMOUNT_TO_ROOT: [&str; 14] = [
    "docker",
    "containerd",
    "podman",
    "crio",
    "buildkit",
    "lxd",
    "incus",
    "libvirt",
    "snapd",
    "dbus",
    "/bus",
    "systemd/private",
    "tmux",
    "admin.sock",
];

/// Whoever can write here decides what root runs.
const SYSTEM_TREES: [&str; 9] = [
    "/etc/",
    "/usr/",
    "/bin/",
    "/sbin/",
    "/lib",
    "/boot/",
    "/dev/",
    "/run/systemd/",
    "/var/spool/",
];

pub fn lines(closed: &Denials) -> Vec<String> {
    let shown = closed.denials.iter().filter(|denial| !is_harmless_probe(denial));
    let mut lines: Vec<_> = shown.flat_map(|denial| describe(denial, closed.observing)).collect();
    if closed.other_denials > 0 {
        lines.push(format!(
            "and {} more denials: see `pass-agent receipts list --session {}`",
            closed.other_denials, closed.id
        ));
    }
    lines
}

fn describe(denial: &Denial, observing: bool) -> impl Iterator<Item = String> {
    let Denial { operation, target, reason, detail, needs, count, .. } = denial;
    let times = if *count > 1 { format!(" ({count} times)") } else { String::new() };
    let code = if *reason == Reason::NoPass { String::new() } else { format!(": {reason}") };
    let why = detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
    let verb =
        if observing && needs.is_some() { "not enforcing; would have denied" } else { "denied" };
    [format!("{verb} {operation} {target}{times}{code}{why}")]
        .into_iter()
        .chain(needs.as_ref().and_then(|needs| advice(needs, detail.as_deref() == Some(PROTECTED))))
}

fn advice(action: &Action, is_protected: bool) -> Option<String> {
    let amounts_to_root = match action {
        Action::Unix(socket) => AMOUNT_TO_ROOT.iter().any(|part| socket.as_str().contains(part)),
        // The ports of Docker's API and of the kubelet.
        Action::Net(Destination { port, .. }) => matches!(port, 2375 | 2376 | 10250),
        // A protected file later runs unconfined, or holds a secret.
        Action::Write(path) => {
            let touches = |tree: &&str| {
                path.as_str().starts_with(tree) || path.covers(tree.trim_end_matches('/'))
            };
            is_protected
                || SYSTEM_TREES.iter().any(touches) && !path.as_str().starts_with("/dev/shm/")
        }
        Action::Read(path) => ["/etc/shadow", "/etc/gshadow", "/dev/"]
            .iter()
            .any(|start| path.as_str().starts_with(start)),
        Action::Http(scope) => matches!(scope.request.origin.port, 2375 | 2376 | 10250),
        _ => false,
    };
    if amounts_to_root {
        return Some(
            "  no flag is suggested: this would let the agent run anything, unconfined".into(),
        );
    }
    let flags = action
        .flags()
        .into_iter()
        .map(|(flag, value)| Some(format!("--{flag} {}", text::for_shell(&value)?)));
    Some(format!("  to allow it: {}", flags.collect::<Option<Vec<_>>>()?.join(" ")))
}

fn is_harmless_probe(denial: &Denial) -> bool {
    let path = denial
        .target
        .strip_prefix("/var/run/")
        .map_or(denial.target.clone(), |rest| format!("/run/{rest}"));
    denial.operation == "unix_connect"
        && NAME_SERVICES.iter().any(|service| path.starts_with(service))
}
