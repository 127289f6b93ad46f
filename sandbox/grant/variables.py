"""Which variables and arguments look secret."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from sandbox.base.tables import table

_RULES = table("guards")["variables"]
_URL_WITH_PASSWORD = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_TOKEN_SHAPES = (
    r"\b(?:sk-|gh[pousr]_|github_pat_|glpat-|xox[abprs]-|npm_|hf_|AKIA)[\w-]{16,}"
    r"|(?i:(?<=bearer )|(?<=authorization: basic )|(?<=authorization: token ))[\w.~+/=-]{4,}"
)
_ASSIGNMENT = (
    r"""(?<![\w-])([\w-]{1,80})("?(?:=|: ?)["']?)(?!//|Bearer |Basic |token )([^\s&"']+)"""
)
REDACTED = "[redacted]"


@lru_cache(maxsize=1024)
def name_looks_secret(name: str) -> bool:
    if name in _RULES["harmless"]:
        return False
    words = name.upper().replace("-", "_").split("_")
    endings = tuple(_RULES["secret_endings"])
    return any(word in _RULES["secret_words"] or word.endswith(endings) for word in words)


def looks_secret(name: str, value: str) -> bool:
    """By its name, or because its value is a URL with a password."""
    login = "@" in value and _URL_WITH_PASSWORD.search(value)
    return name_looks_secret(name) or bool(login and ":" in login[0])


def secret_values(environ: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(value for name, value in environ.items() if looks_secret(name, value))


def redact_command(command: Sequence[str], secrets: Iterable[str]) -> list[str]:
    """`command` without the given values, and without what has the place or shape of a secret."""
    known = sorted((secret for secret in secrets if len(secret) >= 6), key=len, reverse=True)
    shown: list[str] = []
    previous = ""
    for argument in command:
        is_flag = previous.startswith("-") and "=" not in previous and " " not in previous
        is_login = previous in ("-u", "--user") and ":" in argument and " " not in argument
        if is_login or (is_flag and name_looks_secret(previous) and argument[:1] != "-"):
            shown.append(REDACTED)
        else:
            shown.append(_redact(argument, known))
        previous = argument
    return shown


def _redact(text: str, known: list[str]) -> str:
    for secret in known:
        text = text.replace(secret, REDACTED)
    if len(text) < 5:
        return text
    text = re.sub(_TOKEN_SHAPES, REDACTED, _URL_WITH_PASSWORD.sub(REDACTED, text))
    return re.sub(_ASSIGNMENT, _redact_assignment, text)


def _redact_assignment(match: re.Match[str]) -> str:
    if name_looks_secret(match[1]):
        return match[1] + match[2] + REDACTED
    # `--env=TOKEN=...` and `--url=...?token=...` carry the secret one level down.
    head, rest = match[1] + match[2], match[3]
    return head + (re.sub(_ASSIGNMENT, _redact_assignment, rest) if len(rest) < 400 else rest)
