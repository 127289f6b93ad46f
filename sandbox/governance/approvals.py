"""An approver's side of a gate: the requests that wait, and signed answers to them."""

import os
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from sandbox.base import clock, documents
from sandbox.errors import Refused
from sandbox.policy import signers, source
from sandbox.policy.ask import Launch
from sandbox.policy.requests import APPROVED, REFUSED, REQUEST, REQUESTED, append_step, exact_path
from sandbox.policy.source import SHORT, from_store
from sandbox.record.envelope import Envelope, Key, digest
from sandbox.record.store import Entry, Store

APPROVAL_SCHEMA = "sandbox/approval/v1"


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


def waiting(store: Store) -> list[Request]:
    last = {entry.key: entry for entry in store.entries(REQUEST)}
    found = [_request(entry) for entry in last.values() if entry.payload["step"] == REQUESTED]
    return [request for request in found if not why_stale(store, request)]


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
    if not os.path.exists(path := exact_path(store, request.key)):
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
    if why := why_stale(store, request):
        raise Refused(
            f"request {request.id} is stale: {why}; run the command again to file a new one"
        )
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
        append_step(store, request.key, answer, answer=signed)
    with suppress(FileNotFoundError):
        os.unlink(exact_path(store, request.key))
    return signed


def _request(entry: Entry) -> Request:
    return Request(entry.key, entry.seq, entry.at, entry.payload["asked"])


def why_stale(store: Store, request: Request) -> str | None:
    """Why no run could use an approval of it, if none could."""
    asked = request.asked
    if not asked.keys() >= set(Launch._fields):
        return "an earlier release filed it, without its program and tier"
    if asked["expires_at"] and asked["expires_at"] <= clock.stamp():
        return f"its packet expired at {asked['expires_at']}"
    try:
        in_force = source.chosen(asked["policy_file"], store).digest
    except Refused as refusal:
        return f"its policy is not in force ({refusal})"
    return None if in_force == asked["policy"] else "its policy was replaced"
