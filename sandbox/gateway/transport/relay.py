"""Copies bytes both ways between two sockets, in one thread and with bounded memory."""

import select
import socket
import struct
from contextlib import suppress

from sandbox.gateway.ledger import Tally
from sandbox.gateway.transport.sockets import Workers

# Just under the size at which malloc maps fresh pages for every read.
CHUNK = 120 * 1024


class _Flow:
    """One direction. It reads nothing more until what it holds has been written."""

    def __init__(self, source: socket.socket, sink: socket.socket, early: bytes) -> None:
        self.source, self.sink = source, sink
        self.held = memoryview(early)
        self.ended = False

    def step(self) -> int:
        """Moves what can be moved without waiting, and returns how many bytes that was."""
        try:
            if not self.held:
                self.held = memoryview(self.source.recv(CHUNK))
                if not self.held:
                    self.ended = True
                    with suppress(OSError):
                        self.sink.shutdown(socket.SHUT_WR)
                    return 0
        except BlockingIOError:
            return 0
        try:
            moved = self.sink.send(self.held, socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return 0
        except ConnectionError:
            # The other direction may still hold the sink's last words.
            self.ended = True
            return 0
        self.held = self.held[moved:]
        return moved


def relay(
    workers: Workers,
    client: socket.socket,
    upstream: socket.socket,
    tally: Tally,
    early_up: bytes = b"",
    early_down: bytes = b"",
) -> None:
    """Returns when both directions have ended. A half-close and a reset are passed on."""
    up, down = _Flow(client, upstream, early_up), _Flow(upstream, client, early_down)
    client.setblocking(False)
    upstream.setblocking(False)
    workers.undelivered.add(client)
    try:
        while flows := [flow for flow in (up, down) if not flow.ended]:
            for flow in _ready(flows):
                moved = flow.step()
                if flow is up:
                    tally.add(sent=moved)
                    if up.ended:
                        workers.undelivered.discard(client)
                else:
                    tally.add(received=moved)
    except OSError:
        reset(client)
        reset(upstream)


def reset(link: socket.socket) -> None:
    """Makes the coming close an error for the peer, so that it is not taken for a whole reply."""
    with suppress(OSError):
        link.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _ready(flows: list[_Flow]) -> list[_Flow]:
    wanted = [
        (flow.sink.fileno(), select.POLLOUT) if flow.held else (flow.source.fileno(), select.POLLIN)
        for flow in flows
    ]
    masks: dict[int, int] = {}
    for descriptor, event in wanted:
        masks[descriptor] = masks.get(descriptor, 0) | event
    poller = select.poll()
    for descriptor, mask in masks.items():
        poller.register(descriptor, mask)
    happened = dict(poller.poll())
    return [
        flow
        for flow, (descriptor, event) in zip(flows, wanted, strict=True)
        if happened.get(descriptor, 0) & (event | select.POLLHUP | select.POLLERR)
    ]
