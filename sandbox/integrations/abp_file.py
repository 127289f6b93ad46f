"""Reads ABP's `policies.json`, in which prose sits among the rules."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sandbox.base.documents import suggestion
from sandbox.errors import Refused

MAX_ENTRIES = 500
_COMMON = ("writes", "send_hosts", "writes_outside_repo", "secret_reads", "protected")
_ROLE = ("writes", "send_hosts")
_AGENT = ("role", "extra_writes", "writes_override", "send_hosts")


class Entry(NamedTuple):
    """A glob or a host, and what followed its `#`."""

    place: str
    text: str
    note: str


@dataclass
class Section:
    """`common`, a role or an agent. `protected` pairs each glob with its owners."""

    role: str | None = None
    writes: list[Entry] = field(default_factory=list)
    extra_writes: list[Entry] = field(default_factory=list)
    writes_override: list[Entry] | None = None
    writes_outside_repo: list[Entry] = field(default_factory=list)
    secret_reads: list[Entry] = field(default_factory=list)
    send_hosts: list[Entry] = field(default_factory=list)
    protected: list[tuple[Entry, list[str]]] = field(default_factory=list)


@dataclass
class Policies:
    common: Section = field(default_factory=Section)
    roles: dict[str, Section] = field(default_factory=dict)
    agents: dict[str, Section] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)


def read(document: Any, what: str) -> Policies:
    found = Policies()
    try:
        top = dict(_rules(document, "", ("common", "roles", "agents"), found.ignored))
        found.common = _section(top.get("common", {}), "common.", _COMMON, found.ignored)
        for key, keys, table in (("roles", _ROLE, found.roles), ("agents", _AGENT, found.agents)):
            for name, value in _members(top.get(key, {}), f"{key}."):
                table[name] = _section(value, f"{key}.{name}.", keys, found.ignored)
    except ValueError as error:
        raise Refused(f"{what}: {error}") from None
    return found


def _members(value: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        raise ValueError(f"{prefix[:-1] or 'the file'} must be a JSON object, in braces")
    if len(value) > MAX_ENTRIES:
        raise ValueError(f"{prefix[:-1] or 'the file'}: more than the limit of {MAX_ENTRIES} keys")
    for key, member in value.items():
        word = key.strip().lower()
        is_prose = word in ("about", "note") or word.endswith("_note")
        if member is not None and not (is_prose and not isinstance(member, dict)):
            yield key.strip(), member


def _rules(
    value: Any, prefix: str, known: tuple[str, ...], ignored: list[str]
) -> Iterator[tuple[str, Any]]:
    seen = set()
    for key, member in _members(value, prefix):
        word = key.lower()
        if word in seen:
            raise ValueError(f"{prefix}{key}: duplicate key; merge its two values into one")
        seen.add(word)
        if word in known:
            yield word, member
        else:
            ignored.append(f"{prefix}{key}: left out: not a known key; {suggestion(key, known)}")


def _section(value: Any, prefix: str, known: tuple[str, ...], ignored: list[str]) -> Section:
    section = Section()
    for key, member in _rules(value, prefix, known, ignored):
        place = prefix + key
        if key == "role":
            section.role = _text(member, place)
        elif key == "protected":
            section.protected = [_protected(each, place, ignored) for each in _list(member, place)]
        else:
            setattr(section, key, [_entry(each, place) for each in _list(member, place)])
    return section


def _protected(value: Any, place: str, ignored: list[str]) -> tuple[Entry, list[str]]:
    rule = dict(_rules(value, f"{place}.", ("glob", "owner"), ignored))
    owners = [_text(owner, f"{place}.owner") for owner in _list(rule.get("owner", []), place)]
    return _entry(rule.get("glob"), f"{place}.glob"), owners


def _list(value: Any, place: str) -> list[Any]:
    items = value if isinstance(value, list) else [value]
    if len(items) > MAX_ENTRIES:
        raise ValueError(f"{place}: more than the limit of {MAX_ENTRIES} entries; name a folder")
    return items


def _entry(value: Any, place: str) -> Entry:
    text, _, note = _text(value, place).partition("#")
    return Entry(place, text.strip(), note.strip())


def _text(value: Any, place: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{place}: write text here, in quotes")
    return value.strip()
