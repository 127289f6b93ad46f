"""Local MCP servers, `sandbox mcp` and `sandbox revoke`, under `sandbox run`."""

import json
import shutil
import subprocess
import sys

from tests.gateway import mcp_server
from tests.gateway.gate import ENDPOINT, SECRET
from tests.world import PYTHON, SANDBOX, TOOLS, node_folder

READ, WRITE = "read.vault.tenant", "write.vault.tenant"
MODULES = TOOLS / "mcp-filesystem/node_modules"
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "t", "version": "1"},
}

OFFICIAL_CLIENT = """
import asyncio, json, os
from mcp import Client, StdioServerParameters

async def use(server):
    async with Client(server) as client:
        names = [tool.name for tool in (await client.list_tools()).tools]
        read = await client.call_tool("read_text_file", {"path": "note.txt"})
        wrote = await client.call_tool("write_file", {"path": "new.txt", "content": "text"})
        print(json.dumps([names, read.content[0].text, wrote.is_error, wrote.content[0].text]))

asyncio.run(use(os.environ["SANDBOX_SERVICE_FILES"]))
asyncio.run(use(StdioServerParameters(command="sandbox", args=["mcp", "files"])))
"""


def filesystem_policy(world):
    world.env["PATH"] = f"{MODULES}/.bin:{node_folder(24)}:{world.env['PATH']}"
    world.write("docs/note.txt", "a note")
    docs = dict.fromkeys(("read.file.project", "write.file.project"), ("docs",))
    world.write("files.json", {"grant": docs | {"read.file.host": [str(MODULES)]}})
    files = {"kind": "mcp", "command": ["mcp-server-filesystem", "docs"], "packet": "files.json"}
    files["permits"] = {READ: ["read_*", "list_directory"], WRITE: ["write_file"]}
    return ["--policy", world.write("policy.json", {"services": {"files": files}})]


def shown(world, run_id):
    found = json.loads(world.cli("show", run_id, "--json").stdout)
    return found.get("body", found)


def test_the_official_client_uses_the_real_filesystem_server_over_both_transports(either):
    flags = filesystem_policy(either)
    script = either.write("client.py", OFFICIAL_CLIENT)
    ran = either.run({"grant": {READ: ["files"]}}, sys.executable, script, flags=flags)
    lines = ran.stdout.splitlines()
    assert len(lines) == 2, ran.stderr
    for names, note, is_error, words in map(json.loads, lines):
        assert {"read_text_file", "list_directory"} <= {*names}
        assert all(name.startswith("read_") or name == "list_directory" for name in names)
        assert (note, is_error) == ("a note", True) and WRITE in words
    assert not (either.project / "docs/new.txt").exists()
    assert ran.record["held"] == ["execute.process.self", READ]
    assert [(one["route"], one["status"], one["count"]) for one in ran.record["calls"]] == [
        ("read_text_file", "ok", 2)
    ]
    assert len(ran.record["servers"]) == 2
    server = shown(either, ran.record["servers"][0]["id"])
    assert server["governance"]["serves"] == {"service": "files", "run": ran.record["id"]}
    assert server["outcome"]["status"] == "exited"
    assert server["instances"]["write.file.project"]["held"] == ["docs"]

    fix = next(one["fix"] for one in ran.record["denied"] if one["target"] == "files: write_file")
    writing = call("write_file", path="new.txt", content="text")
    answers, _ = talk(either, {"grant": fix}, writing, flags=flags, service="files")
    assert (either.project / "docs/new.txt").read_text() == "text", answers


def call(name, **arguments):
    return {"method": "tools/call", "params": {"name": name, "arguments": arguments}}


def lines_of(*requests):
    greeting = [
        {"id": "hello", "method": "initialize", "params": HELLO},
        {"method": "notifications/initialized"},
    ]
    numbered = [{"id": number} | one for number, one in enumerate(requests)]
    return "".join(json.dumps({"jsonrpc": "2.0"} | one) + "\n" for one in (*greeting, *numbered))


def answers_in(output):
    heard = [json.loads(line) for line in output.splitlines()]
    return {one.get("id", one.get("method")): one for one in heard}


def talk(world, packet, *requests, flags, service="mail"):
    ran = world.run(packet, "sandbox", "mcp", service, flags=flags, input=lines_of(*requests))
    assert ran.returncode == 0, ran.stderr
    return answers_in(ran.stdout), ran


def text_of(answer):
    return answer["result"]["content"][0]["text"]


