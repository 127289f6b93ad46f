"""Run a command under its task packet's grant, enforced by the kernel, with a signed record.

The names in `__all__` are the public interface. The modules below this one are not.
"""

from sandbox.errors import Refused, SandboxError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from sandbox.api import AsyncProcess, Launcher, Popen, Record, Result, run, run_async
    from sandbox.batch import BatchResult, JobResult, run_batch

__all__ = [
    "AsyncProcess",
    "BatchResult",
    "JobResult",
    "Launcher",
    "Popen",
    "Record",
    "Refused",
    "Result",
    "SandboxError",
    "run",
    "run_async",
    "run_batch",
]


def __getattr__(name: str) -> object:
    # The command imports this package too, and needs none of the API.
    if name not in __all__:
        raise AttributeError(f"module 'sandbox' has no attribute {name!r}")
    if name in ("BatchResult", "JobResult", "run_batch"):
        import sandbox.batch

        return getattr(sandbox.batch, name)
    import sandbox.api

    return getattr(sandbox.api, name)
