import sys
from typing import Any

import click

from sandbox.base import terminal
from sandbox.cli.launching import GRANTING, request_fields
from sandbox.cli.run_options import PASS_THROUGH, collected, with_options

CEILING = "The ceiling. The default reads and writes the project, commits and starts programs."


@click.command(context_settings=PASS_THROUGH)
@with_options("ask", "ask-seconds", takes_command=False)
@click.option("-o", "--output", required=True, metavar="FILE", help="Where to write the packet.")
@click.option("--merge", is_flag=True, help="Add to the packet that is in the output file already.")
@click.option("--keep-failed", is_flag=True, help="Write the packet even if the command fails.")
@with_options("packet", *GRANTING, "stage", "project", "policy", "as", "isolation", packet=CEILING)
def command(
    argv: tuple[str, ...], output: str, merge: bool, keep_failed: bool, **options: Any
) -> None:
    """Run a command, and write the least packet that it needs.

    It really runs, under a ceiling, and may change the project. Exits 1 if it fails.
    """
    from sandbox.learning.session import learn
    from sandbox.supervisor.request import of_fields

    terminal.fill_closed_stdio()
    request = of_fields(request_fields(collected(options), argv))
    result, outcome = learn(request, output, merge=merge, keep_failed=keep_failed)
    click.echo(f"{result.summary}{result.alarm}{outcome}", err=True)
    sys.exit(1 if result.exit_code else 0)
