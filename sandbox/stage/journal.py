"""Lands changes in the project, all or none, whenever the process is killed or the disk fills.

The journal's file name is its phase. While it is `preparing`, each new version is made beside its
target, under a draft's name. While it is `swapping`, each target steps aside and its draft takes
its place. Rolling those two back only renames and removes, so it needs no space. Once it is
`landed`, what is left can be repeated until it has been done.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from stat import S_ISREG
from typing import Any, NamedTuple

from sandbox.base import paths
from sandbox.errors import Refused
from sandbox.linux.syscalls import checked, libc
from sandbox.record.keys import launcher_key
from sandbox.record.store import STAGE, Store
from sandbox.stage import conflicts, entries, kept
from sandbox.stage.changes import Change, Scan
from sandbox.stage.entries import Entry
from sandbox.stage.kept import Stage

APPLY, UNDO = "apply", "undo"
_PREPARING, _SWAPPING, _LANDED = _PHASES = ("preparing", "swapping", "landed")
# Past this many files, syncing their whole file system is quicker than syncing each.
_MOST_SYNCED_APART = 200


class Unit(NamedTuple):
    """What one rename puts in place: a file, or a folder that comes or goes with all in it."""

    changes: list[Change]
    draft: str
    aside: str

    @property
    def is_only_a_mode(self) -> bool:
        return self.changes[0].before.is_folder and self.changes[0].after.is_folder


class Raced(Refused):
    """The project changed after it was checked."""


def changes_of(listed: Sequence[Any]) -> list[Change]:
    return [Change(path, Entry(*before), Entry(*after)) for path, before, after in listed]


class Journal:
    """`deed` is what the store is told. `rebased` is what the stage is then compared with."""

    def __init__(
        self,
        stage: Stage,
        deed: dict[str, Any],
        changes: list[Change],
        rebased: Mapping[str, Entry],
    ) -> None:
        self._stage, self._deed, self._changes, self._rebased = stage, deed, changes, rebased
        self._folder = f"{paths.parent(stage.folder)}/{kept.JOURNAL}"
        self._saved = f"{self._folder}/undo"
        self._units: list[Unit] = []
        for change in changes:
            last = self._units[-1] if self._units else None
            if last and not last.is_only_a_mode and paths.below(change.path, last.changes[0].path):
                last.changes.append(change)
            else:
                name = f"{paths.parent(change.path)}/.sandbox-{deed['id']}-{len(self._units)}"
                self._units.append(Unit([change], f"{name}.new", f"{name}.old"))

    def land(
        self, source: Callable[[str], str], seen: Mapping[str, Entry], twins: dict[int, str]
    ) -> None:
        """`source` says where a path's new version is, and `twins` what can be linked to."""
        phase = _PREPARING
        try:
            os.mkdir(self._folder, 0o700)
            about = {"stage": self._stage.name, "deed": self._deed, "rebased": self._rebased}
            kept.save(f"{self._folder}/{phase}", about | {"changes": self._changes}, durable=True)
            _sync([self._folder, paths.parent(self._folder)])
            _sync([*self._save_for_undo(), *self._make_drafts(source, twins)])
            self._refuse_if_raced(seen)
            phase = self._advance(phase, _SWAPPING)
            _sync([self._folder])
            for unit in self._units:
                _swap(unit)
            _sync([paths.parent(unit.draft) for unit in self._units])
            self._advance(phase, _LANDED)
        except BaseException:
            recover(paths.parent(self._folder))
            raise

    def finish(self) -> None:
        stage, undo = self._stage, f"{self._stage.folder}/undo"
        _sync([self._folder])
        for unit in self._units:
            entries.remove(unit.aside)
        if os.path.exists(self._saved):
            entries.remove(undo)
            os.rename(self._saved, undo)
        elif self._deed["act"] == UNDO:
            entries.remove(undo)
        Scan(stage, self._rebased).keep(is_alone=True, has_landed=True)
        state = paths.parent(paths.parent(paths.parent(stage.folder)))
        signed = launcher_key(state).sign(self._deed)
        with Store(state) as store, store.transaction():
            if not store.latest(STAGE, self._deed["id"]):
                store.append(STAGE, self._deed["id"], signed)
        entries.remove(self._folder)

    def roll_back(self, phase: str) -> list[str]:
        """Returns what there is to tell: an edit that was made since is never overwritten."""
        notes = []
        if phase == _SWAPPING:
            notes = [note for unit in reversed(self._units) for note in self._swap_back(unit)]
            _sync([paths.parent(unit.draft) for unit in self._units])
        for unit in self._units:
            entries.remove(unit.draft)
        entries.remove(self._folder)
        return notes

    def _advance(self, phase: str, to: str) -> str:
        os.rename(f"{self._folder}/{phase}", f"{self._folder}/{to}")
        return to

    def _save_for_undo(self) -> Iterator[str]:
        if self._deed["act"] != APPLY:
            return
        os.mkdir(self._saved)
        for number, (path, before, _) in enumerate(self._changes):
            if before.mode:
                entries.copy(path, f"{self._saved}/{number}", keeps_setid=True)
                yield f"{self._saved}/{number}"
        about = {"changes": self._changes, "digest": self._deed["digest"]}
        kept.save(f"{self._saved}/undo.json", about)
        yield from (f"{self._saved}/undo.json", self._saved)

    def _make_drafts(self, source: Callable[[str], str], twins: dict[int, str]) -> Iterator[str]:
        for unit in self._units:
            for path, _, after in () if unit.is_only_a_mode else unit.changes:
                draft = unit.draft + path[len(unit.changes[0].path) :]
                try:
                    if after.inode and twins.setdefault(after.inode, draft) != draft:
                        entries.link(twins[after.inode], draft)
                    elif after.mode:
                        entries.copy(source(path), draft, keeps_setid=self._deed["act"] == UNDO)
                except OSError as error:
                    error.filename = path
                    raise
                yield from (draft, paths.parent(draft))

    def _refuse_if_raced(self, seen: Mapping[str, Entry]) -> None:
        """Making the drafts can take long. Their own folders' times say nothing."""
        for unit in self._units:
            for path, before, _ in () if unit.is_only_a_mode else unit.changes:
                if not entries.look(path).is_untouched(seen[path]) and (
                    before.is_folder or not entries.is_still(path, before)
                ):
                    raise Raced(path)

    def _swap_back(self, unit: Unit) -> Iterator[str]:
        path, before, after = unit.changes[0]
        if unit.is_only_a_mode:
            if entries.look(path).is_like(after):
                entries.set_mode(path, before.mode)
            return
        if after.mode and entries.look(path).mode and not entries.look(unit.draft).mode:
            back = conflicts.check(conflicts.reversed_(unit.changes))
            if not back.conflicts and back.due:
                entries.rename(path, unit.draft)
        if not (aside := entries.look(unit.aside)).mode:
            return
        if not (now := entries.look(path)).mode:
            entries.rename(unit.aside, path)
        elif now.inode and now.inode == aside.inode:
            entries.remove(unit.aside)
        else:
            name = os.fsdecode(os.fsencode(paths.name(path))[:200])
            beside = f"{paths.parent(path)}/{name}.before-{self._deed['id']}"
            entries.rename(unit.aside, beside)
            shown = self._stage.shown
            yield f"{shown(path)} was edited since, and stays; its old version is {shown(beside)}"


