"""The real agents and browser, each with its preset alone and a mock server on loopback."""

import json

import pytest

from tests.gateway.servers import Server
from tests.work.projects import repository, use_node
from tests.world import TOOLS

pytestmark = pytest.mark.slow
KEY = "made-up-key-0123456789"
SCRIPT = "echo edited > a && git commit -qam edit && env > seen"


def stream(handler, *events):
    named = [f"event: {one['type']}\n" if "type" in one else "" for one in events]
    text = "".join(
        f"{name}data: {json.dumps(one)}\n\n" for name, one in zip(named, events, strict=True)
    )
    handler.reply(text.encode(), headers={"Content-Type": "text/event-stream"})


def openai(handler, request):
    if request.method != "POST":
        return handler.reply({"models": [], "data": []})
    patch = "*** Begin Patch\n*** Add File: patched\n+by the agent\n*** End Patch"
    commands = [f"apply_patch <<'END'\n{patch}\nEND", SCRIPT]
    done = sum(one.get("type") == "function_call_output" for one in request.json["input"])
    item = {
        "type": "message",
        "role": "assistant",
        "content": [{"type": "output_text", "text": "all done"}],
    }
    if done < len(commands):
        arguments = json.dumps({"cmd": commands[done], "yield_time_ms": 30000})
        item = {
            "type": "function_call",
            "name": "exec_command",
            "call_id": f"c{done}",
            "arguments": arguments,
        }
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    return stream(
        handler,
        {"type": "response.created", "response": {"id": f"r{done}"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"r{done}", "usage": usage}},
    )


def anthropic(handler, request):
    if request.method != "POST":
        return handler.reply({})
    block, delta, stop = (
        {"type": "text", "text": ""},
        {"type": "text_delta", "text": "all done"},
        "end_turn",
    )
    if request.json.get("tools") and b'"tool_use_id"' not in request.body:
        block, stop = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {}}, "tool_use"
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": SCRIPT})}
    message = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": request.json["model"],
    }
    return stream(
        handler,
        {
            "type": "message_start",
            "message": message | {"content": [], "usage": {"input_tokens": 10, "output_tokens": 1}},
        },
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 5}},
        {"type": "message_stop"},
    )


def gemini(handler, request):
    part = {"functionCall": {"name": "run_shell_command", "args": {"command": SCRIPT}}}
    if b'"functionResponse"' in request.body:
        part = {"text": "all done"}
    reply = {
        "candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]
    }
    return stream(handler, reply) if "stream" in request.path else handler.reply(reply)


AGENTS = {
    "codex": (openai, "OPENAI_API_KEY", "OPENAI_BASE_URL", "/v1", "codex exec --model small go"),
    "claude-code": (anthropic, "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL", "", "claude -p go --dangerously-skip-permissions"),
    "gemini": (gemini, "GEMINI_API_KEY", "GOOGLE_GEMINI_BASE_URL", "", "gemini -p go --yolo -m small"),
}  # fmt: skip


@pytest.mark.parametrize("preset", AGENTS)
def test_an_agent_edits_and_runs_at_the_first_attempt_and_never_sees_the_key(either, preset):
    model, key, url, base, command = AGENTS[preset]
    either.write(".gemini/settings.json", {"privacy": {"usageStatisticsEnabled": False}})
    repository(either)
    use_node(either, 24)
    either.env["PATH"] += f":{TOOLS.resolve()}/{command.split()[0]}/node_modules/.bin"
    with Server(model) as server:
        env = {key: KEY, url: f"http://127.0.0.1:{server.port}{base}"}
        flags = ["--preset", preset, "--env", "GEMINI_CLI_TRUST_WORKSPACE=true"]
        ran = either.run({"grant": {}}, *command.split(), flags=flags, env=env)
    assert (ran.returncode, "all done" in ran.stdout) == (0, True), ran.stderr
    assert either.git("show", "HEAD:a") == "edited\n", server.seen[-1].body[-1500:]
    assert preset != "codex" or (either.project / "patched").read_text() == "by the agent\n"
    seen = (either.project / "seen").read_text()
    assert "SANDBOX_RUN" in seen and KEY not in seen
    assert all(KEY in str(request.headers) for request in server.seen)
    assert ran.record["spend"]["calls"] >= 2
    assert "\ndenied" not in ran.stderr, ran.stderr


def test_chromium_shows_a_granted_page(either):
    page = b"<script>document.write(6 * 7)</script>"
    with Server(
        lambda handler, _: handler.reply(page, headers={"Content-Type": "text/html"})
    ) as server:
        place = f"127.0.0.1:{server.port}"
        local = ("--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        command = ("chromium", "--headless", *local, "--dump-dom", f"http://{place}")
        ran = either.run({"grant": {}}, *command, flags=["--preset", "chromium", "--net", place])
    assert (ran.returncode, "42</body>" in ran.stdout) == (0, True), ran.stderr
