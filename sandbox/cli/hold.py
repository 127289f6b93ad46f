"""`sandbox hold`."""

import click

from sandbox.governance import stopping
from sandbox.governance.operator import operator_state


@click.command()
@click.option("--reason", default="", help="Shown in each refusal and record, and in the log.")
def command(reason: str) -> None:
    """Refuse new runs and end live ones, until `resume`."""
    stopping.hold(operator_state(), reason)
    click.echo("runs are on hold, and live ones are ending; `sandbox resume` lifts it")
