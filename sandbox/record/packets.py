"""Opens a packet, plain or signed."""

from typing import NamedTuple

from sandbox.base import documents
from sandbox.grant.model import Grant, grant_of
from sandbox.grant.packet import Packet
from sandbox.record.envelope import digest, is_envelope, unseal


class OpenedPacket(NamedTuple):
    """`issuer` is the public key that signed it, if it came in an envelope."""

    grant: Grant
    digest: str
    issuer: str | None


def open_packet(raw: bytes, what: str, default_unit: str) -> OpenedPacket:
    body, issuer = documents.parse(raw, what), None
    if is_envelope(body):
        body, issuer = unseal(body, what)
    packet = documents.validate(Packet, body, what)
    return OpenedPacket(grant_of(packet, default_unit), digest(body), issuer)
