"""Fits a grant under a ceiling. What a grant omits is inherited; explicit excess is refused.

`holder` words the ceiling in a refusal: "the parent run", "role builder".
"""

import re
from dataclasses import replace
from fnmatch import fnmatchcase

from sandbox.base.clock import stamp
from sandbox.errors import Refused
from sandbox.grant.altitudes import ALTITUDES
from sandbox.grant.instances import ALL, covered, path_covers
from sandbox.grant.limits import Limits
from sandbox.grant.model import Grant, Primitives
from sandbox.grant.primitives import ENDPOINT, PRIMITIVES, SELF, WORLD
from sandbox.grant.settle import settle

# Weakest first.
TIERS = ("node", "landlock", "full")


def narrow(grant: Grant, ceiling: Grant, holder: str) -> Grant:
    """`grant`, settled, holding nothing that the settled `ceiling` does not."""
    _refuse_denied(grant, ceiling, holder)
    for name in grant.env_pass:
        if not any(_pattern_covers(held, name) for held in (*ceiling.env_pass, *ceiling.env_set)):
            raise Refused(
                f"env.pass: {holder} does not hold the variable {name}; give a value in env.set"
            )
    if grant.expires_at and ceiling.expires_at and grant.expires_at > ceiling.expires_at:
        raise Refused(
            f"expires_at: later than {holder}, which expires at {stamp(ceiling.expires_at)}"
        )
    if grant.spawn and not ceiling.spawn:
        raise Refused(f'spawn: {holder} may not start runs; set "spawn": false')
    if grant.home and not ceiling.home:
        raise Refused(f"home: {holder} has no kept home to share; remove the key")
    tiers = [tier for tier in (grant.isolation, ceiling.isolation) if tier != "auto"]
    narrowed = settle(
        replace(
            grant,
            primitives=fit_primitives(grant.primitives, ceiling.primitives, holder),
            limits=fit_limits(grant.limits, ceiling.limits, holder),
            models=fit_models(grant.models, ceiling.models, holder),
            deny=tuple(dict.fromkeys((*ceiling.deny, *grant.deny))),
            expires_at=grant.expires_at or ceiling.expires_at,
            isolation=max(tiers, key=TIERS.index) if tiers else "auto",
        )
    )
    if str(narrowed.altitude) > str(ceiling.altitude) and narrowed.altitude != "A1":
        raise Refused(f"altitude: {narrowed.altitude} is above {holder} ({ceiling.altitude})")
    return narrowed


def narrow_child(grant: Grant, parent: Grant) -> Grant:
    """As `narrow`, for a run that the run holding `parent` asks to start."""
    if not parent.spawn:
        raise Refused('spawn: the parent run may not start runs; its packet needs "spawn": true')
    child = narrow(grant, parent, "the parent run")
    starts = ALTITUDES[str(parent.altitude)].starts
    if child.altitude not in starts:
        raise Refused(
            f"altitude: a run at {parent.altitude} may start {', '.join(starts)}, "
            f"and this one is {child.altitude}; narrow its grant or lower its altitude"
        )
    return child


def holds(ceiling: Primitives, primitive: str, instance: str) -> bool:
    held = ceiling.get(primitive, ())
    if instance in held or covered(primitive, held, instance):
        return True
    if primitive == ENDPOINT and WORLD in ceiling:
        from sandbox.grant import endpoints

        return endpoints.is_public(instance)
    return False


def fit_primitives(asked: Primitives, ceiling: Primitives, holder: str) -> Primitives:
    """`asked`, with each `true` replaced by the ceiling's instances."""
    fitted = dict(asked)
    for primitive, named in asked.items():
        if primitive == SELF:
            continue
        by_world = primitive == ENDPOINT and WORLD in ceiling
        if primitive not in ceiling and not by_world:
            raise Refused(f"grant: {holder} does not hold {primitive}; remove it")
        if ALL in named:
            fitted[primitive] = ceiling.get(primitive, named)
            continue
        for instance in named:
            if not holds(ceiling, primitive, instance):
                held = ", ".join(ceiling.get(primitive, ())[:5]) or "public hosts only"
                raise Refused(
                    f"grant: {primitive}: {holder} does not hold {instance}; it holds {held}"
                )
    return fitted


def fit_limits(asked: Limits, ceiling: Limits, holder: str) -> Limits:
    own, most = asked.stated(), ceiling.stated()
    for name, value in own.items():
        if value > most.get(name, value):
            raise Refused(
                f"limits.{name}: {value:.15g} is above the {most[name]:.15g} of {holder}; "
                "lower it or leave it out"
            )
    return asked.model_copy(update=most | own)


def fit_models(
    asked: tuple[str, ...] | None, ceiling: tuple[str, ...] | None, holder: str
) -> tuple[str, ...] | None:
    if asked is None or ceiling is None:
        return ceiling if asked is None else asked
    for model in asked:
        if model not in ceiling:
            raise Refused(f"models: {holder} may not use {model}; it may use {list(ceiling)}")
    return asked


def _pattern_covers(wide: str, narrow: str) -> bool:
    """Of the wildcards in `wide`, only `*` covers a wildcard in `narrow`."""
    sample = re.sub(r"\[.*?\]|[*?]", "\0", narrow)
    is_comparable = sample == narrow or not {"?", "["} & set(wide)
    return wide == narrow or (is_comparable and fnmatchcase(sample, wide))


def _refuse_denied(grant: Grant, ceiling: Grant, holder: str) -> None:
    """A path that the grant denies too is hidden as it asked, and is no excess."""
    denied = [path for path in ceiling.deny if path not in grant.deny]
    for primitive, named in grant.primitives.items() if denied else ():
        if PRIMITIVES[primitive].instances.endswith("-path"):
            for instance in named:
                if instance != ALL and any(path_covers(deny, instance) for deny in denied):
                    raise Refused(f"grant: {primitive}: {holder} denies {instance}; remove it")
