import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.cells import built
from tests.world import Ran, World

TIERS = {"full": (), "landlock": ("no-userns",)}


@dataclass
class Done(Ran):
    seconds: float
    survivors: list


class ForkingWorld(World):
    """Its commands are forked by `launchers.py`, which is quick and can patch them."""

    def __init__(self, root, host, servers, faulty_cell):
        super().__init__(root, host)
        self._faulty_cell = str(faulty_cell)
        (self.root / "tmp").mkdir()
        self.env["TMPDIR"] = str(self.root / "tmp")
        if self.host not in servers:
            servers[self.host] = subprocess.Popen(
                self.on_host(sys.executable, Path(__file__).with_name("launchers.py")),
                env={"LANG": "C.UTF-8", "PATH": self.env["PATH"], "HOME": str(self.home)},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        self._server = servers[self.host]

    def cli(self, *arguments, changes=(), env=None, kill_after=None):
        job = {"argv": list(map(str, arguments)), "changes": changes, "kill_after": kill_after}
        job |= {"cwd": str(self.project), "env": self.env | (env or {}), "cell": self._faulty_cell}
        print(json.dumps(job), file=self._server.stdin, flush=True)
        done = Done(**json.loads(self._server.stdout.readline()), envelope=None)
        assert not done.survivors
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def run(self, packet, *command, flags=(), **options):
        argv = self.run_argv(packet, *command, flags=flags)
        done = self.cli(*argv[argv.index("run") :], **options)
        done.envelope = None if options.get("kill_after") is not None else self.last_envelope()
        return done


@pytest.fixture(scope="package")
def servers():
    started = {}
    yield started
    for server in started.values():
        server.communicate()


@pytest.fixture(scope="package")
def faulty_cell(tmp_path_factory):
    wrapped = (
        "begin_step",
        "raise_loopback",
        "open_listener",
        "open_name_server",
        "syscall",
        "prctl",
        "execve",
    )
    wraps = [f"-Wl,--wrap={name}" for name in wrapped]
    return built(tmp_path_factory, "faulty-cell", Path(__file__).with_name("faults.c"), *wraps)


@pytest.fixture
def host_without(tmp_path_factory, servers, faulty_cell):
    """Makes a world. Its folder has a short name, to leave room for sockets' paths."""
    return lambda *lacks: ForkingWorld(tmp_path_factory.mktemp("w"), lacks, servers, faulty_cell)


@pytest.fixture
def world(host_without):
    return host_without()


@pytest.fixture(params=TIERS)
def either(request, host_without):
    return host_without(*TIERS[request.param])
