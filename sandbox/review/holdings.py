"""What a unit holds, in one shape whether a packet asks for it or records prove it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from sandbox.base.clock import stamp
from sandbox.grant.model import Grant, Primitives, amounts_to
from sandbox.grant.primitives import EXECUTE, SELF
from sandbox.grant.settle import lowest_altitude
from sandbox.record.model import Record

TIERS = ("node", "landlock", "full")
HELPER = "helper:"

Item = TypeVar("Item")


@dataclass(frozen=True)
class Exposure:
    """Held minus needs. `largest` is the size of the worst case, or None if any is unknown."""

    declared: frozenset[str] | None = None
    measured: frozenset[str] | None = None
    largest: int | None = None

    def known(self) -> frozenset[str]:
        return (self.declared or frozenset()) | (self.measured or frozenset())


@dataclass(frozen=True)
class Holding:
    """`primitives` is None when every run was refused. `source` is a file that it came from."""

    unit: str
    primitives: Primitives | None
    source: str = ""
    exposure: Exposure = Exposure()
    altitude: str | None = None
    altitude_declared: bool = False
    tier: str | None = None
    deny: frozenset[str] = frozenset()
    passed_variables: frozenset[str] = frozenset()
    set_variables: frozenset[str] = frozenset()
    models: frozenset[str] | None = None
    limits: Mapping[str, float] = field(default_factory=dict)
    spawn: bool = False
    homes: frozenset[str] = frozenset()
    expires_at: str | None = None
    node_layer_off: bool = False
    observed: frozenset[str] = frozenset()
    weaknesses: frozenset[str] = frozenset()
    breaches: frozenset[str] = frozenset()
    packets: int = 0
    runs: int = 0
    refused: int = 0
    interrupted: int = 0


def of_grant(grant: Grant, source: str = "") -> Holding:
    held = amounts_to(grant.primitives) | {SELF}
    unneeded = None if grant.needs is None else frozenset(held.difference(grant.needs))
    return Holding(
        unit=grant.unit,
        primitives={primitive: grant.instances(primitive) for primitive in held},
        source=source,
        exposure=Exposure(unneeded, None, None if unneeded is None else len(unneeded)),
        altitude=grant.altitude or lowest_altitude(grant),
        altitude_declared=grant.altitude is not None and not grant.altitude_inferred,
        tier=grant.isolation,
        deny=frozenset(grant.deny),
        passed_variables=frozenset(grant.env_pass),
        set_variables=frozenset(grant.env_set),
        models=None if grant.models is None else frozenset(grant.models),
        limits=grant.limits.stated(),
        spawn=grant.spawn,
        homes=frozenset([grant.home] if grant.home else []),
        expires_at=stamp(grant.expires_at) if grant.expires_at else None,
        node_layer_off=grant.node_permission is False,
        packets=1,
    )


def of_record(record: Record, source: str = "") -> Holding:
    if record.held is None:
        return Holding(record.unit, None, source, runs=1, refused=1)
    terms, exposure = record.terms, Exposure()
    if record.exposure is not None:
        unneeded = frozenset(record.exposure)
        declared, measured = (unneeded, None) if terms.needs_declared else (None, unneeded)
        exposure = Exposure(declared, measured, len(unneeded))
    return Holding(
        unit=record.unit,
        primitives={primitive: _granted(record, primitive) for primitive in record.held},
        source=source,
        exposure=exposure,
        altitude=record.altitude,
        altitude_declared=not record.altitude_inferred,
        tier=record.isolation.tier,
        deny=frozenset(terms.deny),
        passed_variables=frozenset(terms.variables),
        models=None if terms.models is None else frozenset(terms.models),
        limits=terms.limits,
        spawn=terms.spawn,
        homes=frozenset([terms.home] if terms.home else []),
        expires_at=terms.expires_at,
        observed=frozenset(record.governance.observed),
        weaknesses=frozenset(record.isolation.weaknesses),
        breaches=frozenset(breach.target for breach in record.breaches),
        runs=1,
        interrupted=int(record.outcome.status == "interrupted"),
    )


def widest(holdings: Sequence[Holding]) -> Holding:
    """One unit's packets and runs as one: whatever any of them held, the unit held."""
    runs, refused = sum(each.runs for each in holdings), sum(each.refused for each in holdings)
    started = [each for each in holdings if each.primitives is not None]
    if not started:
        return Holding(holdings[0].unit, None, holdings[0].source, runs=runs, refused=refused)
    instances: dict[str, dict[str, None]] = {}
    for each in started:
        for primitive, named in (each.primitives or {}).items():
            instances.setdefault(primitive, {}).update(dict.fromkeys(named))
    models = _all_or_none([each.models for each in started])
    expiries = _all_or_none([each.expires_at for each in started])
    always_limited = set.intersection(*(set(each.limits) for each in started))
    highest = max(started, key=lambda each: (each.altitude or "", each.altitude_declared))
    return Holding(
        unit=started[0].unit,
        primitives={primitive: tuple(named) for primitive, named in instances.items()},
        source=started[-1].source,
        exposure=_widest_exposure([each.exposure for each in started]),
        altitude=highest.altitude,
        altitude_declared=highest.altitude_declared,
        tier=min((each.tier for each in started), key=strength),
        deny=frozenset.intersection(*(each.deny for each in started)),
        passed_variables=_union(each.passed_variables for each in started),
        set_variables=_union(each.set_variables for each in started),
        models=None if models is None else _union(models),
        limits={name: max(each.limits[name] for each in started) for name in always_limited},
        spawn=any(each.spawn for each in started),
        homes=_union(each.homes for each in started),
        expires_at=None if expiries is None else max(expiries),
        node_layer_off=any(each.node_layer_off for each in started),
        observed=_union(each.observed for each in started),
        weaknesses=_union(each.weaknesses for each in started),
        breaches=_union(each.breaches for each in started),
        packets=sum(each.packets for each in started),
        runs=runs,
        refused=refused,
        interrupted=sum(each.interrupted for each in started),
    )


def strength(tier: str | None) -> int:
    """`auto` goes as low as `landlock`. A tier that is not known counts as the weakest."""
    name = "landlock" if tier == "auto" else tier
    return TIERS.index(name) if name in TIERS else -1


def _granted(record: Record, primitive: str) -> tuple[str, ...]:
    """The instances, less the runtime and its helpers, which differ between machines."""
    if primitive == SELF or primitive not in record.instances:
        return ()
    held = record.instances[primitive].held
    return tuple(name for name in held if primitive != EXECUTE or not name.startswith(HELPER))


def _widest_exposure(exposures: list[Exposure]) -> Exposure:
    declared = [each.declared for each in exposures if each.declared is not None]
    measured = [each.measured for each in exposures if each.measured is not None]
    sizes = _all_or_none([each.largest for each in exposures])
    return Exposure(
        _union(declared) if declared else None,
        _union(measured) if measured else None,
        None if sizes is None else max(sizes),
    )


def _union(groups: Iterable[frozenset[str]]) -> frozenset[str]:
    return frozenset(item for group in groups for item in group)


def _all_or_none(values: list[Item | None]) -> list[Item] | None:
    present = [value for value in values if value is not None]
    return present if len(present) == len(values) else None
