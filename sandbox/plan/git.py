"""Finds git's directories, and every file and setting in them that could make it run code later."""

import os
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator

from sandbox.base import paths
from sandbox.base.globs import is_among
from sandbox.base.tables import table
from sandbox.plan import disk

MAX_CONFIG = 2**20
_RUNS_LATER = table("guards")["git"]["runs_later"]
_INERT = table("guards")["git"]["inert"]
_LEADING = ("included", "core.hookspath")
_PLAIN_LINE = rb"""|\[[a-zA-Z]+(?: "[^"\\\]\0\r]*")?\]|[ \t]*[a-zA-Z]+ ?=[^\\\0\r]*"""
_SECTION = r"(?m)^[ \t]*(?:\[\s*([\w.-]+)[^\n]*?\])?[ \t]*"
_LINE = _SECTION + r"""(?:([\w-]+)[ \t]*=((?:"(?:\\.|[^"\\\n])*"|\\.|[^"#;\n])*))?"""


def leads_to(entry: str) -> str | None:
    """The git directory that a `.git` is, links to or names."""
    if disk.is_folder(entry):
        return entry
    target = disk.follow(entry, {})
    return target if disk.is_folder(target) else _pointer(entry, paths.parent(entry))


def directories(project: str) -> list[str]:
    """The project's git directory; for a linked worktree, the one that it shares too."""
    entry = f"{project}/.git"
    own = leads_to(entry)
    if own == entry or not own:
        return [own] if own else []
    if _is_worktree(own, entry):
        return [paths.parent(paths.parent(own))]
    is_git = all(disk.mode_of(f"{own}/{name}") for name in ("HEAD", "objects", "refs"))
    return [own] if is_git and not paths.within(project, own) else []


def points_back(directory: str, project: str) -> bool:
    """A `.git` that is a file or a symlink could lead to any repository of the user's."""
    entry = f"{project}/.git"
    if paths.below(directory, project) or _is_worktree(leads_to(entry) or "/", entry):
        return True
    worktree = dict(settings(f"{directory}/config", "/")).get("core.worktree")
    return bool(worktree and disk.follow(os.path.join(directory, worktree), {}) == project)


def _is_worktree(own: str, entry: str) -> bool:
    return _pointer(f"{own}/gitdir", own) == entry and paths.name(paths.parent(own)) == "worktrees"


def with_modules(directory: str) -> Iterator[str]:
    """`directory`, and the git directories of its submodules."""
    yield directory
    waiting = [f"{directory}/modules"]
    while waiting:
        for module in disk.entries(waiting.pop()):
            if module.is_dir(follow_symlinks=False) and disk.mode_of(f"{module.path}/HEAD"):
                yield module.path
                waiting.append(f"{module.path}/modules")
            elif module.is_dir(follow_symlinks=False):
                waiting.append(module.path)


def _with_worktrees(directory: str) -> list[str]:
    return [directory, *(linked.path for linked in disk.entries(f"{directory}/worktrees"))]


def configs(directory: str, home: str) -> Iterator[str]:
    """The files that a repository's settings may come from."""
    for file in (
        f"{directory}/config",
        *map("{}/config.worktree".format, _with_worktrees(directory)),
    ):
        yield file
        yield from (value for key, value in settings(file, home) if key == "included")


def shared_settings(files: Iterable[str], home: str) -> list[tuple[str, str]]:
    """Those of the user's and the system's settings that lead to other files."""
    return [pair for file in files for pair in settings(file, home) if pair[0] in _LEADING]


def runs_later(
    directory: str, worktree: str, home: str, shared: Iterable[tuple[str, str]]
) -> Iterator[str]:
    """What makes git run code later, present or not: also in submodules and linked worktrees."""
    for one in with_modules(directory):
        places = _with_worktrees(one)
        yield from (f"{place}/{name}" for place in places for name in _RUNS_LATER)
        files = (f"{one}/config", *(f"{place}/config.worktree" for place in places))
        own = [pair for file in files for pair in settings(file, home)]
        top = (
            worktree if one == directory else os.path.join(one, dict(own).get("core.worktree", ""))
        )
        for key, value in (*shared, *own):
            if key == "included":
                yield value
            elif key in _LEADING and value and "\0" not in value:
                path = os.path.normpath(os.path.join(top, _from_home(value, home)))
                # The hooks in husky's `_` only start the scripts beside that folder.
                yield paths.parent(path) if paths.name(path) == "_" else path


