"""Many jobs from one file, on this machine or on a cluster."""

from sandbox.batch.results import BatchResult, JobResult
from sandbox.batch.running import run_batch

__all__ = ["BatchResult", "JobResult", "run_batch"]
