"""Connect, bind and listen. Without a network namespace the supervisor makes each of them."""

import errno
import os
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from stat import S_ISSOCK

from sandbox.base import paths
from sandbox.grant import primitives as p
from sandbox.linux import landlock, syscalls
from sandbox.linux.command import NAME_SERVER
from sandbox.linux.notify import Call, as_int
from sandbox.linux.rights import WRITE
from sandbox.linux.syscalls import AT_FDCWD
from sandbox.trace import addresses
from sandbox.trace.addresses import ANY, LOOPBACK, Address
from sandbox.trace.context import Context, Handler
from sandbox.trace.hands import refusal
from sandbox.trace.sockets import Sockets

_CLOCK_TICK = 0.01
_BY_PROXY = "a host is reached through the gateway, so the program has to use the proxy variables"


class Connecting:
    def __init__(self, context: Context) -> None:
        self._context, self._plan, self._listener = context, context.plan, context.listener
        self._abi = self._plan.setup.landlock_abi
        self._sockets = Sockets(context)
        # Landlock tells a socket of the run from one of the host by who made it.
        self._kernel_judges = (
            self._abi >= landlock.FENCES_UNIX_SOCKETS and not self._sockets.are_ours
        )
        self._listeners = {
            (listener.address, listener.port) for listener in self._plan.routes.listeners
        }
        self._listeners |= {(self._plan.private.socket, 0)} if self._plan.grant.spawn else set()
        # What listens inside: TCP ports and inodes, Unix sockets' files and abstract names.
        self._ports: set[int] = set()
        self._inodes: set[int] = set()
        self._unix: set[object] = set()
        self._dual: set[int] = set()
        self._listening: set[str] = set()
        self._since = time.time() - _CLOCK_TICK

    def handlers(self) -> dict[str, Handler]:
        return {
            "socket": self._sockets.make,
            "connect": self._connect,
            "bind": self._bind,
            "listen": self._listen,
        }

    def judged_here(self) -> set[str]:
        """The calls that may not be let through."""
        found = {"connect"} if self._abi < landlock.FENCES_UNIX_SOCKETS else set()
        if self._context.shares_host:
            found |= {"listen", *(["bind"] if self._abi < landlock.FENCES_TCP else [])}
        return found

    def _raw_address(self, call: Call) -> bytes:
        if not 2 <= as_int(call[5]) <= 128:
            raise refusal(errno.EINVAL)
        return self._listener.read(call[1], call[4], as_int(call[5]))

    def _connect(self, call: Call) -> None:
        raw = self._raw_address(call)
        address = addresses.parse(raw)
        with self._sockets.borrow(call) as link:
            if address.family == socket.AF_UNIX:
                self._connect_unix(call, link, address.host)
            elif address.family in LOOPBACK and self._context.shares_host:
                self._connect_on_host(call, link, address)
            else:
                if address.family in LOOPBACK:
                    self._note(link, address)
                self._let_through(call, link, lambda own: _with_raw("connect", own, raw))

    def _let_through(
        self, call: Call, link: socket.socket, act: Callable[[socket.socket], object]
    ) -> None:
        """Where no other layer fences Unix sockets, the call could still be turned to one."""
        if self._kernel_judges:
            self._listener.proceed(call)
        else:
            self._perform(call, link, act)

    def _perform(
        self, call: Call, link: socket.socket, act: Callable[[socket.socket], object]
    ) -> None:
        own = socket.socket(link.family, link.type, link.proto, os.dup(link.fileno()))

        def work() -> None:
            with own:
                act(own)
            self._listener.succeed(call)

        self._context.hands.later(call, work, lambda: own.shutdown(socket.SHUT_RDWR))

    def _note(self, link: socket.socket, address: Address) -> None:
        is_stream = link.type == socket.SOCK_STREAM
        if address.is_loopback:
            is_inside = address.port in self._ports or self._listener_at(address)
            if is_stream and not is_inside and (address.host, address.port) != NAME_SERVER:
                self._deny(address, None)
        elif is_stream:
            self._deny(address, _BY_PROXY)
        elif address.port:
            hint = "only TCP passes the gateway"
            self._context.usage.denied.add(p.ENDPOINT, address.as_endpoint(), "network", None, hint)

    def _deny(self, address: Address, hint: str | None) -> None:
        target, layer = (
            address.as_endpoint(),
            "supervisor" if self._context.shares_host else "network",
        )
        fix = {p.ENDPOINT: [target]} if address.port else None
        self._context.usage.denied.add(p.ENDPOINT, target, layer, fix, hint)

    def _listener_at(self, address: Address) -> tuple[str, int] | None:
        place = (
            {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host),
            address.port,
        )
        return place if place in self._listeners else None

    def _connect_on_host(self, call: Call, link: socket.socket, address: Address) -> None:
        if link.family != address.family:
            raise refusal(errno.EAFNOSUPPORT)
        if target := self._listener_at(address):
            self._connect_listener(
                call, link, target, (address._replace(host=target[0]).for_socket()[0], 0)
            )
            return
        self._note(link, address)
        if not address.is_loopback:
            raise refusal(errno.ENETUNREACH)
        if address.host in ANY:
            address = address._replace(host=LOOPBACK[socket.AddressFamily(address.family)])
        found = addresses.listeners(address.port) if address.port in self._ports else {}
        if address.host == "::1" and not self._dual.isdisjoint(found):
            address = address._replace(host=LOOPBACK[socket.AF_INET])
        reached = {inode for inode, host in found.items() if host in (address.host, *ANY)}
        if not reached or not reached <= self._inodes:
            raise refusal(errno.ECONNREFUSED)
        self._sockets.let_go(link)
        self._perform(call, link, lambda own: _connect(own, address.for_socket()))

    def _connect_listener(
        self, call: Call, link: socket.socket, target: tuple[str, int], place: tuple[str, int] | str
    ) -> None:
        """A listener has no port on the host: a socket listens for this one connection."""
        with socket.socket(link.family) as listener:
            listener.bind(place)
            listener.listen(8)
            if link.family == socket.AF_UNIX and not link.getsockname():
                link.bind("")
            self._sockets.let_go(link)
            code = link.connect_ex(listener.getsockname())
            if code not in (0, errno.EINPROGRESS):
                raise refusal(code)
            waiting = select.poll()
            waiting.register(listener, select.POLLIN)
            while waiting.poll(1000):
                accepted, peer = listener.accept()
                with accepted:
                    if peer == link.getsockname():
                        self._context.adopt(*target, accepted.detach())
                        self._listener.succeed(call)
                        return
        raise refusal(errno.ECONNREFUSED)

    def _connect_unix(self, call: Call, link: socket.socket, name: str) -> None:
        context = self._context
        if name[:1] in ("\0", ""):
            if context.shares_host and name not in self._unix:
                hint = "the host's abstract sockets are never reached"
                context.usage.denied.add(p.ENDPOINT, f"unix:@{name[1:]}", "landlock", None, hint)
                raise refusal(errno.ECONNREFUSED)
            self._sockets.let_go(link)
            self._let_through(call, link, lambda own: _connect(own, name))
            return
        path, found = context.locator.locate(
            call[1], context.locator.absolute(call[1], AT_FDCWD, name), True
        )
        if (path, 0) in self._listeners and context.shares_host:
            self._connect_listener(call, link, (path, 0), "")
            return
        if not found or not S_ISSOCK(found):
            context.judge.socket(path, found)
            raise refusal(errno.ECONNREFUSED if found and self._plan.sees(path) else errno.ENOENT)
        try:
            with context.hands.opened(path) as file:
                self._connect_file(call, link, path, file)
        except FileNotFoundError:
            context.judge.socket(path, found)
            raise

    def _connect_file(self, call: Call, link: socket.socket, path: str, file: int) -> None:
        status = os.fstat(file)
        is_inside = (path, 0) in self._listeners or self._plan.layout.is_own(path)
        if not (is_inside or (status.st_dev, status.st_ino) in self._unix):
            if not self._kernel_judges or link.type != socket.SOCK_DGRAM:
                self._context.judge.socket(path, status.st_mode)
            if not self._kernel_judges:
                raise refusal(errno.EACCES)
        if self._kernel_judges:
            self._listener.proceed(call)
            return
        self._sockets.let_go(link)
        kept = os.dup(file)

        def connect(own: socket.socket) -> None:
            try:
                _connect(own, f"/proc/self/fd/{kept}")
            finally:
                os.close(kept)

        self._perform(call, link, connect)

    def _bind(self, call: Call) -> None:
        raw = self._raw_address(call)
        address = addresses.parse(raw)
        with self._sockets.borrow(call) as link:
            if link.family in LOOPBACK:
                self._bind_loopback(link, address)
            elif link.family == socket.AF_UNIX and address.host[:1] not in ("\0", ""):
                self._bind_file(call, link, address.host)
                return
            else:
                _with_raw("bind", link, raw)
                self._unix |= {address.host} if address.host else set()
        self._listener.succeed(call)

    def _bind_loopback(self, link: socket.socket, address: Address) -> None:
        """Every address means loopback, which is all that a private network would have."""
        if address.family != link.family or not address.is_loopback:
            raise refusal(errno.EADDRNOTAVAIL)
        if address.host in ANY:
            is_v6_only = link.family == socket.AF_INET6 and link.getsockopt(
                socket.IPPROTO_IPV6, socket.IPV6_V6ONLY
            )
            if link.family == socket.AF_INET6 and not is_v6_only:
                self._dual.add(os.fstat(link.fileno()).st_ino)
            address = address._replace(host="::1" if is_v6_only else "127.0.0.1")
        if self._listener_at(address) or (
            address.port and addresses.listeners(address.port).keys() - self._inodes
        ):
            raise refusal(errno.EADDRINUSE)
        self._sockets.drop_closed()
        link.bind(address.for_socket())

    def _bind_file(self, call: Call, link: socket.socket, name: str) -> None:
        context, layout = self._context, self._plan.layout
        path, found = context.locator.locate(
            call[1], context.locator.absolute(call[1], AT_FDCWD, name), False
        )
        if found:
            raise refusal(errno.EADDRINUSE)
        context.judge.change(path, found, WRITE, "replace")
        if not layout.rights(path) & layout.rights(paths.parent(path)) & WRITE:
            raise refusal(errno.EACCES)
        mode = context.hands.creation_mode(call[1], 0o777)

        def bind(own: socket.socket) -> None:
            with context.hands.beside(path) as (folder, last):
                # The socket keeps the name that it is bound by, so this thread is fenced instead.
                syscalls.prctl(syscalls.PR_SET_NO_NEW_PRIVS, 1)
                ruleset = landlock.Ruleset(self._abi, close_tcp=False)
                ruleset.add(folder, WRITE)
                ruleset.restrict_self()
                os.fchmod(own.fileno(), mode)
                own.bind(path if len(os.fsencode(path)) < 108 else f"/proc/self/fd/{folder}/{last}")

        self._perform(call, link, bind)

    def _listen(self, call: Call) -> None:
        if self._sockets.are_ours and self._sockets.name_of(call) in self._listening:
            self._listener.succeed(call)
            return
        with self._sockets.borrow(call) as link:
            if link.family in LOOPBACK and self._context.shares_host:
                bound = addresses.of_socket(link.family, link.getsockname())
                if not bound.port:
                    self._bind_loopback(link, bound)
                elif bound.host in ANY or not bound.is_loopback:
                    raise refusal(errno.EACCES)
            if link.family == socket.AF_UNIX:
                self._note_unix_listener(call, link)
            if link.family not in LOOPBACK and not self._context.shares_host:
                self._listener.proceed(call)
                return
            link.listen(as_int(call[4]))
            self._listening.add(self._sockets.name_of(call))
            self._sockets.let_go(link)
            if link.family in LOOPBACK:
                bound = addresses.of_socket(link.family, link.getsockname())
                self._ports.add(bound.port)
                self._inodes.add(os.fstat(link.fileno()).st_ino)
                # A client that tried before its server was up was not denied anything.
                self._context.usage.denied.forget(p.ENDPOINT, bound.as_endpoint())
        self._listener.succeed(call)

    def _note_unix_listener(self, call: Call, link: socket.socket) -> None:
        name = os.fsdecode(link.getsockname())
        if name[:1] == "\0":
            self._unix.add(name)
        elif name:
            context = self._context
            spelled = context.locator.absolute(call[1], AT_FDCWD, name)
            path, _ = context.locator.locate(call[1], spelled, False)
            with suppress(OSError), context.hands.opened(path) as file:
                # One of the host's could have been moved to that name since it was bound.
                is_new = syscalls.birth_time(file) >= self._since
                if self._kernel_judges or is_new:
                    self._unix.add((os.fstat(file).st_dev, os.fstat(file).st_ino))


def _connect(link: socket.socket, address: tuple[str, int] | str) -> None:
    if code := link.connect_ex(address):
        raise refusal(code)


def _with_raw(name: str, link: socket.socket, raw: bytes) -> None:
    syscalls.checked(getattr(syscalls.libc, name)(link.fileno(), raw, len(raw)))
