"""`sandbox batch`."""

import json
import signal
import sys
from contextlib import redirect_stdout
from typing import Any

import click


@click.command("batch")
@click.argument("file")
@click.option(
    "--parallel", type=int, metavar="N", help="Jobs at once. The default is one for each core."
)
@click.option("--ray", metavar="ADDRESS", help="Run them on this Ray cluster: HOST:PORT, or auto.")
@click.option("--packet", metavar="FILE", help="A ceiling: no job may hold more than this packet.")
@click.option("--policy", metavar="FILE", help="The policy, in place of the active one.")
@click.option("--as", "agent", metavar="NAME", help="The agent that every job runs as.")
@click.option("--project", metavar="DIR", help="The project of every job. The default is here.")
@click.option(
    "--isolation",
    type=click.Choice(["auto", "full", "landlock"], case_sensitive=False),
    default="auto",
    help="The tier of every job.",
)
@click.option("--again", is_flag=True, help="Forget what was done, and run every job.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(file: str, as_json: bool, **options: Any) -> None:
    """Run the jobs in FILE, and skip those that are done.

    \b
    Each line is a job:
      {"packet": "task.json", "command": ["make", "test"]}

    `packet` is a path or an object. With "retry": true, a job that was interrupted may run again.
    It exits 1 unless every job has exited 0.
    """
    from sandbox.batch.running import Interrupted, run_batch

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        # Ray prints the news of a node's death on stdout, which is the report's.
        with redirect_stdout(sys.stderr):
            result = run_batch(file, progress=True, **options)
    except Interrupted as interrupt:
        result = interrupt.result
    click.echo(json.dumps(result.as_json(), indent=1) if as_json else str(result))
    sys.exit(0 if result.ok else 1)
