"""Turns a grant's file primitives, a runtime and the fences around them into a View."""

import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from sandbox.base import paths
from sandbox.base.globs import is_glob
from sandbox.errors import Refused
from sandbox.grant import primitives as p
from sandbox.grant.instances import ALL, VARIABLE
from sandbox.grant.model import Grant
from sandbox.linux.rights import CHANGE, DELETE, EXECUTE, READ, VISIBLE, WRITE
from sandbox.plan import disk, git, guards
from sandbox.plan.fences import Survey, Surveyor
from sandbox.plan.resolve import Resolver
from sandbox.plan.runtime import Runtime
from sandbox.plan.view import DENY, Allowance, Fence, View, freeze

RIGHTS = {
    p.READ_PROJECT: READ,
    p.WRITE_PROJECT: CHANGE,
    p.READ_HOST: READ,
    p.WRITE_HOST: WRITE,
    p.DELETE_HOST: DELETE,
    p.CREDENTIAL: READ,
    p.HISTORY: READ,
    p.BROWSING: READ,
    p.SCHEDULE: CHANGE,
}
GUARDED = (p.CREDENTIAL, p.HISTORY, p.BROWSING, p.SCHEDULE)
GIT_DIRECTORY = ".git"


@dataclass
class Files:
    """`creates` maps each missing path that is made before the run to whether it is a file."""

    view: View
    granted: list[Allowance]
    runtime: Runtime
    surveyor: Surveyor
    survey: Survey
    creates: dict[str, bool]
    redacted: dict[str, bytes] = field(default_factory=dict)
    entry: str | None = None

    def exists(self, path: str) -> bool:
        return path in self.creates or bool(disk.mode_of(path))


def plain_primitive(right: int, in_project: bool) -> str:
    """The primitive that gives `right` where no guard stands."""
    if in_project:
        return p.READ_PROJECT if right == READ else p.WRITE_PROJECT
    return {READ: p.READ_HOST, WRITE: p.WRITE_HOST, DELETE: p.DELETE_HOST}[right]


def named_allowances(grant: Grant, resolver: Resolver) -> tuple[list[Allowance], dict[str, bool]]:
    """The allowances of the grant's own instances, and the missing paths that are to be made."""
    asked = [
        Allowance(path, rights, primitive, resolver.shown(path))
        for primitive, rights in RIGHTS.items()
        for instance in grant.instances(primitive)
        if instance != ALL and not (primitive == p.CREDENTIAL and instance.startswith(VARIABLE))
        for path in [resolver.absolute(instance)]
    ]
    as_files = {resolver.absolute(instance) for instance in grant.files}
    creates = {
        one.path: one.path in as_files
        for one in asked
        if one.rights & WRITE and not disk.mode_of(one.path)
    }
    made = {above for path in creates for above in (path, *paths.ancestors(path))}
    allowances = []
    for one in asked:
        _refuse_misnamed(one, resolver)
        mode = disk.mode_of(one.path)
        if stat.S_ISSOCK(mode):
            raise Refused(
                f"grant: {one.primitive}: {one.instance} is a socket; "
                f"grant unix:{one.instance} under {p.ENDPOINT}"
            )
        if mode or one.path in made:
            allowances.append(one)
        else:
            resolver.warnings.append(f"{one.primitive}: {one.instance} does not exist")
    if p.REPOSITORY in grant.primitives:
        found = git.directories(resolver.project)
        allowances += [Allowance(path, VISIBLE, p.REPOSITORY, GIT_DIRECTORY) for path in found]
        if found and found != [pointer := f"{resolver.project}/.git"]:
            allowances.append(Allowance(pointer, READ, p.REPOSITORY, GIT_DIRECTORY))
        resolver.warnings += [] if found else [f"{p.REPOSITORY}: the project has no git directory"]
    return allowances, creates


def assemble(
    grant: Grant,
    resolver: Resolver,
    named: tuple[list[Allowance], dict[str, bool]],
    runtime: Runtime,
    extra: Iterable[Fence],
    ceiling: View | None,
) -> Files:
    granted, creates = list(named[0]), dict(named[1])
    trees = [one.path for one in granted]
    granted += _all_of(grant, guards.present(resolver.home, resolver.project))
    surveyor = Surveyor(resolver, grant.deny, extra, trees)
    survey = surveyor.survey([*granted, *runtime.allowances])
    holding_tokens = [Fence(path, READ, p.CREDENTIAL) for path in survey.redacted]
    granted = list(dict.fromkeys(granted + list(_all_of(grant, survey.fences + holding_tokens))))
    credentials = View([one for one in granted if one.primitive == p.CREDENTIAL], (), None)
    redacted = {
        path: text for path, text in survey.redacted.items() if not credentials.rights(path)
    }

    # What is about to be made will exist, so it can be fenced like the rest.
    fences = survey.fences + [
        fence for fence in survey.absent if any(paths.within(new, fence.path) for new in creates)
    ]
    fences += [freeze(path, p.SELF_GRANT) for path in redacted]
    view = View([*granted, *runtime.allowances], fences, resolver.zone, ceiling)
    for one in named[0]:
        _refuse_fenced(one, view, resolver, is_new=one.path in creates)
    creates = {path: is_file for path, is_file in creates.items() if view.rights(path) & WRITE}
    for one in runtime.allowances:
        # A rule needs a folder to hold on to, even if its programs come later.
        if one.rights == EXECUTE and view.rights(one.path) & WRITE and not disk.mode_of(one.path):
            creates.setdefault(one.path, False)
    redacted = {path: text for path, text in redacted.items() if view.rights(path) & READ}
    return Files(view, granted, runtime, surveyor, survey, creates, redacted)


