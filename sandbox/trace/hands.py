"""Acts on files for a child. It is given checked paths, and follows no symlink on the way."""

import errno
import fcntl
import os
import stat
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sandbox.base import paths
from sandbox.linux import processes, syscalls
from sandbox.linux.notify import Call, Listener

MAX_WAITING = 256
_OPEN_FLAGS = (
    os.O_ACCMODE | os.O_CREAT | os.O_EXCL | os.O_TRUNC | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC
) | (os.O_DIRECTORY | os.O_NOFOLLOW | os.O_DIRECT | os.O_NOATIME)
_CAP_DAC_OVERRIDE_READ_SEARCH_FOWNER = 0b1110


def refusal(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class Hands:
    def __init__(self, listener: Listener, root: int | None) -> None:
        self._listener = listener
        self._root = syscalls.AT_FDCWD if root is None else root
        self._room = threading.Semaphore(MAX_WAITING)
        self._waiting: dict[threading.Thread, Callable[[], object]] = {}

    @staticmethod
    def match_the_child(*, for_other_owners: bool) -> None:
        """Leaves this thread no more power than the child, except over another user's grant."""
        os.umask(0)
        effective, permitted = syscalls.capget()
        kept = _CAP_DAC_OVERRIDE_READ_SEARCH_FOWNER if for_other_owners else 0
        syscalls.capset(effective & kept, permitted)

    @staticmethod
    def creation_mode(thread: int, mode: int) -> int:
        umask = processes.status_field(thread, b"Umask")
        return mode & 0o7777 & ~int(umask[0] if umask else b"77", 8)

    @contextmanager
    def opened(self, path: str, flags: int = os.O_PATH | os.O_NOFOLLOW) -> Iterator[int]:
        descriptor = syscalls.open_exact(self._root, path, flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    @contextmanager
    def beside(self, path: str) -> Iterator[tuple[int, str]]:
        """The folder that holds `path`, and its name there."""
        with self.opened(paths.parent(path), os.O_PATH | os.O_DIRECTORY) as folder:
            yield folder, paths.name(path)

    def open(
        self, call: Call, path: str, found: int, flags: int, mode: int, *, device: bool = False
    ) -> None:
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise refusal(errno.EOPNOTSUPP)
        if (stat.S_ISCHR(found) or stat.S_ISBLK(found)) and not device:
            raise refusal(errno.EACCES)
        mode = self.creation_mode(call[1], mode) if flags & os.O_CREAT else 0
        wanted = flags & _OPEN_FLAGS | os.O_NOCTTY
        if stat.S_ISFIFO(found) and not flags & os.O_NONBLOCK:
            self._open_pipe(call, path, wanted | flags & os.O_CLOEXEC)
            return
        # Should a FIFO have taken its place since, opening it must not stall every other call.
        descriptor = syscalls.open_exact(self._root, path, wanted | os.O_NONBLOCK, mode)
        if not flags & os.O_NONBLOCK:
            fcntl.fcntl(descriptor, fcntl.F_SETFL, wanted)
        self._listener.hand_over(call, descriptor, flags)

    def show(self, call: Call, content: bytes, flags: int) -> None:
        descriptor = os.memfd_create("redacted")
        os.pwrite(descriptor, content, 0)
        self._listener.hand_over(call, descriptor, flags)

    def later(self, call: Call, work: Callable[[], None], interrupt: Callable[[], object]) -> None:
        """Does what may wait in a thread of its own. `interrupt` makes it return."""
        if not self._room.acquire(blocking=False):
            raise refusal(errno.EAGAIN)

        def run() -> None:
            try:
                work()
            except OSError as error:
                self._listener.fail(call, error.errno)
            finally:
                del self._waiting[thread]
                self._room.release()

        thread = threading.Thread(target=run, daemon=True)
        self._waiting[thread] = interrupt
        thread.start()

    def close(self) -> None:
        while waiting := self._waiting.copy():
            for thread, interrupt in waiting.items():
                try:
                    interrupt()
                except OSError:
                    thread.join(0.01)
                thread.join(0.01)

    def _open_pipe(self, call: Call, path: str, flags: int) -> None:
        pipe = syscalls.open_exact(self._root, path)
        again = f"/proc/self/fd/{pipe}"
        lock, is_open = threading.Lock(), [pipe]

        def work() -> None:
            try:
                end = os.open(again, flags & ~(os.O_CREAT | os.O_NOFOLLOW))
                self._listener.hand_over(call, end, flags)
            finally:
                with lock:
                    os.close(is_open.pop())

        def interrupt() -> None:
            with lock:
                if is_open:
                    os.close(os.open(again, os.O_RDWR | os.O_NONBLOCK))

        self.later(call, work, interrupt)
