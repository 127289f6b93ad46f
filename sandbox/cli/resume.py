"""`sandbox resume`."""

import click

from sandbox.governance import stopping
from sandbox.governance.operator import operator_state


@click.command()
@click.option("--reason", default="", help="Kept in the log.")
def command(reason: str) -> None:
    """Lift the hold. A project's HOLD.md stays until it is removed."""
    was_held = stopping.resume(operator_state(), reason)
    click.echo("the hold is lifted" if was_held else "there was no hold")
