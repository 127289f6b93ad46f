"""The child's side of an HTTP connection: its requests, within limits, and the answers to it."""

import json
import select
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

import h11

from sandbox.gateway.problems import Problem
from sandbox.gateway.transport.relay import CHUNK, reset
from sandbox.gateway.transport.sockets import has_event

MAX_HEAD = 64 * 1024
HEAD_SECONDS = 30.0
IDLE_SECONDS = 600.0
# Closing on unread input resets the connection, and the child would never see why.
_DRAIN_SECONDS = 2.0
_ERROR_TYPES = {402: "budget_exhausted", 403: "permission_error", 400: "invalid_request_error"}

Headers = list[tuple[bytes, bytes]]


class Client:
    def __init__(self, link: socket.socket, *, errors_in_json: bool = False) -> None:
        self.link = link
        self.talk = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
        self._errors_in_json = errors_in_json
        self._method = b""

    def serve(self, handle: Callable[[h11.Request], None]) -> None:
        """Passes each request to `handle`, until the connection cannot carry another."""
        try:
            wait = HEAD_SECONDS
            while request := self._request(wait):
                handle(request)
                if not self.talk.our_state is self.talk.their_state is h11.DONE:
                    if self.talk.their_state is h11.SEND_BODY:
                        self._drain()
                    return
                self.talk.start_next_cycle()
                wait = IDLE_SECONDS
        except Problem as problem:
            self._answer(problem)

    def body(self) -> Iterator[bytes]:
        if self.talk.they_are_waiting_for_100_continue:
            self.send(h11.InformationalResponse(status_code=100, headers=[], reason="Continue"))
        while self.talk.their_state is h11.SEND_BODY:
            event = self._event()
            if event is h11.NEED_DATA:
                self._receive(IDLE_SECONDS, "body")
            elif isinstance(event, h11.Data):
                yield event.data

    def send(self, *events: h11.Event) -> None:
        self.write(b"".join([self.talk.send(event) or b"" for event in events]))

    def write(self, data: bytes) -> None:
        if data:
            # A child that reads slowly holds back its own reply, as it would outside.
            self.link.settimeout(None)
            self.link.sendall(data, socket.MSG_NOSIGNAL)

    def has_left(self) -> bool:
        return has_event(self.link, select.POLLRDHUP)

    def _request(self, wait: float) -> h11.Request | None:
        self._method = b""
        size = len(self.talk.trailing_data[0])
        if not size:
            try:
                size = self._receive(wait, "head")
            except Problem:
                return None
        deadline = time.monotonic() + HEAD_SECONDS
        while (event := self._event()) is h11.NEED_DATA:
            size += self._receive(deadline - time.monotonic(), "head")
        if not isinstance(event, h11.Request):
            return None
        self._method = event.method
        # h11 lets a longer head pass if it arrives in one piece.
        if size > MAX_HEAD and size - len(self.talk.trailing_data[0]) > MAX_HEAD:
            raise _too_large()
        if {b"content-length", b"transfer-encoding"} <= {name for name, _ in event.headers}:
            raise Problem(400, "a request may not have both Content-Length and Transfer-Encoding")
        return event

    def _event(self) -> object:
        try:
            return self.talk.next_event()
        except h11.RemoteProtocolError as error:
            if error.error_status_hint == 431:
                raise _too_large() from None
            raise Problem(400, f"not a valid HTTP/1.1 request: {str(error)[:200]}") from None

    def _receive(self, seconds: float, part: str) -> int:
        self.link.settimeout(max(seconds, 0.001))
        try:
            data = self.link.recv(CHUNK if part == "body" else MAX_HEAD)
        except TimeoutError:
            raise Problem(408, f"the request's {part} stalled before it was complete") from None
        self.talk.receive_data(data)
        return len(data)

    def _answer(self, problem: Problem) -> None:
        if self.talk.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            reset(self.link)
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
        self.send(
            h11.Response(status_code=problem.status, headers=headers, reason=reason),
            h11.Data(data=b"" if self._method == b"HEAD" else data),
        )
        self._drain()

    def _drain(self) -> None:
        deadline = time.monotonic() + _DRAIN_SECONDS
        with suppress(OSError):
            self.link.shutdown(socket.SHUT_WR)
            self.link.settimeout(_DRAIN_SECONDS)
            while time.monotonic() < deadline and self.link.recv(CHUNK):
                pass


def _too_large() -> Problem:
    return Problem(431, f"the request's head is larger than the limit of {MAX_HEAD // 1024} KiB")
