//! Committing, signing and pushing, with private keys unread.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;

use pass_tests::{Test, guest, sh, test, wait_until};

use super::desk::{Desk, Mode, free_address};

const FLAGS: &str = "--profile git-ssh --write .";

in_both_modes!(
    commit_in_a_linked_worktree,
    signed_commit_is_pushed_over_ssh,
    commit_is_signed_through_gpg_agent,
);

pub fn tests() -> Vec<Test> {
    let member = test(member_pushes_under_a_ceiling_of_profiles).on_any_kernel().on_demand();
    in_both_modes().chain([member]).collect()
}

fn with_repository(desk: Desk) -> Desk {
    desk.sh(r"printf '[user]\nname = Dev\nemail = dev@example.com\n' > ~/.gitconfig
        git init -q -b main; git commit -q --allow-empty -m first");
    desk
}

fn commit_in_a_linked_worktree(mode: Mode) {
    let mut desk = with_repository(Desk::new(mode));
    desk.sh("git worktree add -q ../side; git worktree add -q ../other; mkdir ../stranger");
    desk.directory = format!("{}/side", desk.home);
    let commit = "echo text > file; git add file; git commit -qm second";
    desk.run("--write .", commit).fails();
    desk.run(FLAGS, commit).ok();
    assert_eq!(desk.sh("git -C ~/project show side:file"), "text\n");

    let look = |desk: &Desk| desk.sh("cd ~/project; find . -type f | sort | xargs cksum");
    let before = look(&desk);
    let script = "cd ~/project/.git
        for file in hooks/pre-commit config HEAD ../file worktrees/other/HEAD worktrees/side/gitdir; do
            echo changed >> $file || :
        done; echo tried";
    assert_eq!(desk.run(FLAGS, script).stdout, "tried\n");

    // The repository does not list this checkout, so its `.git` opens nothing.
    desk.sh("cp .git ../stranger");
    desk.directory = format!("{}/stranger", desk.home);
    desk.run(FLAGS, "git commit -q --allow-empty -m third").fails();
    assert_eq!(look(&desk), before);
}

fn signed_commit_is_pushed_over_ssh(mode: Mode) {
    sign_and_push(with_repository(Desk::new(mode)), free_address());
}

fn member_pushes_under_a_ceiling_of_profiles() {
    let (desk, address) = (with_repository(Desk::of_member(Mode::Landlock)), free_address());
    let ceiling = format!(
        "profiles = ['claude-code', 'rust', 'git-ssh']
        allow = [{{ write = '${{HOME}}' }}, {{ net = '{address}' }}]"
    );
    fs::write(desk.node.path("etc/ceiling.toml"), ceiling).unwrap();
    fs::write("/etc/ssh/ssh_config.d/site.conf", "").unwrap();
    desk.run("--profile claude-code,rust --write .", "touch file $CLAUDE_CONFIG_DIR/file").ok();
    assert_eq!(desk.read(".local/state/pass-agent/claude-code/file"), "");
    desk.run("--profile codex", "true").fails();
    sign_and_push(desk, address);
}

fn sign_and_push(mut desk: Desk, address: SocketAddr) {
    let (host_key, socket) = (guest::scratch("key"), format!("{}/agent.sock", desk.home));
    let public = sh(&format!("dropbearkey -t ed25519 -f {host_key} | grep ^ssh-"));
    let mut dropbear = Command::new("dropbear");
    drop(dropbear.args(["-FEs", "-r", &host_key, "-p", &address.to_string()]).spawn());
    desk.set("SSH_AUTH_SOCK", &socket);
    desk.sh(&format!(
        r#"mkdir -m 700 ~/.ssh; ssh-keygen -q -t ed25519 -N '' -f ~/.ssh/id_ed25519
        ssh-agent -a {socket}; ssh-add -q
        git init -q --bare ~/remote.git; git remote add origin forge:remote.git
        git config gpg.format ssh; git config user.signingKey ~/.ssh/id_ed25519.pub
        git config gpg.ssh.allowedSignersFile ~/.ssh/allowed_signers
        cd ~/.ssh; cp id_ed25519.pub authorized_keys
        echo "dev@example.com $(cat id_ed25519.pub)" > allowed_signers
        echo '[127.0.0.1]:{port} {public}' > known_hosts
        printf 'Host forge\nHostName 127.0.0.1\nPort {port}\n' > config"#,
        port = address.port()
    ));
    wait_until("the SSH server listens", || TcpStream::connect(address).is_ok());

    desk.run(FLAGS, "git commit -qS --allow-empty -m signed; git verify-commit HEAD").ok();
    desk.run(FLAGS, "git push -q origin main").fails().warns(&format!("--net {address}"));
    assert_eq!(desk.sh("git -C ~/remote.git for-each-ref"), "");
    desk.run(&format!("{FLAGS} --net {address}"), "git push -q origin main").ok();
    assert_eq!(
        desk.sh("git log -1 --format=%G?%s $(git -C ~/remote.git rev-parse main)"),
        "Gsigned\n"
    );
    assert_eq!(desk.run(FLAGS, "cat ~/.ssh/id_ed25519").fails().stdout, "");
}

/// The recipe in `docs/profiles.md`.
fn commit_is_signed_through_gpg_agent(mode: Mode) {
    let mut desk = with_repository(Desk::new(mode));
    let public = format!("{}/.gnupg-public", desk.home);
    let socket = desk.sh(&format!(
        "gpg -q --batch --passphrase '' --quick-generate-key 'Dev <dev@example.com>' ed25519
        mkdir -m 700 {public}; gpg --export | gpg -q --homedir {public} --no-autostart --import
        extra=$(gpgconf --list-dirs agent-extra-socket)
        ln -s $extra $(gpgconf --homedir {public} --list-dirs agent-socket); echo $extra"
    ));
    assert!(Path::new(socket.trim()).exists());
    desk.set("PUBLIC", &public);
    let flags = format!("{FLAGS} --write {public} --unix {socket}");
    desk.run(&flags, "GNUPGHOME=$PUBLIC git commit -qS --allow-empty -m signed").ok();
    assert_eq!(desk.sh("git log -1 --format=%G?%s"), "Gsigned\n");
    let script =
        "GNUPGHOME=$PUBLIC gpg --batch --export-secret-keys || cat ~/.gnupg/private-keys-v1.d/*";
    assert_eq!(desk.run(&flags, script).stdout, "");
}
