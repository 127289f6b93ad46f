"""A node's files: each job gets a new copy of what it may read, from a cache that lasts a batch."""

import os
import shutil
import stat
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue

from sandbox.batch.messages import CHUNK, UNREAD, Entry
from sandbox.record.state import make_private_folder

# For each version of a file and an offset in it, the next chunk.
Fetch = Callable[[list[tuple[str, int]]], list[bytes | None]]
_FILES_AT_ONCE = 2000


class Workspace:
    """A job lives in one of `slots`, from which the others are hidden. `state` is hidden too."""

    def __init__(self, folder: str, state: str, slots: int) -> None:
        self.slots = [make_private_folder(f"{folder}/{number}") for number in range(slots)]
        self._cache, self._trash = (make_private_folder(f"{state}/{n}") for n in ("files", "trash"))
        self._cached: set[str] = set()
        self._fetching = threading.Lock()
        self._free: SimpleQueue[str] = SimpleQueue()
        for slot in self.slots:
            self._free.put(slot)

    @contextmanager
    def slot(self) -> Iterator[str]:
        slot = self._free.get()
        try:
            yield slot
        finally:
            # Moved first, so that what cannot be removed is not there for the next job.
            for name in os.listdir(slot):
                os.rename(f"{slot}/{name}", old := f"{self._trash}/{os.urandom(8).hex()}")
                remove_tree(old)
            self._free.put(slot)

    def lay_out(self, project: str, entries: Sequence[Entry], fetch: Fetch) -> None:
        if missing := self._missing(entries):
            with self._fetching:
                for group in _groups(self._missing(missing)):
                    self._fetch(group, fetch)
        os.makedirs(project)
        for entry in entries:
            path, source = f"{project}/{entry.path}", f"{self._cache}/{entry.content}"
            if entry.kind in ("folder", "closed folder"):
                os.mkdir(path, 0o777 if entry.kind == "folder" else 0)
            elif entry.kind == "link":
                os.symlink(entry.content, path)
            elif entry.kind == "closed file":
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0))
            elif entry.kind == "unread":
                with open(path, "xb") as file:
                    file.write(UNREAD)
            elif entry.content in self._cached:
                (os.link if entry.kind == "shared" else shutil.copy2)(source, path)

    def _missing(self, entries: Sequence[Entry]) -> list[Entry]:
        files = (entry for entry in entries if entry.kind in ("shared", "own"))
        return [entry for entry in files if entry.content not in self._cached]

    def _fetch(self, group: list[Entry], fetch: Fetch) -> None:
        for entry, chunk in zip(group, fetch([(one.content, 0) for one in group]), strict=True):
            with open(path := f"{self._cache}/{entry.content}", "wb") as file:
                while chunk is not None and file.write(chunk) == CHUNK:
                    [chunk] = fetch([(entry.content, file.tell())])
            if chunk is not None:
                os.chmod(path, entry.mode | stat.S_IRUSR)
                os.utime(path, ns=(entry.modified, entry.modified))
                self._cached.add(entry.content)


def _groups(entries: list[Entry]) -> Iterator[list[Entry]]:
    group, size = list[Entry](), 0
    for entry in entries:
        group.append(entry)
        if (size := size + entry.size) >= CHUNK or len(group) == _FILES_AT_ONCE:
            yield group
            group, size = [], 0
    yield from [group] if group else []


def changed_files(project: str, entries: Sequence[Entry]) -> Iterator[str]:
    """The files that a job has made, changed or removed in its copy."""
    before = {entry.path: entry for entry in entries if "folder" not in entry.kind}
    with suppress(OSError, RecursionError):
        for folder, folders, files in os.walk(project):
            for name in (*files, *(one for one in folders if os.path.islink(f"{folder}/{one}"))):
                path = f"{folder}/{name}"
                entry = before.pop(relative := path[len(project) + 1 :], None)
                if not entry or (
                    entry.kind == "own" and os.lstat(path).st_mtime_ns != entry.modified
                ):
                    yield relative
        yield from before


def remove_tree(top: str) -> None:
    """No job is at work in it any more. It may have folders that even their owner cannot open."""
    with suppress(OSError, RecursionError):
        for folder, names, _ in os.walk(top):
            for path in (f"{folder}/{name}" for name in names):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
        shutil.rmtree(top)
