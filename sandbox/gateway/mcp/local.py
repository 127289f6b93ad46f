"""An MCP server that has a command, on stdin and stdout of a confined run of its own.

As outside, each session has a server to itself. Requests without a session share one.
"""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import Any, NamedTuple

from sandbox.errors import Refused
from sandbox.gateway.ledger import Tally
from sandbox.gateway.mcp import messages
from sandbox.gateway.mcp.messages import Event, Message, Sending, member
from sandbox.gateway.problems import Problem
from sandbox.gateway.service_listener import ServiceListener
from sandbox.gateway.transport.client import IDLE_SECONDS, Client
from sandbox.gateway.transport.links import CHUNK, Abandoned, Link, Links

MAX_SESSIONS = 16
_LAST_WORDS = 600
_SUBSCRIPTION = f"{messages.META}subscriptionId"


class Started(NamedTuple):
    """`ended` gets the words for how the server ended. `stop` lets it end, and soon makes it."""

    ended: "Future[str]"
    stop: Callable[[], None]


# Takes the service's name, its secret, and three descriptors that it closes. Raises Refused.
Starter = Callable[[str, str | None, list[int]], Started]


class LocalReply:
    """The messages for one of the child's requests, as they come."""

    def __init__(self, server: "_Process", request: Message | None = None) -> None:
        self.status, self.is_stream = 200, True
        self.session: str | None = None
        self.request, self._server = request, server
        self.link: Link | None = None
        self.token: Any = None
        self._ready: deque[tuple[Message, int]] = deque()
        self._size, self._has_ended = 0, False

    def put(self, message: Message, size: int, *, is_last: bool = False) -> None:
        # What a child does not read must not fill the launcher.
        if is_last or self._size + size <= messages.MAX_FROM_SERVER:
            self._ready.append((message, size))
            self._size += size
        self._has_ended |= is_last
        self._wake()

    def end(self) -> None:
        self._has_ended = True
        self._wake()

    async def wait(self) -> None:
        while self.link and not (self._ready or self._has_ended):
            if self.link.has_left():
                raise Abandoned
            await self.link.changed(None)

    async def next(self) -> Event | None:
        await self.wait()
        if not self._ready:
            return None
        message, size = self._ready.popleft()
        self._size -= size
        return Event(message)

    def close(self) -> None:
        self.link = None
        self._server.forget(self)

    @property
    def is_one_message(self) -> bool:
        return self._has_ended and len(self._ready) == 1

    def _wake(self) -> None:
        if self.link and self.link.on_change:
            self.link.on_change()


class LocalServer:
    def __init__(self, listener: ServiceListener, links: Links, start: Starter) -> None:
        self._listener, self._links, self._start = listener, links, start
        # The least recently used comes first.
        self._processes: dict[str | None, _Process] = {}

    def knows(self, session: str) -> bool:
        return session in self._processes and not self._processes[session].has_ended

    async def send(self, sending: Sending, client: Client, tally: Tally) -> LocalReply:
        message, session = sending.message, sending.session
        if message and message.get("method") == "initialize" and session is None:
            session = os.urandom(16).hex()
            # A client that has probed for a later revision goes on with the same server.
            if (probed := self._processes.get(None)) and probed.is_unused:
                self._processes[session] = self._processes.pop(None)
        elif session is None and message is None:
            raise Problem(405, f"{sending.method} needs the Mcp-Session-Id that `initialize` gave")
        elif session is not None and not self.knows(session):
            raise Problem(404, "this session has ended; send `initialize` again")
        process = self._processes[session] = self._process(session, tally)
        process.is_shared, process.tally = session is None, tally
        sending.on_leaving()
        if sending.method == "GET":
            return process.listen(client.link)
        if message is None:
            self._processes.pop(session).stop()
            reply = _empty(process, 200)
        else:
            reply = await process.send(message, client.link)
        reply.session = session
        return reply

    def hang_up(self, client: Client) -> None:
        """A server outlasts the child's connections, unless they were cut by `revoke`."""
        while self._processes and self._listener.permits.is_revoked:
            self._processes.popitem()[1].stop()

    def _process(self, session: str | None, tally: Tally) -> "_Process":
        if (process := self._processes.pop(session, None)) and not process.has_ended:
            return process
        self._processes = {key: one for key, one in self._processes.items() if not one.has_ended}
        if len(self._processes) >= MAX_SESSIONS:
            # A client that crashes never ends its session.
            idle = [key for key, one in self._processes.items() if one.is_idle]
            if not idle:
                raise Problem(503, f"past the limit of {MAX_SESSIONS} sessions at once; end one")
            self._processes.pop(idle[0]).stop()
        tally.connections += 1
        return _Process(self._listener, self._links, self._start, tally)


