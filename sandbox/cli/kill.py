"""`sandbox kill`."""

import click

from sandbox.governance import stopping
from sandbox.governance.operator import operator_state


@click.command()
@click.argument("run_id", metavar="ID")
@click.option("--reason", default="", help="Shown in the run's record, and in the log.")
def command(run_id: str, reason: str) -> None:
    """End one live run, and every run that it started.

    ID is a run's id from `sandbox runs`, or its start.
    """
    click.echo(stopping.kill(operator_state(), run_id, reason))
