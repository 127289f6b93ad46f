"""Copies bytes both ways between two links, with bounded memory."""

import socket
from contextlib import suppress

from sandbox.gateway.ledger import Tally
from sandbox.gateway.transport.links import CHUNK, TURN, Link


class _Flow:
    """One direction. It reads nothing more until what it holds has been written."""

    def __init__(self, source: Link, sink: Link, early: bytes) -> None:
        self.source, self.sink = source, sink
        self.held = memoryview(early)
        self.ended = self.has_more = False

    def move(self) -> int:
        """Moves what can be moved in one turn, and returns how many bytes that was."""
        moved = 0
        for _ in range(TURN):
            if not self.held:
                try:
                    self.held = memoryview(self.source.socket.recv(CHUNK))
                except BlockingIOError:
                    return moved
                if not self.held:
                    self.ended = True
                    with suppress(OSError):
                        self.sink.socket.shutdown(socket.SHUT_WR)
                    return moved
            try:
                sent = self.sink.socket.send(self.held, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                self.sink.watch_writing()
                return moved
            except ConnectionError:
                # The other direction may still hold the sink's last words.
                self.ended = True
                return moved
            self.held, moved = self.held[sent:], moved + sent
        self.has_more = True
        return moved


async def relay(
    client: Link, upstream: Link, tally: Tally, early_up: bytes = b"", early_down: bytes = b""
) -> None:
    """Returns when both directions have ended. A half-close and a reset are passed on."""
    up, down = _Flow(client, upstream, early_up), _Flow(upstream, client, early_down)
    links = client.links
    finished = links.loop.create_future()

    def step(*flows: _Flow) -> None:
        if finished.done():
            return
        try:
            for flow in flows:
                if not flow.ended and not flow.has_more:
                    move(flow)
        except OSError:
            client.reset()
            upstream.reset()
            up.ended = down.ended = True
        if up.ended and (down.ended or client.is_broken):
            finished.set_result(None)

    def move(flow: _Flow) -> None:
        if flow is down:
            tally.received += down.move()
        else:
            tally.sent += up.move()
            if up.ended:
                links.undelivered.discard(client)
                client.keep_alive(5)
        if flow.has_more:
            links.loop.call_soon(next_turn, flow)

    def next_turn(flow: _Flow) -> None:
        flow.has_more = False
        step(flow)

    # Straight from the loop's callback: waking a task for each read would double its cost.
    client.on_change = lambda: step(up, down) if down.held else step(up)
    upstream.on_change = lambda: step(down, up) if up.held else step(down)
    links.undelivered.add(client)
    try:
        step(up, down)
        await finished
    finally:
        client.on_change = upstream.on_change = None
