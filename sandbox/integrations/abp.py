"""Turns ABP's `policies.json` into a policy. In doubt it grants less, and says so."""

import re
from dataclasses import dataclass, field
from typing import Any

from sandbox.base import documents
from sandbox.base.globs import is_glob, matches_path, may_overlap
from sandbox.errors import Refused
from sandbox.grant import instances, spelling
from sandbox.grant.primitives import ENDPOINT, EXECUTE, READ_PROJECT, WRITE_HOST, WRITE_PROJECT
from sandbox.integrations import abp_file
from sandbox.integrations.abp_file import Entry, Section
from sandbox.policy import source
from sandbox.policy.model import POLICY_SCHEMA

_PLACEHOLDER = r"\{[^{}]*\}"
_ALWAYS = (
    "every role may read the project and start programs; reads outside the project, git commits "
    "and deletes outside the project are not granted"
)


@dataclass(frozen=True)
class Imported:
    """`inexact` lists what was not carried over exactly."""

    policy: dict[str, Any]
    inexact: list[str]


def import_policies(path: str, home: str | None) -> Imported:
    """`home` is what `{home}` means in `writes`. It may hold `{name}` and `{person}`."""
    what = f"policies {path}"
    given = abp_file.read(documents.parse(documents.read(path, "policies"), what), what)
    notes = dict.fromkeys([_ALWAYS, *given.ignored])
    roles: dict[str, Any] = {}
    agents = {}
    for name, agent in given.agents.items():
        if agent.role not in given.roles:
            notes[f"agents.{name}: left out: its role {agent.role!r} is not defined"] = None
            continue
        # Placeholders and exceptions differ by agent, so each has a role of its own name.
        maker = _RoleMaker(given.common, agent.role, _values(name, home), notes)
        roles[name] = maker.make(given.roles[agent.role], agent)
        agents[name] = {"role": name}
    for name in sorted(given.roles.keys() - {agent.role for agent in given.agents.values()}):
        maker = _RoleMaker(given.common, name, {}, notes)
        roles.setdefault(name, maker.make(given.roles[name], Section()))
    policy = {"schema": POLICY_SCHEMA, "roles": roles, "agents": agents}
    if not roles:
        raise Refused(f"{what}: it defines no role that could be imported; see its `roles`")
    source.from_document(policy, what)
    return Imported(policy, list(notes))


def _values(agent: str, home: str | None) -> dict[str, str]:
    """`dev.1.site@Org.person` gives the person after the organisation."""
    values = {"name": agent, "person": agent.partition("@")[2].partition(".")[2]}
    # A name must stay one plain part of a path.
    values = {
        key: value
        for key, value in values.items()
        if value.strip(".") and not re.search(r"[/*?\[{}~]", value)
    }
    return values | ({"home": _fill(home, values)} if home else {})


def _fill(text: str, values: dict[str, str]) -> str:
    return re.sub(_PLACEHOLDER, lambda found: values.get(found[0][1:-1], found[0]), text)


