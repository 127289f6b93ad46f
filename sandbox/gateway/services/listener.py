"""A service's listener: judges each request, adds the credential, and cleans the reply."""

import re
import socket
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from threading import Semaphore

import h11

from sandbox.gateway.ledger import Ledger
from sandbox.gateway.metering.meter import Charge, Meter
from sandbox.gateway.metering.model_calls import ModelCall, api_of, read_call
from sandbox.gateway.metering.usage import UsageReader
from sandbox.gateway.problems import Problem
from sandbox.gateway.services.credentials import Mask, Secret
from sandbox.gateway.services.model import Service
from sandbox.gateway.services.patterns import Target, parse_target
from sandbox.gateway.services.permits import Permits
from sandbox.gateway.transport import dialer
from sandbox.gateway.transport.client import Client, Headers
from sandbox.gateway.transport.dialer import Dialer, Way
from sandbox.gateway.transport.sockets import Workers
from sandbox.gateway.transport.upstream import BodyFilter, Upstream, end_to_end
from sandbox.grant.primitives import BUDGET

MAX_MODEL_REQUEST = 32 * 1024 * 1024
# A request to a model is held in the launcher's memory, so only a few large ones run at once.
_LARGE_REQUEST = 512 * 1024
_LARGE_AT_ONCE = 16
# The child's own logins, and headers by which a server would take another method or path.
_NOT_SENT = frozenset(
    b"authorization x-api-key api-key cookie accept-encoding forwarded x-forwarded-host "
    b"x-forwarded-prefix x-forwarded-uri x-http-method x-http-method-override x-method-override "
    b"x-original-method x-original-uri x-original-url x-rewrite-url".split()
)
# A session cookie is as good as the credential that earned it.
_NOT_RETURNED = frozenset(b"set-cookie authorization alt-svc".split())
_FRAMING = (b"content-length", b"transfer-encoding")


@dataclass(frozen=True)
class ServiceListener:
    """`url` is the listener's own origin, as the child sees it."""

    name: str
    url: str
    service: Service
    secret: Secret | None
    permits: Permits
    meter: Meter
    ledger: Ledger
    large_requests: Semaphore = field(default_factory=lambda: Semaphore(_LARGE_AT_ONCE))


