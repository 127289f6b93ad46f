"""Which requests wait for a person. A gate stops any grant that reaches into what it lists."""

import os
from fnmatch import fnmatchcase

from sandbox.base import paths
from sandbox.base.globs import is_glob
from sandbox.grant import endpoints
from sandbox.grant.instances import ALL, VARIABLE
from sandbox.grant.model import Grant, Primitives, amounts_to
from sandbox.grant.primitives import ENDPOINT, EXECUTE, PRIMITIVES, WORLD
from sandbox.policy.model import Policy
from sandbox.policy.roles import changes, role_named


def met_by(policy: Policy, role: str | None, grant: Grant, program: str, project: str) -> list[str]:
    """The gates that a run of `program` under `grant` must pass, each with what meets it."""
    held = {**grant.primitives, EXECUTE: (*grant.instances(EXECUTE), paths.name(program))}
    met = []
    for name, gate in policy.gates.items():
        # A gate on all other programs is not met by the command itself.
        reaching = grant.primitives if ALL in gate.get(EXECUTE, ()) else held
        if touched := touches(reaching, gate, project):
            met.append(f"{name}: {', '.join(touched)}")
    if role and role_named(policy, role).autonomy == "propose" and changes(grant):
        met.append(f"role {role} only proposes: {', '.join(changes(grant))}")
    return met


def touches(held: Primitives, gate: Primitives, project: str) -> list[str]:
    """The primitives in `gate` that `held` reaches, in whole or in part."""
    names, touched = amounts_to(held), []
    for primitive, listed in gate.items():
        if primitive == ENDPOINT and WORLD in held:
            is_touched = any(each == ALL or endpoints.is_public(each) for each in listed)
        else:
            is_touched = primitive in names and (not listed or ALL in listed)
        is_touched = is_touched or any(
            _overlap(primitive, gated, instance, project)
            for gated in listed
            for instance in held.get(primitive, ())
        )
        if is_touched:
            touched.append(primitive)
    return touched


def paths_overlap(one: str, other: str) -> bool:
    """Whether one could be, or hold, the other. Either may be a glob; in doubt they overlap."""
    for ours, theirs in zip(_parts(one), _parts(other), strict=False):
        if "**" in (ours, theirs):
            return True
        if is_glob(ours) and is_glob(theirs):
            continue
        if ours != theirs and not fnmatchcase(ours, theirs) and not fnmatchcase(theirs, ours):
            return False
    return True


def _parts(path: str) -> list[str]:
    return [part for part in path.split("/") if part not in ("", ".")]


def _overlap(primitive: str, gated: str, instance: str, project: str) -> bool:
    kind = PRIMITIVES[primitive].instances
    if instance in (ALL, gated):
        return True
    if kind == "service" or gated.startswith(VARIABLE) or instance.startswith(VARIABLE):
        return False
    if kind == "endpoint":
        return _endpoints_overlap(gated, instance, project)
    if kind == "program":
        name, place = paths.name(gated), _place(instance, project)
        if name == paths.name(instance) or os.path.lexists(paths.join(place, name)):
            return True
    return paths_overlap(_place(gated, project), _place(instance, project))


def _endpoints_overlap(gated: str, instance: str, project: str) -> bool:
    sockets = [each.partition(":")[2] for each in (gated, instance) if each.startswith("unix:")]
    if sockets:
        return len(sockets) == 2 and _place(sockets[0], project) == _place(sockets[1], project)
    one, other = endpoints.parse(gated), endpoints.parse(instance)
    for port in set(one.ports) & set(other.ports):
        ours, theirs = endpoints.join(one.host, port), endpoints.join(other.host, port)
        if endpoints.covers(ours, theirs) or endpoints.covers(theirs, ours):
            return True
    return False


def _place(path: str, project: str) -> str:
    return os.path.realpath(os.path.join(project, os.path.expanduser(path)))