def would_run(entry: str, project: str, checked: Container[str]) -> Iterator[str]:
    """What is in the repository at `entry`, a `.git`, that can make git start a program."""
    if not disk.is_folder(entry):
        target = os.path.realpath(entry) if os.path.islink(entry) else None
        yield from _unless_in_git(entry, target or _pointer(entry, paths.parent(entry)), checked)
        return
    for directory in with_modules(entry):
        yield from _detours(directory)
        for place in _with_worktrees(directory):
            for file in (f"{place}/config", f"{place}/config.worktree"):
                yield from [file] if disk.mode_of(file) and not is_inert(file, project) else []
            hooks = f"{place}/hooks"
            yield from [hooks] if os.path.islink(hooks) else []
            yield from (one.path for one in disk.entries(hooks) if not one.name.endswith(".sample"))
            yield from [hooks] if disk.is_folder(hooks) and not os.access(hooks, os.R_OK) else []
            if disk.mode_of(common := f"{place}/commondir"):
                is_usual = place != directory and _pointer(common, place) == directory
                yield from [] if is_usual and not os.path.islink(common) else [common]


def would_run_unguarded(heads: Iterable[str], guarded: Iterable[str], project: str) -> list[str]:
    """The same, where no guard's name reaches: in a bare repository, or behind a new symlink.

    `heads` are files called HEAD, and `guarded` are git directories whose files are fenced.
    """
    bare = [
        folder
        for folder in map(paths.parent, heads)
        if "/.git/" not in f"{folder}/"
        if disk.mode_of(f"{folder}/commondir")
        or (disk.mode_of(f"{folder}/objects") and disk.mode_of(f"{folder}/refs"))
    ]
    places = (place for one in bare for two in with_modules(one) for place in _with_worktrees(two))
    parts = {place for place, count in Counter(places).items() if count > 1}
    found = [path for one in bare if one not in parts for path in would_run(one, project, ())]
    return found + [link for directory in guarded for link in _detours(directory)]


def _detours(directory: str) -> Iterator[str]:
    """The guards go by these names, and git would follow a symlink to others."""
    for name in ("worktrees", "modules"):
        yield from _symlinks(f"{directory}/{name}", deep=name == "modules")


def _unless_in_git(pointer: str, target: str | None, checked: Container[str]) -> list[str]:
    """A submodule's or a worktree's `.git` leads into a git directory, which is checked itself."""
    top, _, inside = (target or "").rpartition("/.git/")
    if f"{top}/.git" in checked and inside.startswith(("modules/", "worktrees/")):
        known = [place for one in with_modules(f"{top}/.git") for place in _with_worktrees(one)]
        return [] if target in known else [pointer]
    return [pointer]


def _symlinks(folder: str, *, deep: bool) -> Iterator[str]:
    waiting = [folder]
    while waiting:
        place = waiting.pop()
        if os.path.islink(place):
            yield place
        elif place == folder or (deep and not disk.mode_of(f"{place}/HEAD")):
            waiting += [item.path for item in disk.entries(place)]


def is_inert(file: str, project: str) -> bool:
    """Only what is written as git itself writes it is trusted to be read as git reads it."""
    text = disk.head(file, MAX_CONFIG)
    if os.path.islink(file) or len(text) != os.lstat(file).st_size:
        return False
    if not all(re.fullmatch(_PLAIN_LINE, line) for line in text.split(b"\n")):
        return False
    for key, value in settings(file, "/"):
        if key == "core.worktree":
            if not paths.within(os.path.realpath(os.path.join(paths.parent(file), value)), project):
                return False
        elif not is_among(key, _INERT) or value.startswith(("ext::", "!")):
            return False
    return True


def settings(file: str, home: str, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each `section.key` and its value, and ("included", path) for each file that it pulls in."""
    section = ""
    text = disk.head(file, MAX_CONFIG).decode("utf-8-sig", "surrogateescape")
    for header, key, raw in re.findall(_LINE, text) if text else ():
        section = header.lower() or section
        value = re.sub(r'\\(.)|"', r"\1", raw.strip())
        if key.lower() == "path" and section in ("include", "includeif") and depth < 4:
            included = os.path.normpath(os.path.join(paths.parent(file), _from_home(value, home)))
            yield "included", included
            # Whether its condition holds or not, since it may hold later.
            yield from settings(included, home, depth + 1)
        elif key:
            yield f"{section}.{key.lower()}", value


def _from_home(value: str, home: str) -> str:
    return home + value[1:] if value.startswith("~/") else value


def _pointer(file: str, base: str) -> str | None:
    text = os.fsdecode(disk.head(file, 4096)).removeprefix("gitdir:").strip()
    return disk.follow(os.path.join(base, text), {}) if text and "\0" not in text else None
