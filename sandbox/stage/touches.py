"""The log in which cells note what each path was before they changed it. See `cell/staging.c`."""

import os
import re
from collections.abc import Iterable

from sandbox.base import paths
from sandbox.stage.entries import ABSENT, Entry

# An entry that a full disk cut short matches nothing.
_ENTRY = re.compile(rb"\0(/[^\0]*)\0(\d+) (\d+) (-?\d+) (\d+) (-?\d+) (\d+);")


def first_touches(log: str) -> dict[str, Entry]:
    with open(log, "rb") as file:
        logged = _ENTRY.findall(file.read())
    found: dict[str, Entry] = {}
    moved_in: set[str] = set()
    for raw, *numbers in logged:
        if (path := os.fsdecode(raw)).endswith("/"):
            moved_in.add(path[:-1])
        elif path not in found:
            mode, size, modified, fraction, changed, more = map(int, numbers)
            is_there = mode and moved_in.isdisjoint(paths.ancestors(path))
            entry = Entry(mode, size, modified * 10**9 + fraction, changed * 10**9 + more)
            found[path] = entry if is_there else ABSENT
    return found


def note_absent(log: str, absent: Iterable[str]) -> None:
    with open(log, "ab") as file:
        file.write(b"".join(b"\0%s\0" % os.fsencode(path) + b"0 0 0 0 0 0;" for path in absent))
