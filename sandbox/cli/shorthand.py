"""The packet that `--read`, `--write`, `--exec` and `--net` stand for."""

import json
import os
from collections.abc import Mapping, Sequence

from sandbox.base import paths


def packet_of(options: Mapping[str, Sequence[str]], command: Sequence[str]) -> bytes:
    """A path starts in the working directory, and its place picks the primitive."""
    project = os.path.realpath(options["project"][-1] if "project" in options else ".")
    is_project = not paths.within(os.path.realpath(os.path.expanduser("~")), project)
    grant: dict[str, list[str] | bool] = {}

    def add(primitive: str, instance: str) -> None:
        listed = grant.setdefault(primitive, [])
        if isinstance(listed, list):
            listed.append(instance)

    for verb in ("read", "write"):
        for given in options.get(verb, ()):
            path = os.path.abspath(os.path.expanduser(given)) if given else ""
            is_inside = path and is_project and paths.within(os.path.realpath(path), project)
            add(f"{verb}.file.{'project' if is_inside else 'host'}", path)
    for program in options.get("exec", ()):
        if program == "*":
            grant["execute.process.host"] = True
        else:
            add("execute.process.host", os.path.abspath(program) if "/" in program else program)
    for endpoint in options.get("net", ()):
        if endpoint == "*":
            grant["send.endpoint.world"] = True
        else:
            add("send.endpoint.allowed", endpoint)
    name = os.path.basename(command[0]).strip() if command else ""
    return json.dumps(
        {"id": name if name.isprintable() and name else "adhoc", "grant": grant}
    ).encode()
