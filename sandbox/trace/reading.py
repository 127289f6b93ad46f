"""Notes plain reads, which are most of a trace. A folder whose files are alike is judged once."""

import os
from stat import S_ISDIR, S_ISREG

from sandbox.base import paths
from sandbox.linux.rights import READ
from sandbox.trace.context import Context
from sandbox.trace.folding import PathSet
from sandbox.trace.locator import MAX_KNOWN_FOLDERS


class Reading:
    def __init__(self, context: Context) -> None:
        self._plan, self._usage = context.plan, context.usage
        self._locator, self._judge = context.locator, context.judge
        # Where a folder's files are entered once one of them was: None if the runtime gives them.
        self._settled: dict[str, PathSet | None] = {}
        self._mixed: set[str] | None = None

    def note(self, thread: int, spelled: str, flags: int) -> None:
        folder, follow = spelled[: spelled.rfind("/")], not flags & os.O_NOFOLLOW
        is_settled = folder in self._settled and folder in self._locator.real_folders
        places = self._settled[folder] if is_settled else None
        if places and not follow and places.lists(spelled, folder):
            return
        path, found = self._locator.locate(thread, spelled, follow)
        if found and flags & os.O_DIRECTORY and not S_ISDIR(found):
            return
        is_plain_file = path == spelled and S_ISREG(found)
        if not (is_settled and is_plain_file):
            self._judge.read(thread, path, found)
            if is_plain_file:
                self._settle(folder, path)
        elif places:
            places.add(path)

    def _settle(self, folder: str, path: str) -> None:
        plan = self._plan
        if self._mixed is None:
            borders = {*plan.view.allowances, *plan.view.fences, *plan.layout.regions}
            self._mixed = {paths.parent(one) for one in (*borders, *plan.layout.own)}
        if plan.declared or paths.parent(path) in self._mixed or plan.layout.is_own(path):
            return
        if len(self._settled) > MAX_KNOWN_FOLDERS:
            self._settled.clear()
        if plan.view.rights(path) & READ:
            self._settled[folder] = self._usage.places_of(path, READ)
