"""`index.db`: what runs are searched by. It is made from the store, and may be deleted at any time.

It is a file of its own, so that no launch waits for it and the store's format stays as it is.
"""

import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from hashlib import blake2b
from itertools import islice
from typing import Any, TypeVar

from sandbox.base import diagnostics
from sandbox.errors import Refused
from sandbox.record import index_rows
from sandbox.record.database import PATIENCE_SECONDS, Database
from sandbox.record.store import PRUNE, RECORD, Entry, Store

Answer = TypeVar("Answer")

# Raise it whenever the tables or `index_rows` change: the index is then made again.
INDEX_VERSION = 1
_FILE = "index.db"
_BATCH = 2000
_LAUNCHERS_BATCH = 64
_TABLES = {
    # How far the store was read, and what tells that it is still the same store.
    "mark": "(seq INTEGER, link TEXT, pruned INTEGER)",
    # `seq` is the place of the run's latest entry.
    "runs": """(seq INTEGER PRIMARY KEY, id TEXT UNIQUE, has_ended INTEGER, parent TEXT, root TEXT,
        unit TEXT, agent TEXT, project TEXT, started_at TEXT, ended_at TEXT, failed INTEGER)""",
    # Runs of one unit mostly hold and use the same, so each list of instances is kept once.
    "lists": """(id INTEGER PRIMARY KEY, digest BLOB UNIQUE,
        primitive TEXT, covers_below INTEGER, in_project INTEGER)""",
    "names": "(name TEXT, list INTEGER, PRIMARY KEY (name, list)) WITHOUT ROWID",
    "reach": """(relation INTEGER, list INTEGER, run INTEGER,
        PRIMARY KEY (relation, list, run)) WITHOUT ROWID""",
    # A record's spend includes that of the runs below it. The `own` columns do not.
    "spend": """(run INTEGER, model TEXT, calls INTEGER, tokens REAL, usd REAL,
        own_calls INTEGER, own_tokens REAL, own_usd REAL,
        PRIMARY KEY (run, model)) WITHOUT ROWID""",
}
_INDEXES = (
    "CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL",
    "CREATE INDEX runs_unended ON runs (seq) WHERE NOT has_ended",
)
_SPENT_BELOW = """SELECT model, total(calls), total(tokens), total(usd)
    FROM runs JOIN spend ON run = seq WHERE parent = ? GROUP BY model"""


