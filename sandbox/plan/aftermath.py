"""What a record says of guards: what was left open before the run, and what got past them."""

from collections.abc import Iterator
from typing import NamedTuple

from sandbox.base import paths
from sandbox.errors import Refused
from sandbox.grant import primitives as p
from sandbox.linux.rights import READ, VISIBLE, WRITE
from sandbox.plan import catalog, disk, git
from sandbox.plan.fences import Survey
from sandbox.plan.files import Files, plain_primitive
from sandbox.plan.redaction import redacted
from sandbox.plan.resolve import Resolver
from sandbox.plan.search import Search
from sandbox.plan.view import DENY, Fence

_NAMES = "**/{" + ",".join("/".join(guard.pattern[1:]) for guard in catalog.NAMED) + "}"


class Aftermath(NamedTuple):
    """Both as (primitive, path). `exposed` are secrets that came from outside during the run."""

    breaches: list[tuple[str, str]]
    exposed: list[tuple[str, str]]
    # More of it: what the run left unsearchable, and its own secrets, which others may fill in.
    unfenced: list[str]


def unfenced(files: Files, resolver: Resolver) -> list[str]:
    """Guarded and denied paths that the child could make or meet, and that nothing holds."""
    view, shown = files.view, resolver.shown
    found = {*map(shown, files.survey.left_open), *_unsearched(files, files.survey, resolver)}
    if not files.held_by_name:
        for guard in files.guards.rules:
            if guard.folder != "/" and view.rights(guard.folder) & WRITE:
                path = paths.join(guard.folder, "/".join(guard.pattern))
                found |= set() if files.exists(path) else {shown(path)}
        for tree in paths.outermost(one.path for one in files.granted if one.rights & WRITE):
            if view.rights(tree) & WRITE and (disk.is_folder(tree) or tree in files.creates):
                found.add(paths.join(shown(tree), _NAMES))
    return sorted(found)


def _unsearched(files: Files, survey: Survey, resolver: Resolver) -> Iterator[str]:
    for tree in survey.unsearched:
        if files.view.rights(tree) & VISIBLE:
            yield paths.join(resolver.shown(tree), "**")


def aftermath(files: Files, resolver: Resolver) -> Aftermath:
    if not files.guards.rules:
        return Aftermath([], [], [])
    before = files.survey
    made = files.made.copy()
    is_in_git = (one == "/" or "/.git/" in f"{one}/" for one in made)
    may_have_planted = not files.held_by_name or any(is_in_git)
    try:
        now = files.surveyor.there_now(files.granted, before, git=may_have_planted)
        planted = dict(_planted_in_git(files, now, resolver) if may_have_planted else ())
    except Refused:
        # The run has grown a tree past what can be searched.
        now, planted = Survey(unsearched=files.surveyor.trees), {}
    known = {*before.runnable.values()}
    for path, version in now.runnable.items():
        planted |= {path: p.SCHEDULE} if version not in known and _may_plant(path, files) else {}
    exposed, fenced = {}, {fence.path for fence in before.fences} | files.creates.keys()
    for fence in now.fences:
        is_new = fence.path not in fenced
        if fence in now.closed:
            now.unsearched += [fence.path] * is_new
            continue
        if is_new and _is_breach(fence, files):
            planted[fence.path] = _primitive(fence, WRITE, resolver)
        if now.secrets.get(fence) != before.secrets.get(fence) and _could_read(fence.path, files):
            exposed[fence.path] = _primitive(fence, READ, resolver)
    exposed |= dict.fromkeys(_new_tokens(files, now), p.CREDENTIAL)
    for path in files.met.copy():
        if (secret := files.guards.guard_at(path, READ)) and _could_read(path, files):
            exposed[path] = _primitive(secret, READ, resolver)
    more = {*_unsearched(files, now, resolver)} - {*_unsearched(files, before, resolver)}
    # Also those that are gone: the run may have deleted one after reading it.
    own = (path for path in made if files.guards.refused(path) & READ)
    more |= {*map(resolver.shown, own), *["**"] * ("/" in made or "/" in files.met)}
    return Aftermath(_listed(planted, resolver), _listed(exposed, resolver), sorted(more))


def _could_read(secret: str, files: Files) -> bool:
    """Whether only the cell's look at its name stood in the way. A fence goes with its file."""
    is_fenced = secret in files.view.fences
    is_readable = files.view.rights(paths.parent(secret) if is_fenced else secret) & READ
    refused = files.guards.refused(secret, lambda one: one in files.made and one not in files.met)
    return bool(is_readable and (is_fenced or refused & READ))


def _new_tokens(files: Files, now: Survey) -> Iterator[str]:
    """Config that has got a token during the run, or that lost its stand-in by being replaced."""
    for path in {**files.survey.configs, **now.configs}:
        before, after = files.survey.configs.get(path), disk.version(path)
        is_covered = path in files.redacted and before and after and before[:2] == after[:2]
        readers = files.view.grantors(path).get(READ, [])
        is_open = readers and all(one.primitive != p.CREDENTIAL for one in readers)
        if before != after and is_open and not is_covered and redacted(path) is not None:
            yield path


def _is_breach(fence: Fence, files: Files) -> bool:
    """Whether the child may have made what it must not. Git's files are judged by their content."""
    if not files.view.rights(fence.path) & WRITE:
        return False
    if files.held_by_name:
        # Another run can add to a folder while the cell looks through it for a move.
        if files.made.isdisjoint((fence.path, *paths.ancestors(fence.path))):
            return False
        return bool(files.guards.refused(fence.path, lambda _: True) & WRITE)
    if fence.primitive == p.REPOSITORY or "/.git/" in f"{fence.path}/":
        return bool(files.guards.refused(fence.path, lambda _: True) & WRITE)
    return bool(files.guards.refused(fence.path) & WRITE)


def _planted_in_git(files: Files, now: Survey, resolver: Resolver) -> Iterator[tuple[str, str]]:
    """What would run later from the repositories, worktrees and submodules that the run made."""
    entries = {*now.repositories, *(one.path for one in now.fences if one.path.endswith("/.git"))}
    if files.held_by_name:
        # Also among packages, and wherever it has been moved since.
        search = Search()
        for tree in paths.outermost(one.path for one in files.granted if one.rights & WRITE):
            entries.update(search.matches(tree, "**/.git") if disk.is_folder(tree) else ())
        now.unsearched += search.closed
    for entry in sorted(entries):
        for path in git.would_run(entry, resolver.project, entries):
            if _may_plant(path, files):
                yield path, p.SCHEDULE


def _may_plant(path: str, files: Files) -> bool:
    """What was there before the run is fenced, so the View gives no right to write it."""
    return bool(files.view.rights(path) & WRITE & ~files.guards.lifted(path, p.SCHEDULE))


def _primitive(fence: Fence, right: int, resolver: Resolver) -> str:
    if fence.primitive == DENY:
        return plain_primitive(right, resolver.in_project(fence.path))
    return fence.primitive


def _listed(found: dict[str, str], resolver: Resolver) -> list[tuple[str, str]]:
    return [(found[path], resolver.shown(path)) for path in paths.outermost(found)]
