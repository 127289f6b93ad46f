"""Under a container engine's real seccomp profile."""

import json

from tests.world import PYTHON

INTERFACES = """
import ctypes, socket
print(socket.if_nameindex(), ctypes.CDLL(None).getifaddrs(ctypes.byref(ctypes.c_void_p())))
print(socket.getaddrinfo('localhost', 80, type=socket.SOCK_STREAM, flags=socket.AI_ADDRCONFIG))
"""


def test_network_interfaces_are_listed_as_outside(world):
    outside = world.plain(PYTHON, "-c", INTERFACES)
    assert "'lo')] 0" in outside.stdout
    ran = world.run({"grant": {}}, PYTHON, "-c", INTERFACES)
    assert (ran.stdout, ran.record["isolation"]["tier"]) == (outside.stdout, "landlock"), ran.stderr


def test_doctor_gives_the_engines_options(world):
    findings = json.loads(world.cli("doctor", "--json").stdout)["findings"]
    (full,) = (one for one in findings if one["check"] == "full tier")
    assert "podman run --security-opt" in full["fix"][1]
