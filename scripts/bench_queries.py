#!/usr/bin/env python3
"""Times `runs` and `spend` on a store of 100,000 runs, against `runs` on a store of one.

Each record is a copy of one real run's, with a path of its own, one of 50 units and of 20 agents,
and a day of one year. A tenth failed, and half spent. Queries check no signature, so none is made.
"""

import json
import os
import resource
import subprocess
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median

from bench_review import READ, SANDBOX, real_record

from sandbox.base.clock import stamp
from sandbox.record.store import RECORD, START, Store

RUNS = 100_000
ROUNDS = 3
QUERIES = (
    "runs",
    "runs --failed --as dev.10 --since 2026-06-01",
    "runs --held ./work/4242/new",
    "runs --used work/4242/card",
    "runs --used work",
    "runs --denied notes.md",
    "runs --held pypi.org:443",
    "spend",
    "spend --by model",
)


def fill(root: Path) -> None:
    envelope = json.loads((root / "real.json").read_text())
    body = envelope["body"]
    cost = {"calls": 2, "tokens": 900, "usd": 0.01}
    with Store(str(root / "large")) as store, store.transaction():
        for number in range(RUNS):
            moment = stamp(datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=365 * number / RUNS))
            body["id"] = body["chain"][0]["body"]["run"] = f"{number:016x}"
            body["unit"], body["governance"]["agent"] = f"unit-{number % 50}", f"dev.{number % 20}"
            body["outcome"].update(
                started_at=moment, ended_at=moment, exit_code=int(number % 10 == 0)
            )
            body["instances"][READ] = {"held": [f"work/{number}"], "used": [f"work/{number}/card"]}
            body["spend"] = cost | {"models": {f"m{number % 3}": cost}} if number % 2 else None
            for kind in (START, RECORD):
                store.append(kind, body["id"], envelope)


def seconds(root: Path, state: str, line: str) -> tuple[float, float]:
    """Wall time and CPU time."""
    began, before = time.perf_counter(), resource.getrusage(resource.RUSAGE_CHILDREN)
    env = os.environ | {"SANDBOX_STATE_DIR": str(root / state)}
    command = [*SANDBOX, *line.split()]
    subprocess.run(command, cwd=root / "project", env=env, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.perf_counter() - began, sum(after[:2]) - sum(before[:2])


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        os.environ["SANDBOX_STATE_DIR"] = str(root / "small")
        real_record(root)
        fill(root)
        print(f"Making the index took {seconds(root, 'large', 'runs')[1]:.1f} s of CPU.")
        for file in sorted(root.glob("large/*.db")):
            print(f"{file.name} is {file.stat().st_size / 1e6:.0f} MB.")
        print("\n| Command | Wall | CPU | CPU against one record |\n| --- | --- | --- | --- |")
        floor = median(seconds(root, "small", "runs")[1] for _ in range(ROUNDS))
        for line in QUERIES:
            rounds = [seconds(root, "large", line) for _ in range(ROUNDS)]
            wall, cpu = map(median, zip(*rounds, strict=True))
            print(f"| `{line}` | {wall:.2f} s | {cpu:.2f} s | {cpu / floor:.1f} |")


if __name__ == "__main__":
    main()
