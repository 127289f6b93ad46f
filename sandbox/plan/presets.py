"""Presets: fragments of a packet with a name, shipped or the user's own."""

import os
from collections.abc import Iterator
from typing import Any, NamedTuple

from sandbox.base import documents, paths
from sandbox.base.tables import DATA_ROOT
from sandbox.errors import Refused
from sandbox.grant.packet import Packet

_KEYS = ("about", "grant", "deny", "env", "home", "limits", "models", "node_permission")


class Preset(NamedTuple):
    name: str
    about: str
    fragment: dict[str, Any]
    file: str


def user_folder(home: str) -> str:
    base = os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    return os.path.realpath(f"{base}/sandbox/presets")


def named(name: str, home: str) -> Preset:
    files, wanted = _files(home), name.strip().lower()
    if wanted not in files:
        raise Refused(f"--preset: none is named {name!r}; {documents.suggestion(name, files)}")
    return _load(wanted, files[wanted])


def every(home: str) -> Iterator[Preset]:
    return (_load(name, file) for name, file in sorted(_files(home).items()))


def _files(home: str) -> dict[str, str]:
    """The user's own take the place of shipped ones of the same name."""
    found = {}
    for folder in (f"{DATA_ROOT}/profiles/presets", user_folder(home)):
        for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
            if name.lower().endswith(".json") and not name.startswith("."):
                found[name[:-5].strip().lower()] = paths.join(folder, name)
    return found


def _load(name: str, file: str) -> Preset:
    what = f"preset {file}"
    given = documents.parse(documents.read(file, "preset"), what)
    for key in given if isinstance(given, dict) else ():
        if key not in _KEYS:
            raise Refused(f"{what}: unknown key {key!r}; {documents.suggestion(key, _KEYS)}")
    documents.validate(Packet, {"grant": {}} | given if isinstance(given, dict) else given, what)
    return Preset(name, str(given.pop("about", "")), given, file)
