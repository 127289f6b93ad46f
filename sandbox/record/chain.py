"""The hash chain of the store's entries, and the gaps that a signed prune leaves in it. No I/O."""

from collections.abc import Iterable
from hashlib import sha256

from sandbox.errors import Unverified
from sandbox.record.envelope import Envelope, unseal

PRUNE_SCHEMA = "sandbox/prune/v1"

# An entry's place, kind, key, time, payload as text, and link.
Row = tuple[int, str, str, str, str, str]
# The first and last place removed, and the link that the last one had.
Gap = tuple[int, int, str]


def link(previous: str, kind: str, key: str, at: str, text: str) -> str:
    return sha256(f"{previous}\n{kind}\n{key}\n{at}\n{text}".encode()).hexdigest()


def gaps_in(prunes: Iterable[Envelope]) -> list[Gap]:
    gaps: list[Gap] = []
    for envelope in prunes:
        body, _ = unseal(envelope, "a prune")
        try:
            if body["schema"] != PRUNE_SCHEMA:
                raise ValueError
            gaps += [(int(first), int(last), str(end)) for first, last, end in body["gaps"]]
        except (KeyError, TypeError, ValueError):
            raise Unverified(f"a prune is not a {PRUNE_SCHEMA}") from None
    return gaps


def follow(rows: Iterable[Row], gaps: list[Gap]) -> tuple[int, int]:
    """How many entries there are, and the last one's place. Raises Unverified at a break."""
    bridges = {first: (last, end) for first, last, end in gaps}
    previous, place, count = "", 0, 0
    for seq, kind, key, at, text, stated in rows:
        while place + 1 < seq and place + 1 in bridges:
            place, previous = bridges.pop(place + 1)
        place, count = place + 1, count + 1
        if seq != place or stated != link(previous, kind, key, at, text):
            raise Unverified(f"the chain is broken at entry {place}")
        previous = stated
    return count, place
