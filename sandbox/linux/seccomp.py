"""Compiles the seccomp filter for a set of features, and keeps what it compiled.

A feature is a key under `[notify]` in `policies/syscalls.toml`, which sends calls to the
supervisor, or one of the words below, which says what the other layers leave open.
"""

import errno
import marshal
import os
import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from hashlib import sha256
from typing import Any, NamedTuple

from sandbox.base.tables import DATA_ROOT, table
from sandbox.errors import Refused
from sandbox.linux.syscalls import NAMESPACES

SHARED_HOST = "shared host"
NO_LANDLOCK = "no landlock"
OPEN_TRUNCATE = "open truncate"
OPEN_SIGNALS = "open signals"
OPEN_UNIX_SOCKETS = "open unix sockets"
BROKERED = "brokered"
AS_ROOT = "as root"

_INT = 0xFFFFFFFF
_TERMINAL_INJECTION = (0x5412, 0x541C, 0x541D, 0x5423)  # TIOCSTI, TIOCLINUX, TIOCCONS, TIOCSETD
# FS_IOC_SETFLAGS, FSSETXATTR, SETVERSION, ENABLE_VERITY and SET_ENCRYPTION_POLICY need no write.
_FILE_ATTRIBUTES = (0x40086602, 0x401C5820, 0x40087602, 0x40806685, 0x800C6613)
_SET_OWNER = (("fcntl", 8), ("fcntl", 15), ("ioctl", 0x8901), ("ioctl", 0x8902))
_MODE_ARGUMENT = {
    "chmod": 1, "fchmod": 1, "fchmodat": 2, "creat": 1, "mknod": 1, "mknodat": 2, "open": 2,
    "openat": 3,
}  # fmt: skip

# (errno, call, conditions); a condition is (argument, comparison, value[, value]).
Refusal = tuple[int, str, list[tuple[Any, ...]]]


class Filter(NamedTuple):
    """`calls` names the calls that go to the supervisor, by number."""

    programs: list[bytes]
    calls: dict[int, str]


@cache
def compiled(features: tuple[str, ...], cache_folder: str) -> Filter:
    """Importing pyseccomp and compiling cost more than all the rest of a launch."""
    sources = (__file__, os.path.join(DATA_ROOT, "policies", "syscalls.toml"))
    identity = sha256(repr((features, os.uname().machine)).encode())
    for source in sources:
        with open(source, "rb") as file:
            identity.update(file.read())
    path = os.path.join(cache_folder, f"filter-{identity.hexdigest()[:32]}")
    with suppress(OSError), open(path, "rb") as file:
        checksum, kept = file.read(32), file.read()
        if checksum == sha256(kept).digest():
            return Filter(*marshal.loads(kept))
    made = _compile(frozenset(features))
    with suppress(OSError):
        os.makedirs(cache_folder, 0o700, exist_ok=True)
        with open(path, "wb") as file:
            kept = marshal.dumps(tuple(made))
            file.write(sha256(kept).digest() + kept)
    return made


def _compile(features: frozenset[str]) -> Filter:
    try:
        import pyseccomp
    except (ImportError, OSError, RuntimeError):
        raise Refused(
            "set-up failed at seccomp: libseccomp is missing; "
            "install libseccomp2 (Debian, Ubuntu) or libseccomp (Fedora, Alpine)"
        ) from None

    def number(name: str) -> int:
        return int(pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name))

    # Where two filters disagree the stricter wins, so refusals need no place in the allow-list.
    refusals = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    for code, name, conditions in _refusals(features):
        if number(name) >= 0:
            tests = [pyseccomp.Arg(n, getattr(pyseccomp, op), *rest) for n, op, *rest in conditions]
            refusals.add_rule(pyseccomp.ERRNO(code), name, *tests)

    lists = table("syscalls")
    notified = {name for key in features for name in lists["notify"].get(key, "").split()}
    allowed = lists["allow"].split()
    allowed += [] if SHARED_HOST in features else lists["ipc"].split()
    allowed += [] if NO_LANDLOCK in features else lists["debugging"].split()
    allow_list = pyseccomp.SyscallFilter(pyseccomp.ERRNO(errno.ENOSYS))
    with suppress(OSError):
        allow_list.set_attr(pyseccomp.Attr.CTL_OPTIMIZE, 2)
    for name in allowed:
        if number(name) >= 0:
            allow_list.add_rule(pyseccomp.NOTIFY if name in notified else pyseccomp.ALLOW, name)

    programs = []
    for rules in (refusals, allow_list):
        # Another architecture's entry point has other numbers, so no rule would hold there.
        rules.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)
        with open(os.memfd_create("filter"), "w+b") as file:
            rules.export_bpf(file)
            file.seek(0)
            programs.append(file.read())
    return Filter(programs, {number(name): name for name in notified if number(name) >= 0})


