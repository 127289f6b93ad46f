"""What a stage would change: its files, against what each was when the stage first touched it.

It looks only at paths that the stage has touched, so the project's size does not matter.
Call it outside the stage.
"""

import errno
import json
import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from typing import NamedTuple

from sandbox.base import paths
from sandbox.base.clock import stamp
from sandbox.linux.overlay import OPAQUE
from sandbox.plan.memory import SETTLED_NS
from sandbox.stage import entries, git_index, kept, touches
from sandbox.stage.entries import ABSENT, SETID, Entry
from sandbox.stage.kept import Stage

# What a live run can do to a path between two looks at it.
_CHANGED_MEANWHILE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EISDIR, errno.EINVAL)


class Change(NamedTuple):
    path: str
    before: Entry
    after: Entry


class Index:
    """`bases` are what the project had at each first touch. `hashed` saves reading a file twice."""

    def __init__(self, stage: Stage) -> None:
        self._path = f"{stage.folder}/index.json"
        found = kept.load(self._path) if os.path.exists(self._path) else {}
        self.bases = {path: Entry(*one) for path, one in found.get("bases", {}).items()}
        self.hashed = {path: Entry(*one) for path, one in found.get("hashed", {}).items()}

    def save(self, *, durable: bool = False) -> None:
        kept.save(self._path, {"bases": self.bases, "hashed": self.hashed}, durable=durable)


class Scan:
    """One look at a stage. `rebased` are paths of the project that an apply has just changed."""

    def __init__(self, stage: Stage, rebased: Mapping[str, Entry] | None = None) -> None:
        self.stage, self._index = stage, Index(stage)
        self._began = time.time_ns()
        self.staged: dict[str, Entry] = {}
        # Where the project's own entries no longer show through.
        self._covering: set[str] = set()
        for layer in stage.layers:
            self._walk(layer)
        # A touch is logged before it is made, so the log is read after the files.
        bases = touches.first_touches(stage.log) | self._index.bases | dict(rebased or {})
        self._index.bases = bases
        self._pairs = sorted(self._paired(bases), key=lambda one: paths.tree_order(one.path))
        self.changes = [one for one in self._pairs if not _is_same(one)]

    @cached_property
    def digest(self) -> str:
        listed = [
            (self.stage.shown(path), after.mode & ~SETID, after.digest)
            for path, _, after in self.changes
        ]
        return sha256(json.dumps(listed).encode()).hexdigest()

    def twins(self) -> Iterator[Change]:
        """Files that are as they were, and that the stage has given another name."""
        linked = {one.after.inode for one in self.changes} - {0}
        return (one for one in self._pairs if one.after.inode in linked and _is_same(one))

    def keep(self, *, is_alone: bool, has_landed: bool = False) -> None:
        """With no run in the stage, a touch that has left no trace is forgotten."""
        stage, index = self.stage, self._index
        if is_alone:
            index.bases = {
                path: before
                for path, before, _ in self._pairs
                if path in self.staged or before.mode
            }
        index.hashed = {
            path: one
            for path, one in self.staged.items()
            if one.digest and one.changed < self._began - SETTLED_NS
        }
        index.save(durable=has_landed)
        if self.digest != stage.digest:
            stage.changed_at = stamp()
        stage.digest, stage.count = self.digest, len(self.changes)
        stage.idle = self._idle(keeps_times=not has_landed) if is_alone else []
        stage.save()
        if is_alone:
            os.truncate(stage.log, 0)

    def _walk(self, layer: str) -> None:
        self.staged[layer] = entries.look(self.stage.upper(layer))
        waiting = [layer]
        for folder in waiting:
            upper = self.stage.upper(folder)
            for name, found in self._listed(folder, upper):
                path, entry = f"{folder}/{name}", Entry.of(found)
                if entry.is_folder:
                    waiting.append(path)
                elif entry.has_content:
                    entry = self._read(path, f"{upper}/{name}", entry)
                elif not stat.S_ISFIFO(entry.mode):
                    # A device is overlayfs's mark of a removal, and a socket ends with its server.
                    entry = ABSENT
                self.staged[path] = entry
                if not entry.is_folder:
                    self._covering.add(path)

    def _listed(self, folder: str, upper: str) -> Iterator[tuple[str, os.stat_result]]:
        try:
            with entries.opened(upper, os.O_RDONLY | os.O_DIRECTORY) as listing:
                if OPAQUE in os.listxattr(listing) and os.getxattr(listing, OPAQUE) == b"y":
                    self._covering.add(folder)
                for name in os.listdir(listing):
                    with suppress(FileNotFoundError):
                        yield name, os.lstat(name, dir_fd=listing)
        except OSError as error:
            if error.errno not in _CHANGED_MEANWHILE:
                raise

    def _read(self, path: str, upper: str, entry: Entry) -> Entry:
        if (known := self._index.hashed.get(path)) and known.is_untouched(entry):
            return entry._replace(digest=known.digest)
        return _read_if_there(upper, entry, path)

    def _is_covered(self, path: str) -> bool:
        return not self._covering.isdisjoint(paths.ancestors(path))

    def _paired(self, bases: dict[str, Entry]) -> Iterator[Change]:
        for path in self.staged.keys() | bases.keys():
            if (after := self.staged.get(path)) is None and not self._is_covered(path):
                continue
            after = after or ABSENT
            if (before := bases.get(path)) is None:
                # Overlayfs copies the folders on the way to a change. Anything else was moved in.
                if after.is_folder and entries.look(path).is_folder:
                    continue
                before = bases[path] = ABSENT
            is_unread = before.has_content and before.digest is None
            if is_unread and entries.look(path).is_untouched(before):
                found = _read_if_there(path, before, path)
                before = bases[path] = found if entries.look(path).is_untouched(before) else before
            yield Change(path, before, after)

    def _idle(self, *, keeps_times: bool) -> list[str]:
        """What changes nothing, and would only hide the project's later edits from the stage."""
        busy = [one.path for one in (*self.changes, *self.twins())]
        if keeps_times or self.changes:
            # A later run's `make` must still see a `touch`.
            busy += [
                path
                for path, before, after in self._pairs
                if after.has_content
                and before.modified != after.modified
                and not git_index.is_at(path)
            ]
        needed = with_ancestors((*busy, *self.stage.layers))
        return [
            path
            for path in self.staged
            if path not in needed and paths.parent(path) in needed and not self._is_covered(path)
        ]


def _read_if_there(place: str, entry: Entry, path: str) -> Entry:
    try:
        return entries.read(place, entry, path)
    except OSError as error:
        if error.errno not in _CHANGED_MEANWHILE:
            raise
        return entry


def _is_same(change: Change) -> bool:
    _, before, after = change
    # If the project's file changed before it could be read, only its size and time are known.
    return before.is_like(after) or (before.digest is None and before[:3] == after[:3])


def with_ancestors(given: Iterable[str]) -> set[str]:
    found = {"/"}
    for path in given:
        while path not in found:
            found.add(path)
            path = paths.parent(path)
    return found


def drop_idle(stage: Stage) -> None:
    """Only while it is not mounted. A folder goes whole: a part would look like removals."""
    trash, index, idle = f"{stage.folder}/trash", Index(stage), set(stage.idle)
    entries.remove(trash)
    os.mkdir(trash)
    for number, path in enumerate(idle):
        with suppress(FileNotFoundError):
            entries.rename(stage.upper(path), f"{trash}/{number}")
    index.bases = {
        path: base
        for path, base in index.bases.items()
        if path not in idle and idle.isdisjoint(paths.ancestors(path))
    }
    index.save()
    stage.idle = []
    stage.save()
    entries.remove(trash)
