"""What a batch has done so far. It lies in the state folder, which no job can reach.

A job is entered as interrupted before it can start, so a crash needs no repair.
"""

import fcntl
import json
import os
from contextlib import suppress
from dataclasses import replace
from typing import Self

from sandbox.batch.jobs import Job
from sandbox.batch.results import JobResult, of_record
from sandbox.errors import Refused
from sandbox.record.state import make_private_folder
from sandbox.record.store import RECORD, Store

JOURNAL_SCHEMA = "sandbox/batch-journal/v1"
_UNENDED = "the batch was killed while it ran"


class Journal:
    """Safe to share between threads."""

    def __init__(self, state: str, name: str, *, anew: bool) -> None:
        self._state = state
        folder = make_private_folder(f"{make_private_folder(f'{state}/batches')}/{name}")
        self.logs = make_private_folder(f"{folder}/logs")
        self._file = open(f"{folder}/journal.jsonl", "a+b")  # noqa: SIM115 (closed on exit)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise Refused("batch: it is running already; wait for that to end") from None
        if anew:
            self._file.truncate(0)
        self._file.seek(0)
        self._earlier: dict[str, JobResult] = {}
        for line in self._file:
            # A line that a crash cut short says nothing, and the one before it stands.
            with suppress(ValueError):
                entry = json.loads(line)
                if entry["schema"] != JOURNAL_SCHEMA:
                    raise Refused(f"{self._file.name} is from a later release; upgrade sandbox")
                self._earlier[entry["job"]] = JobResult(**entry["result"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def settled(self, job: Job) -> JobResult | None:
        """Its earlier result, if that keeps it from running now."""
        result = self._earlier.get(job.key)
        if result and result.reason == _UNENDED and result.run:
            with Store(self._state, reading=True) as store:
                entry = store.latest(RECORD, result.run)
            ended = entry and of_record(job, entry.payload["body"])
            # From a node, its outputs have not come home.
            if ended and ended.status == "done" and not result.node:
                self.note(job, result := ended)
        if result and (
            result.status == "done" or (result.status == "interrupted" and not job.retry)
        ):
            return replace(result, line=job.line, skipped=True)
        return None

    def starting(self, job: Job, run: str | None = None, node: str | None = None) -> None:
        self.note(
            job, JobResult(job.line, job.id, "interrupted", reason=_UNENDED, run=run, node=node)
        )

    def note(self, job: Job, result: JobResult) -> None:
        entry = {"schema": JOURNAL_SCHEMA, "job": job.key, "result": vars(result)}
        line = f"\n{json.dumps(entry)}".encode()
        if os.write(self._file.fileno(), line) < len(line):
            raise Refused(f"cannot write {self._file.name}: the disk is full; free some space")

    def log_paths(self, job: Job) -> list[str]:
        """For stdout and stderr. What an earlier attempt left there is removed."""
        both = [f"{self.logs}/{job.id or job.key}.{ending}" for ending in ("out", "err")]
        for path in both:
            with suppress(FileNotFoundError):
                os.unlink(path)
        return both
