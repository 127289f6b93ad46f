"""An operator's acts that have no entry of their own, such as a hold or a kill.

An act is a file first, and an entry as soon as the store takes it. So the kill switch leaves a
trace when the store is locked or broken, which is when it is most needed.
"""

import getpass
import json
import os
from contextlib import suppress
from typing import Any

from sandbox.base.clock import stamp
from sandbox.base.outputs import Output
from sandbox.base.text import storable
from sandbox.errors import Refused
from sandbox.record.state import make_private_folder
from sandbox.record.store import Store

ACT = "act"
ACT_SCHEMA = "sandbox/act/v1"
_WAITING = "acts"
_PATIENCE_SECONDS = 0.5


def user() -> str:
    """The account that acts. The environment is asked only who stands behind `sudo`."""
    try:
        import pwd
    except ImportError:
        return getpass.getuser()
    name = f"uid {os.geteuid()}"
    with suppress(KeyError):
        name = pwd.getpwuid(os.geteuid()).pw_name
    behind = os.environ.get("SUDO_USER", name)
    return storable(name if behind == name else f"{behind} (as {name})")


def record_act(state: str, act: str, subject: str | None, reason: str, **details: Any) -> None:
    """Puts a deed that is done in `sandbox log`. Call it outside a transaction. It never fails."""
    deed = {"schema": ACT_SCHEMA, "at": stamp(), "act": act, "subject": subject, "user": user()}
    content = json.dumps(deed | {"reason": storable(reason), "details": details}).encode()
    with suppress(Refused, OSError):
        folder = make_private_folder(os.path.join(make_private_folder(state), _WAITING))
        Output(os.path.join(folder, f"{os.urandom(8).hex()}.json"), act, mode=0o600).write(content)
        with Store(state) as store:
            enter_waiting(store)


def waiting(state: str) -> dict[str, dict[str, Any]]:
    """The acts that the store has not taken yet, by their keys, oldest first."""
    found, folder = {}, os.path.join(state, _WAITING)
    for name in os.listdir(folder) if os.path.isdir(folder) else ():
        with suppress(OSError, ValueError), open(os.path.join(folder, name), "rb") as file:
            if name.endswith(".json"):
                found[name.removesuffix(".json")] = json.load(file)
    return dict(sorted(found.items(), key=lambda one: one[1]["at"]))


def enter_waiting(store: Store) -> None:
    for key, deed in waiting(store.state).items():
        with store.transaction(_PATIENCE_SECONDS):
            if not store.latest(ACT, key):
                store.append(ACT, key, deed)
        with suppress(FileNotFoundError):
            os.unlink(os.path.join(store.state, _WAITING, f"{key}.json"))