@dataclass
class _RoleMaker:
    common: Section
    role: str
    values: dict[str, str]
    notes: dict[str, None]
    writes: dict[str, Entry] = field(default_factory=dict)
    deny: list[str] = field(default_factory=list)

    def make(self, role: Section, agent: Section) -> dict[str, Any]:
        writes = [*self.common.writes, *role.writes]
        if agent.writes_override is not None:
            writes = agent.writes_override
            place = f"agents.{self.values.get('name')}.writes_override"
            self.notes[f"{place}: taken to replace common.writes as well as the role's"] = None
        writes = [*writes, *agent.extra_writes]
        for entry in (each for each in writes if not each.text.startswith("!")):
            self._add_write(entry, self.values)
        for entry in self.common.writes_outside_repo:
            self._add_write(entry, self.values | {"home": "~"}, is_outside=True)
        for entry in (each for each in writes if each.text.startswith("!")):
            self._protect(entry)
        name = self.values.get("name", self.role)
        for entry, owners in self.common.protected:
            if {self.role, name, name.partition("@")[0]}.isdisjoint(owners):
                self._protect(entry)
        for entry in self.common.secret_reads:
            self.deny += self._restricted(entry)
        hosts = [*self.common.send_hosts, *role.send_hosts, *agent.send_hosts]
        granted = {
            WRITE_PROJECT: [self._spelled(path) for path in self.writes if path[0] not in "/~"],
            WRITE_HOST: [self._spelled(path) for path in self.writes if path[0] in "/~"],
            ENDPOINT: list(dict.fromkeys(filter(None, map(self._host, hosts)))),
        }
        grant = {READ_PROJECT: True, EXECUTE: True} | {k: v for k, v in granted.items() if v}
        about = f"Imported from the ABP role {self.role}"
        return {"about": about, "grant": grant, "deny": list(dict.fromkeys(self.deny))}

    def _add_write(self, entry: Entry, values: dict[str, str], is_outside: bool = False) -> None:
        text = _fill(entry.text, values)
        if unknown := re.search(_PLACEHOLDER, text):
            fix = "; say what it means with --home" if unknown[0] == "{home}" else ""
            return self._note(entry, f"left out: {unknown[0]} has no value{fix}")
        try:
            path = spelling.normal_path(text)
        except ValueError as error:
            return self._note(entry, f"left out: {error}")
        is_absolute = path[0] in "/~"
        if ".." in text.split("/") or (is_absolute != is_outside and "{home}" not in entry.text):
            side = "outside" if is_outside else "inside"
            return self._note(entry, f"left out: it is not plainly {side} the repository")
        if path.endswith("*") and not text.endswith(("**", "/")):
            return self._note(entry, "left out: it would also grant all below a matching folder")
        if is_glob(path):
            self._note(entry, "covers only what matches at launch, so no new match can be made")
        if entry.note:
            self._note(entry, f"the path is granted whole; its note is not enforced: {entry.note}")
        if "{name}" in entry.text:
            self._note(entry, "{name} is taken to be the agent's whole name")
        self.writes.setdefault(path, entry)
        return None

    def _spelled(self, path: str) -> str | dict[str, str]:
        is_file = re.search(r"[^/]\.\w{1,8}$", self.writes[path].text)
        return {"file": path} if is_file and not is_glob(path) else path

    def _protect(self, entry: Entry) -> None:
        for guarded in self._restricted(entry):
            alike = [path for path in self.writes if (path[0] in "/~") == (guarded[0] in "/~")]
            for path in (each for each in alike if may_overlap(guarded, each)):
                if matches_path(guarded, path):
                    del self.writes[path]
                    continue
                self.deny.append(guarded)
                self._note(
                    entry,
                    "hidden, not read-only, from those who may write around it; "
                    "a match that does not exist at launch cannot be fenced",
                )

    def _restricted(self, entry: Entry) -> list[str]:
        """Every path that a restriction could mean."""
        text = entry.text.removeprefix("!")
        readings = [_fill(text, self.values), _fill(text, self.values | {"home": "~"})]
        found = []
        for reading in dict.fromkeys(readings):
            if re.search(_PLACEHOLDER, reading):
                self._note(entry, "a placeholder with no value is taken to match anything")
                reading = re.sub(_PLACEHOLDER, "*", reading.replace("{home}", "**"))
            if "/" not in reading and is_glob(reading):
                reading = f"**/{reading}"
            try:
                found.append(spelling.normal_path(reading))
            except ValueError as error:
                # Leaving a restriction out would widen.
                raise Refused(f"{entry.place}: {error}") from None
        return found

    def _host(self, entry: Entry) -> str | None:
        try:
            host = instances.normalise(ENDPOINT, entry.text)
        except ValueError as error:
            self._note(entry, f"left out: {error}")
            return None
        if entry.note:
            self._note(entry, f"the host is granted whole; its note is not enforced: {entry.note}")
        return host

    def _note(self, entry: Entry, problem: str) -> None:
        self.notes[f"{entry.place}: {entry.text}: {problem}"] = None
