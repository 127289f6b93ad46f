"""The options that `run`, `explain`, `learn` and `shell` share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])
PASS_THROUGH = {"allow_interspersed_args": False}

_OPTIONS: dict[str, tuple[str | None, str]] = {
    "packet": ("FILE", "The task packet, plain or signed."),
    "read": ("PATH", "Also read this path. Granting flags may be repeated."),
    "write": ("PATH", "Also write this path."),
    "exec": ("PROGRAM", "Also start this program; '*' is any."),
    "net": ("HOST[:PORT]", "Also reach this host; '*' is any public one."),
    "git": (None, "Also write the project's git directory, less its hooks and config."),
    "env": ("NAME[=VALUE]", "Pass this variable of yours, or set it."),
    "secret": ("PATH|env:NAME", "Also read this credential."),
    "deny": ("PATTERN", "Hide this path or glob, whatever is granted."),
    "home": ("NAME", "Keep HOME between this project's runs, under this name."),
    "preset": ("NAME", "Add this fragment of a packet; `sandbox presets` lists them."),
    "ask": (None, "Let a connection or service call outside the grant wait for a person."),
    "ask-seconds": ("N", "How long it waits for the answer. The default is 120."),
    "stage": ("NAME", "Keep writes to the project in this stage, until `sandbox stage apply`."),
    "publish": ("[HOST_PORT:]PORT", "Let this machine's loopback reach that port of the run."),
    "device": ("PATH|gpu", "Also open this device, or the GPU's with its driver."),
    "project": ("DIR", "The project's folder. The default is the working directory."),
    "policy": ("FILE", "The operator's policy. The default is the active one."),
    "as": ("NAME", "The agent or team, as the policy names it."),
    "isolation": ("TIER", "auto (the strongest that works), full, landlock or node."),
    "allow-weaker": (None, "Run even if the tier holds more than the grant."),
    "observe": (None, "Enforce only the ceiling, and record what the grant would deny."),
    "no-trace": (None, "Do not record what was used or denied."),
    "record": ("FILE", "Also write the signed record to this file."),
    "quiet": (None, "Print no summary."),
}


def with_options(
    *names: str, takes_command: bool = True, **helps: str
) -> Callable[[Command], Command]:
    """Adds the named options, or all, and the command to run."""

    def decorate(function: Command) -> Command:
        if takes_command:
            function = click.argument("argv", nargs=-1, required=True, metavar="-- CMD...")(
                function
            )
        for name in reversed(names or tuple(_OPTIONS)):
            metavar, text = _OPTIONS[name]
            kind: dict[str, Any] = (
                {"multiple": True, "metavar": metavar} if metavar else {"is_flag": True}
            )
            key = name.replace("-", "_")
            function = click.option(f"--{name}", key, help=helps.get(key, text), **kind)(function)
        return function

    return decorate


def collected(values: dict[str, Any]) -> dict[str, list[str]]:
    """What click parsed, in the form that `launching` takes."""
    return {
        key.replace("_", "-"): [""] if value is True else list(value)
        for key, value in values.items()
        if value
    }
