"""Finds all that has to be fenced inside what a run may touch, and what cannot be."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from sandbox.base import paths
from sandbox.base.globs import is_glob
from sandbox.base.tables import DATA_ROOT, table
from sandbox.errors import Refused
from sandbox.grant.primitives import REPOSITORY, SCHEDULE, SELF_GRANT
from sandbox.linux.rights import CHANGE, READ, WRITE
from sandbox.plan import disk, git, guards
from sandbox.plan.redaction import redacted
from sandbox.plan.resolve import Resolver
from sandbox.plan.search import REDACTED_NAMES, search
from sandbox.plan.view import DENY, Allowance, Fence, View, freeze, hide

MAX_FENCES = 2_000
PACKAGE = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))


@dataclass
class Survey:
    """`fences` exist now. `absent` do not, so they can only be watched for."""

    fences: list[Fence] = field(default_factory=list)
    absent: list[Fence] = field(default_factory=list)
    redacted: dict[str, bytes] = field(default_factory=dict)
    unsearched: list[str] = field(default_factory=list)
    foreign: dict[str, int] = field(default_factory=dict)


@cache
def launcher_install() -> tuple[str, ...]:
    """The code and data that the next launcher will trust."""
    places = [PACKAGE, f"{DATA_ROOT}/policies", f"{DATA_ROOT}/profiles", sys.executable]
    places += [os.path.dirname(os.__file__), *site_folders()]
    places += [sys.prefix] if sys.prefix != sys.base_prefix else []
    return tuple(paths.outermost(map(os.path.realpath, places)))


def site_folders() -> list[str]:
    return [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]


@cache
def _install_fences() -> list[Fence]:
    return [freeze(path, SELF_GRANT) for path in launcher_install()]


class _Reach:
    """What allowances would give if nothing were fenced. As a View, and far quicker to make."""

    def __init__(self, allowances: Iterable[Allowance], project: str | None) -> None:
        self._project = project
        self._given: dict[str, int] = {}
        for one in allowances:
            self._given[one.path] = self._given.get(one.path, 0) | one.rights
        self._above: set[str] = set()
        for path in self._given:
            while path != "/" and (path := paths.parent(path)) not in self._above:
                self._above.add(path)

    def rights(self, path: str) -> int:
        found = 0
        while path:
            found |= self._given.get(path, 0)
            if path == self._project:
                return found
            path = path[: path.rfind("/")]
        return found | self._given.get("/", 0)

    def meets(self, fence: Fence) -> bool:
        """Whether the fence lies in an allowance, or above one."""
        return fence.path in self._above or bool(self.rights(fence.path) & fence.rights)


class Surveyor:
    """Surveys before a run, and again after it to find breaches. `extra` are the launcher's own."""

    def __init__(
        self, resolver: Resolver, deny: Sequence[str], extra: Iterable[Fence], trees: list[str]
    ) -> None:
        self._resolver, self._deny, self._trees = resolver, deny, trees
        self._extra = list(extra)

    def survey(self, allowances: Iterable[Allowance]) -> Survey:
        reach = _Reach(allowances, self._resolver.zone)
        found = search(self._trees, self._resolver.zone)
        survey = Survey(unsearched=found.unsearched, foreign=found.foreign)
        for fence in self._within(reach, found.notable):
            (survey.fences if disk.mode_of(fence.path) else survey.absent).append(fence)
        if len(survey.fences) > MAX_FENCES:
            raise Refused(
                f"deny: {len(survey.fences):,} paths would be hidden, past the limit of "
                f"{MAX_FENCES:,}; deny their folder, or grant less"
            )
        for path in self._may_hold_tokens(found.notable):
            if reach.rights(path) & READ and (clean := redacted(path)) is not None:
                survey.redacted[path] = clean
        return survey

    def there_now(self, allowances: Iterable[Allowance]) -> list[Fence]:
        zone = self._resolver.zone
        found = self._within(_Reach(allowances, zone), search(self._trees, zone).notable)
        return [fence for fence in found if disk.mode_of(fence.path)]

    def never_made(self, view: View) -> list[Fence]:
        """The table's fixed paths that the child could create."""
        resolver = self._resolver
        fixed = guards.listed(resolver.home, resolver.project)
        return [
            fence
            for folder, fences in fixed.items()
            if view.rights(folder) & WRITE
            for _, fence in fences
            if not disk.mode_of(fence.path)
        ]

    def _within(self, reach: _Reach, notable: list[str]) -> list[Fence]:
        project = self._resolver.project
        direct, linked = guards.present_apart(self._resolver.home, project)
        wanted = [
            *_with_targets(self._extra),
            *_install_fences(),
            *_with_targets(self._denied()),
            *direct,
            *_with_targets((*linked, *self._guarded(notable))),
        ]
        near = dict.fromkeys(filter(reach.meets, wanted))
        return [fence for fence in near if not guards.is_lifted(fence, project)]

    def _denied(self) -> Iterator[Fence]:
        for pattern in self._deny:
            found = self._resolver.expand(pattern)
            for path in paths.outermost(found) if is_glob(pattern) else found:
                yield hide(path, DENY)

    def _guarded(self, notable: list[str]) -> Iterator[Fence]:
        home, project = self._resolver.home, self._resolver.project
        if not self._trees:
            return
        own = git.directories(project) if self._resolver.zone else []
        if self._resolver.zone:
            yield freeze(
                f"{project}/.git", SCHEDULE if own and own != [f"{project}/.git"] else REPOSITORY
            )
        for directory in own:
            yield freeze(directory, REPOSITORY)
            yield from (freeze(path, SCHEDULE) for path in git.runs_later(directory, project, home))
        # A grant can start below a guarded name, where no search from the grant would meet it.
        above = {place for tree in self._trees for place in paths.ancestors(tree)}
        above -= {project, *paths.ancestors(project)}
        for path in (*notable, *above):
            if paths.name(path) != ".git":
                yield from filter(None, [guards.fence_by_name(path)])
            elif disk.is_folder(path) and path not in own:
                later = git.runs_later(path, paths.parent(path), home)
                yield from (freeze(place, SCHEDULE) for place in later)
            elif path != f"{project}/.git":
                yield freeze(path, SCHEDULE)

    def _may_hold_tokens(self, notable: list[str]) -> Iterator[str]:
        if not self._trees:
            return
        resolver = self._resolver
        named = [path for path in notable if paths.name(path) in REDACTED_NAMES]
        named += [resolver.absolute(path) for path in table("guards")["redacted"]["paths"]]
        repositories = [path for path in notable if paths.name(path) == ".git"]
        for directory in {*repositories, *git.directories(resolver.project)}:
            later = git.runs_later(directory, paths.parent(directory), resolver.home)
            named += [path for path in later if not path.endswith(("hooks", "dir"))]
        yield from {os.path.realpath(path) for path in named if os.access(path, os.F_OK)}


def _with_targets(fences: Iterable[Fence]) -> Iterator[Fence]:
    """A guarded symlink guards what it points to, and the links on the way cannot be replaced."""
    for fence in fences:
        links: dict[str, str] = {}
        yield Fence(disk.follow(fence.path, links), fence.rights, fence.primitive)
        for link in links:
            yield Fence(link, CHANGE, fence.primitive)
