"""A live run's side of a request: it waits for the answer, and goes on without a restart."""

from typing import Any

from sandbox.errors import Unverified
from sandbox.policy import notices
from sandbox.policy.requests import APPROVED, REFUSED, REQUEST, REQUESTED, append_step
from sandbox.policy.source import SHORT, Source, keep
from sandbox.record.envelope import Envelope, digest, unseal
from sandbox.record.model import Record
from sandbox.record.store import Store


def ask(
    store: Store, source: Source | None, run: Record, grant: dict[str, list[str]], until: str
) -> str:
    """Files a request for `grant`, which `approve` and `watch` show until that stamp. Its key."""
    asked: dict[str, Any] = {
        "run": run.id,
        "agent": run.governance.agent,
        "issuer": run.governance.issuer,
        "unit": run.unit,
        "mandate": run.mandate,
        "command": run.command,
        "project": run.project,
        "packet": run.digests.packet,
        "policy": source.digest if source else None,
        "grant": grant,
        "expires_at": until,
    }
    key = digest(asked)
    with store.transaction():
        if source:
            keep(store, source)
        append_step(store, key, REQUESTED, asked=asked)
    if source:
        notices.request_waits(store, source.policy, key[:SHORT], asked)
    return key


def answer_to(store: Store, key: str) -> Envelope | None:
    """None while it waits. The body has `answer`, and a `scope` of `once` or `run`."""
    last = store.latest(REQUEST, key)
    if last is None or last.payload["step"] not in (APPROVED, REFUSED):
        return None
    answer: Envelope = last.payload["answer"]
    if unseal(answer, f"the answer to request {key[:SHORT]}")[0]["request"] != key:
        raise Unverified(f"the answer to request {key[:SHORT]} was signed for another request")
    return answer
