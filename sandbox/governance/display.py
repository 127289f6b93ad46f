"""Requests, evaluations, the log and the status as text for a terminal."""

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from sandbox.base.text import printable
from sandbox.governance.approvals import Request
from sandbox.governance.evaluation import Evaluation
from sandbox.grant.instances import ALL
from sandbox.grant.primitives import PRIMITIVES
from sandbox.policy.source import SHORT
from sandbox.policy.spending import Month

_VERDICTS = {"refused": "would be refused", "denied": "would be denied", "gated": "would wait"}


def text(lines: Iterable[str]) -> str:
    """Each line stays one line, so that a packet's words cannot pass for ours."""
    return "\n".join(map(printable, lines))


def grant_lines(primitives: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for primitive, named in primitives.items():
        instances = " ".join("(any)" if each == ALL else shlex.quote(each) for each in named)
        mark = "  [cannot be undone]" if PRIMITIVES[primitive].irreversible else ""
        yield f"  {primitive} {instances}".rstrip() + mark


def request(asking: Request) -> Iterator[str]:
    asked = asking.asked
    limits = ", ".join(f"{name} {value:.15g}" for name, value in asked["limits"].items())
    yield f"request {asking.id}, filed {asking.at}"
    yield from (f"gate       {gate}" for gate in asked["gates"])
    for label, value in (
        ("agent", asked["agent"]),
        ("packet", f"{asked['unit']} ({asked['packet'][:SHORT]}), altitude {asked['altitude']}"),
        ("mandate", asked["mandate"]),
        ("signed by", asked["issuer"]),
        ("policy", asked["policy"][:SHORT]),
        ("project", asked["project"]),
        ("folder", asked["cwd"]),
        ("command", shlex.join(asked["command"])),
        ("program", asked.get("program")),
        ("PATH", ":".join(asked.get("path", ()))),
        ("tier", asked.get("tier")),
        ("flags", " ".join(asked.get("flags", ()))),
        ("sets", shlex.join(asked["env_set"])),
        ("passes", shlex.join(asked.get("variables", asked["env_pass"]))),
        ("denies", shlex.join(asked.get("deny", ()))),
        ("expires", asked.get("expires_at")),
        ("limits", limits or "none"),
        ("models", ", ".join(asked["models"] or ())),
        ("kept home", asked["home"]),
        ("spawn", asked["spawn"] and "may start other commands under this grant"),
        ("observed", ", ".join(asked["observed"])),
    ):
        if value:
            yield f"{label:<10} {value}"
    yield "grant"
    yield from grant_lines(asked["grant"])


def waiting(requests: list[Request]) -> Iterator[str]:
    if not requests:
        yield "no request is waiting"
    for each in requests:
        command = shlex.join(each.asked["command"])
        yield f"{each.id}  {each.at}  {each.asked['agent'] or '-'}  {command[:80]}"


def evaluation(result: Evaluation) -> Iterator[str]:
    base = f"version {result.base[:SHORT]}" if result.base else "no policy"
    yield f"version {result.version[:SHORT]}, against {base}"
    yield from (f"  {change.effect:<8}  {change.unit}: {change}" for change in result.changes)
    if not result.changes:
        yield "  no change in what may be done"
    yield f"recent runs: {result.replayed} replayed, {len(result.affected)} affected"
    for run in result.affected:
        asker = f" as {run.agent}" if run.agent else ""
        yield f"  {run.run}  {run.unit}{asker} {_VERDICTS[run.verdict]}: {run.reason}"


def log(steps: list[dict[str, Any]]) -> Iterator[str]:
    if not steps:
        yield "no policy has been proposed"
    for step in steps:
        by = f" by {step['by']}" if step.get("by") else ""
        counts = ", ".join(f"{count} {name}" for name, count in step.get("summary", {}).items())
        note = step.get("reason") or counts
        line = f"{step['at']}  {step['version'][:SHORT]}  {step['step']}{by}"
        yield f"{line}: {note}" if note else line


def status(now: dict[str, Any]) -> Iterator[str]:
    yield f"active     {now['active'][:SHORT] if now['active'] else 'no policy'}"
    if now["observe"]:
        yield f"observing  {', '.join(now['observe'])}"
    if now["hold"] is not None:
        yield f"on hold    {now['hold'] or 'no reason given'}"
    yield from (f"tripped    {agent}: {reason}" for agent, reason in now["breakers"].items())
    yield from (f"override   {override(each)}" for each in now["overrides"])
    yield from (f"waiting    request {each}" for each in now["waiting"])
    if now["month"]:
        yield f"budget     {Month(**now['month'])}"


def override(body: dict[str, Any]) -> str:
    return (
        f"{body['agent'] or 'every run'} is observed for {', '.join(body['observe'])} "
        f"until {body['expires_at']}, by {body['by']}: {body['reason']}"
    )
