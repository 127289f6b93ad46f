"""All that a launcher changes on the host for a run: missing write paths, a kept HOME."""

import os

from sandbox.base import paths
from sandbox.errors import Refused
from sandbox.linux.private import make_folders
from sandbox.plan.model import Plan
from sandbox.record.state import make_private_folder


def make_missing(plan: Plan) -> None:
    allowed = ~plan.setup.umask
    for path, is_file in sorted(plan.files.creates.items()):
        try:
            folder = make_folders(paths.parent(path) if is_file else path, 0o777 & allowed)
            try:
                if is_file:
                    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
                    os.close(os.open(paths.name(path), flags, 0o666 & allowed, dir_fd=folder))
            finally:
                os.close(folder)
        except OSError as error:
            shown = plan.resolver.shown(path)
            raise Refused(
                f"grant: cannot create {shown}: {error.strerror}; make it first"
            ) from None
    if plan.private.kept_home:
        make_private_folder(plan.private.kept_home)


def terminal_of(stdio: list[int]) -> str | None:
    for descriptor in stdio:
        if os.isatty(descriptor):
            try:
                name = os.ttyname(descriptor)
            except OSError:
                continue  # One that a parent run opened has no name on the host.
            return name if name.startswith("/dev/pts/") else None
    return None