class Index:
    def __init__(self, store: Store, path: str, patience: float = PATIENCE_SECONDS) -> None:
        self._store, self._patience = store, patience
        self._lists: dict[index_rows.Listed, int] = {}
        if path != ":memory:":
            with suppress(FileExistsError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        self._db = Database(path)
        try:
            for pragma in ("journal_mode = WAL", "synchronous = NORMAL", "cache_size = -32000"):
                self._db.patiently(f"PRAGMA {pragma}", seconds=patience)
        except sqlite3.Error:
            self.close()
            raise

    def close(self) -> None:
        self._db.close()

    def rows(self, query: str, *values: object) -> list[Any]:
        return self._db.patiently(query, values).fetchall()

    def behind(self) -> int:
        """How many entries of the store are unread."""
        return self._store.last_place() - (self._mark() or 0)

    def catch_up(self, advance: Callable[[int], None] = lambda _: None) -> None:
        """Each batch is committed with its mark, so work that is killed goes on where it was."""
        end = self._store.last_place()
        while (self._mark() or -1) < end and (read := self.read_batch(_BATCH)):
            advance(read)

    def read_batch(self, most: int) -> int:
        """How many entries the mark has moved by."""
        store = self._store
        with self._writing():
            end, pruned = store.last_place(), self._pruned()
            if (start := self._mark()) is None:
                start = self._start_over()
            batch = list(islice(store.runs(after=start), most))
            if store.is_damaged:
                batch = list(store.runs(after=start))
            for entry in batch:
                self._add(entry)
            # What could not be read is tried again next time, so the damage is reported again.
            if store.is_damaged:
                return 0
            end = batch[-1].seq if len(batch) == most else end
            mark = (end, store.link_at(end), pruned)
            self._db.execute("UPDATE mark SET seq = ?, link = ?, pruned = ?", mark)
        diagnostics.debug(__name__, f"indexed {len(batch)} runs, up to entry {end}")
        return end - start

    @contextmanager
    def including(self, live: dict[int, dict[str, Any]]) -> Iterator[None]:
        """Inside it, the index also has these bodies of live runs, by their places."""
        if not live:
            yield
            return
        self._db.patiently("BEGIN IMMEDIATE")
        try:
            # Latest first, since a parent's own spend is what is left after its children's.
            for seq in sorted(live, reverse=True):
                self._add_deeds(seq, live[seq], may_have_children=True)
            yield
        finally:
            self._db.rollback()
            self._lists.clear()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        self._db.patiently("BEGIN IMMEDIATE", seconds=self._patience)
        self._lists.clear()
        with self._db:
            yield

    def _mark(self) -> int | None:
        """None if the index is new, or is of a store that was since replaced or pruned."""
        if self.rows("PRAGMA user_version") != [(INDEX_VERSION,)]:
            return None
        [(seq, link, pruned)] = self.rows("SELECT * FROM mark")
        return seq if (link, pruned) == (self._store.link_at(seq), self._pruned()) else None

    def _pruned(self) -> int:
        return self._store.last_place(PRUNE)

    def _start_over(self) -> int:
        self._db.execute("PRAGMA secure_delete = ON")
        for (name,) in self.rows("SELECT name FROM sqlite_master WHERE type = 'table'"):
            self._db.execute(f'DROP TABLE "{name}"')
        for statement in (*(f"CREATE TABLE {n} {c}" for n, c in _TABLES.items()), *_INDEXES):
            self._db.execute(statement)
        self._db.execute("INSERT INTO mark VALUES (0, NULL, ?)", (self._pruned(),))
        self._db.execute(f"PRAGMA user_version = {INDEX_VERSION}")
        return 0

    def _add(self, entry: Entry) -> None:
        insert = "INSERT OR REPLACE INTO runs VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
        head = (entry.seq, entry.key, entry.kind == RECORD)
        try:
            body = entry.payload["body"]
            self._db.execute(insert, (*head, *index_rows.columns(body)))
            self._add_deeds(entry.seq, body, may_have_children=bool(body.get("children")))
        except (*index_rows.MALFORMED, sqlite3.ProgrammingError):
            # Nothing here is verified. It stays listed, and whoever opens it says what is wrong.
            self._db.execute(insert, (*head, None, entry.key, None, None, None, entry.at, None, 1))

    def _add_deeds(self, seq: int, body: dict[str, Any], *, may_have_children: bool) -> None:
        reach = [(relation, self._list(one), seq) for relation, one in index_rows.reach(body)]
        self._db.executemany("INSERT OR IGNORE INTO reach VALUES (?, ?, ?)", reach)
        if not (spent := index_rows.spend(body)):
            return
        children = self._db.execute(_SPENT_BELOW, (body["id"],)) if may_have_children else ()
        below = {model: amounts for model, *amounts in children}
        for model, amounts in spent.items():
            theirs = below.get(model, (0, 0, 0))
            own = [max(round(a - b, 12), 0) for a, b in zip(amounts, theirs, strict=True)]
            row = (seq, model, *amounts, *own)
            self._db.execute("INSERT OR REPLACE INTO spend VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)

    def _list(self, listed: index_rows.Listed) -> int:
        if known := self._lists.get(listed):
            return known
        digest = blake2b(ascii(listed).encode(), digest_size=16).digest()
        if found := self._db.execute("SELECT id FROM lists WHERE digest = ?", (digest,)).fetchone():
            number = int(found[0])
        else:
            names = index_rows.names(listed)
            row = (digest, listed.primitive, listed.covers_below, index_rows.in_project(names))
            added = self._db.execute("INSERT INTO lists VALUES (NULL, ?, ?, ?, ?)", row)
            number = added.lastrowid or 0
            self._db.executemany("INSERT INTO names VALUES (?, ?)", ((n, number) for n in names))
        self._lists[listed] = number
        return number


def consult(store: Store, question: Callable[[Index], Answer]) -> Answer:
    """A damaged index is made again. Without a disk to write to, it is made in memory."""
    path = os.path.join(store.state, _FILE)
    for _ in range(2):
        try:
            with closing(Index(store, path)) as index:
                return question(index)
        except (sqlite3.Error, OSError) as error:
            diagnostics.debug(__name__, f"{path}: {error}")
            if type(error) is not sqlite3.DatabaseError:
                break
            discard(store.state)
    with closing(Index(store, ":memory:")) as index:
        return question(index)


def keep_up(store: Store) -> None:
    """A launcher's small share of the work, so that no question meets a long backlog."""
    path = os.path.join(store.state, _FILE)
    with suppress(sqlite3.Error, OSError, Refused), closing(Index(store, path, 0)) as index:
        index.read_batch(_LAUNCHERS_BATCH)


def discard(state: str) -> None:
    for suffix in ("", "-wal", "-shm"):
        with suppress(OSError):
            os.unlink(os.path.join(state, _FILE + suffix))
