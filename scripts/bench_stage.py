"""What a stage costs: to start a run in, and to show and apply, by the size of each side.

Usage: bench_stage.py [ROUNDS]. Every figure is a median, and every ratio is within one round.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import sandbox

SANDBOX = str(Path(sys.executable).parent / "sandbox")
FOLDERS, FILES_IN_EACH = (10, 10_000), 5
CHANGES = (10, 1_000)
GRANT = ("--read", ".", "--write", ".", "--exec", "*", "--quiet")


def cost(work: Callable[[], object]) -> tuple[float, float]:
    """Milliseconds on the clock, and of the CPU of the processes that ended."""

    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    began, used = time.perf_counter(), cpu()
    work()
    return (time.perf_counter() - began) * 1000, (cpu() - used) * 1000


def command(*words: str) -> tuple[float, float]:
    return cost(lambda: subprocess.run([SANDBOX, *words], check=True, stdout=subprocess.DEVNULL))


def compare(what: str, pairs: list[tuple[float, float]]) -> None:
    plain, staged = (median(side) for side in zip(*pairs, strict=True))
    ratio = median(second / first for first, second in pairs)
    print(f"  {what:28} plain {plain:6.0f} ms  staged {staged:6.0f} ms  ratio {ratio:.2f}")


def starts(rounds: int) -> None:
    flags = ((), ("--stage", "start"))
    cold = [[command("run", *GRANT, *one, "--", "true") for one in flags] for _ in range(rounds)]
    for index, what in enumerate(("`sandbox run`, clock", "`sandbox run`, CPU")):
        compare(what, [(plain[index], staged[index]) for plain, staged in cold])
    with sandbox.Launcher() as launcher:

        def warm(stage: str | None) -> float:
            return cost(lambda: launcher.run(["true"], read=".", write=".", stage=stage))[0]

        compare("resident, clock", [(warm(None), warm("start")) for _ in range(rounds + 3)][3:])


def reviews(changes: int, rounds: int) -> None:
    script = f"for n in $(seq {changes}); do echo $n > $((n % 10))/$((n % 10))/new$n; done"
    command("run", *GRANT, "--stage", f"s{changes}", "--", "sh", "-c", script)
    acts = ("show", "apply", "undo")
    found = [[command("stage", act, f"s{changes}") for act in acts] for _ in range(rounds)]
    for act, some in zip(acts, zip(*found, strict=True), strict=True):
        clock, cpu = (median(side) for side in zip(*some, strict=True))
        print(f"  {f'{act}, {changes:,} changes':28} clock {clock:6.0f} ms  CPU    {cpu:6.0f} ms")


def main(rounds: int) -> None:
    for folders in FOLDERS:
        with tempfile.TemporaryDirectory() as top:
            os.environ["SANDBOX_STATE_DIR"] = f"{top}/state"
            for number in range(folders):
                (folder := Path(top, "project", str(number % 100), str(number))).mkdir(parents=True)
                for name in range(FILES_IN_EACH):
                    (folder / str(name)).touch()
            os.chdir(f"{top}/project")
            os.sync()
            print(f"{folders:,} folders, {folders * FILES_IN_EACH:,} files")
            starts(rounds)
            for changes in CHANGES:
                reviews(changes, max(rounds // 3, 1))
            os.chdir("/")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 9)
