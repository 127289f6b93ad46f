"""Owns a gateway's threads and sockets, so that closing it ends them all."""

import select
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

# Only a name lookup cannot be interrupted. Its thread holds no socket and ends with the lookup.
_CLOSE_SECONDS = 2.0


class Workers:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._sockets: set[socket.socket] = set()
        self._threads: set[threading.Thread] = set()
        self.closing = threading.Event()
        # Where the child may have left bytes that have yet to reach their server.
        self.undelivered: set[socket.socket] = set()

    def start(self, work: Callable[[], None]) -> bool:
        """Runs `work` in a thread. False if the gateway is closing or no thread can be had."""
        thread = threading.Thread(target=work, name="sandbox-gateway", daemon=True)
        with self._lock:
            if self.closing.is_set():
                return False
            if len(self._threads) % 64 == 63:
                self._threads = {known for known in self._threads if known.is_alive()}
            try:
                thread.start()
            except RuntimeError:
                return False
            self._threads.add(thread)
        return True

    def own(self, link: socket.socket) -> socket.socket:
        """From now on `close` interrupts `link`. Its user must still `release` it."""
        with self._lock:
            if self.closing.is_set():
                link.close()
                raise ConnectionAbortedError("the run has ended")
            self._sockets.add(link)
        return link

    def release(self, link: socket.socket) -> None:
        # Under the lock, or `close` could shut down a number that has been reused.
        with self._lock:
            self._sockets.discard(link)
            self.undelivered.discard(link)
            link.close()

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSE_SECONDS
        with self._lock:
            self.closing.set()
            threads = list(self._threads)
        # Again and again, because a socket that has yet to connect does not notice.
        while threads and time.monotonic() < deadline:
            with self._lock:
                for link in self._sockets:
                    with suppress(OSError):
                        # Not the TLS socket's own method, which would drop its encryption.
                        socket.socket.shutdown(link, socket.SHUT_RDWR)
            threads[0].join(0.02)
            threads = [thread for thread in threads if thread.is_alive()]


def has_event(link: socket.socket, events: int, milliseconds: int | None = 0) -> bool:
    poller = select.poll()
    poller.register(link, events)
    return bool(poller.poll(milliseconds))


def receive_exactly(link: socket.socket, size: int, deadline: float) -> bytes:
    data = b""
    while len(data) < size:
        link.settimeout(max(deadline - time.monotonic(), 0.001))
        if not (part := link.recv(size - len(data))):
            raise ConnectionResetError("it closed the connection")
        data += part
    return data
