"""Measures a run, with the runs that it started, against its limits."""

import os
import signal
import stat
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from sandbox.grant.limits import Limits
from sandbox.grant.primitives import ENDPOINT, WORLD
from sandbox.linux import processes
from sandbox.plan import disk
from sandbox.plan.model import Plan

SAMPLE_SECONDS = 0.02
_SAMPLED = f"sampled every {SAMPLE_SECONDS * 1000:.0f} ms over the whole tree, then SIGKILL"
_HOW = {
    "wall_seconds": "the supervisor's timer, then SIGKILL",
    "cpu_seconds": f"RLIMIT_CPU for each process, and {_SAMPLED}",
    "memory": f"proportional set size, {_SAMPLED}",
    "processes": f"counted at each exec, and {_SAMPLED}",
    "file_size": "RLIMIT_FSIZE",
}


class Member(NamedTuple):
    """One run of a tree. `scratch` is a descriptor of its file system, or a host folder."""

    init: int
    scratch: int | str | None


def enforcement(plan: Plan) -> dict[str, str]:
    """How each stated limit is enforced, with what it does not cover."""
    scratch = "the size of its file system" if plan.tier == "full" else _SAMPLED
    how = _HOW | {"scratch": scratch}
    return {name: how.get(name) or _metering(name, plan) for name in plan.grant.limits.stated()}


def _metering(name: str, plan: Plan) -> str:
    services = plan.routes.services.items()
    counted = [each for each, service in services if name != "tokens" or service.kind != "http"]
    how = "not enforced: the run holds no service that is metered so"
    if counted:
        how = f"reserved by the gateway before each call to {', '.join(counted)}"
    if plan.held.keys() & {ENDPOINT, WORLD}:
        how += "; connections to endpoints are not metered"
    return how


def is_sampled(limits: Limits) -> bool:
    return bool(limits.cpu_seconds or limits.memory or limits.processes or limits.scratch)


def exceeded(limits: Limits, members: Sequence[Member], cpu_of_ended: float) -> str | None:
    """The name of a limit that the tree is past now."""
    import psutil

    pids = [pid for member in members for pid in processes.descendants(member.init)]
    living = []
    for pid in pids:
        with suppress(psutil.Error):
            living.append(psutil.Process(pid))
    cpu, resident, count = cpu_of_ended, 0, 0
    for process in living:
        with suppress(psutil.Error), process.oneshot():
            cpu += sum(process.cpu_times()[:4])
            resident += process.memory_info().rss if limits.memory else 0
            count += process.status() != psutil.STATUS_ZOMBIE
    for member in members:
        with suppress(psutil.Error):
            cpu += sum(psutil.Process(member.init).cpu_times()[2:4])
    if limits.processes and count > limits.processes:
        return "processes"
    if limits.cpu_seconds and cpu > limits.cpu_seconds:
        return "cpu_seconds"
    if limits.memory and resident > limits.memory and _proportional(pids) > limits.memory:
        return "memory"
    if limits.scratch and sum(_scratch_used(member.scratch) for member in members) > limits.scratch:
        return "scratch"
    return None


def _proportional(pids: list[int]) -> int:
    """Shared pages count once. A process that hides its map counts with all that it has."""
    total = 0
    for pid in pids:
        found = processes.read_proc(f"{pid}/smaps_rollup").partition(b"\nPss:")[2].split()[:1]
        total += int((found or processes.status_field(pid, b"VmRSS") or [b"0"])[0]) * 1024
    return total


def is_full(scratch: int | str | None, limits: Limits) -> bool:
    if not limits.scratch:
        return False
    if isinstance(scratch, int):
        return not (os.fstatvfs(scratch).f_bavail and os.fstatvfs(scratch).f_favail)
    return _scratch_used(scratch) > limits.scratch


def behind(exit_code: int, limits: Limits) -> str | None:
    """The limit that the kernel signalled. A shell passes the signal on as its exit code."""
    signalled = {signal.SIGXCPU: "cpu_seconds", signal.SIGXFSZ: "file_size"}
    name = signalled.get(exit_code - 128)  # type: ignore[call-overload]
    return name if name in limits.stated() else None


def _scratch_used(scratch: int | str | None) -> int:
    if isinstance(scratch, int):
        with suppress(OSError):
            space = os.fstatvfs(scratch)
            # A file system's size is rounded up to a page, and being full is no excess.
            return (space.f_blocks - space.f_bfree - 1) * space.f_frsize
    total, waiting = 0, [scratch] if isinstance(scratch, str) else []
    while waiting:
        for item in disk.entries(waiting.pop()):
            with suppress(OSError):
                found = item.stat(follow_symlinks=False)
                total += found.st_blocks * 512 if stat.S_ISREG(found.st_mode) else 0
                waiting += [item.path] if stat.S_ISDIR(found.st_mode) else []
    return total
