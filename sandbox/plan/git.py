"""Finds git's directories and settings by reading files. Git itself is never run."""

import os
import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping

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


def directories(project: str) -> list[str]:
    """The project's git directory; for a linked worktree, the one that it shares too."""
    entry = f"{project}/.git"
    if disk.is_folder(entry):
        return [entry]
    own = _pointer(entry, project)
    if not own:
        return []
    # The project's `.git` file could point anywhere, so the directory has to point back.
    if _pointer(f"{own}/gitdir", own) == entry and paths.name(paths.parent(own)) == "worktrees":
        return [paths.parent(paths.parent(own))]
    worktree = dict(settings(f"{own}/config", "/")).get("core.worktree")
    return [own] if worktree and disk.follow(os.path.join(own, worktree), {}) == project else []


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
                yield from [file] if disk.mode_of(file) and not _is_inert(file, project) else []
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


def _is_inert(file: str, project: str) -> bool:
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


def identity(home: str, environ: Mapping[str, str]) -> bytes:
    """A global config with the caller's name and email, and no other setting of theirs."""
    base = environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    files = [f"{base}/git/config", f"{home}/.gitconfig"]
    if "GIT_CONFIG_GLOBAL" in environ:
        files = [environ["GIT_CONFIG_GLOBAL"]]
    found = {
        key: value for file in ("/etc/gitconfig", *files) for key, value in settings(file, home)
    }
    # In a user namespace another user's checkout has no owner that git could recognise.
    text = "[safe]\n\tdirectory = *\n[user]\n"
    for key in ("name", "email"):
        if value := found.get(f"user.{key}"):
            text += '\t{} = "{}"\n'.format(key, re.sub(r'(["\\])', r"\\\1", value))
    return os.fsencode(text)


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
            for pair in settings(included, home, depth + 1):
                # Whether a condition holds is git's to say, so it can fence and cannot name.
                if section == "include" or not pair[0].startswith("user."):
                    yield pair
        elif key:
            yield f"{section}.{key.lower()}", value


def _from_home(value: str, home: str) -> str:
    return home + value[1:] if value.startswith("~/") else value


def _pointer(file: str, base: str) -> str | None:
    text = os.fsdecode(disk.head(file, 4096)).removeprefix("gitdir:").strip()
    return disk.follow(os.path.join(base, text), {}) if text and "\0" not in text else None
