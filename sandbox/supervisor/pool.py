"""Finds the strongest tier that works here, and gives each run an unused cell."""

import os
import select
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from sandbox.errors import Refused
from sandbox.linux import landlock, syscalls
from sandbox.linux.handle import Cell, SetupFailed, Spawner
from sandbox.linux.mounts import PRIVATE
from sandbox.linux.seccomp import Filter
from sandbox.linux.setup import Ahead, Setup, Step
from sandbox.plan import disk
from sandbox.plan.private import shared_folder
from sandbox.plan.runtime import is_system

# Where a host without usable user namespaces fails.
_NAMESPACE_STEPS = ("namespaces", "id maps", "host name", "loopback", "root")
# With two, one is ready for a run that comes while the other is being made.
SPARES = 2
_RECENT_RUNS = 8
_ALWAYS_THERE = ("/etc/", "/sys/", "/lib", "/bin", "/sbin", "/dev/shm", f"{PRIVATE}/tmp")


class Pool:
    """`spare` is a cell with namespaces that the caller spawned early, in the caller's session."""

    def __init__(self, spawner: Spawner, *, keep_spare: bool, spare: Cell | None = None) -> None:
        self.spawner, self._keep_spare, self._early = spawner, keep_spare, spare
        self.abi = landlock.kernel_abi()
        self.why_not_full: SetupFailed | None = None
        self._full_works = False
        self.spares = Spares(spawner)

    def keep_spare(self) -> None:
        """For a launcher that turns out to have more than one run."""
        self._keep_spare = True

    def take(self, wanted: str, *, own_session: bool) -> tuple[str, Cell]:
        """The tier that `wanted` means here, and a cell that is ready."""
        tier, cell = self.probe(wanted, own_session=own_session)
        folder = None if cell else f"{shared_folder()}/{os.urandom(6).hex()}"
        return tier, cell or self._ready(self._spawn(folder, own_session))

    def probe(self, wanted: str, *, own_session: bool) -> tuple[str, Cell | None]:
        """Only making namespaces shows that they work, so the full tier comes with its cell."""
        if not syscalls.NUMBERS:
            raise Refused(f"sandbox runs on x86-64 and arm64, and this is {os.uname().machine}")
        if wanted in ("auto", "full") and not self.why_not_full:
            try:
                cell = self._ready(self._waiting(own_session) or self._spawn(None, own_session))
                self._full_works = True
                return "full", cell
            except SetupFailed as failure:
                # Once it has worked, a failure is no reason to confine less.
                if self._full_works or failure.step not in _NAMESPACE_STEPS:
                    raise
                self.why_not_full = failure
        if wanted == "full" or (wanted != "node" and not self.abi):
            lacks = [
                f"user namespaces ({f.step}: {f.why})"
                for f in [self.why_not_full]
                if f and wanted != "landlock"
            ]
            lacks += ["Landlock"] if wanted != "full" else []
            raise Refused(
                f"isolation: this host lacks {' and '.join(lacks)}; `sandbox doctor` gives the fix"
            )
        return "landlock" if wanted == "auto" else wanted, None

    def fitting(self, cell: Cell, steps: tuple[Step, ...]) -> Cell:
        """`cell`, or a new one if what was mounted in it ahead is no part of this plan."""
        if _fits(cell, steps):
            return cell
        cell.close()
        return self._ready(self._spawn(None, True))

    def prepare(self, count: int = SPARES) -> None:
        """Makes the next runs' namespaces now. Each serves one run, and is never reused."""
        if self._keep_spare and not self.why_not_full:
            self.spares.fill(count)

    def close(self) -> None:
        self.spares.close()
        if early := self._waiting(own_session=False):
            early.close()

    def _waiting(self, own_session: bool) -> Cell | None:
        if own_session:
            return self.spares.take()
        early, self._early = self._early, None
        return early

    def _spawn(self, folder: str | None, own_session: bool) -> Cell:
        return self.spawner.spawn(folder, own_session=own_session)

    @staticmethod
    def _ready(cell: Cell) -> Cell:
        try:
            cell.wait_ready()
        except BaseException:
            cell.close()
            raise
        return cell


