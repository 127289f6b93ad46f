import click

from sandbox.base.text import printable

_TABLE_ROWS = 50


@click.command("runs")
@click.option("--unit", help="Only the runs of this unit.")
@click.option("-n", "--last", type=click.IntRange(1, 10**9), metavar="N", help="Only the latest N.")
@click.option("--tree", metavar="ID", help="Only this run and the runs below it.")
@click.option("--json", "as_json", is_flag=True, help="Stream one signed record on each line.")
@click.option("--export", "folder", metavar="FOLDER", help="Write each record to FOLDER/ID.json.")
def command(
    unit: str | None, last: int | None, tree: str | None, as_json: bool, folder: str | None
) -> None:
    """List the stored runs, oldest first.

    The table has the latest 50, unless --last says otherwise. --json and --export take all.
    """
    from sandbox.review.listing import chosen_runs, export, json_line, table
    from sandbox.review.stored import StoredRun
    from sandbox.review.words import count

    if tree is not None and (unit or last):
        raise click.UsageError("--tree takes a whole tree; leave out --unit and --last")
    if folder is not None:
        written = export(chosen_runs(tree, unit, last), folder)
        click.echo(f"Wrote {count(written, 'record')} to {printable(folder)}", err=True)
    elif as_json:
        for run in chosen_runs(tree, unit, last):
            click.echo(json_line(run))
    else:
        runs: list[StoredRun] = []
        try:
            runs.extend(chosen_runs(tree, unit, last or _TABLE_ROWS))
        finally:
            # A damaged store raises after it has given what can be read.
            for line in table(runs):
                click.echo(line)
        if not runs:
            click.echo("No runs.", err=True)
        elif len(runs) >= _TABLE_ROWS and not (last or tree):
            click.echo(f"These are the latest {_TABLE_ROWS}; --last N lists more.", err=True)
