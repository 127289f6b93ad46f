"""Claude Code's hook protocol: one event in, and one answer out."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from sandbox.base import documents, paths
from sandbox.errors import Refused

# Every call of every tool starts the hook, so the rest is imported only where it is needed.
if TYPE_CHECKING:
    from sandbox.grant.model import Grant
    from sandbox.policy.decision import Decision
    from sandbox.record.packets import OpenedPacket

DEFAULT_PACKET = ".claude/packet.json"
# Claude Code moves longer context to a file, which the agent may never open.
MAX_CONTEXT = 10_000
_SHELL = ("bash", "-c")
# Their `command` is for a POSIX shell, so it can be rewritten.
_SHELL_TOOLS = ("Bash", "Monitor")
_OTHER_INTERPRETERS = ("PowerShell", "REPL")
_EDITORS = ("Edit", "MultiEdit", "Write", "NotebookEdit")
_STAGED = (
    "Changes to the project go to stage {}, for review. Only shell commands reach it, so read and "
    "edit the project's files with Bash: other tools see the project without those changes"
)
_RESTATING = ("SessionStart", "SubagentStart")


@dataclass(frozen=True)
class Settings:
    """The hook's options. All but `allow` are those of `sandbox run`."""

    packet: str
    project: str | None
    policy: str | None
    agent: str | None
    observe: bool
    allow: bool
    stage: str | None = None

    def located(self, path: str) -> str:
        # The agent's `cd` moves the hook too, and must not choose another packet.
        start = os.environ.get("CLAUDE_PROJECT_DIR") or os.getcwd()
        return os.path.abspath(os.path.join(start, os.path.expanduser(path)))

    @property
    def root(self) -> str:
        return os.path.realpath(self.located(self.project or "."))


def answer(raw: bytes, settings: Settings) -> dict[str, Any] | None:
    """What to print, or None for an event that is not ours. Raises Refused."""
    event = documents.parse(raw, "the hook's input")
    name = event.get("hook_event_name") if isinstance(event, dict) else None
    if not isinstance(name, str):
        raise Refused("the hook's input has no hook_event_name; it must come from Claude Code")
    if name in _RESTATING:
        output: dict[str, Any] | None = {"additionalContext": _restate(settings)}
    else:
        output = _before_tool(event, settings) if name == "PreToolUse" else None
    return output and {"hookSpecificOutput": {"hookEventName": name, **output}}


def settings_file(settings: Settings) -> dict[str, Any]:
    """What Claude Code's settings need in order to use the hook with these options."""
    words = ["sandbox", "hook", f"--packet={settings.packet}"]
    valued = {"project": settings.project, "policy": settings.policy, "as": settings.agent}
    valued["stage"] = settings.stage
    words += [f"--{name}={value}" for name, value in valued.items() if value]
    words += ["--observe"] * settings.observe + ["--allow"] * settings.allow
    hook = {"type": "command", "command": shlex.join(words)}
    # Releases that do not know `onFailure` block only on exit code 2.
    guard = hook | {"command": f"{hook['command']} || exit 2", "onFailure": "block"}
    hooks: dict[str, Any] = {"PreToolUse": [{"matcher": ".*", "hooks": [guard]}]}
    hooks |= {name: [{"hooks": [hook]}] for name in _RESTATING}
    # A skill's inline commands are no tool calls, so no hook would see them.
    return {"hooks": hooks, "disableSkillShellExecution": True}


def may_fail_open(settings: Settings) -> bool:
    """Only where nothing is enforced anyway, and never past a hold or against the policy."""
    with suppress(Exception):
        from sandbox.grant.model import Grant
        from sandbox.policy import switch
        from sandbox.policy.observing import KINDS
        from sandbox.record.packets import OpenedPacket
        from sandbox.record.state import state_folder

        switch.refuse_if_held(state_folder(), settings.root)
        decision = _decide(OpenedPacket(Grant("hook", {}, "A0"), "", None), settings)
        return len(decision.governance.observed) == len(KINDS) and settings.stage is None
    return False


def _before_tool(event: dict[str, Any], settings: Settings) -> dict[str, Any] | None:
    tool, call = event.get("tool_name"), event.get("tool_input")
    if not isinstance(tool, str):
        raise Refused("the hook's input has no tool_name; it must come from Claude Code")
    given = {key for key in call if call[key] is not None} if isinstance(call, dict) else set()
    if tool == "Monitor" and given & {"ws", "command"} == {"ws"}:
        return None
    if tool in _SHELL_TOOLS:
        return _rewrite(event, settings)
    # A tool of a later release may run its command in any way. An MCP server's are its own.
    if tool in _OTHER_INTERPRETERS or ("command" in given and not tool.startswith("mcp__")):
        why = f"sandbox cannot confine the commands of {tool}; run this with Bash instead"
        return {"permissionDecision": "deny", "permissionDecisionReason": why}
    if settings.stage is not None and tool in _EDITORS and _is_in_project(call, settings):
        why = _STAGED.format(settings.stage)
        return {"permissionDecision": "deny", "permissionDecisionReason": why}
    return None


