"""Takes the tokens out of config that tools need: `.npmrc`, `pip.conf`, git's remotes."""

import os
import re

from sandbox.grant.variables import name_looks_secret, redact_command
from sandbox.plan import disk

_MAX_BYTES = 2**20
_SECRET_LINE = (
    rb"(?im)^[^\n=]*?(?:_auth|authtoken|authident|password|token|secret|extraheader|apikey)\w*\"?"
    rb"[ \t]*[=: ](?![ \t]*\"?\$\{\w+\}\"?\s*$)[^\n]*\n?"
)
_WEB_LOGIN = rb"(?i)(?<=http://)[^/\s@]+@|(?<=https://)[^/\s@]+@|(?<=://)[^/\s@:]*:[^/\s@]*@"
_SECRET_ELEMENT = (
    rb"(?is)(<!--.*?-->)|<([\w.-]*(?:password|passphrase|token|secret|key|httpHeaders))>.*?</\2>"
)
# These can set any variable, and several on a line.
_FREE_FORM = (".toml", "/go/env", "gemrc", "/.cargo/config")


def holds_secret(text: str) -> bool:
    """Whether a setting's name or value has the shape of a secret, or of a URL with a login."""
    if len(text) > 2**16 or ("://" in text and re.search(_WEB_LOGIN, os.fsencode(text))):
        return True
    # The user in `ssh://git@host` is no secret.
    words = (re.sub(r"://[^/\s@]+@", "://", text) if "://" in text else text).split()
    is_header = any(word in text.lower() for word in ("bearer ", "authorization:"))
    return is_header or redact_command(words, ()) != words


def without_logins(content: bytes) -> bytes:
    return re.sub(_WEB_LOGIN, b"", content)


def redacted(path: str) -> bytes | None:
    """The file without its tokens, or None if it holds none."""
    content = disk.head(path, _MAX_BYTES)
    clean = without_logins(content) if content else content
    if path.endswith(".xml"):
        clean = re.sub(_SECRET_ELEMENT, lambda found: found[1] or b"", clean)
    elif path.endswith(_FREE_FORM):
        clean = b"".join(line for line in clean.splitlines(True) if not _sets_secret(line))
    elif content:
        clean = re.sub(_SECRET_LINE, _unless_header, clean)
    return None if clean == content and len(content) < _MAX_BYTES else clean


def _unless_header(line: re.Match[bytes]) -> bytes:
    """A section or a value may have such a word in it, as `[branch "token"]` has."""
    key = re.split(rb"[=]", line[0], maxsplit=1)[0].strip()
    return line[0] if key.startswith((b"[", b"-")) else b""


def _sets_secret(line: bytes) -> bool:
    text = os.fsdecode(line)
    names = re.findall(r"""(?<![\w-])([\w-]+)["']?\s*[=:]""", text)
    return any(map(name_looks_secret, names)) or holds_secret(text)
