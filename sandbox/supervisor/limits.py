"""Measures a run, with the runs that it started, against its limits."""

import os
import signal
from collections.abc import Sequence

from sandbox.grant.limits import Limits
from sandbox.grant.primitives import ENDPOINT, WORLD
from sandbox.linux import cpu_counter, processes
from sandbox.plan.model import Plan
from sandbox.supervisor.gauge import Gauge, proportional

SAMPLE_SECONDS = 0.02
# For a run whose processes end unaccounted, and count only as far as they were seen.
CLOSE_SAMPLE_SECONDS = 0.002
_SAMPLED = f"sampled every {SAMPLE_SECONDS * 1000:.0f} ms over the whole tree, then SIGKILL"
_HOW = {
    "wall_seconds": "the supervisor's timer, then SIGKILL",
    "cpu_seconds": f"RLIMIT_CPU for each process, and {_SAMPLED}",
    "memory": f"proportional set size and memfds, {_SAMPLED}",
    "processes": f"counted at each exec, and {_SAMPLED}",
    "file_size": "RLIMIT_FSIZE",
}


def enforcement(plan: Plan) -> dict[str, str]:
    """How each stated limit is enforced, with what it does not cover."""
    scratch = "the size of its file system" if plan.tier == "full" else _SAMPLED
    how = _HOW | {"scratch": scratch}
    if plan.grant.limits.cpu_seconds and not cpu_counter.is_available():
        how["cpu_seconds"] += "; a process that nobody waits for counts up to its last sample"
    return {name: how.get(name) or _metering(name, plan) for name in plan.grant.limits.stated()}


def _metering(name: str, plan: Plan) -> str:
    services = plan.routes.services.items()
    counted = [each for each, service in services if "tokens" not in name or service.serves_models]
    how = "not enforced: the run holds no service that is metered so"
    if counted:
        how = f"reserved by the gateway before each call to {', '.join(counted)}"
    if plan.held.keys() & {ENDPOINT, WORLD}:
        how += "; connections to endpoints are not metered"
    return how


def is_sampled(limits: Limits) -> bool:
    return bool(limits.cpu_seconds or limits.memory or limits.processes or limits.scratch)


def open_cpu_counter(limits: Limits, init: int) -> int | None:
    """Call it before the command starts."""
    commands = processes.children(init) if limits.cpu_seconds else []
    return cpu_counter.open_counter(commands[0]) if commands else None


def exceeded(limits: Limits, gauges: Sequence[Gauge], cpu_of_ended: float) -> str | None:
    """The name of a limit that the tree is past now."""
    runs = [(gauge, gauge.look()) for gauge in gauges]
    if limits.processes and sum(gauge.count(found) for gauge, found in runs) > limits.processes:
        return "processes"
    if limits.cpu_seconds:
        cpu = cpu_of_ended + sum(gauge.cpu(found) for gauge, found in runs)
        if cpu > limits.cpu_seconds:
            return "cpu_seconds"
    if not (limits.memory or limits.scratch):
        return None
    unlinked = {file: size for one, found in runs for file, size in one.unlinked(found).items()}
    memfds = {file.inode: size for file, size in unlinked.items() if file.is_memfd}
    if limits.memory:
        left = limits.memory - sum(memfds.values())
        everyone = [one for gauge, found in runs for one in gauge.command(found)]
        # The resident size is quick to read, and never less.
        if sum(p.resident for p in everyone) > left and proportional(everyone, {*memfds}) > left:
            return "memory"
    if limits.scratch:
        deleted = sum(size for file, size in unlinked.items() if not file.is_memfd)
        if deleted + sum(gauge.in_scratch() for gauge in gauges) > limits.scratch:
            return "scratch"
    return None


def is_full(gauge: Gauge, limits: Limits) -> bool:
    if not limits.scratch:
        return False
    if isinstance(gauge.scratch, int):
        return not (os.fstatvfs(gauge.scratch).f_bavail and os.fstatvfs(gauge.scratch).f_favail)
    return gauge.in_scratch() > limits.scratch


def behind(exit_code: int, limits: Limits) -> str | None:
    """The limit that the kernel signalled. A shell passes the signal on as its exit code."""
    signalled = {signal.SIGXCPU: "cpu_seconds", signal.SIGXFSZ: "file_size"}
    name = signalled.get(exit_code - 128)  # type: ignore[call-overload]
    return name if name in limits.stated() else None