def _is_in_project(call: Any, settings: Settings) -> bool:
    path = settings.located(call.get("file_path") or call.get("notebook_path") or settings.root)
    return paths.within(os.path.realpath(path), settings.root)


def _rewrite(event: dict[str, Any], settings: Settings) -> dict[str, Any]:
    call = event.get("tool_input")
    if not isinstance(call, dict) or not isinstance(call.get("command"), str):
        raise Refused("the hook's input has no tool_input.command; it must come from Claude Code")
    packet = _open(settings)
    # -P keeps a `sandbox` folder in the agent's directory from being run in our place.
    words = [sys.executable, "-P", "-m", "sandbox", "run", f"--project={settings.root}"]
    words.append(f"--packet={settings.located(settings.packet)}")
    words += [f"--policy={settings.located(settings.policy)}"] if settings.policy else []
    words += [f"--as={settings.agent}"] if settings.agent else []
    words += [] if settings.stage is None else [f"--stage={settings.stage}"]
    words += ["--observe"] if settings.observe else []
    asks_nobody = settings.allow or event.get("permission_mode") == "bypassPermissions"
    return {
        "permissionDecision": "allow" if asks_nobody else "ask",
        "permissionDecisionReason": f"runs under the packet {packet.grant.unit}",
        # It replaces the whole input, so the other fields come along.
        "updatedInput": call | {"command": shlex.join([*words, "--", *_SHELL, call["command"]])},
    }


def _restate(settings: Settings) -> str:
    from sandbox.governance.display import text

    packet = _open(settings)
    try:
        decision = _decide(packet, settings)
        gates = decision.oversight.gates if decision.oversight else []
        waits = (f"would wait for approval: {gate}" for gate in gates)
        staged = [] if settings.stage is None else [_STAGED.format(settings.stage)]
        lines = _describe(decision.grant, (*staged, *decision.reasons, *waits))
    except Refused as refusal:
        lines = _describe(packet.grant, (f"commands are refused at present: {refusal}",))
    whole = text(lines)
    cut = f"\n(cut short; the whole grant is in {settings.located(settings.packet)})"
    return whole if len(whole) <= MAX_CONTEXT else whole[: MAX_CONTEXT - len(cut)] + cut


def _describe(grant: "Grant", reasons: tuple[str, ...]) -> Iterator[str]:
    from sandbox.governance.display import grant_lines

    yield f"Shell commands in this session run in a sandbox, under the packet {grant.unit}."
    yield "What is outside the grant is denied. Only an operator can widen the grant."
    yield "Each command starts afresh: `cd` and `export` do not carry over to the next."
    if grant.mandate:
        yield f"Mandate: {grant.mandate}"
    yield from (f"Note: {reason}" for reason in reasons)
    if limits := grant.limits.stated():
        yield "Limits: " + ", ".join(f"{name} {value:.15g}" for name, value in limits.items())
    if grant.deny:
        yield f"Hidden: {shlex.join(grant.deny)}"
    yield "Grant:"
    yield from grant_lines(grant.primitives)


def _open(settings: Settings) -> "OpenedPacket":
    from sandbox.record.packets import open_packet

    path = settings.located(settings.packet)
    return open_packet(documents.read(path, "packet"), f"packet {path}", settings.packet)


def _decide(packet: "OpenedPacket", settings: Settings) -> "Decision":
    from sandbox.plan.resolve import Resolver, role_resolver
    from sandbox.policy.ask import Ask
    from sandbox.policy.deciding import decide
    from sandbox.record.state import state_folder
    from sandbox.record.store import Store

    home = os.path.realpath(os.path.expanduser("~"))
    grant = Resolver(settings.root, home).resolve(packet.grant)
    ask = Ask(
        grant=replace(grant, staged=settings.stage is not None),
        packet_digest=packet.digest,
        issuer=packet.issuer,
        command=_SHELL,
        project=settings.root,
        cwd=settings.root,
        agent=settings.agent,
        policy_file=settings.located(settings.policy) if settings.policy else None,
        observe=settings.observe,
        uid=os.getuid(),
        resolve=role_resolver(home, os.get_exec_path()),
        dry=True,
    )
    state = state_folder()
    with Store(state) if os.path.exists(f"{state}/store.db") else nullcontext() as store:
        return decide(ask, store)
