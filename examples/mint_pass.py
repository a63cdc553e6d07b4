"""Mint a one-use pass for a TCP connection, as docs/formats.md describes.

usage: mint_pass.py ISSUER.key ISSUER_ID SESSION_ID HOST:PORT > pass.json

`pass-agent session list` shows the session's id. The node must list the key as
an issuer, and the session's mandate must allow the connection.
"""

import base64
import hashlib
import json
import secrets
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import rfc8785
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key


def digest(value: Any) -> str:
    return hashlib.sha256(rfc8785.dumps(value)).hexdigest()


def mint(
    key: Ed25519PrivateKey, issuer: str, session: str, target: str
) -> dict[str, Any]:
    key_id = (
        "ed25519:"
        + hashlib.sha256(key.public_key().public_bytes_raw()).hexdigest()[:16]
    )
    now = datetime.now(UTC).replace(microsecond=0)
    action: dict[str, Any] = {
        "schema_version": "osuite.cava.canonical_action.v1",
        "category": "network",
        "operation": "tcp_connect",
        "target": target,
        "subject": None,
        "metadata": {},
    }
    body: dict[str, Any] = {
        "schema_version": "osuite.action_pass.v1",
        "pass_id": secrets.token_hex(16),
        "nonce": secrets.token_hex(16),
        "issuer": {"id": issuer, "key_ref": key_id},
        "holder": {"runtime_session_id": session},
        "authority": {
            "narrowing_rule": "runtime_may_narrow_never_widen",
            "granted": {
                "operations": ["tcp_connect"],
                "destinations": [target],
                "resource_scope": [],
                "systems_touched": ["network"],
                "constraints": {},
            },
        },
        "action_binding": {
            "mode": "cava_fingerprint",
            "canonical_action": action,
            "allowed_fingerprint": digest(action),
        },
        "policy_binding": {},
        "state_binding": {"predicates": {}},
        "revocation_binding": {},
        "budget": {"unit": "action", "limit": 1, "consumed": 0},
        "validity": {
            "issued_at": now.isoformat(),
            "not_before": now.isoformat(),
            "expires_at": (now + timedelta(minutes=1)).isoformat(),
        },
        "risk": {"class": "low", "score": 0},
        "commit_profile": {
            "lane": "fast",
            "remote_verifier_required": False,
            "local_only": True,
            "evidence_mode": "receipt_first",
        },
        "privacy_profile": {
            "disclosure": "minimized",
            "material_class": "boundary_metadata",
            "fast_lane_requires_minimized": True,
        },
        "evidence_profile": {
            "synchronous_receipt": True,
            "asynchronous_proof_enrichment": True,
        },
    }
    body["pass_hash"] = pass_hash = digest(body)
    signature = key.sign(f"osuite.zerogate.pass.v1\n{pass_hash}".encode())
    return {
        "pass": body,
        "envelope": {
            "algorithm": "Ed25519",
            "key_id": key_id,
            "pass_hash": pass_hash,
            "signature_b64": base64.b64encode(signature).decode(),
        },
    }


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    private = load_pem_private_key(Path(sys.argv[1]).read_bytes(), None)
    if not isinstance(private, Ed25519PrivateKey):
        sys.exit("the key is not Ed25519")
    print(json.dumps(mint(private, *sys.argv[2:])))