def _equals(argument: int, value: int) -> tuple[Any, ...]:
    # The kernel ignores the upper half of an int argument, so the filter must too.
    return (argument, "MASKED_EQ", _INT, value)


def _has(argument: int, bits: int) -> tuple[Any, ...]:
    return (argument, "MASKED_EQ", bits, bits)


def _refusals(features: frozenset[str]) -> Iterator[Refusal]:
    for flag in (1 << bit for bit in range(32) if NAMESPACES >> bit & 1):
        yield errno.EPERM, "clone", [_has(0, flag)]
        yield errno.EPERM, "unshare", [_has(0, flag)]
    for request in _TERMINAL_INJECTION:
        yield errno.EPERM, "ioctl", [_equals(1, request)]
    # A listener of the child's own would be asked before ours, and could let a call through.
    yield errno.EBUSY, "seccomp", [_equals(0, 1), _has(1, 1 << 3)]
    yield from _socket_refusals(features)
    if features & {BROKERED, OPEN_TRUNCATE, AS_ROOT}:
        # Its flags are in memory, where the filter cannot see them. Callers fall back to openat.
        yield errno.ENOSYS, "openat2", []
    if OPEN_TRUNCATE in features:
        for name, flags in (("open", 1), ("openat", 2)):
            for access in (os.O_RDONLY, os.O_ACCMODE):
                truncating = (flags, "MASKED_EQ", os.O_ACCMODE | os.O_TRUNC, access | os.O_TRUNC)
                yield errno.EACCES, name, [truncating]
    if AS_ROOT in features:
        # A setuid file that root's child left behind would be root for whoever starts it.
        for name, mode in _MODE_ARGUMENT.items():
            creating = [_has(mode - 1, os.O_CREAT)] if name.startswith("open") else []
            yield errno.EPERM, name, [*creating, _has(mode, 0o4000)]
    if SHARED_HOST in features:
        for request in _FILE_ATTRIBUTES:
            yield errno.EPERM, "ioctl", [_equals(1, request)]
        yield errno.EPERM, "prlimit64", [(0, "NE", 0), (2, "NE", 0)]
    if OPEN_SIGNALS in features and SHARED_HOST in features:
        for name, request in _SET_OWNER:
            yield errno.EPERM, name, [_equals(1, request)]
    elif OPEN_SIGNALS in features:
        # A PID namespace does not stop a signal to the caller's own process group.
        yield errno.EPERM, "kill", [_equals(0, 0)]


def _socket_refusals(features: frozenset[str]) -> Iterator[Refusal]:
    kept = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)
    for name in ("socket", "socketpair"):
        yield errno.EAFNOSUPPORT, name, [(0, "GT", int(max(kept)))]
        for family in range(max(kept)):
            if family not in kept:
                yield errno.EAFNOSUPPORT, name, [(0, "EQ", family)]
    # Routing alone, which is how a program lists its addresses.
    yield errno.EPROTONOSUPPORT, "socket", [(0, "EQ", int(socket.AF_NETLINK)), (2, "NE", 0)]

    def of_type(family: int, kind: int) -> list[tuple[Any, ...]]:
        return [(0, "EQ", int(family)), (1, "MASKED_EQ", 0xF, int(kind))]

    if OPEN_UNIX_SOCKETS in features:
        # A datagram names its address in memory, with no connect for the supervisor to make.
        for name in ("socket", "socketpair"):
            for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):
                yield errno.EACCES, name, of_type(socket.AF_UNIX, kind)
    if SHARED_HOST in features:
        for family in (socket.AF_INET, socket.AF_INET6):
            for other in range(socket.SOCK_STREAM + 1, 11):
                yield errno.EACCES, "socket", of_type(family, other)
            streams = of_type(family, socket.SOCK_STREAM)
            yield errno.EPROTONOSUPPORT, "socket", [*streams, (2, "GT", socket.IPPROTO_TCP)]
        # TCP Fast Open connects without connect.
        for name, flags in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
            yield errno.EOPNOTSUPP, name, [_has(flags, int(socket.MSG_FASTOPEN))]
