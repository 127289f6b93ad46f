"""The command table. Each command is `command` in the module of its name, loaded on demand."""

import sys
from importlib import import_module
from typing import Any

import click

from sandbox.base import diagnostics
from sandbox.base.text import printable
from sandbox.errors import SandboxError, Unverified

COMMANDS = (
    "run", "shell", "batch", "explain", "learn", "allow", "presets", "diff", "runs", "show",
    "verify",
    "report", "reach", "doctor", "schema", "serve", "keygen", "sign", "approve", "policy", "hold",
    "resume", "kill", "hook", "log", "watch", "spend", "prune", "checkpoint", "mcp", "revoke",
    "stage",
)  # fmt: skip
RUNNING = ("run", "shell")
NEED_LINUX = ("run", "shell", "explain", "learn", "reach", "doctor", "serve", "stage", "batch")

FINDING = 1
BAD_INPUT = 2
REFUSED = 125


def with_verbose(command: click.Command) -> click.Command:
    """Gives `-v` to a command, and to each of its own."""
    if not any(option.name == "verbose" for option in command.params):
        click.option(
            "-v",
            "--verbose",
            is_flag=True,
            expose_value=False,
            is_eager=True,
            callback=lambda _, __, is_given: diagnostics.turn_on() if is_given else None,
            help=f"Print diagnostics on stderr, as {diagnostics.VARIABLE}=1 does.",
        )(command)
        for below in getattr(command, "commands", {}).values():
            with_verbose(below)
    return command


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"sandbox.cli.{cmd_name}").command
        return with_verbose(command)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            if ctx.invoked_subcommand not in RUNNING:
                raise
            # Exit 2 from `run` would look like the child's own.
            error.show()
            ctx.exit(REFUSED)
        except BrokenPipeError:
            raise
        except (SandboxError, OSError) as error:
            click.echo(f"sandbox: {printable(str(error))}", err=True)
            if ctx.invoked_subcommand in RUNNING:
                ctx.exit(REFUSED)
            is_finding = isinstance(error, Unverified) and ctx.invoked_subcommand == "verify"
            ctx.exit(FINDING if is_finding else BAD_INPUT)


@with_verbose
@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="packet-sandbox")
@click.pass_context
def cli(ctx: click.Context) -> None:
    """Run a command under its packet's grant, enforced by the kernel, with a signed record."""
    if ctx.invoked_subcommand in NEED_LINUX and sys.platform != "linux":
        raise SandboxError(
            f"`{ctx.invoked_subcommand}` needs Linux, so use a Linux VM, a container or WSL 2."
        )
