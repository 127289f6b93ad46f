"""`policies/guards.toml` as guards on this host: its names, and its paths wherever they lie."""

import os
from collections.abc import Iterator, Mapping
from functools import lru_cache
from stat import S_ISLNK
from typing import NamedTuple

from sandbox.base import paths
from sandbox.base.globs import ANY_PARTS, any_of, is_glob, matches_name, parts_of
from sandbox.base.tables import table
from sandbox.grant.guarded import NAMES, PATHS, REDACTED_NAMES, REDACTED_PATHS
from sandbox.grant.primitives import SCHEDULE
from sandbox.linux.rights import CHANGE, VISIBLE
from sandbox.plan import disk, memory
from sandbox.plan.guards import INSTALLED, UNPACKED, Guard, glob_guard
from sandbox.plan.view import Fence, freeze

_TABLE = table("guards")
_PATHS = [(one.pattern, VISIBLE if one.hides else CHANGE, one.primitive) for one in PATHS]
NAMED = tuple(
    Guard(
        "/",
        (ANY_PARTS, *parts_of(one.pattern)),
        VISIBLE if one.hides else CHANGE,
        one.primitive,
        one.excepts,
        spared_in=INSTALLED if one.hides else INSTALLED | UNPACKED,
        may_own=one.hides,
    )
    for one in NAMES
)
# A search starts in a granted tree, even one that lies among packages.
SEARCHED = tuple(guard._replace(spared_in=0) if guard.may_own else guard for guard in NAMED)
FIRST_NAMES = (*dict.fromkeys(guard.pattern[1] for guard in NAMED), ".git")
_FIRST_PLAIN, _FIRST_GLOBS = frozenset(FIRST_NAMES), tuple(filter(is_glob, FIRST_NAMES))
GUARDED_INSIDE = {
    first: [guard.pattern[2] for guard in NAMED if guard.pattern[1:-1] == (first,)]
    for first in FIRST_NAMES
}
# A run may make these in a repository of its own, and what it puts there is checked afterwards.
# They count among packages too, since git enters any folder that the index calls a submodule.
IN_GIT = (
    *(
        Guard("/", (ANY_PARTS, ".git", *inside, name), CHANGE, SCHEDULE, may_own=True)
        for inside in ((), ("worktrees", "*"), ("modules", "*", ANY_PARTS))
        for name in _TABLE["git"]["runs_later"]
    ),
    Guard("/", (ANY_PARTS, ".git", "hooks", "*"), CHANGE, SCHEDULE, ("*.sample",)),
)

# (the usual path, the place that a variable gives it)
Moves = tuple[tuple[str, str], ...]


def moves(environ: Mapping[str, str], cwd: str, home: str) -> Moves:
    found = []
    for name, usual in _TABLE["moved"].items():
        text = environ.get(name)
        for value in () if not text else text.split(":") if name == "KUBECONFIG" else [text]:
            place = os.path.normpath(os.path.join(cwd, _at_home(value, home))).replace("//", "/")
            if value and "\0" not in value and place != _at_home(usual, home):
                found += [] if place.startswith("/dev/") else [(usual, place)]
    return tuple(found)


def _at_home(path: str, home: str) -> str:
    return paths.join(home, path[2:]) if path.partition("/")[0] == "~" else path


@lru_cache(maxsize=64)
def of_host(home: str, project: str, moved: Moves) -> "Catalog":
    """The table's paths in their usual places, and where the launcher's variables put them."""
    starts = {"~": home, "/": "/"}
    usual = [
        glob_guard(starts.get(path[0], project), path.removeprefix("~"), rights, primitive)
        for path, rights, primitive in _PATHS
    ]
    elsewhere = of_caller(home, project, moved)
    return Catalog((*usual, *elsewhere.guards), elsewhere.too_wide)


@lru_cache(maxsize=64)
def of_caller(home: str, project: str, moved: Moves) -> "Catalog":
    guards, too_wide = [], []
    for usual, place in moved:
        for path, rights, primitive in _PATHS:
            if (rest := _part_that_moves(path, usual)) is None:
                continue
            guard = glob_guard(place, rest, rights, primitive)
            is_wide = paths.within(home, guard.folder) or paths.within(project, guard.folder)
            if is_wide and not guard.pattern and not paths.below(project, f"{place}/worktrees"):
                too_wide.append(guard.folder)
            else:
                guards.append(guard)
    return Catalog(tuple(guards), too_wide)


def has_guarded_name(path: str) -> bool:
    names = path.split("/")
    return not _FIRST_PLAIN.isdisjoint(names) or any(map(any_of(_FIRST_GLOBS).match, names))


