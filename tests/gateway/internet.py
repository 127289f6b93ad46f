"""A made-up internet: a network namespace in which two names have public addresses.

Run as a program, this file builds the namespace, hands out its listeners and keeps it alive.
"""

import fcntl
import re
import socket
import struct
import subprocess
import sys
import threading
from contextlib import contextmanager

HOSTS = {"granted.test": "93.184.216.34", "other.test": "93.184.216.35"}
NAME_SERVER = "10.0.0.53"
PLACES = [(name, port) for name in HOSTS for port in (80, 443)]
SIOCSIFFLAGS, SIOCSIFADDR, IFF_UP = 0x8914, 0x8916, 1


@contextmanager
def made_up_internet(folder):
    """Yields the words that start a command in it, a listener for each of PLACES, and the names
    that its name server was asked for. That knows none.
    """
    hosts = folder / "hosts"
    lines = [f"{address} {name}\n" for name, address in HOSTS.items()]
    hosts.write_text("".join(["127.0.0.1 localhost\n", *lines]))
    (folder / "resolv.conf").write_text(f"nameserver {NAME_SERVER}\n")
    ours, theirs = socket.socketpair()
    command = ["unshare", "--map-root-user", "--net", "--mount", sys.executable, __file__, folder]
    with subprocess.Popen(command, stdin=theirs) as holder, ours:
        theirs.close()
        descriptors = socket.recv_fds(ours, 1, len(PLACES) + 1)[1]
        *listeners, name_server = [socket.socket(fileno=descriptor) for descriptor in descriptors]
        asked = []
        threading.Thread(target=deny_all, args=(name_server, asked), daemon=True).start()
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--mount"]
        yield [*enter, "--preserve-credentials"], dict(zip(PLACES, listeners, strict=True)), asked


def deny_all(server, asked):
    while True:
        query, asker = server.recvfrom(512)
        asked.append(re.sub(rb"[\0-\x1f]", b".", query[13 : query.index(0, 12)]).decode())
        server.sendto(query[:2] + b"\x81\x83" + query[4:], asker)


def build(folder):
    for name in ("hosts", "resolv.conf"):
        subprocess.run(["mount", "--bind", f"{folder}/{name}", f"/etc/{name}"], check=True)
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
        for number, address in enumerate([*HOSTS.values(), NAME_SERVER]):
            alias, packed = b"lo:%d" % number, socket.inet_aton(address)
            request = struct.pack("16sH2x4s16x", alias, socket.AF_INET, packed)
            fcntl.ioctl(control, SIOCSIFADDR, request)
    listeners = [socket.create_server((HOSTS[name], port)) for name, port in PLACES]
    listeners.append(socket.socket(type=socket.SOCK_DGRAM))
    listeners[-1].bind((NAME_SERVER, 53))
    with socket.socket(fileno=0) as link:
        socket.send_fds(link, [b"."], [listener.fileno() for listener in listeners])
        link.recv(1)


if __name__ == "__main__":
    build(sys.argv[1])