def _swap(unit: Unit) -> None:
    path, before, after = unit.changes[0]
    if unit.is_only_a_mode:
        entries.set_mode(path, after.mode)
        return
    if before.has_content and after.has_content:
        # With a second name, the file is never missing. Not every file system has them.
        with suppress(OSError):
            entries.link(path, unit.aside)
    if before.mode and not entries.look(unit.aside).mode:
        entries.rename(path, unit.aside)
    if after.mode:
        entries.rename(unit.draft, path)


def _sync(written: Sequence[str]) -> None:
    places, synced = set(written), set()
    for path in places:
        # Anything else is synced with its folder.
        if not ((found := entries.look(path)).is_folder or S_ISREG(found.mode)):
            continue
        with suppress(PermissionError), entries.opened(path) as file:
            if len(places) <= _MOST_SYNCED_APART:
                os.fsync(file)
            elif (device := os.fstat(file).st_dev) not in synced:
                synced.add(device)
                checked(libc.syncfs(file), path)


def recover(shelf: str) -> list[str]:
    """Finishes or rolls back what a command left half done, and says which. Hold the lock."""
    folder = f"{shelf}/{kept.JOURNAL}"
    phase = next((one for one in _PHASES if os.path.exists(f"{folder}/{one}")), None)
    if phase is None:
        entries.remove(folder)
        return []
    found = kept.load(f"{folder}/{phase}")
    rebased = {path: Entry(*one) for path, one in found["rebased"].items()}
    stage = Stage(f"{shelf}/{found['stage']}")
    journal = Journal(stage, found["deed"], changes_of(found["changes"]), rebased)
    what = f"an interrupted {found['deed']['act']} of stage {stage.name}"
    try:
        if phase != _LANDED:
            return [f"{what} was rolled back", *journal.roll_back(phase)]
        journal.finish()
    except OSError as error:
        raise Refused(
            f"{what} is not cleared up: {error.filename or folder}: {error.strerror}; "
            "put that right, and run `sandbox stage list`"
        ) from None
    return [f"{what} was finished"]