def unfenced(files: Files, grant: Grant, resolver: Resolver) -> list[str]:
    """Guarded and denied paths that the child could make or meet, and that nothing fences."""
    view, shown = files.view, resolver.shown
    absent = [one for one in files.survey.absent if view.rights(one.path) & one.rights]
    found = {shown(one.path) for one in (*absent, *files.surveyor.never_made(view))}
    found -= {shown(path) for path in files.creates}
    names = "**/{" + ",".join([*guards.GUARDED_NAMES, ".git/hooks", ".git/config"]) + "}"
    open_trees = [path for path in files.survey.unsearched if view.rights(path) & VISIBLE]
    for tree in paths.outermost(one.path for one in files.granted if one.rights & WRITE):
        if view.rights(tree) & WRITE and (disk.is_folder(tree) or files.creates.get(tree) is False):
            open_trees.append(tree)
            found |= {pattern for pattern in grant.deny if is_glob(pattern)}
            found |= (
                {".env"} if tree == resolver.zone and not files.exists(f"{tree}/.env") else set()
            )
    return sorted(found | {paths.join(shown(tree), names) for tree in open_trees})


def breaches(files: Files, resolver: Resolver) -> list[tuple[str, str]]:
    """(primitive, path) for each guarded or denied path that is there now and was not fenced."""
    view = files.view
    if not any(rights & WRITE for rights in view.regions.values()):
        return []
    before = {fence.path for fence in files.survey.fences} | set(files.creates)
    found = {}
    for fence in files.surveyor.there_now(files.granted):
        givers = view.grantors(fence.path).get(WRITE, [])
        if (
            fence.path not in before
            and givers
            and fence.primitive not in [g.primitive for g in givers]
        ):
            is_granted = fence.primitive in {
                one.primitive for one in files.granted if one.instance == ALL
            }
            if not is_granted or fence.rights != CHANGE:
                found[fence.path] = (
                    givers[0].primitive if fence.primitive == DENY else fence.primitive
                )
    return [(found[path], resolver.shown(path)) for path in paths.outermost(found)]


def _all_of(grant: Grant, fences: Iterable[Fence]) -> Iterator[Allowance]:
    """What `true` means under a guarded primitive: each path of its kind."""
    wanted = [primitive for primitive in GUARDED if ALL in grant.instances(primitive)]
    for fence in fences if wanted else ():
        if fence.primitive in wanted and fence.rights & RIGHTS[fence.primitive]:
            path = disk.follow(fence.path, {})
            if disk.mode_of(path):
                yield Allowance(path, RIGHTS[fence.primitive], fence.primitive, ALL)


def _refuse_misnamed(one: Allowance, resolver: Resolver) -> None:
    is_wide = any(paths.within(place, one.path) for place in (resolver.home, resolver.project))
    if one.primitive in GUARDED and is_wide:
        raise Refused(
            f"grant: {one.primitive}: {one.instance} holds far more than that; "
            "name the guarded paths themselves, or write true"
        )


def _refuse_fenced(one: Allowance, view: View, resolver: Resolver, *, is_new: bool) -> None:
    """A path that is named and cannot be given is refused, never skipped. `deny` may hide one."""
    right = one.rights & -one.rights
    fence = view.fence(one.path, right)
    if fence is None and (is_new or one.primitive == p.SCHEDULE):
        fence = guards.owner(one.path, right, resolver.home, resolver.project)
    where = f"grant: {one.primitive}: {one.instance}"
    is_in_git = paths.within(paths.parent(one.path), f"{resolver.project}/.git")
    if fence is None and one.primitive == p.SCHEDULE and not is_in_git:
        plain = plain_primitive(WRITE, resolver.in_project(one.path))
        raise Refused(f"{where} is not a place that the host runs later; grant it under {plain}")
    if fence is None or fence.primitive in (one.primitive, DENY) or one.primitive == p.REPOSITORY:
        return
    if view.rights(one.path) & right and not is_new:
        return
    if fence.primitive == p.SELF_GRANT:
        raise Refused(f"{where} belongs to {p.SELF_GRANT}, which is never granted; remove it")
    if fence.rights == VISIBLE and right != READ:
        raise Refused(f"{where} belongs to {fence.primitive} and is never written; remove it")
    raise Refused(f"{where} is a guarded path; grant it under {fence.primitive}")
