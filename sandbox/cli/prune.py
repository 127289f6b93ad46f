"""`sandbox prune`."""

import json

import click

from sandbox.cli.filters import moment_option


@click.command("prune")
@moment_option("--before", "A date, a time, or an age such as 90d.", required=True)
@click.option("--reason", default="", help="Signed with it, and kept in the log.")
@click.option("--dry-run", is_flag=True, help="Only count what would go.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def command(before: str, reason: str, dry_run: bool, as_json: bool) -> None:
    """Remove old records, and leave a store that still verifies.

    Live runs, the policy, approvals, the month's spend and the log stay.
    To keep a copy, first run `sandbox runs --until WHEN --export FOLDER`.
    """
    from sandbox.governance.operator import operator_store
    from sandbox.governance.pruning import prune
    from sandbox.review.words import count, moment

    with operator_store() as store:
        pruned = prune(store, before, reason, dry=dry_run)
    if as_json:
        click.echo(json.dumps({**pruned._asdict(), "dry_run": dry_run}))
    else:
        verb, runs = "would remove" if dry_run else "removed", count(pruned.runs, "run")
        click.echo(f"{verb} {runs} that ended before {moment(before)} UTC")
