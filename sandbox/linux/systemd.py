"""Asks systemd for a delegated scope, where leaving the launcher's own lifts no limit."""

import os
import subprocess
import time
from fnmatch import fnmatchcase

from sandbox.base import paths
from sandbox.linux import cgroup, processes

BUSCTL = "/usr/bin/busctl"
_MANAGER = "org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager"
_LIMITS = ("memory.max", "memory.high", "memory.swap.max", "cpu.max", "cpuset.cpus", "io.max")
_SECONDS = 10
# It stays in the old scope, so that a login lasts as long as before and stopping it stops the run.
_ANCHOR = 'trap "kill $PPID" TERM; read -r _'
_anchors: "list[subprocess.Popen[bytes]]" = []


def destination(own: str, uid: int) -> tuple[str, str | None] | None:
    """The manager to ask, and the slice. Only a login's or a desktop's scope may be left."""
    name, above = paths.name(own), paths.name(paths.parent(own))
    if fnmatchcase(own, f"*/user@{uid}.service/*.slice/*.scope") and above.endswith(".slice"):
        return "--user", above
    if fnmatchcase(name, "session-*.scope") and above == f"user-{uid}.slice" and uid:
        return "--user", None
    if fnmatchcase(name, "session-*.scope") and fnmatchcase(above, "user-*.slice") and not uid:
        return "--system", above
    return None


def enter_scope(own: str) -> str | None:
    """Moves this process and those below it. Returns why not, if it did not."""
    if not (found := destination(own, os.geteuid())):
        return "is no login's or desktop's scope, for which systemd could give one"
    if limits := [
        name for name in _LIMITS if cgroup.read(own, name).split()[:1] not in ([], ["max"])
    ]:
        return f"a scope from systemd would not have its {limits[0]}"
    unit = f"sandbox-{os.getpid()}-{os.urandom(4).hex()}.scope"
    moved = [os.getpid(), *processes.descendants(os.getpid())]
    properties: list[tuple[object, ...]] = [
        ("Delegate", "b", "true"),
        ("PIDs", "au", len(moved), *moved),
    ]
    properties += [("CollectMode", "s", "inactive-or-failed")]
    properties += [("TasksMax", "t", cgroup.number(own, "pids.max") or 2**64 - 1)]
    properties += [("Slice", "s", found[1])] if found[1] else []
    _anchors.append(_quietly(["/bin/sh", "-c", _ANCHOR]))
    if refusal := _start(found[0], unit, properties):
        _anchors.pop().communicate()
        return f"systemd gave no scope: {refusal}"
    deadline = time.monotonic() + _SECONDS
    while not all(unit.encode() in processes.read_proc(f"{pid}/cgroup") for pid in moved):
        if time.monotonic() > deadline:
            return "systemd did not move it to a scope"
        time.sleep(0.001)
    return None


def _start(manager: str, unit: str, properties: list[tuple[object, ...]]) -> str | None:
    words = [BUSCTL, manager, f"--timeout={_SECONDS}", "call", *_MANAGER.split()]
    words += ["StartTransientUnit", "ssa(sv)a(sa(sv))", unit, "fail", str(len(properties))]
    words += [*(str(word) for one in properties for word in one), "0"]
    try:
        asked = _quietly(words)
    except OSError as error:
        return f"{BUSCTL}: {error.strerror}"
    said = asked.communicate()[1].decode(errors="replace").strip()
    return (said or "busctl failed") if asked.returncode else None


def _quietly(words: list[str]) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        words,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        cwd="/",
        env={"XDG_RUNTIME_DIR": f"/run/user/{os.geteuid()}"},
        start_new_session=True,
    )
