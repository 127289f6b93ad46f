"""Finds git's directories and settings by reading files. Git itself is never run."""

import os
import re
from collections.abc import Iterator, Mapping

from sandbox.base import paths
from sandbox.base.tables import table
from sandbox.plan import disk

MAX_CONFIG = 2**20
_RUNS_LATER = table("guards")["git"]["runs_later"]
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
    return [own] if worktree and os.path.realpath(os.path.join(own, worktree)) == project else []


def runs_later(directory: str, worktree: str, home: str) -> Iterator[str]:
    """What makes git run code later, present or not: also in submodules and linked worktrees."""
    yield from (f"{directory}/{name}" for name in _RUNS_LATER)
    for key, value in settings(f"{directory}/config", home):
        if key == "core.hookspath":
            yield os.path.normpath(os.path.join(worktree, _from_home(value, home)))
        elif key == "included":
            yield value
    for linked in disk.entries(f"{directory}/worktrees"):
        yield from (f"{linked.path}/{name}" for name in _RUNS_LATER)
    waiting = [f"{directory}/modules"]
    while waiting:
        for module in disk.entries(waiting.pop()):
            if module.is_dir(follow_symlinks=False) and disk.mode_of(f"{module.path}/HEAD"):
                yield from runs_later(module.path, module.path, home)
            elif module.is_dir(follow_symlinks=False):
                waiting.append(module.path)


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
    return os.path.realpath(os.path.join(base, text)) if text and "\0" not in text else None
