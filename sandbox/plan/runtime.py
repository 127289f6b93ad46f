"""Works out what the command and the granted programs need: interpreters, libraries, helpers."""

import os
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from sandbox.base import paths
from sandbox.base.globs import any_of, is_glob
from sandbox.grant.instances import ALL
from sandbox.grant.primitives import EXECUTE as EXECUTE_HOST
from sandbox.grant.primitives import SELF
from sandbox.linux.rights import EXECUTE, READ
from sandbox.plan import disk, programs
from sandbox.plan.profiles import Profile
from sandbox.plan.resolve import Resolver
from sandbox.plan.search import Search
from sandbox.plan.view import Allowance

HELPER = "helper:"
SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
_VENV_PARTS = ("pyvenv.cfg", "bin", "lib", "lib64", "include", "share")


class Loan(NamedTuple):
    """A path that is readable only because the request led to `program`, which needs it.

    It may be a part of an `install` that a profile knows, or of a `venv`.
    """

    path: str
    program: str
    why: str
    install: str | None = None
    venv: str | None = None


def is_system(path: str) -> bool:
    return path.startswith(("/usr/", "/bin/", "/sbin/", "/lib/")) or path in SYSTEM


@lru_cache(maxsize=256)
def _system_places(entry: str) -> tuple[tuple[str, ...], dict[str, str]]:
    """The system's layout is taken to last as long as a launcher does."""
    links: dict[str, str] = {}
    folder, pattern = os.path.split(entry)
    found = disk.matches(folder, pattern) if is_glob(entry) else [entry]
    return tuple(disk.follow(path, links) for path in found if os.path.exists(path)), links