def mail_policy(world, policy=None, **service):
    shutil.copy(mcp_server.__file__, world.project / "server.py")
    world.write("server.json", {"grant": {}})
    world.env["MAIL_KEY"] = SECRET
    mail = {"kind": "mcp", "command": [PYTHON, "-IS", "server.py"], "packet": "server.json"}
    mail |= {"credential": {"env": "MAIL_KEY"}, "permits": {READ: ["*"]}} | service
    return ["--policy", world.write("policy.json", {"services": {"mail": mail}} | (policy or {}))]


def test_a_local_server_has_its_credential_and_its_caller_never_does(world):
    slow = call("slow")
    slow["params"]["_meta"] = {"progressToken": "mine"}
    answers, ran = talk(
        world,
        {"grant": {READ: ["mail"]}},
        call("secret"),
        slow,
        call("crash"),
        flags=mail_policy(world),
    )
    assert text_of(answers[0]).split()[:2] == ["*" * len(SECRET), str(len(SECRET))]
    assert answers["notifications/progress"]["params"]["progressToken"] == "mine"
    assert (
        "exit code 1" in (words := answers[2]["error"]["message"])
        and "cannot log in with **" in words
    )
    server = shown(world, ran.record["servers"][0]["id"])
    assert server["instances"]["read.credential.host"]["held"] == ["env:MAIL_KEY"]
    assert SECRET not in ran.stdout + ran.stderr + json.dumps([ran.record, server])
    assert world.cli("verify").returncode == 0


def test_no_run_changes_a_server_s_packet_or_code(either):
    grant = {"read.file.project": True, "write.file.project": True, "execute.process.host": True}
    script = """for f in server.json server.py other.py; do echo >> $f && echo $f; done
        echo "[$MAIL_KEY]" """
    ran = either.run(
        {"grant": grant, "env": {"pass": ["*"]}}, "sh", "-c", script, flags=mail_policy(either)
    )
    assert ran.stdout == "other.py\n[]\n", ran.stderr


def test_a_server_that_its_caller_could_have_written_does_not_start(world):
    flags = mail_policy(world, command=[PYTHON, "-IS", "later.py"])
    grant = {
        READ: ["mail"],
        "read.file.project": True,
        "write.file.project": True,
        "execute.process.host": True,
    }
    script = "cp server.py later.py; sandbox mcp mail"
    ran = world.run({"grant": grant}, "sh", "-c", script, flags=flags, input=lines_of())
    assert "its caller may change later.py" in answers_in(ran.stdout)["hello"]["error"]["message"]


def test_what_is_missing_is_named(world):
    packet = {"grant": {READ: ["mail"]}}
    ran = world.run(packet, "true", flags=mail_policy(world, command=["no-such-server"]))
    assert ran.returncode == 125 and "no-such-server: command not found" in ran.stderr
    ran = world.run(packet, "true", flags=mail_policy(world, packet="gone.json"))
    assert ran.returncode == 125 and "services.mail.packet: cannot read" in ran.stderr
    ran = world.run(packet, "sandbox", "mcp", "male", flags=mail_policy(world))
    assert ran.returncode == 2 and "it holds mail" in ran.stderr
    outside = world.cli("mcp", "mail")
    assert outside.returncode == 2 and "sandbox run" in outside.stderr


def test_a_role_s_part_binds_a_tree_and_its_calls_are_shared(world):
    where = {"properties": {"to": {"enum": ["ana", "bo"]}}}
    part = {"service": "mail", "only": ["send", "read_*"], "where": where, "calls": 3}
    role = {
        "altitude": "A3",
        "grant": {READ: [part], "execute.process.host": True, "read.file.project": True},
    }
    flags = [*mail_policy(world, {"roles": {"clerk": role}}), "--as", "clerk"]
    narrower = {
        "service": "mail",
        "only": ["send"],
        "where": {"properties": {"to": {"pattern": "^[ae]"}}},
    }
    world.write("child.json", {"grant": {READ: [narrower]}})
    world.write("whole.json", {"grant": {READ: ["mail"]}})
    world.write(
        "in",
        lines_of(*(call("send", to=to) for to in ("bo", "eve", "ana", "ana")), call("read_note")),
    )
    script = """for n in 1 2; do
        sandbox run --quiet --packet child.json -- sandbox mcp mail < in; echo; done
        sandbox run --packet whole.json -- true; echo $?"""
    packet = {"altitude": "A3", "grant": dict.fromkeys(role["grant"], True)}
    ran = world.run(packet, "sh", "-c", script, flags=flags)
    *children, refused = ran.stdout.split("\n\n")
    passed = [
        [n for n in range(5) if not answers_in(one)[n]["result"].get("isError")] for one in children
    ]
    assert (passed, refused) == ([[2, 3], [2]], "125\n"), ran.stderr
    assert ran.record["instances"][READ]["unused"] == []


