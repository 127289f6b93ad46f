"""What `runs` prints and exports."""

import json
import os
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from sandbox.base import documents
from sandbox.base.outputs import Output, make_folder
from sandbox.base.text import printable
from sandbox.record.model import Record
from sandbox.review import stored
from sandbox.review.stored import StoredRun
from sandbox.review.tree import Run
from sandbox.review.words import moment, shortened

_HEADINGS = ("ID", "STARTED (UTC)", "UNIT", "OUTCOME", "HELD", "EXPOSURE", "DENIED", "COMMAND")


def chosen_runs(tree: str | None, unit: str | None, last: int | None) -> Iterator[StoredRun]:
    if tree is None and not stored.has_store():
        return
    with stored.open_store() as store:
        if tree is None:
            yield from stored.select(store, unit, last)
        else:
            yield from stored.subtree(store, store.run(tree).key)


def json_line(run: StoredRun) -> str:
    """The signed envelope. `live` stands outside what is signed."""
    return json.dumps({**run.envelope, "live": run.live}, separators=(",", ":"))


def table(runs: Iterable[StoredRun]) -> list[str]:
    """No lines for no runs."""
    rows = [_row(Run.of(_record(run), live=run.live)) for run in runs]
    rows = [_HEADINGS, *rows] if rows else []
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def export(runs: Iterable[StoredRun], folder: str) -> int:
    """Writes `ID.json` for each run that is over, and returns how many."""
    make_folder(folder, "--export")
    written = 0
    for run in runs:
        if not run.live:
            name = quote(_record(run).id, safe="")
            file = Output(os.path.join(folder, f"{name}.json"), "--export", displaces=True)
            file.write(json.dumps(run.envelope, indent=1).encode() + b"\n")
            written += 1
    return written


def _record(run: StoredRun) -> Record:
    body = run.envelope.get("body") if isinstance(run.envelope, dict) else None
    return documents.validate(Record, body, run.place)


def _row(run: Run) -> tuple[str, ...]:
    held, exposure = ("?" if each is None else str(len(each)) for each in (run.held, run.exposure))
    denied = "?" if run.denials is None else str(run.denials)
    unit, command = shortened(run.unit, 40), shortened(run.command, 60)
    cells = (run.id, moment(run.started_at), unit, run.ending, held, exposure, denied, command)
    return tuple(map(printable, cells))
