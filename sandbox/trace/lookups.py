"""The name server inside a run. It resolves nothing, and tells the record what was asked for."""

import socket
from contextlib import suppress

from sandbox.grant import primitives as p
from sandbox.grant.excess import holds
from sandbox.grant.model import Grant
from sandbox.trace.usage import Usage

_HEADER = 12
_BY_PROXY = "it is granted, but the program looked it up itself; it has to use the proxy variables"


def answer(descriptor: int, grant: Grant, usage: Usage) -> None:
    """Says "no such name" to one query."""
    from sandbox.grant import endpoints

    server = socket.socket(fileno=descriptor)
    with suppress(OSError, ValueError, IndexError):
        query, asker = server.recvfrom(512, socket.MSG_DONTWAIT)
        labels, at = [], _HEADER
        while size := query[at]:
            labels.append(query[at + 1 : at + 1 + size].decode("ascii"))
            at += size + 1
        flags, counts = b"\x81\x83", b"\0\1" + bytes(6)
        server.sendto(
            query[:2] + flags + counts + query[_HEADER : at + 5], socket.MSG_DONTWAIT, asker
        )
        asks_for_address = query[at + 1 : at + 3] in (b"\0\x01", b"\0\x1c")
        name = endpoints.normalise(".".join(labels))
        if asks_for_address and holds(grant, p.ENDPOINT, name):
            usage.denied.add(p.ENDPOINT, name, "network", None, _BY_PROXY)
        elif asks_for_address:
            usage.denied.add(p.ENDPOINT, name, "network", {p.ENDPOINT: [name]})
    server.detach()