class _Process:
    """Requests get ids of its own, since two clients may have chosen the same."""

    def __init__(
        self, listener: ServiceListener, links: Links, start: Starter, tally: Tally
    ) -> None:
        self._listener, self.tally = listener, tally
        self.is_shared = self.has_ended = self._has_served = self._was_stopped = False
        pairs = [socket.socketpair() for _ in range(3)]
        self._stdin, self._stdout, self._stderr = (Link(links, near) for near, _ in pairs)
        try:
            secret = listener.secret.value if listener.secret else None
            self._started = start(listener.name, secret, [far.detach() for _, far in pairs])
        except Refused as refusal:
            self._close_links()
            raise Problem(503, f"the server of {listener.name} cannot start: {refusal}") from None
        self._waiting: dict[int, LocalReply] = {}
        self._unasked = LocalReply(self)
        self._ids, self._writing, self._said = count(1), asyncio.Lock(), b""
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_background(self._serve())

    @property
    def is_idle(self) -> bool:
        return not self._waiting and self._unasked.link is None

    @property
    def is_unused(self) -> bool:
        return self.is_idle and not self._has_served

    def listen(self, link: Link) -> LocalReply:
        if self._unasked.link:
            raise Problem(409, "this session has a stream open already")
        self._unasked.link = link
        return self._unasked

    async def send(self, message: Message, link: Link) -> LocalReply:
        if not messages.is_request(message):
            if message.get("method") != "notifications/cancelled" or self._cancel(message):
                await self._write(message)
            return _empty(self, 202)
        own = next(self._ids)
        reply = self._waiting[own] = LocalReply(self, message)
        reply.link, meta = link, member(message, "params", "_meta")
        if "progressToken" in meta:
            reply.token = own if self.is_shared else meta["progressToken"]
            params = message["params"] | {"_meta": meta | {"progressToken": reply.token}}
            message = message | {"params": params}
        try:
            await self._write(message | {"id": own})
            await reply.wait()
        except BaseException:
            reply.close()
            raise
        reply.is_stream = not reply.is_one_message
        return reply

    def forget(self, reply: LocalReply) -> None:
        for own in [own for own, one in self._waiting.items() if one is reply]:
            del self._waiting[own]
            # Without a session, hanging up is how a client cancels.
            if messages.is_stateless(reply.request) and not self.has_ended:
                notice = {"method": "notifications/cancelled", "params": {"requestId": own}}
                self._in_background(self._write({"jsonrpc": "2.0"} | notice))

    def stop(self) -> None:
        self.has_ended = self._was_stopped = True
        with suppress(OSError):
            self._stdin.socket.shutdown(socket.SHUT_WR)
        self._started.stop()

    def _cancel(self, notice: Message) -> bool:
        params = member(notice, "params")
        for own, reply in self._waiting.items():
            if member(reply.request).get("id") == params.get("requestId"):
                params["requestId"] = own
                self._waiting.pop(own).end()
                return True
        return False

    async def _write(self, message: Message) -> None:
        """If the server has gone, `_serve` tells those that wait."""
        data = messages.encoded(message) + b"\n"
        async with self._writing:
            try:
                await self._stdin.send(data, IDLE_SECONDS)
                self.tally.sent += len(data)
            except OSError:
                self._started.stop()
            except asyncio.CancelledError:
                # Half a line would spoil the next.
                self.stop()
                raise

    async def _serve(self) -> None:
        try:
            await asyncio.gather(self._read_messages(), self._read_errors())
            how = await asyncio.wrap_future(self._started.ended)
        finally:
            self.has_ended = True
            self._close_links()
            self._started.stop()
        name, said = self._listener.name, " ".join(self._said.decode(errors="replace").split())
        if not self._was_stopped:
            self._listener.ledger.deny(
                self._listener.permits.first_held, f"{name}: its server", hint=how
            )
        self._fail_all(f"the server of {name} has ended: {how}" + f"; it said: {said}" * bool(said))
        self._unasked.end()

    async def _read_errors(self) -> None:
        mask = self._listener.mask()
        with suppress(OSError):
            while data := await self._stderr.receive(CHUNK, None):
                self._said = (self._said + mask.feed(data))[-_LAST_WORDS:]

    async def _read_messages(self) -> None:
        line, is_too_long = bytearray(), False
        with suppress(OSError):
            while data := await self._stdout.receive(CHUNK, None):
                self.tally.received += len(data)
                *ends, rest = data.split(b"\n")
                for end in ends:
                    if not is_too_long and (message := messages.from_server(bytes(line + end))):
                        self._deliver(message, len(line) + len(end))
                    line, is_too_long = bytearray(), False
                line += b"" if is_too_long else rest
                if len(line) > messages.MAX_FROM_SERVER:
                    line, is_too_long = bytearray(), True
                    self._fail_all(f"the server of {self._listener.name} {messages.TOO_LARGE}")
        self._started.stop()

    def _deliver(self, message: Message, size: int) -> None:
        carrier = member(message, "params" if "method" in message else "result")
        meta = member(carrier, "_meta")
        listening = self._reply_for(meta.get(_SUBSCRIPTION))
        if listening:
            meta[_SUBSCRIPTION] = member(listening.request)["id"]
        if "method" in message:
            (listening or self._addressee(carrier)).put(message, size)
        elif reply := self._reply_for(message.get("id")):
            del self._waiting[message["id"]]
            self._has_served |= "result" in message
            reply.put(message | {"id": member(reply.request)["id"]}, size, is_last=True)

    def _reply_for(self, own: Any) -> LocalReply | None:
        return self._waiting.get(own) if type(own) is int else None

    def _addressee(self, params: Message) -> LocalReply:
        """Only progress says what it is about. The rest goes with the latest request, if any."""
        waiting = [
            one
            for one in self._waiting.values()
            if member(one.request)["method"] != "subscriptions/listen"
        ]
        for reply in waiting if "progressToken" in params else ():
            if reply.token is not None and reply.token == params["progressToken"]:
                params["progressToken"] = member(reply.request, "params", "_meta")["progressToken"]
                return reply
        return waiting[-1] if waiting else self._unasked

    def _fail_all(self, why: str) -> None:
        while self._waiting:
            reply = self._waiting.popitem()[1]
            failure = messages.error(member(reply.request)["id"], messages.INTERNAL_ERROR, why)
            reply.put(failure, 0, is_last=True)

    def _in_background(self, work: Any) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def _close_links(self) -> None:
        for link in (self._stdin, self._stdout, self._stderr):
            if link.on_change:
                link.on_change()
            link.close()


def _empty(process: _Process, status: int) -> LocalReply:
    reply = LocalReply(process)
    reply.status, reply.is_stream = status, False
    reply.end()
    return reply
