"""The rules that say whether a unit holds more, or less, than it did."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from sandbox.base.globs import is_glob
from sandbox.grant.coverage import path_covers
from sandbox.grant.excess import holds
from sandbox.grant.instances import ALL
from sandbox.grant.model import Grant, Primitives
from sandbox.grant.primitives import ENDPOINT, PRIMITIVES, SELF, WORLD
from sandbox.review.changes import BREACH, EFFECTS, Change, Effect, number
from sandbox.review.holdings import Exposure, Holding, of_grant, strength

Changes = Iterator[Change]
_MOST_NAMED_AS_REPLACED = 3


def compare_grants(base: Grant | None, head: Grant | None) -> list[Change]:
    """What `head` gains and loses against `base`. None is a unit that does not exist."""
    return compare(of_grant(base) if base else None, of_grant(head) if head else None)


def compare(base: Holding | None, head: Holding | None) -> list[Change]:
    """The changes, widenings first."""
    if head is None:
        return [Change(base.unit, "narrower", "unit", None, "removed")] if base else []
    changes = [] if base else [Change(head.unit, "wider", "unit", None, "new")]
    if head.primitives is None:
        effect: Effect = "warning" if base and base.primitives is None else "wider"
        return [*changes, Change(head.unit, effect, "held", None, "unknown: every run was refused")]
    if base is None or base.primitives is None:
        base = _nothing_like(head)
    changes += [change for rule in _RULES for change in rule(base, head)]
    return sorted(changes, key=lambda change: EFFECTS.index(change.effect))


def _nothing_like(head: Holding) -> Holding:
    """A new unit is compared with one that holds nothing, so that each gain has its own line."""
    return replace(
        head,
        primitives={SELF: ()},
        exposure=Exposure(),
        tier=max(head.tier, "auto", key=strength),
        passed_variables=frozenset(),
        set_variables=frozenset(),
        spawn=False,
        homes=frozenset(),
        observed=frozenset(),
    )


def _primitives(base: Holding, head: Holding) -> Changes:
    before, after = base.primitives or {}, head.primitives or {}
    for primitive in sorted({*before, *after}):
        replaced = _replacements(primitive, before, after)
        for instance in _beyond(primitive, after, before):
            was = replaced.get(instance, [])
            shown = ", ".join(was[:_MOST_NAMED_AS_REPLACED])
            shown += ", ..." if len(was) > _MOST_NAMED_AS_REPLACED else ""
            says = "widened" if was else "gained"
            yield Change(head.unit, "wider", primitive, instance, says, shown or None)
        for instance in _beyond(primitive, before, after):
            yield Change(head.unit, "narrower", primitive, instance, "lost")


def _beyond(primitive: str, asked: Primitives, held: Primitives) -> Iterator[str | None]:
    """The instances in `asked` that `held` does not cover. None is a primitive without any."""
    if primitive in asked and not asked[primitive] and primitive not in held:
        yield None
    named = frozenset(held.get(primitive, ()))
    world: Primitives = {WORLD: ()} if WORLD in held else {}
    for instance in sorted(set(asked.get(primitive, ())) - named):
        ceiling = {**world, primitive: _might_cover(primitive, named, instance)}
        # A later release's primitive, and whatever hosts a role allows, match only themselves.
        is_opaque = primitive not in PRIMITIVES or (primitive, instance) == (ENDPOINT, ALL)
        if is_opaque or not holds(Grant("", ceiling), primitive, instance):
            yield instance


def _replacements(
    primitive: str, before: Primitives, after: Primitives
) -> dict[str | None, list[str]]:
    """For each new instance, the earlier ones that it swallows."""
    replaced: dict[str | None, list[str]] = {}
    new = frozenset(after.get(primitive, ())).difference(before.get(primitive, ()))
    for earlier in sorted(before.get(primitive, ())) if new and primitive in PRIMITIVES else ():
        for instance in _might_cover(primitive, new, earlier):
            if holds(Grant("", {primitive: (instance,)}), primitive, earlier):
                replaced.setdefault(instance, []).append(earlier)
    return replaced


def _might_cover(primitive: str, held: Collection[str], instance: str) -> tuple[str, ...]:
    return tuple(held) if primitive == ENDPOINT else _folders_among(held, instance)


def _folders_among(held: Collection[str], path: str) -> tuple[str, ...]:
    """Only what lies above a path can cover it, so 10,000 paths need no 10,000 squared checks."""
    parts = path.removeprefix("./").split("/")
    above = ["/".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
    candidates = dict.fromkeys((ALL, ".", "/", *above, *(f"./{folder}" for folder in above)))
    return tuple(candidate for candidate in candidates if candidate in held)


def _exposure(base: Holding, head: Holding) -> Changes:
    change = partial(Change, head.unit)
    before, after = base.exposure, head.exposure
    for primitive in sorted(after.known() - before.known()):
        is_new = primitive not in (base.primitives or {})
        if primitive in (after.declared or ()) and (is_new or before.largest is not None):
            yield change("wider", "exposure", primitive, "held and not among the declared needs")
        elif primitive in (after.declared or ()):
            yield change("warning", "exposure", primitive, "not needed; exposure was unknown")
        elif before.declared is not None and after.declared is None and not is_new:
            yield change("wider", "exposure", primitive, "unused, and no longer a declared need")
        else:
            yield change("warning", "exposure", primitive, "held and not used")
    if after.largest is not None:
        for primitive in sorted(before.known() - after.known()):
            yield change("narrower", "exposure", primitive, "no longer exposed")
    elif before.largest is not None and before.declared is not None:
        yield change("wider", "needs", None, "no longer declared, so exposure is unknown")
    elif before.largest is not None:
        yield change("warning", "exposure", None, "unknown: a run has no needs and no full trace")


def _isolation(base: Holding, head: Holding) -> Changes:
    change = partial(Change, head.unit)
    # A packet names the weakest tier that it accepts, and a record the tier that it got.
    same_kind = bool(base.packets) == bool(head.packets)
    if strength(head.tier) < strength(base.tier) and (same_kind or head.tier != "auto"):
        yield change("wider", "isolation", head.tier, "a weaker tier", base.tier)
    elif strength(head.tier) > strength(base.tier) and same_kind:
        yield change("narrower", "isolation", head.tier, "a stronger tier", base.tier)
    if base.runs and base.tier == head.tier:
        for weakness in sorted(head.weaknesses - base.weaknesses):
            yield change("warning", "isolation", weakness, "a new weakness")
    if head.node_layer_off and not base.node_layer_off and same_kind:
        yield change("warning", "node_permission", "false", "Node's own layer is now off")
    for area in sorted(head.observed - base.observed):
        yield change("wider", "observe", area, "the grant was not enforced")


def _denies(base: Holding, head: Holding) -> Changes:
    def unmatched(denies: frozenset[str], others: frozenset[str]) -> Iterator[str]:
        for path in sorted(denies - others):
            if not any(path_covers(other, path) for other in _folders_among(others, path)):
                yield path

    for path in unmatched(base.deny, head.deny):
        yield Change(head.unit, "wider", "deny", path, "dropped")
    for path in unmatched(head.deny, base.deny):
        yield Change(head.unit, "narrower", "deny", path, "added")


def _variables(base: Holding, head: Holding) -> Changes:
    passing = "env.pass"
    if base.runs or head.runs:
        # A record lists its variables without saying which were passed and which were set.
        passing, base, head = "env", _all_passed(base), _all_passed(head)
    directions: tuple[tuple[Holding, Holding, Effect, str], ...] = (
        (head, base, "wider", "gained"),
        (base, head, "narrower", "lost"),
    )
    for more, fewer, effect, says in directions:
        patterns = [name for name in fewer.passed_variables if is_glob(name)]
        for name in sorted(more.passed_variables - fewer.passed_variables):
            if not any(_pattern_covers(pattern, name) for pattern in patterns):
                yield Change(head.unit, effect, passing, name, says)
        for name in sorted(more.set_variables - fewer.set_variables - fewer.passed_variables):
            yield Change(head.unit, effect, "env.set", name, says)


def _all_passed(holding: Holding) -> Holding:
    names = holding.passed_variables | holding.set_variables
    return replace(holding, passed_variables=names, set_variables=frozenset())


def _pattern_covers(pattern: str, name: str) -> bool:
    # `A?` matches the text `A*`, yet stands for fewer names.
    only_stars = "?" not in pattern and "[" not in pattern and "[" not in name
    return (only_stars or not is_glob(name)) and fnmatchcase(name, pattern)


def _models(base: Holding, head: Holding) -> Changes:
    change = partial(Change, head.unit)
    if base.models is not None and head.models is not None:
        for model in sorted(head.models - base.models):
            yield change("wider", "models", model, "gained")
        for model in sorted(base.models - head.models):
            yield change("narrower", "models", model, "lost")
    elif base.models is not None:
        yield change("wider", "models", ALL, "any model", ", ".join(sorted(base.models)) or "none")
    elif head.models is not None:
        yield change("narrower", "models", ", ".join(sorted(head.models)), "now a fixed list")


def _limits(base: Holding, head: Holding) -> Changes:
    for name in sorted({*base.limits, *head.limits}):
        before, after, key = base.limits.get(name), head.limits.get(name), f"limits.{name}"
        was = None if before is None else number(before)
        if after is None:
            yield Change(head.unit, "wider", key, None, "removed", was)
        elif before is None:
            yield Change(head.unit, "narrower", key, number(after), "added")
        elif after > before:
            yield Change(head.unit, "wider", key, number(after), "raised", was)
        elif after < before:
            yield Change(head.unit, "narrower", key, number(after), "lowered", was)


def _spawning(base: Holding, head: Holding) -> Changes:
    change = partial(Change, head.unit)
    if head.spawn and not base.spawn:
        yield change("wider", "spawn", None, "may start runs")
    elif base.spawn and not head.spawn:
        yield change("narrower", "spawn", None, "may no longer start runs")
    if head.altitude_declared and (head.altitude or "") > (base.altitude or ""):
        # By itself an altitude grants nothing, but it decides which runs `spawn` may start.
        effect: Effect = "wider" if head.spawn else "warning"
        yield change(effect, "altitude", head.altitude, "raised", base.altitude)


def _lifetime(base: Holding, head: Holding) -> Changes:
    change = partial(Change, head.unit)
    for home in sorted(head.homes - base.homes):
        yield change("wider", "home", home, "keeps this HOME between runs")
    for home in sorted(base.homes - head.homes):
        yield change("narrower", "home", home, "no longer kept")
    if base.expires_at and not head.expires_at:
        yield change("wider", "expires_at", None, "removed", base.expires_at)
    elif base.expires_at and head.expires_at and head.expires_at > base.expires_at:
        # A packet that is issued for each run always expires later than the one before.
        effect: Effect = "wider" if head.packets else "warning"
        yield change(effect, "expires_at", head.expires_at, "later", base.expires_at)
    elif head.expires_at != base.expires_at:
        yield change("narrower", "expires_at", head.expires_at, "sooner", base.expires_at)


def _evidence(_: Holding, head: Holding) -> Changes:
    change = partial(Change, head.unit)
    for target in sorted(head.breaches):
        yield change("wider", BREACH, target, "a guarded path appeared during the run")
    if head.refused:
        yield change("warning", "held", None, f"{head.refused} of {head.runs} runs were refused")
    if head.interrupted:
        says = f"{head.interrupted} of {head.runs} runs did not end, so a breach would not show"
        yield change("warning", "held", None, says)
    if head.packets > 1:
        says = f"{head.packets} packets share this id, and were compared as one"
        yield change("warning", "unit", None, says)


_RULES: tuple[Callable[[Holding, Holding], Changes], ...] = (
    _primitives, _exposure, _isolation, _denies, _variables, _models, _limits, _spawning,
    _lifetime, _evidence,
)  # fmt: skip
