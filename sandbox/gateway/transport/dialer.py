"""Makes the gateway's outgoing connections: direct, through the caller's proxy, and in TLS."""

import os
import socket
import struct
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from sandbox.gateway.problems import Problem
from sandbox.gateway.transport.caller_proxy import CallerProxy, proxy_for
from sandbox.gateway.transport.sockets import Workers
from sandbox.grant import endpoints

if TYPE_CHECKING:
    import ssl

CONNECT_SECONDS = 20.0
# While other addresses remain, one that is silent does not get to use up the whole wait.
_ATTEMPT_SECONDS = 3.0


@dataclass(frozen=True)
class Way:
    """How to reach a destination: by one of `addresses`, or through `proxy`."""

    host: str
    port: int
    addresses: tuple[str, ...]
    proxy: CallerProxy | None = None

    @property
    def endpoint(self) -> str:
        return endpoints.join(self.host, self.port)


def resolve(host: str) -> tuple[str, ...]:
    """The addresses of a normalised host, normalised. Empty if it has none."""
    if endpoints.is_address(host):
        return (host,)
    if host == endpoints.LOCALHOST:
        return endpoints.LOCALHOST_ADDRESSES
    try:
        found = socket.getaddrinfo(host.encode(), None, type=socket.SOCK_STREAM)
    except OSError:
        return ()
    spelled = (endpoints.normal_host(str(entry[4][0]).partition("%")[0]) for entry in found)
    return tuple(dict.fromkeys(spelled))


class Dialer:
    """Each connection that it returns is owned by `workers`, and must be released there."""

    def __init__(self, environ: Mapping[str, str], workers: Workers) -> None:
        self._environ = dict(environ)
        self._workers = workers

    def proxy_for(self, scheme: str, host: str, port: int) -> CallerProxy | None:
        return proxy_for(self._environ, scheme, host, port)

    def connect(self, way: Way, *, tls: bool = False) -> socket.socket:
        if way.proxy is None:
            link = self._direct(way.endpoint, way.addresses, way.port)
        else:
            link = self.connect_to_proxy(way.proxy)
            with self._or_give_up(link, "the caller's proxy"):
                way.proxy.tunnel(link, way.endpoint, CONNECT_SECONDS)
        return self._secure(link, way) if tls else link

    def connect_to_proxy(self, proxy: CallerProxy) -> socket.socket:
        return self._direct("the caller's proxy", resolve(proxy.host), proxy.port)

    def connect_unix(self, path: str) -> socket.socket:
        link = self._workers.own(socket.socket(socket.AF_UNIX))
        with self._or_give_up(link, path):
            handle = os.open(path, os.O_PATH | os.O_CLOEXEC)
            try:
                # The path was canonical at launch. A link planted since must not redirect it.
                if os.readlink(f"/proc/self/fd/{handle}") != path:
                    raise Problem(502, f"{path} now leads somewhere else")
                # A full backlog fails a connect that has a timeout, where it should wait.
                seconds = struct.pack("ll", int(CONNECT_SECONDS), 0)
                link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, seconds)
                link.settimeout(None)
                link.connect(f"/proc/self/fd/{handle}")
            finally:
                os.close(handle)
        return link

    def _direct(self, what: str, addresses: tuple[str, ...], port: int) -> socket.socket:
        deadline = time.monotonic() + CONNECT_SECONDS
        problem = Problem(502, f"cannot reach {what}: the name has no address")
        for address in addresses:
            seconds = deadline - time.monotonic()
            if seconds <= 0:
                break
            try:
                family = socket.AF_INET6 if ":" in address else socket.AF_INET
                link = self._workers.own(socket.socket(family))
            except OSError as error:
                problem = Problem(502, f"cannot reach {what}: {error.strerror or error}")
                continue
            try:
                with self._or_give_up(link, what):
                    is_last = address == addresses[-1]
                    link.settimeout(seconds if is_last else min(seconds, _ATTEMPT_SECONDS))
                    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    # Streams have no time limit, so a peer that vanished must be noticed.
                    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
                    link.connect((address, port))
                return link
            except Problem as failure:
                problem = failure
        raise problem

    def _secure(self, plain: socket.socket, way: Way) -> socket.socket:
        # A duplicate, so that the descriptor never changes hands while `close` may use it.
        with self._or_give_up(plain, way.endpoint), plain.dup() as duplicate:
            link = self._tls.wrap_socket(
                duplicate, server_hostname=way.host, do_handshake_on_connect=False
            )
        self._workers.release(plain)
        self._workers.own(link)
        with self._or_give_up(link, way.endpoint):
            link.settimeout(CONNECT_SECONDS)
            link.do_handshake()
        return link

    @cached_property
    def _tls(self) -> "ssl.SSLContext":
        import ssl

        file, folder = (self._environ.get(f"SSL_CERT_{kind}") or None for kind in ("FILE", "DIR"))
        try:
            context = ssl.create_default_context(cafile=file, capath=folder)
        except OSError as error:
            raise Problem(502, f"cannot load the caller's SSL_CERT_FILE: {error}") from None
        context.set_alpn_protocols(["http/1.1"])
        return context

    @contextmanager
    def _or_give_up(self, link: socket.socket, what: str) -> Iterator[None]:
        try:
            yield
        except (OSError, Problem) as error:
            self._workers.release(link)
            if isinstance(error, Problem):
                raise
            if isinstance(error, TimeoutError):
                raise Problem(504, f"cannot reach {what}: it did not answer in time") from None
            if untrusted := getattr(error, "verify_message", None):
                raise Problem(
                    502,
                    f"the certificate of {what} does not verify: {untrusted}; "
                    "for a private authority, set SSL_CERT_FILE where the launcher starts",
                ) from None
            raise Problem(502, f"cannot reach {what}: {error.strerror or error}") from None
