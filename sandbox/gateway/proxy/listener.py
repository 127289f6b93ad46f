"""The egress proxy: HTTP, CONNECT and SOCKS5 on one port."""

import re
import socket
import time
from functools import partial

import h11

from sandbox.gateway.problems import Problem
from sandbox.gateway.proxy import socks
from sandbox.gateway.proxy.egress import Egress
from sandbox.gateway.services.model import Origin, origin_of
from sandbox.gateway.transport import client
from sandbox.gateway.transport.client import Client, Headers
from sandbox.gateway.transport.dialer import Dialer
from sandbox.gateway.transport.relay import relay
from sandbox.gateway.transport.sockets import Workers, receive_exactly
from sandbox.gateway.transport.upstream import Upstream, end_to_end
from sandbox.grant import endpoints


def destination(request: h11.Request) -> tuple[Origin, str]:
    """Where a proxied request leads, and its path there. The Host header has no say."""
    target = request.target.decode()
    try:
        if request.method == b"CONNECT":
            host, port = endpoints.split(target)
            if port is None:
                raise ValueError("CONNECT needs a host and a port")
            return Origin(False, endpoints.normal_host(host), port), ""
        if not (url := re.fullmatch(r"([A-Za-z]+)://([^/?#]*)([^#]*)(?:#.*)?", target)):
            raise ValueError("this is a proxy; ask it for a full URL")
        path = url[3] if url[3].startswith("/") else f"/{url[3]}"
        return origin_of(url[1], url[2].rpartition("@")[2]), path
    except ValueError as error:
        raise Problem(400, str(error)[:300]) from None


class ProxyConnection:
    """One connection from the child to the proxy's listener."""

    def __init__(self, link: socket.socket, egress: Egress, dial: Dialer, workers: Workers) -> None:
        self._client = Client(link)
        self._egress, self._dial, self._workers = egress, dial, workers
        self._far: socket.socket | None = None
        self._upstream: Upstream | None = None
        self._origin: Origin | None = None
        self._proxy_headers: Headers | None = None

    def serve(self) -> None:
        link = self._client.link
        try:
            link.settimeout(client.HEAD_SECONDS)
            if link.recv(1, socket.MSG_PEEK) == bytes([socks.VERSION]):
                self._socks(link)
            else:
                self._client.serve(self._handle)
        finally:
            self._hang_up()

    def _socks(self, link: socket.socket) -> None:
        read = partial(receive_exactly, link, deadline=time.monotonic() + client.HEAD_SECONDS)
        try:
            way, tally = self._egress.admit(*socks.read_request(read, self._client.write))
            self._far = self._dial.connect(way)
        except Problem as problem:
            self._client.write(socks.reply(problem.status))
            return
        self._client.write(socks.reply(200))
        relay(self._workers, link, self._far, tally)

    def _handle(self, request: h11.Request) -> None:
        origin, path = destination(request)
        if request.method == b"CONNECT":
            self._tunnel(origin)
        else:
            self._forward(request, origin, path)

    def _tunnel(self, origin: Origin) -> None:
        self._hang_up()
        way, tally = self._egress.admit(origin.host, origin.port)
        if any(self._client.body()):
            raise Problem(400, "CONNECT takes no body")
        self._far = self._dial.connect(way)
        self._client.send(h11.Response(status_code=200, headers=[], reason="OK"))
        relay(
            self._workers, self._client.link, self._far, tally, self._client.talk.trailing_data[0]
        )

    def _forward(self, request: h11.Request, origin: Origin, path: str) -> None:
        upstream = self._upstream
        if upstream is None or origin != self._origin or not upstream.renew():
            upstream = self._open(origin)
        headers = [(b"Host", origin.authority.encode()), *end_to_end(request)]
        if not origin.tls:
            headers += _upgrade(request)
        if self._proxy_headers is not None:
            headers, path = headers + self._proxy_headers, origin.url + path
        reply = upstream.ask(
            h11.Request(method=request.method, target=path, headers=headers), self._client.body()
        )
        status, headers = reply.status_code, end_to_end(reply)
        if isinstance(reply, h11.Response):
            upstream.pass_reply(
                h11.Response(status_code=status, headers=headers, reason=reply.reason)
            )
            return
        headers += _upgrade(reply)
        self._client.send(
            h11.InformationalResponse(status_code=status, headers=headers, reason=reply.reason)
        )
        early = self._client.talk.trailing_data[0], upstream.talk.trailing_data[0]
        relay(self._workers, self._client.link, upstream.link, upstream.tally, *early)

    def _open(self, origin: Origin) -> Upstream:
        self._hang_up()
        way, tally = self._egress.admit(origin.host, origin.port, "https" if origin.tls else "http")
        if way.proxy and not origin.tls:
            # Many proxies tunnel only to port 443, so plain HTTP is handed over as it is.
            self._far = self._dial.connect_to_proxy(way.proxy)
            self._proxy_headers = way.proxy.headers()
        else:
            self._far, self._proxy_headers = self._dial.connect(way, tls=origin.tls), None
        self._origin = origin
        self._upstream = Upstream(self._far, origin.endpoint, tally, self._client)
        return self._upstream

    def _hang_up(self) -> None:
        if self._far is not None:
            self._workers.release(self._far)
        self._far = self._upstream = None


def _upgrade(message: h11.Request | h11.InformationalResponse) -> Headers:
    offers = [(b"Upgrade", value) for name, value in message.headers if name == b"upgrade"]
    return [(b"Connection", b"Upgrade"), *offers] if offers else []