def is_venv(path: str) -> bool:
    """`.env` is also a common name for a virtual environment."""
    return paths.name(path).startswith(".env") and bool(disk.mode_of(f"{path}/pyvenv.cfg"))


def is_redacted(path: str) -> bool:
    return paths.name(path) in REDACTED_NAMES


@lru_cache(maxsize=64)
def redacted_paths(home: str, moved: Moves) -> tuple[str, ...]:
    return _in_every_place(REDACTED_PATHS, home, moved)


@lru_cache(maxsize=64)
def git_configs(home: str, moved: Moves) -> tuple[str, ...]:
    return _in_every_place(["/etc/gitconfig", "~/.config/git/config", "~/.gitconfig"], home, moved)


def _in_every_place(usual_paths: list[str], home: str, moved: Moves) -> tuple[str, ...]:
    found = [_at_home(path, home) for path in usual_paths]
    for usual, place in moved:
        inside = [path for path in usual_paths if paths.within(path, usual)]
        found += [paths.join(place, paths.relative(path, usual)) for path in inside]
    return tuple(found)


def _part_that_moves(path: str, usual: str) -> str | None:
    """Where `path` lies in the place that stands for `usual`. A glob moves its matches there."""
    if is_glob(usual):
        return paths.name(path) if matches_name(usual, path) else None
    if paths.within(path, usual):
        return paths.relative(path, usual)
    return "." if paths.below(usual, path) else None


class Located(NamedTuple):
    """`guards` are those that a symlink leads elsewhere. `linked` matches are or pass a symlink."""

    guards: tuple[Guard, ...]
    direct: list[Fence]
    linked: list[Fence]


class _Listing(NamedTuple):
    """Of one folder: its subfolders that lead to guards, and the guards' matches, by kind."""

    folders: list[str]
    plain: list[Fence]
    symlinks: list[Fence]


class Catalog:
    """Finds fixed guards on the disk. It lists a folder again only when that has changed."""

    def __init__(self, guards: tuple[Guard, ...], too_wide: list[str]) -> None:
        """`too_wide` are not guarded, since that would take the whole home or project."""
        self.guards, self.too_wide = guards, too_wide
        self._in_folder: dict[str, list[tuple[str, Guard]]] = {}
        for guard in guards:
            folder, last = guard.folder, "/".join(guard.pattern)
            folder, last = (folder, last) if last else (paths.parent(folder), paths.name(folder))
            self._in_folder.setdefault(folder, []).append((last, guard))
        folders = {one for last in self._in_folder for one in (last, *paths.ancestors(last))}
        self._ways: dict[str, list[str]] = {folder: [] for folder in folders | {"/"}}
        for folder in sorted(folders - {"/"}):
            self._ways[paths.parent(folder)].append(folder)
        self._within: dict[str, list[Guard]] = {}
        for guard in guards:
            for tree in (guard.folder, *paths.ancestors(guard.folder)):
                self._within.setdefault(tree, []).append(guard)
        self._listings: dict[str, tuple[disk.Stamp | None, _Listing]] = {}

    def locate(self) -> Located:
        found, detours = Located((), [], []), []
        waiting = [("/", found.direct)] if self.guards else []
        for folder, into in waiting:
            memory.note(folder)
            try:
                status = os.lstat(folder)
                if S_ISLNK(status.st_mode):
                    detours.append(folder)
                    status, into = os.stat(folder), found.linked
            except OSError:
                continue
            stamp, (known, listing) = disk.stamp_of(status), self._listings.get(folder, (0, None))
            if not (listing and stamp and stamp == known):
                listing = self._list(folder)
                self._listings[folder] = stamp, listing
            into += listing.plain
            found.linked.extend(listing.symlinks)
            waiting += [(one, into) for one in listing.folders]
        return found._replace(guards=tuple(self._led_away(detours)))

    def within(self, tree: str) -> list[Guard]:
        return self._within.get(tree, [])

    def _led_away(self, detours: list[str]) -> Iterator[Guard]:
        for detour in paths.outermost(detours):
            for guard in self.within(detour):
                links: dict[str, str] = {}
                yield guard._replace(folder=disk.follow(guard.folder, links))
                yield from (Guard.of(freeze(link, guard.primitive)) for link in links)

    def _list(self, folder: str) -> _Listing:
        found = _Listing([one for one in self._ways[folder] if disk.mode_of(one)], [], [])
        for last, guard in self._in_folder.get(folder, ()):
            places = disk.matches(folder, last) if guard.pattern else [guard.folder]
            for path, mode in zip(places, map(disk.mode_of, places), strict=True):
                into = found.symlinks if S_ISLNK(mode) else found.plain
                into += [Fence(path, guard.rights, guard.primitive)] if mode else []
        return found
