"""Finds the packets and records in the files and folders that a user names."""

import os
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from sandbox.base import documents
from sandbox.base.text import printable
from sandbox.errors import Refused
from sandbox.record.envelope import is_envelope
from sandbox.review.progress import Advance, progress

Kind = Literal["record", "packet", "other"]

_NOT_SEARCHED = (".git", "node_modules")
_BYTES_WORTH_A_BAR = 1_000_000


class Found(NamedTuple):
    """`place` words where it is. `name` is its path from the folder that was searched."""

    path: str
    place: str
    name: str
    document: Any

    @property
    def kind(self) -> Kind:
        """By what it seems to be, so that a damaged one is refused and not passed over."""
        body = self.document["body"] if is_envelope(self.document) else self.document
        if not isinstance(body, dict):
            return "other"
        if str(body.get("schema")).startswith("sandbox/record/") or {"outcome", "held"} <= {*body}:
            return "record"
        keys = {key.strip().lower() for key in body}
        return "packet" if keys & {"grant", "grants", "mandate"} else "other"


def find(path: str) -> Iterator[Found]:
    """Each document in a file, or in the `.json` and `.jsonl` files anywhere below a folder."""
    is_folder = os.path.isdir(path)
    files = _files_below(path) if is_folder else [path]
    total = sum(os.path.getsize(file) for file in files if os.path.exists(file))
    with progress(f"Reading {printable(path)}", total, _BYTES_WORTH_A_BAR) as advance:
        for file in files:
            name = os.path.relpath(file, path) if is_folder else os.path.basename(file)
            for place, raw in _contents(file, advance):
                yield Found(file, place, name.replace(os.sep, "/"), documents.parse(raw, place))


def _files_below(top: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise Refused(f"cannot list {error.filename}: {error.strerror}")

    files: list[str] = []
    seen: set[str] = set()
    # Links are followed, or a packet could be kept out of a review by putting it behind one.
    for folder, subfolders, names in os.walk(top, onerror=refuse, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if name not in _NOT_SEARCHED)
        for name in sorted(names):
            # macOS leaves `._NAME` beside each file in an archive.
            if name.lower().endswith((".json", ".jsonl")) and not name.startswith("._"):
                files.append(os.path.join(folder, name))
                if not os.path.isfile(files[-1]):
                    raise Refused(f"{files[-1]} is not a regular file; remove or rename it")
    return files


def _contents(path: str, advance: Advance) -> Iterator[tuple[str, bytes]]:
    most = documents.MAX_BYTES + 1
    try:
        with open(path, "rb") as file:
            if not path.lower().endswith(".jsonl"):
                raw = file.read(most)
                advance(len(raw))
                yield path, raw
                return
            for number, line in enumerate(iter(lambda: file.readline(most), b""), 1):
                advance(len(line))
                if line.strip():
                    yield f"{path}, line {number}", line
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from None
