"""The keyword arguments of the API, and the request that they make."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import IO, Any, Literal, TypedDict

from sandbox.base import terminal
from sandbox.errors import Refused
from sandbox.wire import client

Path = str | os.PathLike[str]
Command = Sequence[str | bytes | os.PathLike[str]]
Stream = int | IO[Any] | None


class Options(TypedDict, total=False):
    """`packet` is a path or a document. `env` is what the packet's `env.pass` picks from."""

    packet: Path | Mapping[str, Any]
    project: Path | None
    policy: Path | None
    agent: str | None
    record: Path | None
    isolation: Literal["auto", "full", "landlock", "node"]
    allow_weaker: bool
    observe: bool
    trace: bool
    cwd: Path | None
    env: Mapping[str, str] | None
    stdin: Stream
    stdout: Stream
    stderr: Stream


class StreamOptions(Options, total=False):
    text: bool | None
    encoding: str | None
    errors: str | None


class RunOptions(StreamOptions, total=False):
    input: str | bytes | None
    capture_output: bool
    timeout: float | None
    check: bool


def request(command: Command, options: StreamOptions) -> "client.FieldList":
    if unknown := options.keys() - StreamOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if "packet" not in options:
        raise TypeError("missing keyword argument 'packet'; {\"grant\": {}} grants nothing")
    packet = options["packet"]
    if isinstance(packet, Mapping):
        try:
            fields: client.FieldList = [("packet", json.dumps(dict(packet), default=os.fspath))]
        except (TypeError, ValueError, RecursionError) as error:
            raise Refused(f"packet: not a JSON document: {error}") from None
    else:
        fields = client.packet_fields(os.fspath(packet))
    for name, place in (("project", options.get("project")), ("policy", options.get("policy"))):
        fields += [(name, os.path.abspath(place))] if place else []
    fields += [("as", options.get("agent") or ""), ("isolation", options.get("isolation") or "")]
    switches = {
        "allow-weaker": options.get("allow_weaker"),
        "observe": options.get("observe"),
        "no-trace": not options.get("trace", True),
    }
    fields += [(name, "") for name, is_on in switches.items() if is_on]
    fields += [("ignored", str(int(number))) for number in terminal.ignored_signals()]
    cwd, environ = os.path.abspath(options.get("cwd") or "."), options.get("env")
    if not os.path.isdir(cwd):
        raise Refused(f"cwd: {cwd} is not a folder")
    words = [command] if isinstance(command, str | bytes | os.PathLike) else command
    argv = [os.fspath(word) for word in words]
    return client.request(argv, cwd, os.environ if environ is None else environ, fields)
