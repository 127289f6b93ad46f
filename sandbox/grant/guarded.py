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
