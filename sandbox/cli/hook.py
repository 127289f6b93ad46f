"""`sandbox hook`."""

import json
import sys

import click

from sandbox.base.text import printable
from sandbox.errors import SandboxError

# Claude Code lets the call go ahead after any other exit code.
BLOCK = 2


@click.command()
@click.option("--packet", metavar="FILE", help="The packet for every shell command.")
@click.option("--project", metavar="DIR", help="The project. [default: $CLAUDE_PROJECT_DIR]")
@click.option("--policy", metavar="FILE", help="Use this policy instead of the active one.")
@click.option("--as", "agent", metavar="NAME", help="The agent, team or role to run as.")
@click.option("--stage", metavar="NAME", help="Keep every command's writes in this stage.")
@click.option("--observe", is_flag=True, help="Record what the grant would deny, and allow it.")
@click.option("--allow", is_flag=True, help="Skip Claude Code's permission prompt.")
@click.option("--settings", "prints_settings", is_flag=True, help="Print the settings to use.")
def command(
    packet: str | None,
    project: str | None,
    policy: str | None,
    agent: str | None,
    stage: str | None,
    observe: bool,
    allow: bool,
    prints_settings: bool,
) -> None:
    """Be a Claude Code hook that runs each shell command under a packet.

    Reads one event from stdin. On PreToolUse it rewrites the command, and on SessionStart and
    SubagentStart it restates the grant. If it fails it blocks the call, except in observe mode.
    With --settings it prints what Claude Code's settings need, for the other options given.
    """
    if packet is None and not prints_settings:
        raise click.UsageError("give --packet FILE, or --settings")
    may_go_on = None
    try:
        from sandbox.integrations import claude_code

        packet = claude_code.DEFAULT_PACKET if packet is None else packet
        settings = claude_code.Settings(packet, project, policy, agent, observe, allow, stage)
        if prints_settings:
            click.echo(json.dumps(claude_code.settings_file(settings), indent=2))
            return
        may_go_on = claude_code.may_fail_open
        answer = claude_code.answer(sys.stdin.buffer.read(), settings)
    except Exception as error:
        problem = printable(str(error) if isinstance(error, SandboxError) else repr(error))
        if not (may_go_on and may_go_on(settings)):
            click.echo(f"sandbox: the hook failed, so the call is blocked: {problem}", err=True)
            sys.exit(BLOCK)
        answer = {"systemMessage": f"sandbox: the hook failed, and is only observing: {problem}"}
    if answer:
        click.echo(json.dumps(answer))
