"""The calls that make, move or remove a name in a folder, and `truncate`."""

import errno
import os
import stat
from collections.abc import Callable

from sandbox.base import paths
from sandbox.linux import landlock, seccomp, syscalls
from sandbox.linux.notify import Call, Unclear
from sandbox.linux.rights import CHANGE, DELETE, VISIBLE, WRITE
from sandbox.linux.syscalls import AT_FDCWD
from sandbox.trace.context import Context, Handler
from sandbox.trace.hands import refusal

_REMOVE_FOLDER, _FOLLOW = 0x200, 0x400
_NO_REPLACE, _EXCHANGE = 1, 2
_PLAIN_NODES = (0, stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK)


class Naming:
    def __init__(self, context: Context) -> None:
        self._context, self._plan, self._layout = context, context.plan, context.plan.layout
        self._listener, self._locator, self._judge = (
            context.listener,
            context.locator,
            context.judge,
        )
        self._hands, setup = context.hands, context.plan.setup
        self._made_for_it = {
            path for path, is_file in self._plan.files.creates.items() if not is_file
        }
        self._truncates = seccomp.OPEN_TRUNCATE in (setup.filter_features or ())
        # Landlock keeps a file from gaining rights by a move, but only the rights that it knows of.
        self._moves = bool(self._layout.brokered) or context.shares_host
        self._moves |= 0 < setup.landlock_abi < landlock.RENAMES_ACROSS_FOLDERS

    def handlers(self) -> dict[str, Handler]:
        here = AT_FDCWD
        return {
            "mkdir": lambda c: self._mkdir(c, here, c[3], c[4]),
            "mkdirat": lambda c: self._mkdir(c, c[3], c[4], c[5]),
            "mknod": lambda c: self._mknod(c, here, c[3], c[4]),
            "mknodat": lambda c: self._mknod(c, c[3], c[4], c[5]),
            "symlink": lambda c: self._symlink(c, c[3], here, c[4]),
            "symlinkat": lambda c: self._symlink(c, c[3], c[4], c[5]),
            "rmdir": lambda c: self._remove(c, here, c[3], _REMOVE_FOLDER),
            "unlink": lambda c: self._remove(c, here, c[3], 0),
            "unlinkat": lambda c: self._remove(c, c[3], c[4], c[5]),
            "rename": lambda c: self._rename(c, (here, c[3]), (here, c[4]), 0),
            "renameat": lambda c: self._rename(c, (c[3], c[4]), (c[5], c[6]), 0),
            "renameat2": lambda c: self._rename(c, (c[3], c[4]), (c[5], c[6]), c[7] & 0xFFFFFFFF),
            "link": lambda c: self._link(c, (here, c[3]), (here, c[4]), 0),
            "linkat": lambda c: self._link(c, (c[3], c[4]), (c[5], c[6]), c[7]),
            "truncate": self._truncate,
        }

    def judged_here(self) -> set[str]:
        """The calls that may not be let through."""
        moves = {"rename", "renameat", "renameat2", "link", "linkat"} if self._moves else set()
        return moves | ({"truncate"} if self._truncates else set())

    def _find(self, call: Call, folder: int, address: int, follow: bool = False) -> tuple[str, int]:
        spelled = self._locator.spelled(call[1], folder, address)
        path, found = self._locator.locate(call[1], spelled, follow)
        if spelled.endswith("/") and found and not stat.S_ISDIR(found):
            raise Unclear(errno.ENOTDIR, "not a folder")
        if not follow and paths.name(spelled.rstrip("/")) in (".", ".."):
            raise Unclear(errno.EBUSY, "not a name")
        return path, found

    def _may(self, path: str, right: int) -> bool:
        return bool(self._layout.rights(path) & self._layout.rights(paths.parent(path)) & right)

    def _answer(self, call: Call, path: str, right: int, act: Callable[[int, str], object]) -> None:
        lacks_rule = self._layout.without_rule(path) & right
        is_redirected = self._context.shares_host and path.startswith(self._plan.private.shm)
        if (lacks_rule or is_redirected) and self._may(path, right):
            with self._hands.beside(path) as (folder, name):
                act(folder, name)
            self._listener.succeed(call)
        else:
            self._listener.proceed(call)

    def _mkdir(self, call: Call, folder: int, address: int, mode: int) -> None:
        path, found = self._find(call, folder, address)
        if path in self._made_for_it:
            # Outside it would not be there yet.
            self._made_for_it.remove(path)
            self._judge.change(path, found, WRITE, "folder")
            self._listener.succeed(call)
            return
        if not found or not (self._layout.is_own(path) or self._plan.sees(path)):
            self._judge.change(path, found, WRITE, "folder")
        elif notes := self._context.usage.notes:
            notes.looked_at.add(path)

        def make(parent: int, name: str) -> None:
            os.mkdir(name, self._hands.creation_mode(call[1], mode), dir_fd=parent)

        self._answer(call, path, WRITE, make)

    def _mknod(self, call: Call, folder: int, address: int, mode: int) -> None:
        def make(parent: int, name: str) -> None:
            if stat.S_IFMT(mode & 0xFFFF) not in _PLAIN_NODES:
                raise refusal(errno.EPERM)
            kind = stat.S_IFMT(mode & 0xFFFF)
            os.mknod(name, kind | self._hands.creation_mode(call[1], mode), dir_fd=parent)

        self._answer(call, self._new_name(call, folder, address), WRITE, make)

    def _symlink(self, call: Call, text: int, folder: int, address: int) -> None:
        target = self._listener.read_path(call[1], text)
        path = self._new_name(call, folder, address)
        self._answer(
            call, path, WRITE, lambda parent, name: os.symlink(target, name, dir_fd=parent)
        )

    def _new_name(self, call: Call, folder: int, address: int) -> str:
        path, found = self._find(call, folder, address)
        if not found:
            self._judge.change(path, found, WRITE, "replace")
        return path

    def _remove(self, call: Call, folder: int, address: int, flags: int) -> None:
        path, found = self._find(call, folder, address)
        self._judge.change(path, found, DELETE, "replace")
        if not found:
            self._judge.look(path, found)
        if flags & _REMOVE_FOLDER:
            self._locator.forget_folders()
        remove = os.rmdir if flags & _REMOVE_FOLDER else os.unlink
        self._answer(call, path, DELETE, lambda parent, name: remove(name, dir_fd=parent))

    def _rename(self, call: Call, old: tuple[int, int], new: tuple[int, int], flags: int) -> None:
        (source, moved), (target, replaced) = self._find(call, *old), self._find(call, *new)
        needs = [(source, moved, DELETE), (target, replaced, WRITE)]
        needs += [(target, replaced, DELETE)] if replaced and not flags & _NO_REPLACE else []
        needs += [(source, moved, WRITE)] if flags & _EXCHANGE else []
        for path, found, right in needs if moved else ():
            self._judge.change(path, found, right, "replace")
        if stat.S_ISDIR(moved) or stat.S_ISDIR(replaced):
            self._locator.forget_folders()
        if not self._moves:
            self._listener.proceed(call)
            return
        if not moved:
            raise refusal(errno.ENOENT)
        if not all(self._may(path, right) for path, _, right in needs) or flags & ~3:
            raise refusal(errno.EACCES)
        if not self._layout.pinned.isdisjoint((source, target)):
            raise refusal(errno.EBUSY)
        self._refuse_gain(source, target)
        if flags & _EXCHANGE:
            self._refuse_gain(target, source)
        elif not self._may(target, DELETE):
            flags |= _NO_REPLACE
        with self._hands.beside(source) as before, self._hands.beside(target) as after:
            syscalls.renameat2(*before, *after, flags)
        self._listener.succeed(call)

    def _link(self, call: Call, old: tuple[int, int], new: tuple[int, int], flags: int) -> None:
        source, found = self._find(call, *old, follow=bool(flags & _FOLLOW))
        self._judge.look(source, found)
        target = self._new_name(call, *new)
        if not self._moves:
            self._listener.proceed(call)
            return
        if not self._may(target, WRITE):
            raise refusal(errno.EACCES)
        self._refuse_gain(source, target)
        if not self._layout.rights(source) & CHANGE:
            raise refusal(errno.EXDEV)
        with self._hands.beside(source) as before, self._hands.beside(target) as after:
            os.link(
                before[1],
                after[1],
                src_dir_fd=before[0],
                dst_dir_fd=after[0],
                follow_symlinks=False,
            )
        self._listener.succeed(call)

    def _refuse_gain(self, source: str, target: str) -> None:
        """EXDEV, as Landlock says, which makes `mv` copy instead."""
        gained, inside = self._layout.rights(target), f"{target}/"
        for path, rights in self._layout.regions.items():
            gained |= rights if path.startswith(inside) else 0
        if gained & VISIBLE & ~self._layout.rights(source):
            raise refusal(errno.EXDEV)

    def _truncate(self, call: Call) -> None:
        path, found = self._find(call, AT_FDCWD, call[3], follow=True)
        if found:
            self._judge.change(path, found, WRITE, "in place")
        is_allowed = self._layout.rights(path) & WRITE
        if is_allowed and (self._truncates or self._layout.without_rule(path) & WRITE):
            if call[4] > (self._plan.grant.limits.file_size or call[4]):
                raise refusal(errno.EFBIG)
            with self._hands.opened(path) as file:
                os.truncate(f"/proc/self/fd/{file}", call[4])
            self._listener.succeed(call)
        elif self._truncates:
            raise refusal(errno.EACCES if found else errno.ENOENT)
        else:
            self._listener.proceed(call)
