"""Recognises the everyday jobs of `policies/tools.toml` in a command."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sandbox.base import paths
from sandbox.base.tables import table

# What stands before the program that does the work.
_WRAPPER = re.compile(
    r"-.*|\w+=.*|[\d.]+|(ba|da|z)?sh|env|exec|time(out)?|nice|p?npx|uvx|node|python[\d.]*"
)


class Job(NamedTuple):
    program: str
    grant: Sequence[str]
    builds: bool = False
    installs: bool = False


def in_command(command: Sequence[str]) -> list[Job]:
    """One for each step of it that is known, also inside `sh -c`."""
    steps = re.split(r"[;&|()\n]+", " ".join(command))
    return [job for step in steps if (job := next(_matches(step.split()), None))]


def _matches(words: list[str]) -> Iterator[Job]:
    names = [re.sub(r"\.[cm]?js$", "", paths.name(word)) for word in words]
    program = next((name for name in names if not _WRAPPER.fullmatch(name)), "")
    # A verb comes before any text of the user's, such as a commit's message.
    plain = (
        [word for word in words[names.index(program) + 1 :] if word[0] != "-"] if program else []
    )
    for verb in plain[:3] or [""]:
        for row in table("tools")["jobs"]:
            if program in row["programs"] and verb in row.get("verbs", ()):
                yield _job(program, row)
    for row in table("tools")["jobs"]:
        if program in row["programs"] and "verbs" not in row:
            yield _job(program, row)


def _job(program: str, row: dict[str, Sequence[str]]) -> Job:
    return Job(program, row["grant"], bool(row.get("builds")), bool(row.get("installs")))
