"""`sandbox mcp`."""

import sys

import click

from sandbox.gateway.mcp import stdio


@click.command()
@click.argument("service")
@click.option("--pins", is_flag=True, help="Print the digest of each tool, for the policy.")
@click.option("--json", is_flag=True, expose_value=False, help="It is JSON either way.")
def command(service: str, pins: bool) -> None:
    """Inside a run: a granted MCP service on stdin and stdout.

    Give `sandbox mcp SERVICE` to an MCP client as the command of a stdio server.
    """
    sys.exit(stdio.run(service, wants_pins=pins))
