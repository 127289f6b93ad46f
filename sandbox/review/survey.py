"""Gathers from many records what the report draws, keeping little of each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from sandbox.errors import Refused
from sandbox.record.envelope import fingerprint
from sandbox.record.model import Denial, Record
from sandbox.review import stored
from sandbox.review.sources import find_records
from sandbox.review.tree import Run
from sandbox.review.trust import Opened, Trust, open_record


@dataclass
class Unit:
    """`latest` is its latest run that started, or its latest refusal if none did."""

    latest: Record
    runs: int = 0
    most_exposure: int = 0


@dataclass
class Denied:
    unit: str
    denial: Denial
    times: int = 0
    runs: int = 0


@dataclass
class Survey:
    runs: dict[str, Run] = field(default_factory=dict)
    units: dict[str, Unit] = field(default_factory=dict)
    denied: dict[tuple[str, str, str], Denied] = field(default_factory=dict)
    breaches: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    launchers: dict[str, bool] = field(default_factory=dict)

    def add(self, opened: Opened, live: bool) -> None:
        record = opened.record
        if record.id in self.runs:
            return
        self.runs[record.id] = Run.of(record, live=live)
        self.launchers[fingerprint(opened.launcher)] = opened.trusted
        unit = self.units.setdefault(record.unit, Unit(record))
        unit.latest = max(unit.latest, record, key=_recency)
        unit.runs += 1
        unit.most_exposure = max(unit.most_exposure, len(record.exposure or ()))
        for denial in record.denied or ():
            key = (record.unit, denial.primitive, denial.target)
            denied = self.denied.setdefault(key, Denied(record.unit, denial))
            denied.times += denial.count
            denied.runs += 1
        self.breaches.update((record.unit, each.primitive, each.target) for each in record.breaches)


def survey(arguments: Sequence[str], trust: Trust) -> Survey:
    """Files, folders and ids of stored runs; with none, the whole store."""
    gathered = Survey()
    unended: list[tuple[Opened, bool]] = []
    sources: list[str | None] = [*arguments] or [None]
    for argument in sources:
        seen = 0
        for document, place, live in _records(argument):
            seen += 1
            opened = open_record(document, place, trust)
            if opened.record.outcome.status == "interrupted":
                unended.append((opened, live))
            else:
                gathered.add(opened, live)
        if not seen:
            raise Refused(f"{argument or 'the store'} holds no record, so there is nothing to draw")
    # Last, so that a copy taken while a run was live gives way to its final record.
    for opened, live in unended:
        gathered.add(opened, live)
    return gathered


def _records(argument: str | None) -> Iterator[tuple[Any, str, bool]]:
    if argument is None:
        with stored.open_store() as store:
            yield from stored.every_run(store)
    elif stored.is_run_id(argument) and stored.has_store():
        with stored.open_store() as store:
            yield from stored.subtree(store, store.run(argument).key)
    else:
        yield from ((document, place, False) for place, document in find_records(argument))


def _recency(record: Record) -> tuple[bool, str]:
    return record.held is not None, record.outcome.started_at