class Runtime:
    """Collects allowances. `reads` says which files the requester of a nested run can read."""

    def __init__(
        self, resolver: Resolver, profiles: Sequence[Profile], path: list[str], reads: disk.Sees
    ) -> None:
        self._resolver, self._all, self.path, self._reads = resolver, profiles, path, reads
        self.allowances: list[Allowance] = []
        self.profiles: dict[str, Profile] = {}
        self.interpreters: list[str] = []
        self.loans: list[Loan] = []
        self._asked_for = ""
        self._seen: set[tuple[object, ...]] = set()
        for profile in profiles:
            if profile.always:
                self._apply(profile, None, SELF)

    def add_command(self, program: str) -> None:
        self._named_program(program, SELF, None)

    def add_entry(self, script: str, program: str) -> None:
        if not any(one.rights & READ and paths.within(script, one.path) for one in self.allowances):
            self.loans.append(Loan(script, program, "the entry script"))
        self.add_readable(script)

    def add_readable(self, path: str) -> None:
        self._allow(path, READ, SELF)

    def add_granted(self, instance: str, readable: Iterable[str]) -> bool:
        """One instance of `execute.process.host`. False if there is no such program."""
        if instance == ALL:
            self._everything(readable)
            return True
        path = instance if "/" in instance else programs.which(instance, self.path)
        shown = self._resolver.shown(instance) if "/" in instance else instance
        shown = shown if "/" in shown or shown == instance or shown in (".", "~") else f"./{shown}"
        if path and "/" in instance and not os.path.isfile(path):
            self.allowances.append(Allowance(path, EXECUTE, EXECUTE_HOST, shown))
            self._folder(path, shown)
        elif path:
            self._named_program(path, EXECUTE_HOST, shown)
        return path is not None

    def add_starters(self) -> None:
        """What programs start other programs with: `env`, and the shell of make, npm or git."""
        names = [name for profile in self.profiles.values() for name in profile.starts]
        for name in dict.fromkeys(["env", *names]):
            if path := programs.which(name, ["/usr/bin", "/bin"]):
                self._named_program(path, EXECUTE_HOST, None)

    def profiles_of(self, program: str) -> list[Profile]:
        names = {paths.name(program), paths.name(os.path.realpath(program))}
        return [one for one in self._all if any(map(one.is_for, names))]

    def _everything(self, readable: Iterable[str]) -> None:
        for path in ("/usr", *readable):
            self.allowances.append(Allowance(path, EXECUTE, EXECUTE_HOST, ALL))
        for folder in self.path:
            real = self._resolver.canonical(folder)
            if not disk.is_folder(real):
                continue
            if is_system(real) and paths.name(real) in ("bin", "sbin"):
                self.allowances.append(Allowance(real, READ | EXECUTE, EXECUTE_HOST, ALL))
                for name in _notable_programs(real, tuple(self._all), os.stat(real).st_ctime_ns):
                    self._named_program(f"{real}/{name}", EXECUTE_HOST, ALL)
            else:
                self._folder(real, ALL)

    def _folder(self, folder: str, instance: str) -> None:
        """The programs in it can be read, and its other files cannot."""
        for item in disk.entries(folder) if self._resolver.sees(folder) else ():
            if disk.is_program(item.path):
                named = not self._resolver.in_project(folder) or not item.is_symlink()
                self._asked_for = item.path
                self._program(item.path, EXECUTE_HOST, instance, named=named)

    def _named_program(self, path: str, primitive: str, instance: str | None) -> None:
        self._asked_for = paths.join(disk.follow(paths.parent(path), {}), paths.name(path))
        self._program(path, primitive, instance, named=True)

    def _lend(self, path: str, install: str | None = None, venv: str | None = None) -> None:
        if not is_system(path):
            why = f"for the program {self._resolver.shown(self._asked_for)}"
            self.loans.append(Loan(path, self._asked_for, why, install, venv))

    def _program(self, path: str, primitive: str, instance: str | None, *, named: bool) -> None:
        """`named` is false where a file, and not the user, led here: a shebang or a symlink."""
        resolver = self._resolver
        if (path, primitive, instance) in self._seen:
            return
        self._seen.add((path, primitive, instance))
        real = resolver.canonical(path)
        if not (self._reads(real) and disk.is_program(real)):
            return
        trusted = named or is_system(real) or self._is_on_path(real)
        names, install = {paths.name(path), paths.name(real)}, None
        for profile in self._all:
            if any(map(profile.is_for, names)):
                prefix = self._prefix(profile, paths.parent(real))
                trusted, install = trusted or prefix is not None, install or prefix
                self._apply(profile, prefix, primitive)
        if paths.name(paths.parent(path)) == "bin" and not is_system(path):
            trusted |= self._venv(resolver.canonical(paths.parent(paths.parent(path))), real)
        self._allow(real, EXECUTE | (READ if trusted else 0), primitive, instance)
        if trusted:
            self._lend(real, install)
        for word in programs.shebang(real):
            found = word if word.startswith("/") else programs.which(word, self.path)
            if found:
                self.interpreters += [found] if primitive == SELF else []
                self._program(found, primitive, ALL if instance == ALL else None, named=False)

    def _is_on_path(self, real: str) -> bool:
        found = programs.which(paths.name(real), self.path)
        return bool(
            found and not self._resolver.in_project(found) and os.path.samefile(found, real)
        )

    def _prefix(self, profile: Profile, folder: str) -> str | None:
        """The install that `folder` is the `bin` of, if it has one of the profile's markers."""
        prefix, resolver = paths.parent(folder), self._resolver
        personal = (resolver.home, f"{resolver.home}/.local", resolver.project)
        if paths.name(folder) != "bin" or any(paths.within(place, prefix) for place in personal):
            return None
        return prefix if any(Search().matches(prefix, one) for one in profile.markers) else None

    def _venv(self, venv: str, real: str) -> bool:
        """Whether `real` is a file of the virtual environment at `venv`."""
        resolver, config = self._resolver, f"{venv}/pyvenv.cfg"
        if any(paths.within(place, venv) for place in (resolver.home, resolver.project)):
            return False
        text = os.fsdecode(disk.head(config, 2**16)) if self._reads(config) else ""
        base = re.search(r"(?m)^home *= *(/.*?)\s*$", text)
        if base and (venv,) not in self._seen:
            self._seen.add((venv,))
            self._lend(venv, venv=venv)
            for part in _VENV_PARTS:
                self._within(venv, part, READ, SELF)
            for profile in self._all:
                prefix = self._prefix(profile, resolver.canonical(base[1]))
                if prefix and profile.is_for("python3"):
                    self._apply(profile, prefix, SELF)
        return bool(base) and paths.below(real, venv)

    def _apply(self, profile: Profile, prefix: str | None, primitive: str) -> None:
        if (profile.markers and not prefix and profile.programs == ["*"]) or (
            (profile, prefix, primitive) in self._seen
        ):
            return
        self._seen.add((profile, prefix, primitive))
        self.profiles[profile.name] = profile
        if prefix:
            self._lend(prefix, prefix)
        wanted = [(entry, READ, SELF) for entry in profile.read]
        for entry, rights, under in wanted + [
            (e, READ | EXECUTE, primitive) for e in profile.helpers
        ]:
            if entry.startswith("{prefix}"):
                # The system's libraries are all readable already.
                if prefix and not (prefix == "/usr" and rights == READ and "}/lib" in entry):
                    self._within(prefix, entry.removeprefix("{prefix}").lstrip("/"), rights, under)
            elif entry.startswith(("/usr/", "/lib", "/etc/", "/sys/")):
                places, links = _system_places(entry)
                self._resolver.links |= links
                for place in places:
                    self._allow(place, rights, under)
            elif "/" in entry:
                for path in self._resolver.expand(entry):
                    self._allow(self._resolver.canonical(path), rights, under)
            elif helper := programs.which(entry, self.path):
                self._program(helper, primitive, None, named=False)

    def _within(self, prefix: str, pattern: str, rights: int, primitive: str) -> None:
        """A symlink cannot lead a prefix's runtime out of that prefix."""
        for path in Search().matches(prefix, pattern) if pattern else [prefix]:
            if paths.within(real := self._resolver.canonical(path), prefix):
                self._allow(real, rights, primitive)

    def _allow(self, path: str, rights: int, primitive: str, instance: str | None = None) -> None:
        resolver = self._resolver
        if not any(paths.within(place, path) for place in (resolver.home, resolver.project)):
            listed = instance or ("" if primitive == SELF else HELPER) + resolver.shown(path)
            self.allowances.append(Allowance(path, rights, primitive, listed))


@lru_cache(maxsize=64)
def _notable_programs(folder: str, profiles: tuple[Profile, ...], _changed: int) -> list[str]:
    """Those in a system folder that have a profile, or are links to somewhere else."""
    patterns = (one for profile in profiles for one in profile.programs if one != "*")
    has_profile = any_of(tuple(patterns)).match
    found: dict[str, str] = {}
    for item in disk.entries(folder):
        real = os.path.realpath(item.path) if item.is_symlink() else item.path
        if has_profile(paths.name(real)) or not is_system(real):
            found.setdefault(real, item.name)
    return list(found.values())