class ServiceConnection:
    """One connection from the child to a service's listener."""

    def __init__(
        self, link: socket.socket, listener: ServiceListener, dial: Dialer, workers: Workers
    ) -> None:
        self._client = Client(link, errors_in_json=listener.service.kind != "http")
        self._listener, self._dial, self._workers = listener, dial, workers
        self._origin = listener.service.origin
        self._upstream: Upstream | None = None

    def serve(self) -> None:
        try:
            self._client.serve(self._handle)
        finally:
            self._hang_up()

    def _handle(self, request: h11.Request) -> None:
        listener, method = self._listener, request.method.decode()
        try:
            target = parse_target(request.target.decode().removeprefix(listener.url))
        except ValueError as error:
            raise Problem(400, str(error)) from None
        primitive = listener.permits.admit(method, target)
        call = charge = None
        with ExitStack() as afterwards:
            if listener.service.kind == "http":
                charge = listener.meter.reserve_request(primitive)
            elif method == "POST" and (api := api_of(target.path)):
                call = read_call(api, self._whole_body(afterwards), listener.service)
                listener.meter.check(call)
                if api != "count":
                    charge = listener.meter.reserve(call, self._client.has_left)
            elif method not in ("GET", "HEAD", "DELETE", "OPTIONS"):
                listener.meter.check_opaque(f"{method} {target.path[:200]}")
                charge = listener.meter.reserve_call()
            if not charge and primitive != BUDGET:
                charge = listener.meter.reserve_request(primitive)
            if charge:
                afterwards.callback(listener.meter.settle, charge)
            self._forward(request, target, primitive, call, charge)

    def _whole_body(self, afterwards: ExitStack) -> bytes:
        body = bytearray()
        for data in self._client.body():
            if len(body) <= _LARGE_REQUEST < len(body) + len(data):
                while not self._listener.large_requests.acquire(timeout=0.05):
                    if self._client.has_left():
                        raise ConnectionResetError
                afterwards.callback(self._listener.large_requests.release)
            body += data
            if len(body) > MAX_MODEL_REQUEST:
                raise Problem(413, "a request to a model is limited to 32 MiB")
        return bytes(body)

    def _forward(
        self,
        request: h11.Request,
        target: Target,
        primitive: str,
        call: ModelCall | None,
        charge: Charge | None,
    ) -> None:
        headers = self._request_headers(request)
        body: Iterable[bytes] = self._client.body()
        if call:
            encoded = call.encoded(charge.reply_tokens if charge else None)
            headers = _without(headers, (*_FRAMING, b"content-type", b"content-encoding"))
            headers += [(b"Content-Type", b"application/json")]
            headers, body = [*headers, (b"Content-Length", b"%d" % len(encoded))], [encoded]
        path = target.path + (f"?{target.query}" if target.query else "")
        upstream = self._connected(primitive)
        if charge:
            charge.sent = True
        reply = upstream.ask(h11.Request(method=request.method, target=path, headers=headers), body)

        mask = Mask(self._listener.secret.spellings if self._listener.secret else ())
        headers = self._reply_headers(end_to_end(reply), mask)
        filters: list[BodyFilter] = [mask]
        if call and charge and charge.prices:
            streamed = b"event-stream" in dict(reply.headers).get(b"content-type", b"").lower()
            charge.reader = UsageReader(
                streamed=streamed, hide=call.lacks_stream_usage, has_output=call.api != "embeddings"
            )
            filters.insert(0, charge.reader)
            headers = _without(headers, _FRAMING) if streamed else headers
        reason = mask.whole(reply.reason)
        upstream.pass_reply(
            h11.Response(status_code=reply.status_code, headers=headers, reason=reason), *filters
        )

    def _request_headers(self, request: h11.Request) -> Headers:
        added = [(b"host", self._origin.authority.encode())]
        # Uncompressed, so that the reply can be searched for the secret and for its usage.
        added.append((b"accept-encoding", b"identity"))
        if self._listener.secret:
            added.append(self._listener.secret.header)
        return added + _without(end_to_end(request), _NOT_SENT | {name for name, _ in added})

    def _reply_headers(self, headers: Headers, mask: Mask) -> Headers:
        """Links that lead back to the service are turned to its listener."""
        own = re.escape(self._origin.url.encode()) + rb"(?=[/?>]|$)"
        cleaned = []
        for name, value in _without(headers, _NOT_RETURNED):
            if name.lower() in (b"location", b"content-location", b"link"):
                value = re.sub(own, self._listener.url.encode(), value)
            cleaned.append((mask.whole(name), mask.whole(value)))
        return cleaned

    def _connected(self, primitive: str) -> Upstream:
        listener, origin = self._listener, self._origin
        listener.ledger.use(primitive, listener.name)
        tally = listener.ledger.tally(primitive, listener.name)
        if self._upstream is None or not self._upstream.renew():
            self._hang_up()
            tally.add(connections=1)
            proxy = self._dial.proxy_for(
                "https" if origin.tls else "http", origin.host, origin.port
            )
            # The operator chose this address, so it may be a private one.
            way = Way(origin.host, origin.port, () if proxy else dialer.resolve(origin.host), proxy)
            link = self._dial.connect(way, tls=origin.tls)
            self._upstream = Upstream(link, f"the service {listener.name}", tally, self._client)
        self._upstream.tally = tally
        return self._upstream

    def _hang_up(self) -> None:
        if self._upstream is not None:
            self._workers.release(self._upstream.link)
        self._upstream = None


def _without(headers: Headers, names: Iterable[bytes]) -> Headers:
    # CGI-style servers read `_` as `-`.
    dropped = {name.replace(b"_", b"-") for name in names}
    return [pair for pair in headers if pair[0].lower().replace(b"_", b"-") not in dropped]
