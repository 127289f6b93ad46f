"""Runs its arguments under crun, with the seccomp profile and the masks of a default Podman."""

import json
import os
import subprocess
import sys
from pathlib import Path

BUNDLE = Path("/run/bundle")


def applies(rule):
    """As Podman chooses them, for a container on x86-64 that has dropped its capabilities."""
    includes = rule.get("includes", {})
    return not includes.get("caps") and "amd64" in (includes.get("arches") or ["amd64"])


(BUNDLE / "rootfs").mkdir(parents=True)
subprocess.run(["mount", "--bind", "/", BUNDLE / "rootfs"], check=True)
subprocess.run(["crun", "spec"], cwd=BUNDLE, check=True)
spec = json.loads((BUNDLE / "config.json").read_text())
profile = json.loads(Path("/usr/share/containers/seccomp.json").read_text())
spec["root"]["readonly"] = False
spec["mounts"].append({"destination": "/opt", "source": "/opt", "options": ["bind"]})
spec["process"] |= {
    "terminal": False,
    "user": {"uid": 1000, "gid": 1000},
    "args": sys.argv[1:],
    "env": [f"{name}={value}" for name, value in os.environ.items()],
    "capabilities": {},
    "rlimits": [],
}
spec["linux"]["seccomp"] = {
    "defaultAction": profile["defaultAction"],
    "defaultErrnoRet": profile["defaultErrnoRet"],
    "syscalls": list(filter(applies, profile["syscalls"])),
}
(BUNDLE / "config.json").write_text(json.dumps(spec))
os.execvp("crun", ["crun", "run", "--bundle", str(BUNDLE), "guest"])
