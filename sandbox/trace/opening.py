"""The calls that open a file or start a program."""

import errno
import os
import shutil
from contextlib import suppress
from stat import S_ISDIR, S_ISREG

from sandbox.base import paths
from sandbox.grant import primitives as p
from sandbox.linux import processes
from sandbox.linux.notify import Call, Unclear
from sandbox.linux.rights import EXECUTE, READ, VISIBLE, WRITE
from sandbox.linux.syscalls import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW
from sandbox.plan import disk
from sandbox.plan.view import nearest
from sandbox.trace.context import Context, Handler
from sandbox.trace.hands import refusal
from sandbox.trace.judge import NODE, NODE_HINT
from sandbox.trace.reading import Reading

_CREAT = os.O_CREAT | os.O_WRONLY | os.O_TRUNC
_MORE_THAN_READING = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC | os.O_PATH
_NEW = os.O_CREAT | os.O_EXCL


class Opening:
    def __init__(self, context: Context) -> None:
        self._context, self._plan, self._layout = context, context.plan, context.plan.layout
        self._listener, self._locator, self._judge = (
            context.listener,
            context.locator,
            context.judge,
        )
        self._reading = Reading(context)
        self._acts = context.shares_host or bool(self._layout.brokered)
        self._node_denials = f"{self._plan.private.assets}/denied/"
        self._own_programs: set[tuple[int, int]] = set()
        self._started = 0

    def handlers(self) -> dict[str, Handler]:
        return {
            "open": lambda call: self._open(call, AT_FDCWD, call[3], call[4], call[5]),
            "openat": lambda call: self._open(call, call[3], call[4], call[5], call[6]),
            "creat": lambda call: self._open(call, AT_FDCWD, call[3], _CREAT, call[4]),
            "openat2": self._openat2,
            "execve": lambda call: self._exec(call, AT_FDCWD, call[3], 0),
            "execveat": lambda call: self._exec(call, call[3], call[4], call[7]),
        }

    def _openat2(self, call: Call) -> None:
        flags = int.from_bytes(self._listener.read(call[1], call[5], 4), "little")
        self._open(call, call[3], call[4], flags, 0)

    def _open(self, call: Call, folder: int, address: int, flags: int, mode: int) -> None:
        thread = call[1]
        spelled = self._locator.spelled(thread, folder, address)
        if spelled.startswith(self._node_denials):
            self._listener.fail(call, errno.ENOENT)
            self._denied_by_node(thread, spelled)
        elif self._acts or flags & _MORE_THAN_READING:
            self._open_with_care(call, spelled, flags, mode)
        else:
            # The common case: the child goes on while its call is noted.
            self._listener.proceed(call)
            self._reading.note(thread, spelled, flags)

    def _open_with_care(self, call: Call, spelled: str, flags: int, mode: int) -> None:
        is_new = flags & _NEW == _NEW
        path, found = self._locator.locate(call[1], spelled, not (flags & os.O_NOFOLLOW or is_new))
        if flags & os.O_PATH and S_ISDIR(found) and nearest(self._layout.foreign, path) is not None:
            # Such a descriptor cannot be handed over, and an ordinary one serves as well.
            flags &= os.O_CLOEXEC | os.O_DIRECTORY | os.O_NOFOLLOW
        if flags & os.O_PATH or (is_new and found) or not (found or flags & os.O_CREAT):
            self._listener.proceed(call)
            if flags & os.O_PATH or found:
                self._judge.look(path, found)
            elif flags & os.O_ACCMODE != os.O_WRONLY:
                self._judge.read(call[1], path, found)
            return
        needs = 0 if flags & os.O_ACCMODE == os.O_WRONLY else READ
        needs |= WRITE if flags & (os.O_ACCMODE | os.O_TRUNC) or not found else 0
        if flags & os.O_DIRECTORY and found and not S_ISDIR(found):
            raise Unclear(errno.ENOTDIR, "not a folder")
        self._note(call[1], path, found, needs, flags)
        if not self._acts or (self._locator.is_reopened and not self._layout.rights(path)):
            self._listener.proceed(call)
        elif spelled.endswith("/") and not S_ISDIR(found):
            raise Unclear(errno.EISDIR, "not a folder")
        else:
            self._answer(call, path, found, needs, flags, mode)

    def _note(self, thread: int, path: str, found: int, needs: int, flags: int) -> None:
        if self._is_the_childs(thread, path, needs):
            return
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            self._judge.change(f"{path}/(unnamed)", 0, WRITE, "replace")
            return
        if needs & WRITE and not S_ISDIR(found):
            self._judge.change(
                path, found, WRITE, "replace" if flags & _NEW == _NEW else "in place"
            )
        if needs & READ and (found or self._layout.rights(path) & WRITE):
            self._judge.read(thread, path, found or 0o100000)

    def _answer(self, call: Call, path: str, found: int, needs: int, flags: int, mode: int) -> None:
        layout, hands = self._layout, self._context.hands
        rights = layout.rights(path) & (
            VISIBLE if found else layout.rights(paths.parent(path)) | READ
        )
        if self._is_the_childs(call[1], path, needs):
            hands.open(call, path, found, flags, mode, device=True)
        elif rights & needs != needs:
            if self._context.shares_host and needs == READ and self._is_out_of_view(path):
                # Programs pass over a missing file, and stop at a forbidden one.
                raise refusal(errno.ENOENT)
            self._listener.proceed(call)
        elif path in self._plan.files.redacted and self._context.shares_host:
            hands.show(call, self._plan.files.redacted[path], flags)
        elif layout.without_rule(path) & needs or path.startswith(self._plan.private.shm):
            hands.open(call, path, found, flags, mode)
        else:
            self._listener.proceed(call)

    def _is_out_of_view(self, path: str) -> bool:
        view = self._plan.view
        is_listed = any(view.rights(above) & VISIBLE for above in paths.ancestors(path))
        is_listed = is_listed and view.fence(path, READ) is not None
        return not (is_listed or self._plan.sees(path) or path.startswith(("/proc/", "/dev/")))

    def _is_the_childs(self, thread: int, path: str, needs: int) -> bool:
        """Without namespaces: the child's own part of /proc, and terminals that it opened."""
        if not (self._context.shares_host and path.startswith(("/proc", "/dev/pts/"))):
            return False
        if path.startswith("/dev/pts/"):
            wanted = b"tty-index:\t%s\n" % os.fsencode(paths.name(path))
            known = disk.entries(f"/proc/{thread}/fdinfo")
            return any(wanted in processes.read_proc(one.path[6:]) for one in known)
        process = path[6:].partition("/")[0]
        is_inside = process.isdigit() and processes.descends_from(int(process), self._context.init)
        return needs == READ and (path == "/proc" or is_inside)

    def _exec(self, call: Call, folder: int, address: int, flags: int) -> None:
        thread, written = call[1], self._listener.read_path(call[1], address)
        if not written and flags & AT_EMPTY_PATH:
            written = f"/proc/self/fd/{folder}"
        spelled = self._locator.absolute(thread, folder, written)
        path, found = self._locator.locate(thread, spelled, not flags & AT_SYMLINK_NOFOLLOW)
        if self._layout.blank_programs and S_ISREG(found) and found & 0o111:
            with suppress(OSError):
                self._give_a_rule(path)
        self._started += 1
        if self._started > 1 and found:
            self._context.on_exec()
        self._listener.proceed(call)
        if self._started > 1:
            self._judge.start(spelled, path, found)

    def _give_a_rule(self, path: str) -> None:
        """A program that is new in a folder without a rule moves into a blank file that has one."""
        layout, handed, hands = self._layout, self._context.handed, self._context.hands
        whole = READ | WRITE | EXECUTE
        if layout.rights(path) & whole != whole or not layout.without_rule(path) & READ:
            return
        with (
            hands.opened(path, os.O_RDONLY | os.O_NONBLOCK) as old,
            hands.beside(path) as (folder, name),
        ):
            status = os.fstat(old)
            if (status.st_dev, status.st_ino) in self._own_programs or self._has_rule(path):
                return
            blanks = [key for key in handed if key.startswith("blank")]
            key = next(
                (one for one in blanks if os.fstat(handed[one]).st_dev == status.st_dev), None
            )
            if key is None:
                hint = (
                    "too many new programs beside a hidden path; build them in a folder that exists"
                )
                self._context.usage.denied.add(
                    p.EXECUTE, self._plan.resolver.shown(path), "landlock", None, hint
                )
                return
            with open(handed.pop(key), "wb") as blank, open(old, "rb", closefd=False) as source:
                shutil.copyfileobj(source, blank)
                blank.flush()
                os.chmod(blank.fileno(), status.st_mode & 0o777)
                os.utime(blank.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
                self._own_programs.add((status.st_dev, os.fstat(blank.fileno()).st_ino))
                draft = f".{os.urandom(8).hex()}"
                os.link(
                    f"/proc/self/fd/{blank.fileno()}",
                    draft,
                    dst_dir_fd=folder,
                    follow_symlinks=True,
                )
            os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)

    def _has_rule(self, path: str) -> bool:
        ruled = self._layout.ruled_for_programs
        places = [place for place in (path, *paths.ancestors(path)) if place in ruled]
        return any(disk.identity(place) == ruled[place] for place in places)

    def _denied_by_node(self, thread: int, spelled: str) -> None:
        permission, _, encoded = spelled.removeprefix(self._node_denials).partition("/")
        try:
            resource = os.fsdecode(bytes.fromhex(encoded)).replace("\0", "")
        except ValueError:
            return
        denied = self._context.usage.denied
        if permission.startswith("FileSystem") and resource.startswith("/"):
            path, found = self._locator.locate(thread, resource, True)
            if permission == "FileSystemWrite":
                how = "folder" if not found and "." not in paths.name(path) else "in place"
                self._judge.change(path, found, WRITE, how, NODE)  # type: ignore[arg-type]
            else:
                self._judge.read(thread, path, found, NODE)
        elif permission == "ChildProcess":
            name = resource.strip() or "a child process"
            denied.add(p.EXECUTE, name, NODE, {p.EXECUTE: [name] if resource.strip() else True})
        else:
            denied.add(
                p.SELF, f"{permission} {resource}".strip() or "a call", NODE, None, NODE_HINT
            )