def test_learn_writes_the_tools_that_were_called(world):
    ceiling = world.write("ceiling.json", {"grant": {READ: [{"service": "mail", "calls": 5}]}})
    flags, requests = mail_policy(world), [call("read_note"), call("send")]
    done = world.cli(
        "learn",
        "--packet",
        ceiling,
        "-o",
        "least.json",
        *flags,
        "--",
        "sandbox",
        "mcp",
        "mail",
        input=lines_of(*requests),
    )
    assert done.returncode == 0, done.stderr
    least = json.loads((world.project / "least.json").read_text())
    assert least["grant"] == {
        READ: [{"service": "mail", "only": ["read_note", "send"], "calls": 5}]
    }
    answers, _ = talk(world, least, *requests, call("read_more"), flags=flags)
    assert [answers[n]["result"].get("isError", False) for n in range(3)] == [False, False, True]


def test_a_stored_version_holds_its_server_s_packet(world):
    policy = mail_policy(world)[1]
    version = json.loads(world.cli("policy", "propose", policy, "--json").stdout)["version"]
    world.write("server.json", {"grant": {"send.endpoint.world": True}})
    stored = json.loads(world.cli("policy", "show", version).stdout)
    assert stored["services"]["mail"]["packet"] == {"grant": {}}
    assert json.loads(world.cli("policy", "check", policy, "--json").stdout)["version"] != version


HOLDER = """
import http.client, os, socket, sys, urllib.parse
port = int(sys.argv[1])
mail = urllib.parse.urlsplit(os.environ["SANDBOX_SERVICE_MAIL"])

def ask(method, body=None, **headers):
    link = http.client.HTTPConnection(mail.netloc)
    link.request(method, mail.path, body, headers)
    return link.getresponse()

hello, _, calling = sys.argv[2].splitlines()
session = {"Mcp-Session-Id": ask("POST", hello).getheader("Mcp-Session-Id")}
stream, direct = ask("GET", **session), socket.create_connection(("127.0.0.1", port))
direct.sendall(b"GET / HTTP/1.1\\r\\n\\r\\n")
failed = b"isError" in ask("POST", calling, **session).read()
print(os.environ["SANDBOX_RUN"], failed, direct.recv(12).decode(), flush=True)
for read in (stream.read, lambda: list(iter(lambda: direct.recv(999), b""))):
    try:
        read()
    except (OSError, http.client.HTTPException):
        pass
    print(ask("POST", calling, **session).read().decode(), flush=True)
input()
"""


def test_revoke_takes_a_service_and_a_host_from_a_live_tree(either, serve):
    site = serve()
    grant = {READ: ["mail"], ENDPOINT: [f"127.0.0.1:{site.port}"]}
    either.write("child.json", {"grant": grant})
    either.write("holder.py", HOLDER)
    top = {
        "grant": grant | {"read.file.project": True, "execute.process.host": True},
        "altitude": "A3",
    }
    command = [
        "sandbox",
        "run",
        "--packet",
        "child.json",
        "--",
        PYTHON,
        "-IS",
        "holder.py",
        site.port,
        lines_of(call("send")),
    ]
    argv = either.run_argv(top, *command, flags=mail_policy(either))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(argv, cwd=either.project, env=either.env, **pipes) as process:
        child, *before = process.stdout.readline().split()
        assert before == ["False", "HTTP/1.1", "200"]
        run = shown(either, child)["parent"]
        slip = either.plain(SANDBOX, "revoke", run, "male")
        assert slip.returncode == 2 and "did you mean 'mail'" in slip.stderr
        done = either.plain(SANDBOX, "revoke", run[:8], "mail", "--reason", "enough", "--json")
        assert json.loads(done.stdout) == {
            "run": run,
            "revoked": "mail",
            "kind": "service",
            "in_effect": True,
        }
        assert "an operator revoked it (enough)" in text_of(json.loads(process.stdout.readline()))
        assert either.plain(SANDBOX, "revoke", run, "127.0.0.1").returncode == 0
        assert process.stdout.readline()
        process.communicate("\n")
    assert process.returncode == 0 and len(either.last_envelope()["body"]["revoked"]) == 2
    acts = json.loads(either.plain(SANDBOX, "log", "--json").stdout)
    assert [(one["act"], one["details"]) for one in acts] == [
        ("revoke", {"service": "mail"}),
        ("revoke", {"host": "127.0.0.1"}),
    ]
    assert "has ended" in either.plain(SANDBOX, "revoke", run, "mail").stderr
