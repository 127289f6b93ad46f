"""What stands in for mounts in a run without namespaces: paths that lead to the run's own."""

from collections.abc import Mapping

from sandbox.linux.rights import READ, VISIBLE
from sandbox.plan.mounting import TMP
from sandbox.plan.private import Private, made_up_etc
from sandbox.plan.view import View


def redirects(
    view: View, own: Private, project: str, cwd: str, aliases: Mapping[str, str]
) -> dict[str, str]:
    """Each path as a child spells it, and the real one. A folder's ends in a slash.

    What is granted stays the host's.
    """
    table = {path: own.assets + path for path in made_up_etc(own) if not view.rights(path) & READ}
    table["/dev/shm/"] = own.shm
    if not view.rights(TMP) & VISIBLE and TMP not in (project, cwd):
        table[f"{TMP}/"] = own.slash_tmp
    return {f"{path}/": real for path, real in aliases.items()} | table
