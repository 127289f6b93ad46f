"""One run's gateway: accepts at its listeners, and serves each connection in a thread."""

import select
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import h11

from sandbox.gateway.ledger import Ledger, Traffic
from sandbox.gateway.metering.budget import Budget
from sandbox.gateway.metering.meter import Meter
from sandbox.gateway.problems import Problem
from sandbox.gateway.proxy.egress import Egress
from sandbox.gateway.proxy.listener import ProxyConnection
from sandbox.gateway.routes import Listener, Routes, listener_url
from sandbox.gateway.services.credentials import load_secret
from sandbox.gateway.services.listener import ServiceConnection, ServiceListener
from sandbox.gateway.services.permits import Permits
from sandbox.gateway.transport.dialer import Dialer
from sandbox.gateway.transport.relay import relay, reset
from sandbox.gateway.transport.sockets import Workers, has_event
from sandbox.grant import endpoints
from sandbox.grant.model import Grant

__all__ = ["Gateway", "Traffic"]

MAX_CONNECTIONS = 1024
DELIVERY_SECONDS = 2
_BUSY = (
    b"HTTP/1.1 503 sandbox: more than %d connections are open\r\n"
    b"Content-Length: 0\r\nConnection: close\r\n\r\n"
)


class Gateway:
    """`on_forbidden` is called from a connection's thread, and must not call `close`."""

    def __init__(
        self,
        routes: Routes,
        *,
        environ: Mapping[str, str],
        budget: Budget,
        on_forbidden: Callable[[str], None],
    ) -> None:
        grant = routes.grant or Grant("", {})
        self._workers, self._ledger = Workers(), Ledger()
        self._room = threading.Semaphore(MAX_CONNECTIONS)
        self._server_sockets: list[socket.socket] = []
        self._dial = Dialer(environ, self._workers)
        self._egress = Egress(grant, routes.observed, self._ledger, self._dial)
        self._services: dict[str, ServiceListener] = {}
        grants = grant, routes.observed or grant
        for listener in routes.listeners:
            if listener.kind == "service":
                name, service = listener.target, routes.services[listener.target]
                self._services[name] = ServiceListener(
                    name,
                    listener_url(listener),
                    service,
                    load_secret(name, service, environ),
                    Permits(name, service, grants, self._ledger, on_forbidden),
                    Meter(name, service, grant, budget, self._ledger),
                    self._ledger,
                )

    @property
    def secrets(self) -> list[str]:
        loaded = (listener.secret for listener in self._services.values())
        return [spelling for secret in loaded if secret for spelling in secret.spellings]

    def listen(self, listener: Listener, descriptor: int) -> None:
        """Takes over a listening socket."""
        with suppress(ConnectionAbortedError):
            server_socket = self._workers.own(socket.socket(fileno=descriptor))
            server_socket.setblocking(True)
            server_socket.listen(socket.SOMAXCONN)
            if self._workers.start(partial(self._accept, listener, server_socket)):
                self._server_sockets.append(server_socket)
            else:
                self._workers.release(server_socket)

    def adopt(self, listener: Listener, descriptor: int) -> None:
        """Takes over one connection that was made to `listener`."""
        self._welcome(listener, socket.socket(fileno=descriptor))

    def deliver(self) -> None:
        """A program may send and exit at once, and expect the kernel to see its bytes out."""
        deadline = time.monotonic() + DELIVERY_SECONDS
        while time.monotonic() < deadline and (
            any(has_event(one, select.POLLIN) for one in self._server_sockets)
            or self._workers.undelivered
        ):
            time.sleep(0.001)

    def close(self) -> Traffic:
        """Ends every connection and thread. It may be called again."""
        self._workers.close()
        return self._ledger.traffic()

    def _accept(self, listener: Listener, server_socket: socket.socket) -> None:
        while not self._workers.closing.is_set():
            try:
                has_event(server_socket, select.POLLIN, None)
                # Or a connection would be unseen between leaving the backlog and its welcome.
                self._workers.undelivered.add(server_socket)
                self._welcome(listener, server_socket.accept()[0])
                self._workers.undelivered.discard(server_socket)
            except OSError:
                # Out of descriptors: the child waits in the backlog until some are free.
                self._workers.closing.wait(0.05)
        self._workers.release(server_socket)

    def _welcome(self, listener: Listener, link: socket.socket) -> None:
        try:
            self._workers.own(link)
        except ConnectionAbortedError:
            return
        if listener.kind not in ("proxy", "service"):
            self._workers.undelivered.add(link)
        if self._room.acquire(blocking=False):
            if self._workers.start(partial(self._serve, listener, link)):
                return
            self._room.release()
        if listener.kind in ("proxy", "service"):
            with suppress(OSError):
                link.send(_BUSY % MAX_CONNECTIONS, socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
        self._workers.release(link)

    def _serve(self, listener: Listener, link: socket.socket) -> None:
        try:
            if link.family != socket.AF_UNIX:
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if listener.kind == "proxy":
                ProxyConnection(link, self._egress, self._dial, self._workers).serve()
            elif listener.kind == "service":
                service = self._services[listener.target]
                ServiceConnection(link, service, self._dial, self._workers).serve()
            else:
                self._pass_through(listener, link)
        except (OSError, Problem, h11.ProtocolError):
            reset(link)
        finally:
            self._workers.release(link)
            self._room.release()

    def _pass_through(self, listener: Listener, link: socket.socket) -> None:
        if listener.kind == "unix":
            tally = self._egress.admit_socket(listener.target)
            far = self._dial.connect_unix(listener.target)
        else:
            target = endpoints.parse(listener.target)
            way, tally = self._egress.admit(target.host, target.ports[0])
            far = self._dial.connect(way)
        try:
            relay(self._workers, link, far, tally)
        finally:
            self._workers.release(far)
