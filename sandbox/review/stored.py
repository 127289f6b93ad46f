"""Reads runs from this machine's store, without creating one."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice, takewhile
from typing import NamedTuple

from sandbox.errors import Refused
from sandbox.record.envelope import Envelope
from sandbox.record.state import state_folder
from sandbox.record.store import RECORD, START, Entry, Store
from sandbox.review.progress import progress

_RUNS_WORTH_A_BAR = 300


class StoredRun(NamedTuple):
    envelope: Envelope
    place: str
    live: bool


def has_store() -> bool:
    return os.path.exists(os.path.join(state_folder(), "store.db"))


@contextmanager
def open_store() -> Iterator[Store]:
    if not has_store():
        raise Refused(
            f"no run is stored in {state_folder()}; name a record's file, or set SANDBOX_STATE_DIR"
        )
    with Store(state_folder(), reading=True) as store:
        yield store


def is_run_id(argument: str) -> bool:
    """A file of that name wins."""
    return bool(re.fullmatch(r"\s*[\w-]+\s*", argument)) and not os.path.lexists(argument)


def stored(store: Store, entry: Entry) -> StoredRun:
    return StoredRun(entry.payload, f"run {entry.key}", store.is_live(entry))


def every_run(store: Store) -> Iterator[StoredRun]:
    """Oldest first, with a progress bar."""
    with progress("Reading the store", store.count_runs(), _RUNS_WORTH_A_BAR) as advance:
        for entry in store.runs():
            yield stored(store, entry)
            advance(1)


def select(store: Store, unit: str | None, last: int | None) -> Iterator[StoredRun]:
    """Oldest first: the runs of `unit`, and of those only the `last` so many."""
    entries: Iterable[Entry] = store.runs(newest_first=last is not None)
    if unit is not None:
        entries = (entry for entry in entries if _body(entry).get("unit") == unit)
    if last is not None:
        entries = reversed(list(islice(entries, last)))
    return (stored(store, entry) for entry in entries)


def subtree(store: Store, run_id: str) -> Iterator[StoredRun]:
    """The run with this whole id, then every stored run below it. Nothing if it is absent."""
    waiting, seen = deque([run_id]), {run_id}
    while waiting:
        key = waiting.popleft()
        if entry := store.latest(RECORD, key) or store.latest(START, key):
            yield stored(store, entry)
            new = [child for child in _children(store, entry) if child not in seen]
            seen.update(new)
            waiting.extend(new)


def _children(store: Store, entry: Entry) -> list[str]:
    if entry.kind == RECORD:
        listed = _body(entry).get("children")
        children = listed if isinstance(listed, list) else []
        return [str(child.get("id")) for child in children if isinstance(child, dict)]
    # A run that never ended lists no children, but they name it, and they were entered after it.
    later = takewhile(lambda other: other.seq > entry.seq, store.runs(newest_first=True))
    return [other.key for other in later if _body(other).get("parent") == entry.key][::-1]


def _body(entry: Entry) -> dict[str, object]:
    """Not yet verified, so of any shape."""
    body = entry.payload.get("body") if isinstance(entry.payload, dict) else None
    return body if isinstance(body, dict) else {}
