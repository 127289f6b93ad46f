"""The child's side of an HTTP connection: its requests, within limits, and the answers to it."""

import json
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus

import h11

from sandbox.gateway.problems import Problem
from sandbox.gateway.transport import fields
from sandbox.gateway.transport.fields import Headers
from sandbox.gateway.transport.links import CHUNK, Link

MAX_HEAD = 64 * 1024
HEAD_SECONDS = 30.0
IDLE_SECONDS = 600.0
# Closing on unread input resets the connection, and the child would never see why.
_DRAIN_SECONDS = 2.0
_ERROR_TYPES = {402: "budget_exhausted", 403: "permission_error", 400: "invalid_request_error"}
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


class Client:
    def __init__(self, link: Link, *, errors_in_json: bool = False) -> None:
        self.link = link
        self.talk = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
        # Those of the request, once its body has been read.
        self.trailers: Headers = []
        self._errors_in_json = errors_in_json
        self._head: h11.Request | None = None

    @property
    def speaks_http_1_1(self) -> bool:
        """An older client takes neither interim replies nor trailers."""
        return (self.talk.their_http_version or b"") >= b"1.1"

    async def serve(self, handle: Callable[[h11.Request], Awaitable[None]]) -> None:
        """Passes each request to `handle`, until the connection cannot carry another."""
        try:
            wait = HEAD_SECONDS
            while request := await self._request(wait):
                await handle(request)
                if not self.talk.our_state is self.talk.their_state is h11.DONE:
                    if self.talk.their_state is h11.SEND_BODY:
                        await self._drain()
                    return
                self.talk.start_next_cycle()
                wait = IDLE_SECONDS
        except Problem as problem:
            await self._answer(problem)

    async def next_data(self) -> bytes:
        """The next part of the request's body. Empty at its end."""
        if self.talk.they_are_waiting_for_100_continue:
            await self.inform(100, [])
        while self._head and self.talk.their_state is h11.SEND_BODY:
            event = self._event()
            if event is h11.NEED_DATA:
                await self._receive(time.monotonic() + IDLE_SECONDS, "body")
            elif isinstance(event, h11.Data):
                return event.data
            elif isinstance(event, h11.EndOfMessage):
                self.trailers = fields.trailers(event, self._head)
        return b""

    async def inform(self, status: int, headers: Headers) -> None:
        if self.speaks_http_1_1:
            reason = _PHRASES.get(status, "")
            await self.send(
                h11.InformationalResponse(status_code=status, headers=headers, reason=reason)
            )

    async def send(self, *events: h11.Event) -> None:
        # A child that reads slowly holds back its own reply, as it would outside.
        await self.link.send(b"".join([self.talk.send(event) or b"" for event in events]))

    async def _request(self, wait: float) -> h11.Request | None:
        self._head = None
        size = len(self.talk.trailing_data[0])
        if not size:
            try:
                size = await self._receive(time.monotonic() + wait, "head")
            except Problem:
                return None
        deadline = time.monotonic() + HEAD_SECONDS
        while (event := self._event()) is h11.NEED_DATA:
            size += await self._receive(deadline, "head")
        if not isinstance(event, h11.Request):
            return None
        self._head = event
        # h11 lets a longer head pass if it arrives in one piece.
        if size > MAX_HEAD and size - len(self.talk.trailing_data[0]) > MAX_HEAD:
            raise _too_large()
        if fields.FRAMING.issubset([name.lower() for name, _ in event.headers.raw_items()]):
            raise Problem(400, "a request may not have both Content-Length and Transfer-Encoding")
        return event

    def _event(self) -> object:
        try:
            return self.talk.next_event()
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise _too_large() from None
            raise Problem(400, f"not a valid HTTP/1.1 request: {str(error)[:200]}") from None

    async def _receive(self, deadline: float, part: str) -> int:
        try:
            data = await self.link.receive(CHUNK if part == "body" else MAX_HEAD, deadline)
        except TimeoutError:
            raise Problem(408, f"the request's {part} stalled before it was complete") from None
        self.talk.receive_data(data)
        return len(data)

    async def _answer(self, problem: Problem) -> None:
        if self.talk.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            self.link.reset()
            return
        words = f"sandbox: {problem}"
        # For a refused tunnel, most clients show only the status line.
        reason = ascii(words[:400])[1:-1].replace("\\'", "'")
        kind, body = "text/plain; charset=utf-8", f"{words}\n"
        if self._errors_in_json:
            error = {"type": _ERROR_TYPES.get(problem.status, "api_error"), "message": words}
            kind, body = "application/json", json.dumps({"type": "error", "error": error})
        data = body.encode(errors="replace")
        headers = [("Content-Type", kind), ("Content-Length", str(len(data)))]
        if problem.status < 500 and problem.status != 408:
            headers.append(("X-Should-Retry", "false"))
        headers.append(("Connection", "close"))
        is_head = self._head and self._head.method == b"HEAD"
        await self.send(
            h11.Response(status_code=problem.status, headers=headers, reason=reason),
            h11.Data(data=b"" if is_head else data),
        )
        await self._drain()

    async def _drain(self) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        with suppress(OSError):
            self.link.socket.shutdown(socket.SHUT_WR)
            while time.monotonic() < deadline and await self.link.receive(CHUNK, deadline):
                pass


def _too_large() -> Problem:
    return Problem(431, f"the request's head is larger than the limit of {MAX_HEAD // 1024} KiB")
