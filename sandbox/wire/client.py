"""The requester's side of a run. It imports almost nothing, because it starts for every run."""

from __future__ import annotations

import _socket
import os

from sandbox.base import terminal
from sandbox.errors import Refused
from sandbox.wire import protocol

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    FieldList = list[tuple[str, str | bytes]]

SOCKET_VARIABLE = "SANDBOX_SOCKET"
MAY_NOT_SPAWN = 'spawn: the parent run may not start runs; its packet needs "spawn": true'
_MAX_PACKET = 4 * 2**20


def packet_fields(path: str) -> FieldList:
    """The requester reads its own packet, so a launcher reads nothing on its behalf."""
    named: FieldList = [("packet-path", os.path.abspath(path))]
    try:
        with open(path, "rb") as file:
            return [*named, ("packet", file.read(_MAX_PACKET + 1))]
    except OSError as error:
        return [
            *named,
            ("unreadable", f"packet: cannot read {path}: {error.strerror}; check --packet"),
        ]


def request(
    command: Sequence[str | bytes], cwd: str, environ: Mapping[str, str], options: FieldList
) -> FieldList:
    fields: FieldList = [("run", protocol.VERSION), ("cwd", cwd), ("umask", str(terminal.umask()))]
    fields += [("argument", argument) for argument in command]
    fields += [("variable", f"{name}={value}") for name, value in environ.items()]
    return fields + options


def connect(path: str) -> _socket.socket:
    link = _socket.socket(_socket.AF_UNIX)
    try:
        link.connect(path)
    except OSError as error:
        link.close()
        raise Refused(
            f"{SOCKET_VARIABLE}: no launcher answers at {path}: {error.strerror or error}; "
            "start `sandbox serve`, or unset the variable"
        ) from None
    return link


def submit(link: _socket.socket, fields: FieldList, stdio: Sequence[int]) -> None:
    try:  # noqa: SIM105 (contextlib is not imported here)
        protocol.send(link, fields, stdio)
    except ConnectionError:
        pass  # The launcher has refused it early, and its answer says why.


class RecordFile:
    """Where a record or packet goes. A child can plant a symlink, so the folder is opened first."""

    def __init__(self, path: str, flag: str = "--record") -> None:
        self.path, self._mode = path, 0o666 & ~terminal.umask()
        folder, self._name = os.path.split(os.path.abspath(path))
        self._stream: int | None = None
        try:
            if folder.startswith(("/dev", "/proc/")) and folder != "/dev/shm":
                self._stream = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC)
                return
            if os.path.isdir(path) and not os.path.islink(path):
                raise IsADirectoryError(0, "it is a folder")
            os.makedirs(folder, exist_ok=True)
            self._folder = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_CLOEXEC)
            os.close(self._draft())
            os.unlink(self._draft_name, dir_fd=self._folder)
        except OSError as error:
            raise Refused(f"{flag}: cannot write {path}: {error.strerror}") from None

    def write(self, record: bytes) -> None:
        """Raises OSError."""
        with open(self._draft() if self._stream is None else self._stream, "wb") as file:
            file.write(record + b"\n")
        if self._stream is None:
            os.rename(
                self._draft_name, self._name, src_dir_fd=self._folder, dst_dir_fd=self._folder
            )

    def __del__(self) -> None:
        if hasattr(self, "_folder"):
            os.close(self._folder)

    def _draft(self) -> int:
        self._draft_name = f".record-{os.urandom(8).hex()}"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_CLOEXEC
        return os.open(self._draft_name, flags, self._mode, dir_fd=self._folder)
