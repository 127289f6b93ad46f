"""The table of guarded paths in `policies/guards.toml`, as fences on this host."""

import os
from collections.abc import Iterator
from functools import lru_cache
from stat import S_ISLNK
from typing import NamedTuple

from sandbox.base import paths
from sandbox.base.globs import is_among, matches_name
from sandbox.base.tables import table
from sandbox.linux.rights import CHANGE, VISIBLE
from sandbox.plan import disk
from sandbox.plan.view import Fence

_GUARDS = table("guards")["guards"]
_RIGHTS = {"hide": VISIBLE, "freeze": CHANGE}
GUARDED_NAMES: list[str] = [name for guard in _GUARDS for name in guard.get("names", ())]


def fence_by_name(path: str) -> Fence | None:
    """The fence that `path` gets for its name alone, wherever it lies."""
    name = paths.name(path)
    for guard in _GUARDS:
        if is_among(name, guard.get("names", ())) and not is_among(name, guard.get("except", ())):
            # `.env` is also a common name for a virtual environment.
            is_venv = name.startswith(".env") and disk.mode_of(f"{path}/pyvenv.cfg")
            return None if is_venv else Fence(path, _RIGHTS[guard["fence"]], guard["primitive"])
    return None


@lru_cache(maxsize=64)
def listed(home: str, project: str) -> dict[str, list[tuple[str, Fence]]]:
    """The table's fixed paths, present or not, as (last part, fence) by their folder."""
    by_folder: dict[str, list[tuple[str, Fence]]] = {}
    for guard in _GUARDS:
        for entry in guard["paths"]:
            path = home.rstrip("/") + entry[1:] if entry[0] == "~" else os.path.join(project, entry)
            fence = Fence(path, _RIGHTS[guard["fence"]], guard["primitive"])
            by_folder.setdefault(paths.parent(path), []).append((paths.name(path), fence))
    return by_folder


def owner(path: str, right: int, home: str, project: str) -> Fence | None:
    """The innermost guard of `right` at `path` by the table alone, outside every grant."""
    fixed = listed(home, project)
    for place in (path, *paths.ancestors(path)):
        name = paths.name(place)
        found = [
            fence for last, fence in fixed.get(paths.parent(place), ()) if matches_name(last, name)
        ]
        for fence in (*found, fence_by_name(place)):
            if (
                fence
                and fence.rights & right
                and not is_lifted(fence._replace(path=place), project)
            ):
                return fence._replace(path=place)
    return None


def is_lifted(fence: Fence, project: str) -> bool:
    """Agents keep their checkouts below their settings, as in `.claude/worktrees/fix`."""
    return fence.rights == CHANGE and paths.below(project, f"{fence.path}/worktrees")


class _Listing(NamedTuple):
    """Of one folder: its subfolders that lead to fixed paths, and those paths, by kind."""

    folders: list[str]
    plain: list[Fence]
    symlinks: list[Fence]


_listings: dict[tuple[str, str, str], tuple[disk.Stamp | None, _Listing]] = {}


def present(home: str, project: str) -> Iterator[Fence]:
    """The fixed paths that exist now, as they are spelled."""
    for fences in present_apart(home, project):
        yield from fences


def present_apart(home: str, project: str) -> tuple[list[Fence], list[Fence]]:
    """Those with no symlink on the way, and the others."""
    if len(_listings) > 10_000:
        _listings.clear()
    direct: list[Fence] = []
    linked: list[Fence] = []
    waiting = [("/", direct)]
    for folder, into in waiting:
        try:
            status = os.lstat(folder)
            if S_ISLNK(status.st_mode):
                status, into = os.stat(folder), linked
        except OSError:
            continue
        stamp, key = disk.stamp_of(status), (folder, home, project)
        known, found = _listings.get(key, (None, None))
        if not (found and stamp and stamp == known):
            found = _list(folder, home, project)
            _listings[key] = stamp, found
        into += found.plain
        linked += found.symlinks
        for one in found.folders:
            waiting.append((one, into))
    return direct, linked


def _list(folder: str, home: str, project: str) -> _Listing:
    found = _Listing([one for one in _ways(home, project)[folder] if disk.mode_of(one)], [], [])
    for last, fence in listed(home, project).get(folder, ()):
        for path in disk.matches(folder, last):
            into = found.symlinks if S_ISLNK(disk.mode_of(path)) else found.plain
            into.append(fence._replace(path=path))
    return found


@lru_cache(maxsize=64)
def _ways(home: str, project: str) -> dict[str, list[str]]:
    """Each folder on the way to a fixed path, with the next ones."""
    folders = {one for last in listed(home, project) for one in (last, *paths.ancestors(last))}
    ways: dict[str, list[str]] = {folder: [] for folder in folders}
    for folder in sorted(folders - {"/"}):
        ways[paths.parent(folder)].append(folder)
    return ways
