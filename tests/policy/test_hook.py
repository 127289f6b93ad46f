import json
import re
import shlex

import pytest

from tests.policy.desk import EXECUTE, READ, WRITE, policy_of
from tests.world import REPO

PACKET = {"id": "agent", "mandate": "Fix the docs", "grant": {READ: True, WRITE: ["out"]}}
HOOK = ("hook", "--packet", ".claude/packet.json")


@pytest.fixture(autouse=True)
def packet(desk):
    return desk.world.write(".claude/packet.json", PACKET)


def bash_call(command, **event):
    call = {"command": command, "description": "a call", "timeout": 5000}
    usual = {"hook_event_name": "PreToolUse", "tool_name": "Bash", "tool_input": call}
    return json.dumps(usual | event)


def output(desk, event, *flags):
    return json.loads(desk.cli(*HOOK, *flags, input=event))["hookSpecificOutput"]


@pytest.mark.parametrize("command", ["echo 'a'\n\"b\" $(c) `d`; \\", "sandbox run -- id", "", "é"])
def test_any_command_becomes_one_argument_and_the_other_fields_stay(desk, command):
    call = output(desk, bash_call(command))["updatedInput"]
    assert shlex.split(call.pop("command"))[-4:] == ["--", "bash", "-c", command]
    assert call == {"description": "a call", "timeout": 5000}


@pytest.mark.parametrize(
    ("flags", "mode", "decision"),
    [([], "default", "ask"), (["--allow"], "default", "allow"), ([], "bypassPermissions", "allow")],
)
def test_the_prompt_is_skipped_only_on_request(desk, flags, mode, decision):
    answer = output(desk, bash_call("ls", permission_mode=mode), *flags)
    assert (answer["hookEventName"], answer["permissionDecision"]) == ("PreToolUse", decision)


@pytest.mark.parametrize("tool", ["PowerShell", "REPL", "NotYetInvented"])
def test_a_command_that_cannot_be_rewritten_is_denied(desk, tool):
    answer = output(desk, bash_call("ls", tool_name=tool), "--allow")
    assert (answer["permissionDecision"], "updatedInput" in answer) == ("deny", False)


@pytest.mark.parametrize(
    "event",
    [
        {"tool_name": "Read", "tool_input": {"file_path": "a.txt"}},
        {"tool_name": "Monitor", "tool_input": {"ws": {"url": "wss://events.test"}}},
        {"tool_name": "mcp__editor__edit"},
        {"hook_event_name": "Stop"},
    ],
)
def test_other_events_are_left_alone(desk, event):
    assert desk.cli(*HOOK, input=bash_call("ls", **event)) == ""


@pytest.mark.parametrize("name", ["SessionStart", "SubagentStart"])
def test_the_grant_is_restated_as_the_role_narrows_it(desk, name):
    policy = desk.use(policy_of({READ: ["docs"], WRITE: True}))
    event = json.dumps({"hook_event_name": name, "source": "compact"})
    answer = output(desk, event, "--policy", policy, "--as", "dev.1")
    assert answer["hookEventName"] == name
    for fact in ("Mandate: Fix the docs", f"{READ} docs", f"{WRITE} out", "role builder"):
        assert fact in answer["additionalContext"]
    assert "refused at present" in output(desk, event, "--policy", policy)["additionalContext"]


def test_a_long_grant_is_cut_to_what_claude_code_shows(desk):
    desk.world.write(".claude/packet.json", {"grant": {READ: [f"f{n}" for n in range(3000)]}})
    context = output(desk, '{"hook_event_name": "SessionStart"}')["additionalContext"]
    assert len(context) == 10_000
    assert "cut short" in context


@pytest.mark.parametrize(
    "event", ["", "{", "[]", bash_call(None), bash_call("ls", tool_input=7, tool_name=None)]
)
def test_a_failure_blocks_the_call_except_in_observe_mode(desk, event):
    assert "the call is blocked" in desk.cli(*HOOK, input=event, exits=2)
    answer = json.loads(desk.cli(*HOOK, "--observe", input=event))
    assert list(answer) == ["systemMessage"]


def test_a_failure_never_passes_a_hold_or_a_policy_that_enforces(desk, packet):
    packet.unlink()
    call = bash_call("ls")
    assert "cannot read" in desk.cli(*HOOK, input=call, exits=2)
    desk.cli(*HOOK, "--observe", "--policy", desk.use({"allow_observe_flag": False}), exits=2)
    desk.cli(*HOOK, "--policy", desk.use({"observe": ["files"]}), input=call, exits=2)
    observing = ("--policy", desk.use({"observe": ["files", "programs", "network"]}))
    desk.cli(*HOOK, *observing, input=call)
    desk.cli("hold")
    desk.cli(*HOOK, *observing, input=call, exits=2)


def documented_settings():
    page = (REPO / "docs/claude-code.md").read_text()
    return json.loads(re.findall(r"```json\n(.*?)```", page, re.DOTALL)[1])


def test_the_printed_settings_are_the_documented_ones_and_block_when_the_hook_cannot_start(desk):
    settings = json.loads(desk.cli("hook", "--settings", "--allow"))
    assert settings == documented_settings()
    [guard] = settings["hooks"]["PreToolUse"][0]["hooks"]
    assert guard["onFailure"] == "block"
    assert (
        desk.world.plain("/bin/sh", "-c", guard["command"], env={"PATH": "/none"}).returncode == 2
    )


def test_the_printed_settings_keep_options_as_they_were_given(desk):
    settings = json.loads(
        desk.cli("hook", "--settings", "--packet", "a b;$c.json", "--as", "dev.1")
    )
    words = shlex.split(settings["hooks"]["SessionStart"][0]["hooks"][0]["command"])
    assert words == ["sandbox", "hook", "--packet=a b;$c.json", "--as=dev.1"]
    desk.cli("hook", input=bash_call("ls"), exits=2)


@pytest.mark.parametrize("tool", ["Bash", "Monitor"])
def test_the_documented_hook_confines_the_command_wherever_the_agent_stands(world, tool):
    [entry] = documented_settings()["hooks"]["PreToolUse"]
    assert re.fullmatch(entry["matcher"], tool)
    hook = entry["hooks"][0]["command"]
    world.write(".claude/packet.json", PACKET | {"grant": PACKET["grant"] | {EXECUTE: ["cat"]}})
    world.write("src/a.txt", "source\n")
    world.write("src/sandbox/__init__.py", "print('not the launcher')")
    where = {"cwd": world.project / "src", "env": {"CLAUDE_PROJECT_DIR": str(world.project)}}

    command = "cat a.txt > ../out/copy && echo 'it ran'; echo changed > a.txt"
    event = bash_call(command, tool_name=tool)
    answer = json.loads(world.plain("sh", "-c", hook, input=event, **where).stdout)
    rewritten = answer["hookSpecificOutput"]["updatedInput"]["command"]
    done = world.plain("bash", "-c", rewritten, **where)

    assert (done.returncode, done.stdout) == (1, "it ran\n"), done.stderr
    assert re.search("a.txt: (Permission denied|Read-only file system)", done.stderr)
    assert (world.project / "out/copy").read_text() == "source\n"
    assert (world.project / "src/a.txt").read_text() == "source\n"
