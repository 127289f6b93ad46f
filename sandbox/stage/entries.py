"""Looks at, compares and copies one file. No function here follows a symlink, in any part."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from typing import NamedTuple

from sandbox.base import paths
from sandbox.linux.overlay import XATTRS
from sandbox.linux.syscalls import AT_FDCWD, open_exact
from sandbox.stage import git_index

SETID = stat.S_ISUID | stat.S_ISGID
_BLOCK = 2**20
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


class Entry(NamedTuple):
    """What is at a path. `digest` is None until it is read. Only hard links have an `inode`."""

    mode: int = 0
    size: int = 0
    modified: int = 0
    changed: int = 0
    digest: str | None = None
    inode: int = 0

    @classmethod
    def of(cls, found: os.stat_result) -> "Entry":
        inode = found.st_ino if found.st_nlink > 1 and not stat.S_ISDIR(found.st_mode) else 0
        return cls(found.st_mode, found.st_size, found.st_mtime_ns, found.st_ctime_ns, None, inode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def has_content(self) -> bool:
        return stat.S_ISREG(self.mode) or self.is_link

    def is_untouched(self, other: "Entry") -> bool:
        return self[:4] == other[:4]

    def is_like(self, other: "Entry") -> bool:
        if (self.mode ^ other.mode) & ~SETID:
            return False
        return not self.has_content or (self.digest is not None and self.digest == other.digest)


ABSENT = Entry()


@contextmanager
def opened(path: str, flags: int = os.O_RDONLY | os.O_NONBLOCK) -> Iterator[int]:
    descriptor = open_exact(AT_FDCWD, path, flags, 0o600 if flags & os.O_CREAT else 0)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def reached(path: str) -> Iterator[str]:
    """A name for `path` that leads through its open folder. Errors name `path` itself."""
    try:
        with opened(paths.parent(path), os.O_PATH | os.O_DIRECTORY) as folder:
            yield f"/proc/self/fd/{folder}/{paths.name(path)}"
    except OSError as error:
        error.filename, error.filename2 = path, None
        raise


def look(path: str) -> Entry:
    try:
        with opened(path, os.O_PATH | os.O_NOFOLLOW) as file:
            return Entry.of(os.fstat(file))
    except OSError as error:
        if error.errno in _NOT_THERE:
            return ABSENT
        raise


def is_still(path: str, was: Entry) -> bool:
    """Whether what is at `path` is like `was`. It is read only if its times leave a doubt."""
    now = look(path)
    return now.is_untouched(was) or (
        not (now.mode ^ was.mode) & ~SETID and read(path, now).is_like(was)
    )


def names_in(folder: str) -> list[str]:
    with opened(folder, os.O_RDONLY | os.O_DIRECTORY) as listing:
        return os.listdir(listing)


def content(path: str, entry: Entry) -> bytes:
    if entry.is_link:
        with reached(path) as link:
            return os.fsencode(os.readlink(link))
    with opened(path) as file, open(file, "rb", closefd=False) as stream:
        return stream.read() or b""


def read(path: str, entry: Entry, name: str | None = None) -> Entry:
    """`entry` with its digest. `name` is its path in the project, if it is kept elsewhere."""
    if not entry.has_content:
        return entry
    if entry.is_link:
        digest = sha256(content(path, entry))
    elif git_index.is_at(name or path) and entry.size < git_index.MAX_BYTES:
        digest = sha256(git_index.without_cache(content(path, entry)))
    else:
        digest = sha256(b"%d" % entry.size)
        with opened(path) as file:
            for offset, block in _blocks(file):
                digest.update(b" %d " % offset)
                digest.update(block)
    return entry._replace(digest=digest.hexdigest())


def _blocks(file: int) -> Iterator[tuple[int, bytes]]:
    """Those that are not all zeros, so that a sparse file costs only what it holds."""
    offset = 0
    while block := os.pread(file, _BLOCK, offset):
        is_blank = block == bytes(len(block))
        if not is_blank:
            yield offset, block
        if len(block) < _BLOCK:
            return
        offset += _BLOCK
        try:
            offset = os.lseek(file, offset, os.SEEK_DATA) // _BLOCK * _BLOCK if is_blank else offset
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return


def copy(source: str, target: str, *, keeps_setid: bool) -> None:
    """Makes `target` like `source`, with its owner, times and attributes. A folder stays empty."""
    with opened(source, os.O_PATH | os.O_NOFOLLOW) as old, reached(target) as name:
        found = os.fstat(old)
        if stat.S_ISLNK(found.st_mode):
            os.symlink(os.readlink("", dir_fd=old), name)
        elif stat.S_ISDIR(found.st_mode):
            os.mkdir(name, 0o700)
        elif stat.S_ISREG(found.st_mode):
            with opened(source) as file, open(name, "xb", opener=_privately) as made:
                for offset, block in _blocks(file):
                    made.seek(offset)
                    made.write(block)
                made.truncate(found.st_size)
        else:
            os.mknod(name, stat.S_IFIFO if stat.S_ISFIFO(found.st_mode) else stat.S_IFSOCK)
        with opened(target, os.O_PATH | os.O_NOFOLLOW) as new:
            _copy_metadata(found, f"/proc/self/fd/{old}", f"/proc/self/fd/{new}", keeps_setid)


def _privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _copy_metadata(found: os.stat_result, old: str, new: str, keeps_setid: bool) -> None:
    made = os.stat(new)
    # A new file of root's, or of ours in a shared folder, is left as it would have been made.
    if found.st_uid != made.st_uid or (found.st_gid != made.st_gid and os.geteuid() == 0):
        with suppress(OSError):
            os.chown(new, found.st_uid, found.st_gid)
    if not stat.S_ISLNK(found.st_mode):
        with suppress(OSError):
            for key in os.listxattr(old):
                if key.startswith(("user.", "system.posix_acl")) and not key.startswith(XATTRS):
                    os.setxattr(new, key, os.getxattr(old, key))
        setid = (found if keeps_setid else made).st_mode & SETID
        os.chmod(new, stat.S_IMODE(found.st_mode) & ~SETID | setid)
    os.utime(new, ns=(found.st_atime_ns, found.st_mtime_ns))


def set_mode(folder: str, mode: int) -> None:
    with opened(folder, os.O_PATH | os.O_DIRECTORY) as found:
        kept = os.fstat(found).st_mode & SETID
        os.chmod(f"/proc/self/fd/{found}", stat.S_IMODE(mode) & ~SETID | kept)


def rename(old: str, new: str) -> None:
    with reached(old) as source, reached(new) as target:
        os.rename(source, target)


def link(old: str, new: str) -> None:
    with reached(old) as source, reached(new) as target:
        os.link(source, target, follow_symlinks=False)


def remove(path: str) -> None:
    """With all that is in it. `shutil.rmtree` would give up on a deep tree."""
    found = look(path)
    folders = [path] * found.is_folder
    if found.mode and not folders:
        with reached(path) as name:
            os.unlink(name)
    for folder in folders:
        with opened(folder, os.O_RDONLY | os.O_DIRECTORY) as listing:
            for item in list(os.scandir(listing)):
                if item.is_dir(follow_symlinks=False):
                    folders.append(f"{folder}/{item.name}")
                else:
                    os.unlink(item.name, dir_fd=listing)
    for folder in reversed(folders):
        with reached(folder) as name:
            os.rmdir(name)
