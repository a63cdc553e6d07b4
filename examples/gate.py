"""What a harness does around a tool call: ask, wait for any review, commit, act, report."""

import json
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any

# The session's API is on no network, so a proxy could not reach it.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def perform(label: str, action: Mapping[str, object], act: Callable[[], None]) -> bool:
    """Calls `act` only once the gate has committed `action`, and prints what happened."""
    verdict = _ask(label, action)
    if verdict["lane"] == "fast":
        verdict = _call("commit", {"pass": verdict["pass"], "action": action})
    if verdict["lane"] != "fast":
        print(f"{label}: {verdict['reason']}: {verdict['detail']}", flush=True)
        return False

    status = "failed"
    try:
        act()
        status = "succeeded"
    finally:
        receipt = verdict["receipt_sequence"]
        _call("outcomes", {"receipt_sequence": receipt, "status": status})
    print(f"{label}: done", flush=True)
    return True


def _ask(label: str, action: Mapping[str, object]) -> Any:
    request = {"grant": {"tool": action}}
    [verdict] = _call("ask", request)
    review = verdict.get("review_id")
    if review is None:
        return verdict
    print(f"{label}: waiting for the review {review}", flush=True)
    while (status := _call(f"review?id={review}&wait")["status"]) == "open":
        pass
    if status != "approved":
        return {**verdict, "detail": f"the review is {status}"}
    return _call("ask", request)[0]


def _call(path: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    with _OPENER.open(f"http://pass.internal/v1/{path}", data) as reply:
        return json.load(reply)
