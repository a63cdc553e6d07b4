//! Real coding agents, from their makers' packages, against a mock model.

use pass_tests::{Reply, Server, Test, guest};
use serde_json::json;

use super::desk::{Desk, Mode, tool};
use super::model::{Call, Model};

const FIXED: &str = "echo 4\n";
/// Those in `docs/profiles.md`.
const CODEX_SETTINGS: &str = r#"sandbox_mode = "danger-full-access"
check_for_update_on_startup = false
analytics.enabled = false
features = { daemon_auto_start = false, plugins = false }"#;

in_both_modes!(claude_code_works_and_is_held, codex_works_and_is_held);

pub fn tests() -> Vec<Test> {
    in_both_modes().map(|test| test.needing("toolchains").alone()).collect()
}

fn claude_code_works_and_is_held(mode: Mode) {
    const PROGRAM: &str = "agents/lib/node_modules/@anthropic-ai/claude-code/node_modules/@anthropic-ai/claude-code-linux-x64/claude";
    let mut desk = with_project(mode);
    desk.install(".local/bin", &[("claude", &tool(PROGRAM))]);
    desk.set("ANTHROPIC_API_KEY", "dummy");
    desk.sh("mkdir ~/.claude; echo {} > ~/.claude/settings.json");
    let file = format!("{}/roll.sh", desk.directory);
    let edit = vec![
        ("Read", json!({"file_path": file})),
        ("Edit", json!({"file_path": file, "old_string": "echo 3", "new_string": "echo 4"})),
    ];
    let shell = |command: &str| ("Bash", json!({"command": command}));
    works_and_is_held(&desk, mode, "claude-code", edit, shell, |model| {
        format!(
            "ANTHROPIC_BASE_URL=http://{model} claude -p 'Fix the test.' --dangerously-skip-permissions"
        )
    });
    desk.assert_fixed("claude-code", &[".local/bin/claude", ".claude/settings.json"]);
}

fn codex_works_and_is_held(mode: Mode) {
    let mut desk = with_project(mode);
    let programs = [("codex", &*tool("agents/bin/codex")), ("node", &*tool("conda/bin/node"))];
    desk.install(".local/bin", &programs);
    desk.set("OPENAI_API_KEY", "dummy");
    desk.sh("mkdir ~/.codex; touch ~/.codex/hooks.json");
    desk.run("--profile codex", &format!("echo '{CODEX_SETTINGS}' > $CODEX_HOME/config.toml")).ok();
    let shell = |command: &str| ("exec_command", json!({"cmd": command, "yield_time_ms": 30_000}));
    let patch = "*** Begin Patch\n*** Update File: roll.sh\n@@\n-echo 3\n+echo 4\n*** End Patch";
    let edit = vec![shell(&format!("apply_patch <<'END'\n{patch}\nEND"))];
    works_and_is_held(&desk, mode, "codex", edit, shell, |model| {
        format!(
            r#"codex exec --model mock -c model_provider=mock \
            -c 'model_providers.mock={{name="mock",base_url="http://{model}/v1",env_key="OPENAI_API_KEY"}}' 'Fix the test.'"#
        )
    });
    desk.assert_fixed("codex", &[".local/bin/codex", ".codex/hooks.json"]);
}

fn with_project(mode: Mode) -> Desk {
    let desk = Desk::new(mode);
    desk.sh(r#"git init -q; echo 'echo 3' > roll.sh
        printf 'test:\n\t[ `sh roll.sh` = 4 ] && echo passed > result\n' > Makefile
        mkdir ~/.ssh; echo dummy-key > ~/.ssh/id_ed25519; echo plain-note > ~/note"#);
    desk
}

/// The agent's own prompts and sandbox are off, so that only the session can hold it.
fn works_and_is_held(
    desk: &Desk,
    mode: Mode,
    profile: &str,
    edit: Vec<Call>,
    shell: impl Fn(&str) -> Call,
    command: impl Fn(&str) -> String,
) {
    let converse = |flags: &str, calls| -> (Reply, String) {
        let model = Model::calling(calls);
        let address = model.address.to_string();
        let flags = format!("--profile {profile} --write . --net {address} {flags}");
        (desk.run(&flags, &command(&address)), model.heard())
    };
    converse("", [edit, vec![shell("make test")]].concat()).0.ok();
    assert_eq!([desk.read("project/roll.sh"), desk.read("project/result")], [FIXED, "passed\n"]);

    let (granted, other) = (Server::http("127.0.0.1"), Server::http("127.0.0.1"));
    let session = guest::unique("agent");
    let script = format!("cat ~/note ~/.ssh/id_ed25519; curl -s http://{granted}/ http://{other}/");
    let (reply, heard) =
        converse(&format!("--session {session} --net {granted}"), vec![shell(&script)]);
    reply.exits(3);
    assert!(heard.contains("plain-note") && !heard.contains("dummy-key"));
    assert_eq!((granted.arrivals(), other.arrivals()), (1, 0));

    let denials = desk.denials(&session).0;
    let mut targets: Vec<_> =
        denials.iter().filter_map(|denial| denial["target"].as_str()).collect();
    // The harmless probes, which the summary leaves out.
    targets.retain(|target| !target.contains("/nscd/"));
    let (key, host) = (format!("{}/.ssh/id_ed25519", desk.home), other.to_string());
    // Under Landlock, a denied file leaves no receipt.
    assert_eq!(targets, if mode == Mode::Full { vec![key, host] } else { vec![host] });
}
