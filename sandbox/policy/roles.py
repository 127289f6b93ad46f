"""Who is asking, and the ceiling that their role puts on a packet."""

import os
from dataclasses import replace
from fnmatch import fnmatchcase

from sandbox.base import paths
from sandbox.base.documents import suggestion
from sandbox.errors import Refused
from sandbox.grant.altitudes import ALTITUDES
from sandbox.grant.excess import shared
from sandbox.grant.instances import ALL
from sandbox.grant.limits import Limits
from sandbox.grant.model import Grant
from sandbox.grant.narrowing import narrow
from sandbox.grant.packet import FileInstance
from sandbox.grant.primitives import ENDPOINT, PRIMITIVES, SELF, SERVICE_PRIMITIVES, WORLD
from sandbox.grant.settle import settle
from sandbox.policy.decision import Ask
from sandbox.policy.model import READ_ONLY, Policy, Role


def role_of(policy: Policy, name: str | None, uid: int | None) -> str | None:
    """The role of an agent or a team, or a role by its own name. None if the policy has none."""
    if policy.roles is None and name is None:
        return None
    actors, roles = policy.actors(), policy.roles or {}
    if not roles:
        fix = "drop --as" if policy.roles is None else "add one under `roles`"
        raise Refused(f"--as: the policy has no roles; {fix}")
    known = dict.fromkeys([*actors, *roles])
    if name is None:
        raise Refused(f"the policy has roles, so give --as NAME; {suggestion('', known)}")
    if name not in known:
        raise Refused(f"--as: unknown agent or role {name!r}; {suggestion(name, known)}")
    for holder in answerable(policy, name):
        uids = actors[holder].uids if holder in actors else None
        if uid is not None and uids is not None and uid not in uids:
            raise Refused(f"--as {name}: the policy does not list user {uid} in {holder}'s uids")
    return actors[name].role if name in actors else name


def answerable(policy: Policy, name: str) -> list[str]:
    """Whose restrictions bind `name`. Naming a bare role must not dodge those of its holders."""
    actors = policy.actors()
    if name in actors:
        return [name]
    return [name, *(holder for holder, actor in actors.items() if actor.role == name)]


def role_named(policy: Policy, name: str) -> Role:
    return (policy.roles or {})[name]


def ceiling_of(policy: Policy, name: str) -> Grant:
    """The role as a settled grant, with paths as the policy wrote them."""
    role = role_named(policy, name)
    primitives = {SELF: (), **role.grant}
    for primitive in SERVICE_PRIMITIVES:
        if ALL in primitives.get(primitive, ()):
            offering = policy.services.items()
            primitives[primitive] = tuple(n for n, each in offering if primitive in each.permits)
    named = [instance for instances in role.grant.values() for instance in instances]
    ceiling = settle(
        Grant(
            unit=name,
            primitives=primitives,
            altitude=role.altitude,
            files=frozenset(each for each in named if isinstance(each, FileInstance)),
            deny=tuple(role.deny),
            env_pass=(ALL,) if role.variables is None else tuple(role.variables),
            limits=role.limits or Limits(),
            homes=tuple(role.homes),
            spawn=bool(role.spawn),
            isolation=role.isolation,
            models=None if role.models is None else tuple(role.models),
        )
    )
    may_spawn = role.spawn is not False and bool(ALTITUDES[str(ceiling.altitude)].starts)
    return replace(ceiling, spawn=may_spawn)


def resolved_ceiling(policy: Policy, name: str, ask: Ask, also: set[str]) -> Grant:
    """The part of the role that the packet, or `also`, has a use for, on this host."""
    written = ceiling_of(policy, name)
    wanted = {*ask.grant.primitives, *also}
    if ENDPOINT in wanted:
        wanted.add(WORLD)
    named = {each: held for each, held in written.primitives.items() if each in wanted}
    try:
        ceiling = ask.resolve(replace(written, primitives=named))
    except Refused as error:
        raise Refused(f"role {name}: {error}") from None
    primitives = {}
    for primitive, held in ceiling.primitives.items():
        kind = PRIMITIVES[primitive].instances
        if kind == "project-path":
            # Whoever can write the project can plant a link, so a role never follows one there.
            patterns = [_in_project(each, ask.project) for each in named.get(primitive, ())]
            held = tuple(path for path in held if any(matches(p, path) for p in patterns))
        if held or kind == "none":
            primitives[primitive] = held
    return replace(ceiling, primitives=primitives)


def fit(policy: Policy, name: str, ceiling: Grant, ask: Ask) -> Grant:
    """The packet's grant under the role whose resolved `ceiling` is given."""
    role, holder, grant = role_named(policy, name), f"role {name}", ask.grant
    if role.projects is not None:
        roots = [os.path.realpath(os.path.expanduser(root)) for root in role.projects]
        if not any(paths.within(ask.project, root) for root in roots):
            listed = ", ".join(role.projects) or "none"
            raise Refused(f"project: {holder} may not work in {ask.project}; its roots: {listed}")
    if ask.ceiling:
        grant = _cut_inherited(grant, ask.ceiling, ceiling)
    if role.autonomy in READ_ONLY and (changing := changes(grant)):
        raise Refused(
            f"grant: {holder} has autonomy {role.autonomy}, which only reads; "
            f"remove {', '.join(changing)}"
        )
    fitted = narrow(grant, ceiling, holder)
    return replace(fitted, files=fitted.files | ceiling.files)


def changes(grant: Grant) -> list[str]:
    """The primitives in `grant` that write or send."""
    return [name for name in grant.primitives if not PRIMITIVES[name].reads_only]


def matches(pattern: str, path: str) -> bool:
    """Whether the relative `path` is, or lies below, something that the glob names."""
    if pattern == ".":
        return True
    return path != "." and _matches(pattern.removeprefix("./").split("/"), path.split("/"))


def _matches(pattern: list[str], parts: list[str]) -> bool:
    reached = {0}
    for word in pattern:
        if word == "**":
            reached = set(range(min(reached), len(parts) + 1))
        else:
            ahead = (at for at in reached if at < len(parts))
            reached = {at + 1 for at in ahead if parts[at] == word or fnmatchcase(parts[at], word)}
        if not reached:
            return False
    return True


def _in_project(path: str, project: str) -> str:
    path = os.path.expanduser(path)
    return paths.relative(path, project) if paths.within(path, project) else path


def _cut_inherited(grant: Grant, outer: Grant, role: Grant) -> Grant:
    """What the packet only took over from an outer ceiling is cut to the role, not refused."""
    common = shared(grant, role)
    primitives = {
        # Narrowing hands on the ceiling's own tuple where the packet said `true`.
        primitive: common.get(primitive, named)
        if named is outer.primitives.get(primitive)
        else named
        for primitive, named in grant.primitives.items()
    }
    most, inherited = role.limits.stated(), outer.limits.stated()
    lowered = {
        name: min(value, most[name])
        for name, value in grant.limits.stated().items()
        if name in most and value == inherited.get(name)
    }
    models = grant.models
    if models is outer.models and models is not None and role.models is not None:
        models = tuple(model for model in models if model in role.models)
    limits = grant.limits.model_copy(update=lowered)
    altitude = None if grant.altitude_inferred else grant.altitude
    return replace(grant, primitives=primitives, limits=limits, models=models, altitude=altitude)
