"""Works out which file a child's call names: its descriptor, working directory and symlinks."""

import errno
import os
from stat import S_IFDIR, S_ISDIR, S_ISLNK

from sandbox.base import paths
from sandbox.linux.notify import Listener, Unclear, as_int, process_of
from sandbox.linux.syscalls import AT_FDCWD
from sandbox.plan import disk
from sandbox.plan.model import Plan

MAX_KNOWN_FOLDERS = 20_000
_SELF = ("/proc/self", "/proc/thread-self")


class Locator:
    """`root` is a descriptor of the child's root, or None where it shares the host's."""

    def __init__(self, plan: Plan, listener: Listener, root: int | None) -> None:
        self._layout, self._listener, self._root = plan.layout, listener, root
        self._sees = None if plan.resolver.sees is disk.sees_all else plan.resolver.sees
        self._shm = None if root is not None else plan.private.shm
        # Folders with no symlink on the way, and whether each is the run's own.
        self.real_folders: dict[str, bool] = {}
        # Of the last path: the symlinks that it passed, and whether it named an open descriptor.
        self.links: list[str] = []
        self.is_reopened = False

    def spelled(self, thread: int, folder: int, address: int) -> str:
        """The absolute path as it was written. It has to be read while the caller waits."""
        return self.absolute(thread, folder, self._listener.read_path(thread, address))

    def absolute(self, thread: int, folder: int, path: str) -> str:
        if path[:1] != "/":
            folder = as_int(folder)
            start = f"/proc/{thread}/cwd" if folder == AT_FDCWD else f"/proc/{thread}/fd/{folder}"
            try:
                base = os.readlink(start)
            except OSError as error:
                code = errno.EBADF if error.errno == errno.ENOENT else error.errno
                raise Unclear(code, "no such folder") from None
            if not path or base[:1] != "/":
                raise Unclear(errno.ENOTDIR if path else errno.ENOENT, "no such path")
            path = f"{base}/{path}" if base != "/" else f"/{path}"
        if self._shm and path.startswith("/dev/shm/"):
            return self._shm + path[8:]
        return path

    def locate(self, thread: int, spelled: str, follow: bool) -> tuple[str, int]:
        """The path without symlinks, and its mode: 0 if it is absent."""
        self.links, self.is_reopened = [], False
        folder, _, name = spelled.rpartition("/")
        if (own := self.real_folders.get(folder)) is not None and name not in ("", ".", ".."):
            mode = self._mode(spelled, self._layout.own.get(spelled, own))
            if not (follow and S_ISLNK(mode)):
                return spelled, mode
        return self._walk(thread, spelled, follow)

    def mode(self, path: str) -> int:
        return self._mode(path, self._layout.is_own(path))

    def forget_folders(self) -> None:
        self.real_folders.clear()

    def _walk(self, thread: int, spelled: str, follow: bool) -> tuple[str, int]:
        if len(self.real_folders) > MAX_KNOWN_FOLDERS:
            self.real_folders.clear()
        done, mode = "/", S_IFDIR
        waiting = [part for part in spelled.split("/")[::-1] if part]
        while waiting:
            part = waiting.pop()
            if not S_ISDIR(mode):
                # The kernel stops here. What is left is kept, to say what was looked for.
                rest = [one for one in (part, *waiting[::-1]) if one != "."]
                return paths.join(
                    done, "/".join(one if one != ".." else "..." for one in rest) or "..."
                ), 0
            here = paths.parent(done) if part == ".." else paths.join(done, part)
            if here in self.real_folders or here in ("/", "/proc"):
                done = here
                continue
            if here in _SELF:
                done = f"/proc/{process_of(thread) if here == _SELF[0] else thread}"
                continue
            if done == "/proc" and self._root is not None:
                raise Unclear(errno.ENOENT, "its process ids are not ours")
            own = self._layout.is_own(here) and not here.startswith("/proc/")
            mode = self._mode(here, own)
            if not (S_ISLNK(mode) and (waiting or follow)):
                done = here
                if S_ISDIR(mode) and not here.startswith("/proc/"):
                    self.real_folders[here] = own
                continue
            if len(self.links) >= disk.MAX_LINKS:
                raise Unclear(errno.ELOOP, "too many symlinks")
            self.links.append(here)
            inside = own and self._root is not None
            try:
                target = os.readlink(here[1:], dir_fd=self._root) if inside else os.readlink(here)
            except OSError as error:
                raise Unclear(error.errno, "the symlink cannot be read") from None
            self.is_reopened = here.startswith("/proc/") and not waiting
            waiting += [part for part in target.split("/")[::-1] if part]
            done, mode = "/" if target[0] == "/" else done, S_IFDIR
        return done, mode

    def _mode(self, path: str, own: bool) -> int:
        try:
            if own and self._root is not None:
                return os.lstat(path[1:], dir_fd=self._root).st_mode
            if self._sees and not (own or path.startswith(("/proc/", "/dev")) or self._sees(path)):
                # A nested run's record must not tell its requester what the host has there.
                return S_IFDIR
            return os.lstat(path).st_mode
        except OSError:
            return 0
