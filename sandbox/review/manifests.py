"""The signed list of the records that were exported to a folder, so that a removed one shows."""

import json
import os
from typing import Any

from sandbox.base.clock import stamp
from sandbox.base.outputs import Output
from sandbox.errors import Refused, Unverified
from sandbox.record.acts import user
from sandbox.record.envelope import Key, unseal

MANIFEST_SCHEMA = "sandbox/manifest/v1"
# It does not end in .json, so `FOLDER/*.json` is only records. The rest is its key's fingerprint,
# so many machines can export to one folder.
_NAME = "MANIFEST-"
MAX_BYTES = 2**28


class Manifest:
    """Takes over what an earlier export listed, so that a later one does not hide a removal."""

    def __init__(self, folder: str, key: Key) -> None:
        path = os.path.join(folder, _NAME + key.fp.removeprefix("sha256:"))
        self._file, self._key = Output(path, "--export", displaces=True), key
        self.runs: dict[str, str] = {}
        if (earlier := self._file.read(MAX_BYTES)) is not None:
            try:
                body, signer = unseal(parse(earlier), "it")
                if signer != key.pub:
                    raise Unverified("another key signed it")
                self.runs = listed_in(body)
            except Unverified as error:
                raise Refused(f"--export: {path} was changed ({error}); use a new folder") from None

    def write(self) -> None:
        body = {"schema": MANIFEST_SCHEMA, "at": stamp(), "user": user(), "runs": self.runs}
        self._file.write(json.dumps(self._key.sign(body), indent=1).encode() + b"\n")


def is_manifest(path: str) -> bool:
    name = os.path.basename(path).upper()
    return name.startswith(_NAME) and len(name) == len(_NAME) + 16 and name[len(_NAME) :].isalnum()


def parse(raw: bytes) -> Any:
    """A manifest may be far larger than any other document."""
    try:
        return json.loads(raw)
    except (ValueError, RecursionError):
        raise Unverified("the manifest is not valid JSON") from None


def listed_in(body: Any) -> dict[str, str]:
    """The digest of each record's body, by its run's id."""
    is_one = isinstance(body, dict) and body.get("schema") == MANIFEST_SCHEMA
    if not is_one or not isinstance(body.get("runs"), dict):
        raise Unverified(f"it is not a {MANIFEST_SCHEMA}")
    return {run_id: str(digest) for run_id, digest in body["runs"].items()}
