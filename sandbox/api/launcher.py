"""`run`, and the Launcher that stays warm between runs."""

import subprocess
from typing import Any, Self, Unpack

from sandbox.api.asynchronous import AsyncProcess, in_thread
from sandbox.api.options import Command, Options, RunOptions, StreamOptions
from sandbox.api.process import Popen
from sandbox.api.resident import Resident, ResidentOwner
from sandbox.api.results import Result


class Launcher(ResidentOwner):
    """Safe to share between threads. Closing it ends the runs that are still live."""

    def __init__(self) -> None:
        self._resident = Resident()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await in_thread(self.close)

    def close(self) -> None:
        self._resident.close()

    def run(self, args: Command, **options: Unpack[RunOptions]) -> Result:
        """As `subprocess.run`. Raises `Refused` if the command never started."""
        return _finish(Popen(args, launcher=self, **_for_start(options)), options)

    def popen(self, args: Command, **options: Unpack[StreamOptions]) -> Popen:
        return Popen(args, launcher=self, **options)

    async def run_async(self, args: Command, **options: Unpack[RunOptions]) -> Result:
        """As `run`. Cancelling it ends the run."""
        import asyncio

        process = await in_thread(lambda: self.popen(args, **_for_start(options)), _discard)
        try:
            return await in_thread(lambda: _finish(process, options))
        except asyncio.CancelledError:
            process.kill()
            raise

    async def start_async(self, args: Command, **options: Unpack[Options]) -> AsyncProcess:
        """As `asyncio.create_subprocess_exec`."""
        process = await in_thread(lambda: self.popen(args, **options), _discard)
        return await AsyncProcess(process)._connect()


def run(args: Command, **options: Unpack[RunOptions]) -> Result:
    """One run, with a launcher of its own. A `Launcher` is far quicker for many."""
    with Launcher() as launcher:
        return launcher.run(args, **options)


async def run_async(args: Command, **options: Unpack[RunOptions]) -> Result:
    async with Launcher() as launcher:
        return await launcher.run_async(args, **options)


def _for_start(options: RunOptions) -> Any:
    given: dict[str, Any] = dict(options)
    piped = ["stdout", "stderr"] if given.pop("capture_output", False) else []
    piped += ["stdin"] if given.pop("input", None) is not None else []
    for name in piped:
        if given.get(name) is not None:
            raise ValueError(
                f"{name} cannot be given with {'input' if name == 'stdin' else 'capture_output'}"
            )
        given[name] = subprocess.PIPE
    return {name: value for name, value in given.items() if name not in ("timeout", "check")}


def _finish(process: Popen, options: RunOptions) -> Result:
    with process:
        try:
            output, errors = process.communicate(options.get("input"), options.get("timeout"))
        except subprocess.TimeoutExpired:
            process._say([("end", "timeout")])
            process._exchange(None, None)
            raise process._timed_out(options.get("timeout")) from None
    result = Result(process.args, process.wait(), output, errors)
    result._signed = process._signed
    if options.get("check"):
        result.check_returncode()
    return result


def _discard(process: Popen) -> None:
    with process:
        process.kill()
