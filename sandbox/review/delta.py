"""The exposure delta: matches the units of two sides, and gathers what changed."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import groupby

from sandbox.base import documents
from sandbox.errors import Refused
from sandbox.grant.model import grant_of
from sandbox.grant.packet import Packet
from sandbox.record.envelope import is_envelope, unseal
from sandbox.review.accept import Acceptance, apply_acceptances
from sandbox.review.changes import EFFECTS, MAX_EXPOSURE, Change, Effect
from sandbox.review.compare import compare
from sandbox.review.holdings import Holding, of_grant, of_record, widest
from sandbox.review.sources import find
from sandbox.review.trust import Trust, open_record
from sandbox.review.words import count


@dataclass
class Side:
    """BASE or HEAD. `unnamed` is set when it is one packet without an id."""

    units: dict[str, Holding] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    unnamed: bool = False
    untrusted: int = 0


@dataclass(frozen=True)
class Delta:
    base: Mapping[str, Holding]
    head: Mapping[str, Holding]
    changes: list[Change]
    skipped: list[str]
    untrusted: int

    @property
    def fails(self) -> bool:
        return self.count("wider") > 0

    def count(self, effect: Effect) -> int:
        return sum(change.effect == effect for change in self.changes)

    def by_unit(self) -> Iterator[tuple[str, list[Change]]]:
        for unit, changes in groupby(self.changes, key=lambda change: change.unit):
            yield unit, list(changes)

    def verdict(self) -> str:
        counts = [
            f"{self.count('wider')} wider",
            f"{self.count('accepted')} accepted" if self.count("accepted") else "",
            f"{self.count('narrower')} narrower" if self.count("narrower") else "",
            count(self.count("warning"), "warning") if self.count("warning") else "",
        ]
        compared = f"{count(len({*self.base, *self.head}), 'unit')} compared"
        if not self.changes:
            return f"Pass: no change; {compared}"
        return f"{'Fail' if self.fails else 'Pass'}: {', '.join(filter(None, counts))}; {compared}"

    def notes(self) -> Iterator[str]:
        if self.skipped:
            yield f"Passed over {count(len(self.skipped), 'file')} with no packet or record."
        if self.untrusted:
            yield f"Checked only the run's key of {count(self.untrusted, 'record')}."


def diff(
    base_path: str,
    head_path: str,
    trust: Trust,
    *,
    accepted: list[Acceptance],
    max_exposure: int | None = None,
    allow_empty_base: bool = False,
) -> Delta:
    base = _read_side(base_path, trust, may_be_empty=allow_empty_base)
    head = _read_side(head_path, trust, may_be_empty=False)
    if base.unnamed or head.unnamed:
        _name_alike(*((base, head) if base.unnamed else (head, base)))
    changes = []
    for unit in {*base.units, *head.units}:
        changes += compare(base.units.get(unit), head.units.get(unit))
    if max_exposure is not None:
        changes += _over(max_exposure, head.units)
    changes = apply_acceptances(changes, accepted)
    failing = {change.unit for change in changes if change.effect == "wider"}
    changes.sort(key=lambda c: (c.unit not in failing, c.unit, EFFECTS.index(c.effect)))
    skipped, untrusted = base.skipped + head.skipped, base.untrusted + head.untrusted
    return Delta(base.units, head.units, changes, skipped, untrusted)


def _read_side(path: str, trust: Trust, *, may_be_empty: bool) -> Side:
    side, is_folder = Side(), os.path.isdir(path)
    holdings: dict[str, list[Holding]] = {}
    for found in find(path):
        if found.kind == "record":
            opened = open_record(found.document, found.place, trust)
            side.untrusted += not opened.trusted
            holding = of_record(opened.record, found.path)
        elif found.kind == "other" and is_folder and not is_envelope(found.document):
            side.skipped.append(found.path)
            continue
        else:
            body = found.document
            if is_envelope(body):
                body, _ = unseal(body, found.place)
            packet = documents.validate(Packet, body, found.place)
            side.unnamed = packet.id is None and not is_folder
            holding = of_grant(grant_of(packet, found.name), found.path)
        holdings.setdefault(holding.unit, []).append(holding)
    if not holdings and not may_be_empty:
        raise Refused(f"{path} holds no packet and no record, so there is nothing to compare")
    side.units = {unit: widest(group) for unit, group in holdings.items()}
    return side


def _name_alike(unnamed: Side, other: Side) -> None:
    """A lone packet without an id is the same unit as a lone one on the other side."""
    if len(unnamed.units) == len(other.units) == 1:
        (holding,), (unit,) = unnamed.units.values(), other.units
        unnamed.units = {unit: replace(holding, unit=unit)}


def _over(most: int, units: Mapping[str, Holding]) -> Iterator[Change]:
    for unit, holding in units.items():
        largest = holding.exposure.largest
        if largest is None:
            says = f"exposure is unknown, so it may be above {most}; declare needs"
            yield Change(unit, "wider", MAX_EXPOSURE, None, says)
        elif largest > most:
            yield Change(unit, "wider", MAX_EXPOSURE, None, f"exposure {largest} is above {most}")
