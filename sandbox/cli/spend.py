"""`sandbox spend`."""

import json
from typing import Any

import click

from sandbox.cli.filters import filter_options, filters_of


@click.command("spend")
@click.option(
    "--by",
    type=click.Choice(["agent", "unit", "model", "day"], case_sensitive=False),
    default="agent",
    show_default=True,
    help="What to add up by. A day is the one in UTC on which the run started.",
)
@filter_options
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(by: str, as_json: bool, **given: Any) -> None:
    """Add up the calls, tokens and dollars of the stored runs.

    A call counts once, for the run that made it. Live runs count with what they have spent so far.
    """
    from sandbox.review import queries, stored
    from sandbox.review.listing import spend_table

    rows: list[dict[str, Any]] = []
    total = {"runs": 0, "calls": 0, "tokens": 0, "usd": 0}
    if stored.has_store():
        with stored.open_store() as store:
            rows, total = queries.spend(store, filters_of(given), by)
    if as_json:
        click.echo(json.dumps({"by": by, "rows": rows, "total": total}, indent=1))
    elif rows:
        click.echo("\n".join(spend_table(by, rows, total)))
    else:
        click.echo("No spend.", err=True)
