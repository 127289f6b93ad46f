"""Writing batches, running them, and reading what they left."""

import json
import subprocess
import time

from tests.world import SANDBOX

PROGRAMS = {"execute.process.host": True}
WORK = {"grant": PROGRAMS | {"read.file.project": True, "write.file.project": True}}
# It says that it has started, and stays.
STAYS = "echo up; exec sleep 100"


def job(script, packet=WORK, **more):
    return {"packet": packet, "command": ["sh", "-c", script], **more}


def write_batch(world, jobs):
    return world.write("jobs.jsonl", "".join(f"{json.dumps(one)}\n" for one in jobs))


def batch(world, *flags, exits=0):
    done = world.cli("batch", "jobs.jsonl", "--json", *flags)
    assert done.returncode == exits, done.stdout + done.stderr
    return json.loads(done.stdout)


def started(world, *flags):
    argv = world.on_host(SANDBOX, "batch", "jobs.jsonl", "--json", *flags)
    return subprocess.Popen(argv, cwd=world.project, env=world.env, stdout=subprocess.PIPE)


def statuses(report):
    return [one["status"] for one in report["jobs"]]


def stored(world):
    """The body of each run in the store, by its id."""
    from sandbox.record.store import Store

    with Store(str(world.state), reading=True) as store:
        return {entry.key: entry.payload["body"] for entry in store.runs()}


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found
