"""A Ray cluster whose nodes are network namespaces on a bridge, with no route out.

Ray is started nowhere else. Each node also has its own processes, temporary folder and home, and
only the head can see the world's folder.
"""

import json
import os
import select
import shlex
import subprocess
import sys
from pathlib import Path

import psutil

from tests.world import BIN, SANDBOX, TESTS, TOOLS

RAY = TOOLS / "ray"
HEAD, PORT = "10.77.0.1", 6379
ADDRESS = f"{HEAD}:{PORT}"
_QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 5000,
    "health_check_failure_threshold": 4,
}
# Ray finds its own address by asking for the route to a public one. Here it is told instead.
_RAY = """
from ray._private import ray_constants, services
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: "{address}"
from ray.scripts.scripts import main
main()
"""
_IN_NAMESPACES = """
echo made; read go
ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up
test -z "$(ip route show default)$(ip -6 route show default)"
mount -t tmpfs tmpfs /mnt; mount -t tmpfs tmpfs /dev/shm; mkdir /mnt/home /mnt/tmp
{hide}
# Without this file Ray asks for cloud metadata, even with its usage reports off.
echo '{{}}' > /mnt/home/ray_bootstrap_config.yaml
{start} >/mnt/log 2>&1 || {{ cat /mnt/log >&2; exit 1; }}
echo up; read end
"""


class Cluster:
    """The first node is the head, where batches are submitted."""

    def __init__(self, root):
        self.root, self.nodes = root, {}
        # Where a user may not make namespaces, it may in a user namespace.
        self._user = ["--user", "--preserve-credentials"] if os.geteuid() else []
        own = ["--map-root-user"] if self._user else []
        self._switch = _waiting(["unshare", *own, "--net", "sh", "-c", "echo made; read end"])
        self._at_switch("ip link add bridge0 type bridge; ip link set bridge0 up")
        self.env = {
            "PATH": f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin",
            "HOME": "/mnt/home",
            "TMPDIR": "/mnt/tmp",
            "LANG": "C.UTF-8",
            "PYTHONPATH": str(RAY),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_TOKEN": os.urandom(32).hex(),
            # With this, no other process of Ray's asks for that route either.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }

    def add(self, cpus=1, host=()):
        """Starts the next node. `host` names what `restricted_host.py` takes away from it."""
        number = len(self.nodes) + 1
        address = f"10.77.0.{number}"
        start = [sys.executable, TESTS / "restricted_host.py", ",".join(host)] if host else []
        start += [sys.executable, "-c", _RAY.format(address=address), "start", f"--num-cpus={cpus}"]
        start += ["--num-gpus=0", f"--node-ip-address={address}", "--disable-usage-stats"]
        start += [f"--object-store-memory={200 * 2**20}"]
        if address == HEAD:
            start += ["--head", f"--port={PORT}", "--include-dashboard=false"]
            start += [f"--system-config={json.dumps(_QUICK_TO_NOTICE)}"]
        else:
            start += [f"--address={ADDRESS}"]
        hide = "" if address == HEAD else f"mount -t tmpfs tmpfs {shlex.quote(str(self.root))}"
        script = _IN_NAMESPACES.format(
            address=address, hide=hide, start=shlex.join(map(str, start))
        )
        own = ["unshare", "--net", "--mount", "--pid", "--mount-proc", "--kill-child"]
        node = _waiting([*self._entering(self._switch.pid), *own, "sh", "-ec", script], self.env)
        self.nodes[address] = node
        self._at_switch(
            f"ip link add node{number} type veth peer name eth0 netns {node.pid};"
            f"ip link set node{number} master bridge0 up"
        )
        node.stdin.write(b"\n")
        node.stdin.flush()
        assert select.select([node.stdout], [], [], 300)[0] and node.stdout.readline() == b"up\n"
        return address

    def kill(self, address):
        """As a power cut does: first its link goes, and then every process."""
        self._at_switch(f"ip link set node{address.rpartition('.')[2]} down")
        _end(self.nodes[address])

    def close(self):
        for process in (*self.nodes.values(), self._switch):
            _end(process)

    def on(self, address, *argv, cwd="/"):
        """`argv`, started on that node."""
        init = psutil.Process(self.nodes[address].pid).children()[0].pid
        inside = [*self._entering(init), "--mount", "--pid", "env", f"--chdir={cwd}"]
        return [str(word) for word in (*inside, *argv)]

    def submit(self, world, *flags):
        """Starts `sandbox batch` on the head."""
        argv = [SANDBOX, "batch", "jobs.jsonl", "--json", "--ray", ADDRESS, *flags]
        env = self.env | world.env
        argv = self.on(HEAD, *argv, cwd=world.project)
        return subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True)

    def batch(self, world, *flags, exits=0):
        with self.submit(world, *flags) as process:
            printed = process.stdout.read()
        assert process.returncode == exits, printed
        return json.loads(printed)

    def _entering(self, pid):
        return ["nsenter", f"--target={pid}", *self._user, "--net"]

    def _at_switch(self, script):
        env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        argv = [*self._entering(self._switch.pid), "sh", "-ec", script]
        subprocess.run(argv, env=env, check=True)


def _waiting(argv, env=None):
    """Returns once the namespaces exist, and are not the test's own."""
    process = subprocess.Popen(
        argv, env=env, cwd="/", stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    assert process.stdout.readline() == b"made\n"
    assert Path(f"/proc/{process.pid}/ns/net").readlink() != Path("/proc/self/ns/net").readlink()
    return process


def _end(process):
    process.kill()
    process.communicate()
