"""Runtime profiles: data that says what a kind of program needs in order to work."""

import os
import tomllib
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from sandbox.base.documents import suggestion
from sandbox.base.globs import is_among
from sandbox.base.tables import DATA_ROOT
from sandbox.errors import Refused
from sandbox.plan import disk

MAX_BYTES = 2**18
_LISTS = ("programs", "markers", "read", "helpers", "starts", "routine")


@dataclass(frozen=True, eq=False)
class Profile:
    """docs/profiles.md describes each key."""

    name: str
    always: bool = False
    programs: list[str] = field(default_factory=list)
    markers: list[str] = field(default_factory=list)
    read: list[str] = field(default_factory=list)
    helpers: list[str] = field(default_factory=list)
    starts: list[str] = field(default_factory=list)
    routine: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    script: dict[str, list[str]] | None = None

    def is_for(self, program: str) -> bool:
        return is_among(program, self.programs)


def user_folder(home: str) -> str:
    """From the launcher's own environment: a request cannot choose where profiles come from."""
    base = os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    return os.path.realpath(f"{base}/sandbox/profiles")


def load(own_folder: str | None) -> tuple[Profile, ...]:
    """The shipped profiles, then the user's."""
    listing = disk.entries(own_folder) if own_folder and os.access(own_folder, os.R_OK) else []
    files = sorted(item.path for item in listing if item.name.lower().endswith(".toml"))
    return _shipped() + tuple(_parse(file, disk.head(file, MAX_BYTES + 1)) for file in files)


@lru_cache(maxsize=1)
def _shipped() -> tuple[Profile, ...]:
    files = sorted(item.path for item in disk.entries(f"{DATA_ROOT}/profiles") if item.is_file())
    return tuple(_parse(file, disk.head(file, MAX_BYTES)) for file in files)


@lru_cache(maxsize=256)
def _parse(file: str, content: bytes) -> Profile:
    try:
        if len(content) > MAX_BYTES:
            raise ValueError("larger than the limit of 256 KiB")
        given = tomllib.loads(content.decode("utf-8-sig"))
        keys = {key.strip().lower(): _checked(key, value) for key, value in given.items()}
        if not (keys.get("programs") or keys.get("always")):
            raise ValueError('it applies to nothing; add programs = ["name"]')
    except UnicodeDecodeError:
        raise Refused(f"profile {file}: not UTF-8; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise Refused(f"profile {file}: {error}") from None
    return Profile(os.path.basename(file)[:-5], **keys)


def _checked(written: str, value: Any) -> Any:
    key = written.strip().lower()
    if key in _LISTS:
        texts = _texts(key, value)
        for path in texts if key == "read" else ():
            if not path.startswith(("/", "~/", "{prefix}")):
                raise ValueError(f"read: {path!r} must start with /, ~/ or {{prefix}}")
        return texts
    if key == "script" and isinstance(value, dict) and value.keys() <= {"inline", "valued"}:
        return {name: _texts(f"script.{name}", options) for name, options in value.items()}
    if key == "env" and isinstance(value, dict):
        return dict(zip(value, _texts(key, list(value.values())), strict=True))
    if key == "always" and isinstance(value, bool):
        return value
    known = (*_LISTS, "script", "env", "always")
    if key in known:
        raise ValueError(f"{key}: this value has the wrong form; see docs/profiles.md")
    raise ValueError(f"unknown key {written!r}; {suggestion(key, known)}")


def _texts(key: str, value: Any) -> list[str]:
    if not isinstance(value, list) or not all(
        type(one) is str and "\0" not in one for one in value
    ):
        raise ValueError(f'{key}: write a list of strings, such as ["a", "b"]')
    return [text.strip() for text in value]
