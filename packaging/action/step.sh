#!/bin/bash
# The steps of action.yml: `run` confines the commands, and `export` saves the proof.
# It takes sudo without a password. All inputs come in variables.
set -euo pipefail

fail() {
    echo "::error::$1"
    exit 2
}

run() {
    local program words flags=() top session token status=0
    [ -n "${PASS_ACTION_RUN:-}" ] || fail "give the step's commands in the input run"
    program=$(command -v -- "${PASS_ACTION_PROGRAM:-pass-agent}") ||
        fail "pass-agent is not there; install it in an earlier step, or set the input program"

    # xargs reads quotes, and expands nothing.
    words=$(xargs --no-run-if-empty printf '%s\n' <<<"${PASS_ACTION_FLAGS:-}") ||
        fail "the input flags has a quote that does not end on its line"
    [ -z "$words" ] || mapfile -t flags <<<"$words"
    [ -z "${PASS_ACTION_PROFILE:-}" ] || flags+=("--profile=$PASS_ACTION_PROFILE")
    [ -z "${PASS_ACTION_MANDATE:-}" ] || flags+=("--mandate=$PASS_ACTION_MANDATE")
    case ${PASS_ACTION_FAIL_ON_DENY:-true} in
    true) flags+=(--fail-on-deny) ;;
    false) ;;
    *) fail "the input fail-on-deny is true or false" ;;
    esac
    if ! grep -qxE -- '--(landlock|network-only)' <<<"$words" &&
        ! sudo -n grep -qsw bpf /sys/kernel/security/lsm; then
        flags+=(--landlock)
    fi

    # The step may be able to write this script and the binary, so `export` runs root's copies.
    top=$(sudo -n mktemp -d "$RUNNER_TEMP/pass-agent-XXXXXXXX")
    sudo -n install -d -m 755 "$top" "$top/proof"
    sudo -n install -m 755 "$0" "$top/step.sh"
    sudo -n install -m 755 "$program" "$top/pass-agent"
    grep -qx -- --network-only <<<"$words" || flags+=(--deny-write "$top")
    session=step-${top##*-}
    printf '%s\n' "session=$session" "proof=$top/proof" "copy=$top" >>"$GITHUB_OUTPUT"

    # The runner obeys commands in a step's output, and one of them sets the outputs above.
    token=$(</proc/sys/kernel/random/uuid)
    echo "::stop-commands::$token"
    # shellcheck disable=SC2016 # The confined shell expands it.
    sudo -n --preserve-env env "PATH=$PATH" "$top/pass-agent" run --session "$session" \
        "${flags[@]}" -- \
        bash --noprofile --norc -eo pipefail -c 'eval "$PASS_ACTION_RUN"' 2>&1 || status=$?
    printf '\n::%s::\n' "$token"
    exit "$status"
}

export_proof() {
    local state=${PASS_AGENT_ROOT:+$PASS_AGENT_ROOT/lib}
    sudo -n install -m 644 "${state:-/var/lib/pass-agent}/node.pub.pem" "$PASS_ACTION_PROOF"
    sudo -n --preserve-env=PASS_AGENT_ROOT "$PASS_ACTION_COPY/pass-agent" receipts export \
        --session "$PASS_ACTION_SESSION" --out "$PASS_ACTION_PROOF/proof.jsonl"
    sudo -n chmod 644 "$PASS_ACTION_PROOF/proof.jsonl"
}

case ${1:-} in
run) run ;;
export) export_proof ;;
*) fail "usage: step.sh run|export" ;;
esac
