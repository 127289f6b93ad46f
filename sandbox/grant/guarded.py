"""The entries of `policies/guards.toml`, and the kind of a path as a packet spells it. No I/O."""

from typing import NamedTuple

from sandbox.base.globs import covers_path, is_among, is_glob, parts_of
from sandbox.base.tables import table
from sandbox.grant.primitives import CREDENTIAL

_TABLE = table("guards")


class Entry(NamedTuple):
    pattern: str
    primitive: str
    hides: bool
    excepts: tuple[str, ...] = ()


def _entries(key: str) -> list[Entry]:
    return [
        Entry(pattern, guard["primitive"], guard["fence"] == "hide", excepts)
        for guard in _TABLE["guards"]
        for pattern in guard.get(key, ())
        for excepts in [tuple(guard.get("except", ())) if is_glob(pattern) else ()]
    ]


PATHS, NAMES = _entries("paths"), _entries("names")
REDACTED_PATHS: list[str] = _TABLE["redacted"]["paths"]
REDACTED_NAMES = frozenset(_TABLE["redacted"]["names"])


def is_of_kind(path: str, primitive: str) -> bool:
    """Whether `primitive` hides `path` on any host, so that its `true` covers that path."""
    parts = parts_of(path)
    if primitive == CREDENTIAL and (path in REDACTED_PATHS or {*parts[-1:]} & REDACTED_NAMES):
        return True
    return any(
        one.primitive == primitive and one.pattern[0] == path[0] and covers_path(one.pattern, path)
        for one in PATHS
    ) or any(
        covers_path(one.pattern, part) and not is_among(part, one.excepts)
        for one in NAMES
        if one.primitive == primitive
        for part in parts
    )


def guard_of(path: str) -> str | None:
    """The primitive whose guard stands at or above `path` on any host."""
    start = path[0] if path[0] in "/~" else ""
    for one in PATHS:
        if one.pattern[0] == start and covers_path(one.pattern, path):
            return one.primitive
    for one in NAMES:
        is_spared = is_among(path.rpartition("/")[2], one.excepts)
        if covers_path(f"**/{one.pattern}", path) and not is_spared:
            return one.primitive
    return None
