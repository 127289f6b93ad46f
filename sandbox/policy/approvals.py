"""A request's life in the store: requested, then approved and used, or refused.

Its entries are filed under the digest of what is asked, so nothing else can use its approval.
"""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sandbox.base import clock, documents
from sandbox.errors import Refused
from sandbox.grant.model import Grant
from sandbox.grant.variables import redact_command
from sandbox.policy import signers
from sandbox.policy.decision import Ask
from sandbox.policy.source import SHORT, Source, from_store, keep
from sandbox.record.envelope import Envelope, Key, digest, unseal
from sandbox.record.state import make_private_folder
from sandbox.record.store import Entry, Store

REQUEST = "request"
REQUEST_SCHEMA = "sandbox/request/v1"
APPROVAL_SCHEMA = "sandbox/approval/v1"
REQUESTED, APPROVED, REFUSED, USED = "requested", "approved", "refused", "used"
_MAY_HOLD_SECRETS = ("command", "env_set")


@dataclass(frozen=True)
class Request:
    """`key` is the digest of `asked`. `entry` is the place in the store that an answer names."""

    key: str
    entry: int
    at: str
    asked: dict[str, Any]

    @property
    def id(self) -> str:
        return self.key[:SHORT]


def what_is_asked(
    ask: Ask, grant: Grant, source: Source, gates: list[str], observed: list[str]
) -> dict[str, Any]:
    return {
        "agent": ask.agent,
        "gates": gates,
        "unit": grant.unit,
        "mandate": grant.mandate,
        "command": list(ask.command),
        "project": ask.project,
        "cwd": ask.cwd,
        "altitude": grant.altitude,
        "grant": {primitive: list(named) for primitive, named in grant.primitives.items()},
        "limits": grant.limits.stated(),
        "models": None if grant.models is None else list(grant.models),
        "env_pass": list(grant.env_pass),
        "env_set": [f"{name}={value}" for name, value in sorted(grant.env_set.items())],
        "spawn": grant.spawn,
        "home": grant.home,
        "observed": observed,
        "packet": ask.packet_digest,
        "issuer": ask.issuer,
        "policy": source.digest,
    }


def approval_for(store: Store | None, source: Source, asked: dict[str, Any]) -> Envelope | None:
    """The approval that is unused and in date. Raises Refused if the answer was no."""
    key = digest(asked)
    last = store.latest(REQUEST, key) if store else None
    if last is None or last.payload["step"] not in (APPROVED, REFUSED):
        return None
    answer: Envelope = last.payload["answer"]
    body, pub = unseal(answer, f"the answer to request {key[:SHORT]}")
    if last.payload["step"] == REFUSED:
        raise Refused(f"request {key[:SHORT]} was refused by {body['by']}: {body['reason']}")
    signers.independent_approver(source.policy, pub, asked["agent"], asked["issuer"])
    is_good = (body["request"], body["answer"]) == (key, APPROVED)
    return answer if is_good and clock.stamp() < body["expires_at"] else None


def file_request(store: Store, source: Source, asked: dict[str, Any]) -> Refused:
    """Files the request, unless it is waiting already, and gives the refusal that names it."""
    key, gates = digest(asked), "; ".join(asked["gates"])
    if not source.policy.approvers:
        return Refused(f"this run needs approval ({gates}), and the policy lists no `approvers`")
    with store.transaction():
        last = store.latest(REQUEST, key)
        if last is None or _is_spent(last):
            keep(store, source)
            shown = asked | {part: redact_command(asked[part], ()) for part in _MAY_HOLD_SECRETS}
            if shown != asked:
                # The log is for ever. The exact words are kept apart, until there is an answer.
                make_private_folder(os.path.dirname(path := _exact_path(store, key)))
                with open(path, "w", encoding="utf-8") as file:
                    json.dump(asked, file)
            _append(store, key, REQUESTED, asked=shown)
    return Refused(
        f"request {key[:SHORT]} waits for approval ({gates}); "
        f"after `sandbox approve {key[:SHORT]}`, run the same command again"
    )


def use(store: Store, source: Source, asked: dict[str, Any], approval: Envelope, run: str) -> None:
    key = digest(asked)
    with store.transaction():
        if approval_for(store, source, asked) != approval:
            raise Refused(
                f"the approval of request {key[:SHORT]} was just used or has expired; "
                "run the command again to file a new request"
            )
        _append(store, key, USED, run=run)


def waiting(store: Store) -> list[Request]:
    last = {entry.key: entry for entry in store.entries(REQUEST)}
    return [_request(entry) for entry in last.values() if entry.payload["step"] == REQUESTED]


def find(store: Store, request_id: str) -> Request:
    """The request whose id starts so, in its exact words."""
    prefix = request_id.strip().lower()
    found = {
        entry.key: entry
        for entry in store.entries(REQUEST)
        if prefix and entry.key.startswith(prefix) and entry.payload["step"] == REQUESTED
    }
    if not found:
        raise Refused(f"no request {request_id}; `sandbox approve` lists those that wait")
    if len(found) > 1:
        raise Refused(f"more than one request starts with {request_id}: {', '.join(found)}")
    request = _request(*found.values())
    if not os.path.exists(path := _exact_path(store, request.key)):
        return request
    exact = documents.parse(documents.read(path, "request"), f"request {path}")
    if digest(exact) != request.key:
        raise Refused(f"request {request.id}: {path} was changed; it cannot be approved")
    return Request(request.key, request.entry, request.at, exact)


def signer_of(store: Store, request: Request, key: Key, answer: str) -> str:
    """The name under which `key` may give this answer now. Raises Refused."""
    last = store.latest(REQUEST, request.key)
    step = last.payload["step"] if last else REQUESTED
    # A refusal also withdraws an approval that has not been used.
    if step != REQUESTED and (step, answer) != (APPROVED, REFUSED):
        raise Refused(f"request {request.id} is already {step}")
    policy = from_store(store, request.asked["policy"]).policy
    if answer == REFUSED:
        return signers.objector(policy, key.pub)
    agent, issuer = request.asked["agent"], request.asked["issuer"]
    return signers.independent_approver(policy, key.pub, agent, issuer)


def give_answer(store: Store, request: Request, key: Key, answer: str, reason: str) -> Envelope:
    with store.transaction():
        name = signer_of(store, request, key, answer)
        lasts = from_store(store, request.asked["policy"]).policy.approval_seconds
        end = clock.stamp(clock.now() + timedelta(seconds=lasts))
        signed = key.sign(
            {
                "schema": APPROVAL_SCHEMA,
                "request": request.key,
                "entry": request.entry,
                "answer": answer,
                "by": name,
                "reason": reason,
                "agent": request.asked["agent"],
                "packet": request.asked["packet"],
                "expires_at": end if answer == APPROVED else None,
            }
        )
        _append(store, request.key, answer, answer=signed)
    with suppress(FileNotFoundError):
        os.unlink(_exact_path(store, request.key))
    return signed


def _is_spent(last: Entry) -> bool:
    if last.payload["step"] == APPROVED:
        return bool(last.payload["answer"]["body"]["expires_at"] <= clock.stamp())
    return bool(last.payload["step"] == USED)


def _request(entry: Entry) -> Request:
    return Request(entry.key, entry.seq, entry.at, entry.payload["asked"])


def _append(store: Store, key: str, step: str, **details: Any) -> None:
    store.append(REQUEST, key, {"schema": REQUEST_SCHEMA, "step": step, **details})


def _exact_path(store: Store, key: str) -> str:
    return os.path.join(store.state, "requests", f"{key}.json")
