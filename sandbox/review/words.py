"""Small phrases that the text, the Markdown and the page share."""

import shlex
from collections.abc import Sequence, Sized

from sandbox.base.text import printable, printable_json
from sandbox.record.envelope import Envelope
from sandbox.record.model import Denial, Outcome

# What the tracer and the gateway put for all the targets past their limit.
UNLISTED = ("(more)", "(others)")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def size(items: Sized | None) -> str:
    return "unknown" if items is None else str(len(items))


def ending(outcome: Outcome, *, live: bool = False) -> str:
    """How a run ended, in a word or two. A live run's entry says `interrupted` until it ends."""
    if live:
        return "running"
    if outcome.status in ("exited", "signalled") and outcome.exit_code is not None:
        return f"{outcome.status} {outcome.exit_code}"
    return outcome.status


def command_line(command: Sequence[str], most: int | None = None) -> str:
    return shortened(shlex.join(command), most)


def shortened(text: str, most: int | None) -> str:
    return text if most is None or len(text) <= most else text[: most - 3] + "..."


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table, in which each cell is text."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def moment(stamp: str) -> str:
    """A stored time, to the second."""
    return stamp[:19].replace("T", " ")


def targets(denials: Sequence[Denial]) -> str:
    """How many were denied. A record lists only so many, and "200+" says that there were more."""
    listed = sum(denial.target not in UNLISTED for denial in denials)
    return f"{listed:,}{'+' if listed < len(denials) else ''}"


def remedy(denial: Denial) -> str:
    fragment = printable_json(denial.fix) if denial.fix else None
    return "; ".join(filter(None, (fragment, denial.hint))) or "no grant may allow it"


def signed_terms(envelope: Envelope | None) -> str:
    """Who gave an approval or an override, until when, and why."""
    if not envelope:
        return ""
    terms, key = envelope.get("body", {}), envelope.get("by", {}).get("fp")
    until = f", until {moment(terms['expires_at'])} UTC" if terms.get("expires_at") else ""
    why = f": {terms['reason']}" if terms.get("reason") else ""
    return f"by {terms.get('by')} (key {key}){until}{why}"
