"""Whether the project is still as some changes expect it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sandbox.base import paths
from sandbox.stage import entries
from sandbox.stage.changes import Change
from sandbox.stage.entries import Entry


class Checked(NamedTuple):
    """`due` are the changes that the project does not have yet, and `seen` what is there now."""

    due: list[Change]
    conflicts: dict[str, str]
    seen: dict[str, Entry]


def check(changes: Sequence[Change]) -> Checked:
    """`changes` are in tree order."""
    found = Checked([], {}, {})
    listed, made = {one.path for one in changes}, set()
    for change in changes:
        path, before, after = change
        now = found.seen[path] = entries.look(path)
        if entries.is_still(path, before):
            found.due.append(change._replace(before=now._replace(digest=before.digest)))
            made |= {path} if after.is_folder else set()
            if not (now.mode or paths.parent(path) in made or _has_folder(path)):
                found.conflicts[path] = "its folder is gone"
            if now.is_folder and not after.is_folder:
                found.conflicts.update(dict.fromkeys(_strangers(path, listed), "was added"))
        elif now.is_folder and after.is_folder and not before.mode:
            continue
        elif not entries.is_still(path, after):
            what = "changed" if now.mode and before.mode else "added" if now.mode else "removed"
            found.conflicts[path] = f"was {what}"
    return found


def _has_folder(path: str) -> bool:
    return entries.look(paths.parent(path)).is_folder


def _strangers(folder: str, listed: set[str]) -> Iterator[str]:
    return (path for name in entries.names_in(folder) if (path := f"{folder}/{name}") not in listed)


def reversed_(changes: Sequence[Change]) -> list[Change]:
    return [Change(path, after, before) for path, before, after in changes]
