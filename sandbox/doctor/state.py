"""Checks the user's own state folder. It creates none, and adds nothing to its store."""

import os
import stat
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

from sandbox.doctor.findings import Finding
from sandbox.errors import Refused, Unverified
from sandbox.record.keys import LAUNCHER, key_path, load_key
from sandbox.record.store import Store

_FOLDER, _KEY, _STORE = "state folder", "launcher's key", "store"
_ELSEWHERE = "Set SANDBOX_STATE_DIR to a folder of your own that you can write."


def examine_state(state: str) -> Iterator[Finding]:
    yield _folder(state)
    if os.path.exists(key := key_path(state, LAUNCHER)):
        yield _key(key)
    if os.path.exists(os.path.join(state, "store.db")):
        yield _store(state)


def _folder(state: str) -> Finding:
    folder = Path(state)
    nearest = next(one for one in (folder, *folder.parents) if os.path.exists(one))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Finding(_FOLDER, "broken", f"cannot store records in {state}", (_ELSEWHERE,))
    if nearest != folder:
        return Finding(_FOLDER, "ok", f"{state} will be made by the first run")
    if (owner := folder.stat().st_uid) != os.geteuid():
        fix = (_ELSEWHERE, "Or take it over:", f"  sudo chown -R {os.geteuid()} {quote(state)}")
        return Finding(_FOLDER, "unsafe", f"{state} belongs to user {owner}", fix)
    private = [folder, *folder.glob("store.db*"), *folder.glob("keys/*.key")]
    if exposed := [str(path) for path in private if _mode(path) & 0o077]:
        fix_modes = (f"  chmod go-rwx {' '.join(map(quote, exposed))}",)
        return Finding(_FOLDER, "unsafe", f"open to other users: {', '.join(exposed)}", fix_modes)
    for above in folder.parents:
        if _mode(above) & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
            detail = f"any user can replace it, since all may write {above}"
            return Finding(_FOLDER, "advice", detail, (f"  chmod +t {quote(str(above))}",))
    return Finding(_FOLDER, "ok", f"{state} is yours alone")


def _mode(path: Path) -> int:
    try:
        return path.stat().st_mode
    except FileNotFoundError:
        return 0  # SQLite's side files come and go with other launchers.


def _key(path: str) -> Finding:
    try:
        return Finding(_KEY, "ok", load_key(path).pub)
    except Refused as refusal:
        fix = "Restore it from a backup, or move it away and trust the key that the next run makes."
        return Finding(_KEY, "broken", str(refusal), (fix,))


def _store(state: str) -> Finding:
    fix = (
        "Restore the store from a backup. Or keep it as evidence and start a new one, which has "
        "no policy, approvals or spend:",
        f"  (cd {quote(state)} && mkdir damaged && mv store.db* damaged)",
    )
    try:
        with Store(state) as store:
            return Finding(_STORE, "ok", f"its chain of {store.check_chain()} entries is whole")
    except Unverified as failure:
        return Finding(_STORE, "unsafe", str(failure), fix)
    except Refused as refusal:
        return Finding(_STORE, "broken", str(refusal))
