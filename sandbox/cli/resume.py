"""`sandbox resume`."""

import click

from sandbox.governance import stopping
from sandbox.governance.operator import operator_state


@click.command()
def command() -> None:
    """Lift the hold. A project's HOLD.md stays until it is removed."""
    click.echo("the hold is lifted" if stopping.resume(operator_state()) else "there was no hold")
