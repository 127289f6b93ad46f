"""Messages, with descriptors, between the launcher and its own helper processes.

Both ends are ours, and no child's code ever holds one, so `marshal` is safe here.
"""

from __future__ import annotations

import _socket
import marshal
import os

from sandbox.wire import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_STREAM, 0, descriptor)
        os.set_inheritable(descriptor, False)

    @classmethod
    def pair(cls) -> tuple[Channel, int]:
        near, far = _socket.socketpair()
        return cls(near.detach()), far.detach()

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, *message: object, descriptors: Sequence[int] = ()) -> None:
        frames.send(self._socket, marshal.dumps(message), descriptors)  # type: ignore[arg-type]

    def receive(self) -> tuple[Any, list[int]]:
        """The next message, or `("closed",)` once the other end is gone."""
        payload, descriptors = frames.receive(self._socket, 2**31)
        return (("closed",) if payload is None else marshal.loads(payload)), descriptors

    def close(self) -> None:
        self._socket.close()
