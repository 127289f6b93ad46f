"""Searches granted trees for what is guarded by its name, within a budget of folders."""

import os
import stat
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from sandbox.base import paths
from sandbox.base.globs import any_of
from sandbox.base.tables import table
from sandbox.plan import disk, guards

PROJECT_FOLDERS = 100_000
HOST_FOLDERS = 5_000
_RULES = table("guards")
REDACTED_NAMES = frozenset(_RULES["redacted"]["names"])
_SKIPPED = frozenset(_RULES["search"]["skips"])
_NOTABLE = any_of((*guards.GUARDED_NAMES, *REDACTED_NAMES, ".git")).match
_SYSTEM = frozenset(("/proc", "/sys", "/dev", "/usr"))
_known: dict[str, tuple[disk.Stamp, list[str], list[str]]] = {}


@dataclass
class Findings:
    """`foreign` holds the trees with a folder of another user, and the least of those modes."""

    notable: list[str] = field(default_factory=list)
    unsearched: list[str] = field(default_factory=list)
    foreign: dict[str, int] = field(default_factory=dict)


def search(trees: Iterable[str], project: str | None) -> Findings:
    found, trees = Findings(), list(trees)
    if len(_known) > 2 * PROJECT_FOLDERS:
        _known.clear()
    inside = [tree for tree in trees if project and paths.within(tree, project)]
    for tree in paths.outermost(inside):
        _search(tree, PROJECT_FOLDERS, None, found)
    for tree in paths.outermost(set(trees) - set(inside)):
        _search(tree, HOST_FOLDERS, project, found)
    return found


def _search(tree: str, budget: int, border: str | None, found: Findings) -> None:
    user, waiting = os.geteuid(), deque([tree])
    if _NOTABLE(paths.name(tree)):
        found.notable.append(tree)
    if paths.name(tree) == ".git":
        budget = 2
    while waiting and (budget := budget - 1):
        folder = waiting.popleft()
        try:
            status = os.lstat(folder)
        except OSError:
            continue
        if status.st_uid != user:
            found.foreign[tree] = found.foreign.get(tree, 0o777) & status.st_mode
        if not stat.S_ISDIR(status.st_mode):
            continue
        subfolders, notable = _look(folder, status)
        found.notable += notable
        for path in subfolders:
            name = paths.name(path)
            if name in _SKIPPED or path in _SYSTEM:
                found.unsearched += [path] if name not in ("__pycache__", "proc", "dev") else []
            elif path != border and name != ".git":
                waiting.append(path)
    if waiting and paths.name(tree) != ".git":
        found.unsearched.append(tree)


def _look(folder: str, status: os.stat_result) -> tuple[list[str], list[str]]:
    stamp, known = disk.stamp_of(status), _known.get(folder)
    if known and known[0] == stamp:
        return known[1], known[2]
    listing = disk.entries(folder)
    subfolders = [item.path for item in listing if item.is_dir(follow_symlinks=False)]
    notable = [item.path for item in listing if _NOTABLE(item.name)]
    if stamp:
        _known[folder] = stamp, subfolders, notable
    return subfolders, notable