class Spares:
    """Cells that wait for a resident launcher's next runs, set up as recent runs began."""

    def __init__(self, spawner: Spawner) -> None:
        self._spawner = spawner
        self._lock = threading.Lock()
        self._cells: deque[Cell] = deque()
        self._recent: deque[tuple[Setup, Filter]] = deque(maxlen=_RECENT_RUNS)
        self._mounts = open("/proc/self/mountinfo", "rb")  # noqa: SIM115 (it lasts as we do)
        self._changes = select.poll()
        self._changes.register(self._mounts, select.POLLPRI)
        self._etc_changed_at = 0

    def take(self) -> Cell | None:
        with self._lock:
            self._drop_stale()
            return self._cells.popleft() if self._cells else None

    def remember(self, setup: Setup, rules: Filter) -> None:
        with self._lock:
            self._recent.append((setup, rules))

    def fill(self, count: int) -> None:
        with self._lock, suppress(OSError, SetupFailed):
            if len(self._cells) < count:
                self._drop_stale()
            while len(self._cells) < count and not self._mounts.closed:
                self._cells.append(cell := self._spawner.spawn(None, own_session=True))
                if self._recent:
                    ahead = self._usual()
                    cell.ahead = frozenset(ahead.steps)
                    cell.setup.send("ahead", ahead._asdict())

    def close(self) -> None:
        with self._lock:
            self._drop()
            self._mounts.close()

    def _usual(self) -> Ahead:
        """What all the recent runs had, so that a mix of commands throws no spare away."""
        last, rules = self._recent[-1]
        steps = set(last.steps).intersection(*(setup.steps for setup, _ in self._recent))
        ruled = set(last.rules).intersection(*(setup.rules for setup, _ in self._recent))
        # In a folder of the host, a mount is lost if what it covers is replaced meanwhile.
        binds = _covered(step for step in last.steps if step[0] == "bind")
        steps = {step for step in steps if _is_usual(step) and not step[1].startswith(binds)}
        covered = _covered(step for step in last.steps if step not in steps)
        usual = tuple(one for one in last.steps if one in steps and not one[1].startswith(covered))
        mounted = {"/proc", "/dev", *(step[1] for step in usual)}
        # A rule holds on to a file, so none is made early for one that an upgrade may replace.
        lasting = (
            rule
            for rule in ruled
            if rule[0] in mounted or (is_system(rule[0]) and disk.is_folder(rule[0]))
        )
        return Ahead(
            steps=usual,
            landlock_abi=last.landlock_abi,
            rules=tuple(lasting),
            filter_features=last.filter_features,
            programs=rules.programs,
            notifies=bool(rules.calls),
        )

    def _drop_stale(self) -> None:
        """A spare shows the host as it was when it was made."""
        changed_at = os.stat("/etc").st_ctime_ns
        if self._mounts.closed or self._changes.poll(0) or changed_at != self._etc_changed_at:
            self._etc_changed_at = changed_at
            self._drop()

    def _drop(self) -> None:
        while self._cells:
            self._cells.pop().close()


def _fits(cell: Cell, steps: tuple[Step, ...]) -> bool:
    """Whether all that was mounted in `cell` ahead is part of this plan, and stays in sight."""
    covered = _covered(step for step in steps if step not in cell.ahead)
    return cell.ahead.issubset(steps) and not any(one[1].startswith(covered) for one in cell.ahead)


def _covered(later: Iterable[Step]) -> tuple[str, ...]:
    return tuple(step[1].rstrip("/") + "/" for step in later if step[0] != "folder")


def _is_usual(step: Step) -> bool:
    """Whether it shows nothing of the host, or only what the system keeps for every program."""
    kind, path = step[:2]
    if kind in ("blank", "folder"):
        return True
    is_fixed = path.startswith(_ALWAYS_THERE) or path in ("/usr", "/tmp", f"{PRIVATE}/home")
    is_writable = kind == "bind" and not step[3] & syscalls.MOUNT_ATTR_RDONLY
    return is_fixed and kind in ("bind", "link", "file", "scratch") and not is_writable
