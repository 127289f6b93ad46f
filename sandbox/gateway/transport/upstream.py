"""The far side of an HTTP connection: sends a request on, and passes its reply back."""

import select
import socket
import time
from collections.abc import Iterable
from typing import Protocol

import h11

from sandbox.gateway.ledger import Tally
from sandbox.gateway.problems import Problem
from sandbox.gateway.transport.client import IDLE_SECONDS, Client, Headers
from sandbox.gateway.transport.relay import CHUNK
from sandbox.gateway.transport.sockets import has_event

# For the reply to start; the model SDKs wait as long. Once it has, it may take any time.
REPLY_SECONDS = 600.0
# A child that has closed its sending side may be gone, or may still be waiting.
LINGER_SECONDS = 30.0
_MAX_HEAD = 256 * 1024
_ONE_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization proxy-authenticate "
    b"te trailer upgrade expect host".split()
)
_FRAMING = frozenset((b"content-length", b"transfer-encoding"))


class BodyFilter(Protocol):
    def feed(self, data: bytes) -> bytes:
        """What may be passed on now."""

    def finish(self) -> bytes:
        """What was held back, once the body is complete."""


def end_to_end(message: h11.Request | h11.Response | h11.InformationalResponse) -> Headers:
    """The message's headers, less those that concern only the connection that it came on."""
    headers = message.headers.raw_items()
    listed = {
        word.strip()
        for name, value in headers
        if name.lower() == b"connection"
        for word in value.lower().split(b",")
    }
    dropped = _ONE_HOP | (listed - _FRAMING)
    return [(name, value) for name, value in headers if name.lower() not in dropped]


class Upstream:
    """One connection to `what`, kept for as long as the child keeps its own."""

    def __init__(self, link: socket.socket, what: str, tally: Tally, client: Client) -> None:
        self.link = link
        self.talk = h11.Connection(h11.CLIENT, max_incomplete_event_size=_MAX_HEAD)
        self.tally = tally
        self._what = what
        self._client = client
        self._reused = False

    def renew(self) -> bool:
        """Readies it for another request. False if the other end has closed it."""
        is_done = self.talk.our_state is self.talk.their_state is h11.DONE
        if not is_done or self.talk.trailing_data[0] or has_event(self.link, select.POLLIN):
            return False
        self.talk.start_next_cycle()
        self._reused = True
        return True

    def ask(
        self, request: h11.Request, body: Iterable[bytes]
    ) -> h11.Response | h11.InformationalResponse:
        """The head of the reply. It is informational only for a switch of protocols."""
        self.link.settimeout(IDLE_SECONDS)
        if self._send(request) and all(self._send(h11.Data(data=data)) for data in body):
            self._send(h11.EndOfMessage())
        deadline = time.monotonic() + REPLY_SECONDS
        while True:
            event = self._event()
            if event is h11.NEED_DATA:
                self._receive(deadline)
            elif isinstance(event, h11.Response) or (
                isinstance(event, h11.InformationalResponse) and event.status_code == 101
            ):
                return event
            elif not isinstance(event, h11.InformationalResponse):
                raise Problem(502, f"{self._what} closed the connection without a reply")

    def pass_reply(self, head: h11.Response, *filters: BodyFilter) -> None:
        """Streams the reply to the child. What arrived together leaves in one write."""
        ready: list[h11.Event] = [head]
        while not isinstance(event := self._event(), h11.EndOfMessage):
            if isinstance(event, h11.Data):
                data = event.data
                for each in filters:
                    data = each.feed(data)
                ready += [h11.Data(data=data)] if data else []
            else:
                self._client.send(*ready)
                ready = []
                self._receive(None)
        rest = b""
        for each in filters:
            rest = each.feed(rest) + each.finish()
        self._client.send(*ready, *([h11.Data(data=rest)] if rest else []), h11.EndOfMessage())

    def _send(self, event: h11.Event) -> bool:
        """False if it has stopped listening, which a server does when it answers early."""
        if data := self.talk.send(event):
            try:
                self.link.sendall(data)
            except TimeoutError:
                raise Problem(504, f"{self._what} stopped reading the request") from None
            except OSError:
                self.talk.send_failed()
                return False
            self.tally.add(sent=len(data))
        return True

    def _event(self) -> object:
        try:
            return self.talk.next_event()
        except h11.RemoteProtocolError:
            unread, closed = self.talk.trailing_data
            if closed and not unread and self._client.talk.our_state is h11.SEND_RESPONSE:
                if self._reused:
                    # It timed out the idle connection just now. Clients know to retry that.
                    raise ConnectionResetError from None
                raise Problem(502, f"{self._what} closed the connection early") from None
            # h11's message quotes the reply, which may echo a credential.
            raise Problem(502, f"{self._what} did not reply in valid HTTP/1.1") from None

    def _receive(self, deadline: float | None) -> None:
        # CHUNK is larger than a TLS record, so nothing waits unseen inside the TLS layer.
        poller = select.poll()
        poller.register(self.link, select.POLLIN)
        poller.register(self._client.link, select.POLLRDHUP)
        wait = None if deadline is None else max(deadline - time.monotonic(), 0) * 1000
        happened = dict(poller.poll(wait))
        if happened and self.link.fileno() not in happened:
            poller.modify(self._client.link, 0)
            happened = dict(poller.poll(LINGER_SECONDS * 1000))
            if self.link.fileno() not in happened:
                raise ConnectionResetError
        try:
            if not happened:
                raise TimeoutError
            data = self.link.recv(CHUNK)
        except TimeoutError:
            raise Problem(504, f"{self._what} did not reply in time") from None
        except OSError as error:
            if self._client.talk.our_state is not h11.SEND_RESPONSE:
                raise Problem(502, f"{self._what} broke off: {error.strerror}") from None
            data = b""
        self.tally.add(received=len(data))
        self.talk.receive_data(data)
