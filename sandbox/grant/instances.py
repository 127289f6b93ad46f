"""The one spelling of each kind of instance, and when one instance covers another."""

import posixpath
from collections.abc import Iterable

from sandbox.base import paths
from sandbox.base.text import storable
from sandbox.grant.primitives import CREDENTIAL, PRIMITIVES

# A packet's `true`. A packet's own glob `*` is spelled `./*`, so the two never meet.
ALL = "*"
VARIABLE = "env:"
MAX_LENGTH = 4096


def plain_text(text: str) -> str:
    """`text`, if a path, a name or a variable can hold it."""
    if not text.strip():
        raise ValueError("an empty string names nothing; remove it")
    if len(text) > MAX_LENGTH:
        raise ValueError(f"longer than the limit of {MAX_LENGTH} characters")
    if "\0" in text or not (text.isascii() or text.encode(errors="replace").decode() == text):
        raise ValueError(f"{text!r} holds a character that no name can hold")
    return text


def normal_path(text: str) -> str:
    """Relative, absolute or `~/...`, without `./`, doubled slashes, or a last `/` or `/**`."""
    path = plain_text(text)
    if path != path.strip():
        # Kept, a stray space would make a deny miss. Dropped, a real one would.
        raise ValueError(
            f"{text!r} starts or ends with a space; remove it, or write ./NAME/ if the name has one"
        )
    if path.startswith("~") and path.partition("/")[0] != "~":
        raise ValueError(f"{text!r}: `~` means the caller's own home; write the absolute path")
    if "\\" in path:
        raise ValueError(f"{text!r} holds a backslash; separate folders with /")
    if path.startswith("$"):
        raise ValueError(f"{text!r}: variables are not expanded; write the path, or use ~")
    is_home = path.startswith("~")
    if is_home and ".." in path.split("/"):
        raise ValueError(f"{text!r} climbs out of ~; write the absolute path")
    path = posixpath.normpath(path).replace("//", "/")
    while path.endswith("/**"):
        path = path[:-3] or "/"
    if path == "**":
        return "."
    return f"./{path}" if path == ALL or (path[0] == "~" and not is_home) else path


def can_be_written(path: str) -> bool:
    """No packet can name a path with a backslash, or with bytes that are not UTF-8."""
    return "\\" not in path and storable(path) == path


def written(instance: str) -> str:
    """As a packet has to give it, so that no real space or `$` is taken for a slip."""
    start = "./" if instance[:1].isspace() or instance.startswith("$") else ""
    return start + instance + ("/" if instance[-1:].isspace() else "")


def normalise(primitive: str, text: str) -> str:
    """The one spelling of `text` as an instance of `primitive`. Raises ValueError."""
    match PRIMITIVES[primitive].instances:
        case "none":
            raise ValueError(f"{primitive} takes no instances; write true")
        case "endpoint":
            from sandbox.grant import endpoints

            return endpoints.normalise(plain_text(text))
        case "service":
            return _not_a_star(plain_text(text).strip())
        case "program":
            program = _not_a_star(plain_text(text).strip())
            if "/" not in program and program not in (".", "~"):
                return program
            path = normal_path(program)
            return path if path[0] in "/~" or "/" in path or path == "." else f"./{path}"
        case "socket":
            return normal_path(text.removeprefix("unix:"))
        case "guarded-path" if primitive == CREDENTIAL and text.strip().startswith(VARIABLE):
            return VARIABLE + variable_name(text.strip().removeprefix(VARIABLE))
        case "host-path" if not text.lstrip().startswith(("/", "~")):
            raise ValueError(
                f"{text!r} is relative; write an absolute or ~ path, or use the project primitive"
            )
    return normal_path(text)


def variable_name(text: str) -> str:
    name = plain_text(text).strip()
    if "=" in name or " " in name or name.startswith("$"):
        raise ValueError(f"{text!r} is not a variable's name; write the bare name, such as CI")
    return name


def covers(primitive: str, wide: str, narrow: str) -> bool:
    """Whether holding `wide` under `primitive` includes holding `narrow`. Both are normalised."""
    if wide in (ALL, narrow):
        return True
    kind = PRIMITIVES[primitive].instances
    if narrow == ALL:
        return (kind, wide) in (("project-path", "."), ("host-path", "/"))
    if kind == "endpoint":
        from sandbox.grant import endpoints

        return endpoints.covers(wide, narrow)
    if kind in ("service", "socket") or narrow.startswith(VARIABLE):
        return False
    if kind == "program" and ("/" not in narrow or ("/" not in wide and wide not in (".", "~"))):
        return False
    return path_covers(wide, narrow)


def covered(primitive: str, held: Iterable[str], instance: str) -> bool:
    return any(covers(primitive, wide, instance) for wide in held)


def path_covers(wide: str, narrow: str) -> bool:
    """Lexical containment of two normalised paths of any of the three spellings."""
    if wide == "/":
        return narrow[0] in "/~"
    if wide == ".":
        return narrow[0] not in "/~" and narrow.partition("/")[0] != ".."
    return paths.within(narrow.removeprefix("./"), wide.removeprefix("./"))


def _not_a_star(text: str) -> str:
    if text == ALL:
        raise ValueError('"*" is not a name; list the names, or write true')
    return text
