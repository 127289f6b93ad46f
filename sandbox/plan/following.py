"""Follows guarded paths to what they stand for: through symlinks, and through git's settings."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sandbox.base import paths
from sandbox.grant.primitives import REPOSITORY, SCHEDULE
from sandbox.linux.rights import CHANGE
from sandbox.plan import disk, git
from sandbox.plan.catalog import Catalog
from sandbox.plan.guards import Guard
from sandbox.plan.installs import is_system
from sandbox.plan.memory import Memory
from sandbox.plan.search import links_in
from sandbox.plan.view import Fence, freeze

_MAX_LINKS = 4_000


class Followed(NamedTuple):
    """`plain` fences were reached by no symlink, and `targets` by one.

    `inner` are what the symlinks inside guarded folders lead to; `left_open` were not followed.
    """

    plain: Sequence[Fence] = ()
    targets: Sequence[Fence] = ()
    inner: Sequence[Fence] = ()
    left_open: Sequence[str] = ()


class InGit(NamedTuple):
    followed: Followed = Followed()
    repositories: Sequence[str] = ()
    configs: Sequence[str] = ()


_fixed: Memory[tuple[Followed, tuple[Guard, ...]]] = Memory()
_named: Memory[Followed] = Memory()
_in_git: Memory[InGit] = Memory()


class Follower(NamedTuple):
    """`rights` are all that the run has in its granted trees. No other is worth following for."""

    project: str
    home: str
    rights: int

    def fixed(self, catalog: Catalog) -> tuple[Followed, tuple[Guard, ...]]:
        """The catalog's matches, and those of its guards that a symlink leads elsewhere."""

        def work() -> tuple[Followed, tuple[Guard, ...]]:
            found = catalog.locate()
            return self._follow(found.linked, found.direct), found.guards

        return _fixed.recall((self, catalog), work) if catalog.guards else (Followed(), ())

    def named(self, fences: tuple[Fence, ...]) -> Followed:
        return _named.recall((self, fences), lambda: self._follow(fences))

    def in_git(self, entries: tuple[str, ...], configs: tuple[str, ...]) -> InGit:
        """`entries` are called `.git`, and `configs` are the user's and the system's."""
        return _in_git.recall((self, entries, configs), lambda: self._git(entries, configs))

    def _git(self, entries: tuple[str, ...], configs: tuple[str, ...]) -> InGit:
        fences = []
        worktrees: dict[str, str] = {}
        for entry in filter(disk.mode_of, entries):
            if entry == f"{self.project}/.git":
                own = git.directories(self.project)
                fences.append(freeze(entry, SCHEDULE if own and own != [entry] else REPOSITORY))
                fences += [freeze(directory, REPOSITORY) for directory in own]
                worktrees |= dict.fromkeys(own, self.project)
            elif disk.is_folder(entry):
                worktrees.setdefault(entry, paths.parent(entry))
            else:
                fences.append(freeze(entry, SCHEDULE))
        shared = git.shared_settings(configs if self.rights & CHANGE else (), self.home)
        later = [value for key, value in shared if key == "included"]
        for directory, worktree in worktrees.items():
            later += git.runs_later(directory, worktree, self.home, shared)
        repositories = [one for directory in worktrees for one in git.with_modules(directory)]
        return InGit(
            self._follow(fences + [freeze(path, SCHEDULE) for path in later]),
            repositories,
            [file for one in repositories for file in git.configs(one, self.home)],
        )

    def _follow(self, fences: Sequence[Fence], direct: Sequence[Fence] = ()) -> Followed:
        real, spelled = dict.fromkeys(with_targets(fences)), set(fences)
        plain = [*direct, *(fence for fence in real if fence in spelled)]
        targets = [fence for fence in real if fence not in spelled]
        return Followed(plain, targets, *self._behind_links(plain + targets))

    def _behind_links(self, fences: list[Fence]) -> tuple[list[Fence], list[str]]:
        waiting, seen, behind, left_open = list(fences), set(fences), [], []
        while waiting:
            folder, rights, primitive = waiting.pop()
            is_moot = primitive == REPOSITORY or not rights & self.rights or is_system(folder)
            if is_moot or not disk.is_folder(folder):
                continue
            inside = links_in(folder)
            is_cut = inside.is_cut or len(seen) + len(inside.links) > _MAX_LINKS
            left_open += [f"{folder}/**"] * is_cut
            for link, target in inside.links[: max(_MAX_LINKS - len(seen), 0)]:
                if target.startswith(("/usr/", "/lib/", "/dev/")) and ".." not in target:
                    continue
                for fence in with_targets([Fence(link, rights, primitive)]):
                    path = fence.path
                    if fence in seen or paths.within(path, folder) or is_system(path):
                        continue
                    if paths.within(self.project, path) or paths.within(self.home, path):
                        left_open.append(link)
                    else:
                        seen.add(fence)
                        behind.append(fence)
                        waiting.append(fence)
        return behind, left_open


def with_targets(fences: Iterable[Fence]) -> Iterator[Fence]:
    """A guarded symlink guards what it points to, and the links on the way cannot be replaced."""
    for fence in fences:
        links: dict[str, str] = {}
        yield Fence(disk.follow(fence.path, links), fence.rights, fence.primitive)
        for link in links:
            yield Fence(link, CHANGE, fence.primitive)
