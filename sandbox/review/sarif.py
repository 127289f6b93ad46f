"""A delta as SARIF 2.1.0, with the properties that GitHub's code scanning asks for."""

import json
import os
from functools import lru_cache
from hashlib import sha256
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from sandbox.base import documents
from sandbox.base.text import printable
from sandbox.grant.primitives import PRIMITIVES
from sandbox.review.changes import BREACH, MAX_EXPOSURE, Change, is_setting
from sandbox.review.delta import Delta

_SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
_LEVELS = {"wider": "error", "warning": "warning", "accepted": "note"}
_ACCEPT = "Narrow the packet, or list the change in the accept file."
_RULES = {
    "irreversible-grant": ("A unit gains access whose use cannot be undone", _ACCEPT),
    "wider-grant": ("A unit gains a primitive or an instance", _ACCEPT),
    "looser-terms": ("A unit's denies, variables, limits or isolation changed", _ACCEPT),
    "looser-policy": (
        "A policy lets its callers get more",
        "Undo it, or list it in the accept file.",
    ),
    "exposure": ("A unit holds what it does not need", "Drop the primitive, or declare the need."),
    "unit": ("A unit is new, or what it holds is unclear", _ACCEPT),
    "breach": ("A guarded path appeared during a run", "Find out what wrote it, and remove it."),
}
_RULE_OF = {"exposure": "exposure", "needs": "exposure", MAX_EXPOSURE: "exposure"}
_RULE_OF |= {"unit": "unit", "id": "unit", "held": "unit", BREACH: "breach"}
# Braces are placeholders in a message, and brackets make links.
_AS_PLAIN_TEXT = str.maketrans({"{": "{{", "}": "}}", "[": "\\[", "]": "\\]", "\\": "\\\\"})


def as_sarif(delta: Delta) -> str:
    rules = [
        {
            "id": name,
            "shortDescription": {"text": title},
            "fullDescription": {"text": f"{title}. {advice}"},
            "help": {"text": advice},
        }
        for name, (title, advice) in _RULES.items()
    ]
    results = [
        _result(change, delta.sources[change.unit])
        for change in delta.changes
        if change.effect in _LEVELS and change.unit in delta.sources
    ]
    driver = {"name": "sandbox", "version": version("packet-sandbox"), "rules": rules}
    run = {"tool": {"driver": driver}, "results": results}
    return json.dumps({"version": "2.1.0", "$schema": _SCHEMA, "runs": [run]}, indent=1)


def _result(change: Change, source: str) -> dict[str, Any]:
    identity = json.dumps([change.unit, change.change, change.value, change.says])
    location = {
        "artifactLocation": {"uri": _uri(source)},
        "region": {"startLine": _line_of(change, source)},
    }
    result = {
        "ruleId": _rule(change),
        "level": _LEVELS[change.effect],
        "message": {"text": f"Unit {printable(change.unit)}: {change}".translate(_AS_PLAIN_TEXT)},
        "locations": [{"physicalLocation": location}],
        "partialFingerprints": {"sandboxChange/v1": sha256(identity.encode()).hexdigest()},
    }
    if change.effect == "accepted":
        reason = printable(change.reason or "Listed in the accept file")
        result["suppressions"] = [{"kind": "external", "justification": reason}]
    return result


def _rule(change: Change) -> str:
    if change.change in PRIMITIVES:
        return "irreversible-grant" if change.irreversible else "wider-grant"
    if is_setting(change.change):
        return "looser-policy"
    return _RULE_OF.get(change.change, "looser-terms")


def _uri(source: str) -> str:
    """Relative to the current folder, which a CI job keeps at the repository's root."""
    path = Path(os.path.abspath(source))
    if not path.is_relative_to(Path.cwd()):
        return path.as_uri()
    return quote(os.fsencode(path.relative_to(Path.cwd()).as_posix()))


def _line_of(change: Change, source: str) -> int:
    """The line of the changed value, else of its key, else the first."""
    text = _text_of(source)
    is_exposure = change.change == "exposure"
    key = (
        change.value if is_exposure else change.change.removeprefix("limits.").removeprefix("env.")
    )
    start = 0
    if role := change.unit.partition("role ")[2]:
        start = max(text.find(json.dumps(role), max(text.find('"roles"'), 0)), 0)
    if is_setting(change.change):
        # Each key on the way to it, as far as the file spells them.
        for part in change.change.split("."):
            if (at := text.find(json.dumps(part), start)) >= 0:
                start, key = at, part
    elif key in PRIMITIVES:
        start = max(text.find('"grant"', start), start)
    at_key = text.find(json.dumps(key), start)
    if at_key < 0:
        return 1
    at_value = text.find(json.dumps(change.value, ensure_ascii=False), at_key)
    return text.count("\n", 0, at_value if change.value and at_value > 0 else at_key) + 1


@lru_cache(maxsize=1)
def _text_of(source: str) -> str:
    # A pipe cannot be read a second time.
    raw = documents.read(source, "packet") if os.path.isfile(source) else b""
    return raw.decode(errors="replace")
