#!/usr/bin/env python3
"""Times batches of `true`: `scripts/bench_batch.py [ROUNDS [JOBS [local|ray]...]]`.

`local` interleaves `run_batch` with a hand-written loop over `Launcher`, each with its own start.
`ray` compares the middle of a batch here and on two nodes in network namespaces with no route out.
It needs `scripts/install-toolchains`.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import psutil

import sandbox

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.batch.batches import started, until, write_batch
from tests.batch.cluster import Cluster
from tests.world import World

PACKET = {"grant": {"read.file.project": ["src"], "write.file.project": ["out"]}}
AT_ONCE = len(os.sched_getaffinity(0))


def loop(jobs: int) -> None:
    with sandbox.Launcher() as launcher, ThreadPoolExecutor(AT_ONCE) as threads:

        def one(number: int) -> None:
            launcher.run(["true", str(number)], packet=PACKET, capture_output=True, check=True)

        list(threads.map(one, range(jobs)))


def lines(jobs: int) -> list[dict[str, object]]:
    return [{"packet": PACKET, "command": ["true", str(number)]} for number in range(jobs)]


def batch(jobs: int) -> None:
    assert sandbox.run_batch(lines(jobs), again=True).ok


def local(world: World, rounds: int, jobs: int) -> None:
    os.environ.update(world.env)
    os.chdir(world.project)
    took: dict[object, list[tuple[float, float]]] = {loop: [], batch: []}
    for way in (loop, batch):
        way(2)
    for number in range(rounds):
        for way in (loop, batch)[:: 1 if number % 2 else -1]:
            began, used = time.monotonic(), sum(os.times()[:4])
            way(jobs)
            took[way].append((time.monotonic() - began, sum(os.times()[:4]) - used))
    for column, name in enumerate(("wall", "CPU")):
        ratios = [a[column] / b[column] for a, b in zip(took[loop], took[batch], strict=True)]
        each = statistics.median(one[column] for one in took[batch]) / jobs * 1000
        print(
            f"{name}: {each:.1f} ms a job, {statistics.median(ratios):.2f} of the loop's rate "
            f"({min(ratios):.2f} to {max(ratios):.2f})"
        )


def cpu_below() -> float:
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def middle(name: str, world: World, process: "subprocess.Popen[bytes]", jobs: int) -> None:
    def done() -> int:
        journals = world.state.glob("batches/*/journal.jsonl")
        return sum(one.read_bytes().count(b'"status": "done"') for one in journals)

    def mark(least: int) -> tuple[int, float, float]:
        return until(lambda: (now := done()) >= least and now, 900), time.monotonic(), cpu_below()

    with process:
        began = time.monotonic()
        first, early, late = mark(1), mark(jobs // 5), mark(jobs * 4 // 5)
        process.communicate()
    assert process.returncode == 0
    count, wall, cpu = (after - before for before, after in zip(early, late, strict=True))
    print(
        f"{name}: first job after {first[1] - began:.1f} s, then {wall / count * 1000:.0f} ms "
        f"and {cpu / count * 1000:.0f} ms of CPU a job"
    )


def new_world(folder: str) -> World:
    world = World(Path(tempfile.mkdtemp(dir=folder)))
    for number in range(20):
        world.write(f"src/{number}", "text")
    return world


def main(rounds: str = "7", jobs: str = "500", *parts: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        if not parts or "local" in parts:
            local(new_world(folder), int(rounds), int(jobs))
        if not parts or "ray" in parts:
            here, there = new_world(folder), new_world(folder)
            for world in (here, there):
                write_batch(world, lines(int(jobs)))
            middle("here", here, started(here), int(jobs))
            with closing(Cluster(there.root)) as cluster:
                cluster.add()
                cluster.add()
                middle("on Ray", there, cluster.submit(there), int(jobs))


if __name__ == "__main__":
    main(*sys.argv[1:])
