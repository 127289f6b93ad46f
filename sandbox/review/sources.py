"""Finds the packets, policies and records in the files and folders that a user names."""

import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from sandbox.base import documents
from sandbox.base.text import printable
from sandbox.errors import Refused
from sandbox.record.envelope import is_envelope
from sandbox.review.progress import Advance, progress

_OTHERS_FOLDERS = {".git", "node_modules"}
_BYTES_WORTH_A_BAR = 1_000_000
_RECORD_SCHEMAS = "sandbox/record/"
_RECORD_KEYS = {"outcome", "digests", "governance", "chain", "terms", "breaches", "unfenced"}
# What can come before a JSON document's first bracket, in UTF-8, UTF-16 or UTF-32.
_BEFORE_JSON = b" \t\r\n\0\xef\xbb\xbf\xfe\xff"
_MOST = documents.MAX_BYTES + 1


class Found(NamedTuple):
    """`place` words where it is. `name` is its path from the folder that was searched.

    A stray is a file whose name or folder does not say that it is one of the user's documents.
    `damage` says why one that seems to hold a record is not JSON.
    """

    path: str
    place: str
    name: str
    document: Any
    is_stray: bool = False
    damage: str | None = None

    @property
    def keys(self) -> set[str]:
        """Those of the document, or of its envelope's body."""
        body = self.document["body"] if is_envelope(self.document) else self.document
        return set(body) if isinstance(body, dict) else set()

    def records(self) -> list[tuple[str, Any]]:
        """The place and value of all that seems a record, so that a damaged one is refused."""
        found = list(_records_in(self.document))
        if len(found) == 1:
            return [(self.place, found[0])]
        return [(f"{self.place}, record {n}", each) for n, each in enumerate(found, 1)]


def find(path: str, *, strays: bool = False) -> Iterator[Found]:
    """Each document in a file, or in the `.json` and `.jsonl` files anywhere below a folder.

    With `strays`, also the JSON in every other file there: `run` takes a packet by any name.
    """
    is_folder = os.path.isdir(path)
    files, others = _files_below(path, strays) if is_folder else ([path], [])

    def name_of(file: str) -> str:
        name = os.path.relpath(file, path) if is_folder else os.path.basename(file)
        return name.replace(os.sep, "/")

    total = sum(os.path.getsize(file) for file in files if os.path.exists(file))
    with progress(f"Reading {printable(path)}", total, _BYTES_WORTH_A_BAR) as advance:
        for file in files:
            for place, raw in _contents(file, advance):
                yield Found(file, place, name_of(file), documents.parse(raw, place))
    for file in others:
        for place, document, damage in _stray_contents(file):
            yield Found(file, place, name_of(file), document, True, damage)


def find_records(path: str) -> Iterator[tuple[str, Any]]:
    """The place and value of each record. A file that was named has to be one."""
    for found in find(path):
        yield from found.records() or (
            [] if os.path.isdir(path) else [(found.place, found.document)]
        )


def _records_in(value: Any) -> Iterator[Any]:
    """Also those in a list, as `show --tree --json` prints them, or under any other key."""
    if _seems_a_record(value["body"] if is_envelope(value) else value):
        yield value
    elif isinstance(value, dict | list) and not is_envelope(value):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _records_in(part)


def _seems_a_record(body: Any) -> bool:
    # A JSON Schema of a record has the same keys, each with an object.
    if not isinstance(body, dict) or isinstance(body.get("id"), dict):
        return False
    is_named = isinstance(schema := body.get("schema"), str) and schema.startswith(_RECORD_SCHEMAS)
    return is_named or {"outcome", "held"} <= body.keys() or len(_RECORD_KEYS & body.keys()) > 2


def _files_below(top: str, with_strays: bool) -> tuple[list[str], list[str]]:
    def refuse(error: OSError) -> None:
        raise Refused(f"cannot list {error.filename}: {error.strerror}")

    files: list[str] = []
    strays: list[str] = []
    seen: set[str] = set()
    # The user's own folders come first, so that a link among the others cannot claim one of them.
    tops = [top]
    for start in tops:
        # Links are followed, or a packet could be kept out of a review by putting it behind one.
        for folder, subfolders, names in os.walk(start, onerror=refuse, followlinks=True):
            real = os.path.realpath(folder)
            if real in seen:
                subfolders.clear()
                continue
            seen.add(real)
            later = sorted(_OTHERS_FOLDERS.intersection(subfolders))
            tops += [os.path.join(folder, name) for name in later if with_strays]
            subfolders[:] = sorted(set(subfolders) - _OTHERS_FOLDERS)
            for name in sorted(names):
                file = os.path.join(folder, name)
                # macOS leaves `._NAME`, which is not JSON, beside each file in an archive.
                is_json = name.lower().endswith((".json", ".jsonl")) and not name.startswith("._")
                if is_json and start == top:
                    if not os.path.isfile(file):
                        raise Refused(f"{file} is not a regular file; remove or rename it")
                    files.append(file)
                elif with_strays and os.path.isfile(file):
                    strays.append(file)
    return files, strays


def _contents(path: str, advance: Advance) -> Iterator[tuple[str, bytes]]:
    try:
        with open(path, "rb") as file:
            is_lines = path.lower().endswith(".jsonl")
            for place, raw in _lines(path, file) if is_lines else [(path, file.read(_MOST))]:
                advance(len(raw))
                yield place, raw
    except OSError as error:
        raise Refused(f"cannot read {path}: {error.strerror}") from None


def _lines(path: str, file: BinaryIO) -> Iterator[tuple[str, bytes]]:
    for number, line in enumerate(iter(lambda: file.readline(_MOST), b""), 1):
        if line.strip():
            yield f"{path}, line {number}", line


def _stray_contents(path: str) -> Iterator[tuple[str, Any, str | None]]:
    """The place, document and damage of what it holds. What we cannot read, `run` cannot."""
    try:
        with open(path, "rb") as file:
            if file.read(256).lstrip(_BEFORE_JSON)[:1] not in b"{[":
                return
            file.seek(0)
            raw = file.read(_MOST)
            try:
                yield path, documents.parse(raw, path), None
            except Refused as damage:
                if f'"{_RECORD_SCHEMAS}'.encode() not in raw:
                    return
                file.seek(0)
                try:
                    for place, line in _lines(path, file):
                        yield place, documents.parse(line, place), None
                except Refused:
                    yield path, None, str(damage).removeprefix(f"{path}: ")
    except OSError:
        return
