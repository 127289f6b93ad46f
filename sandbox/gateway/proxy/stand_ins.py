"""The addresses that names have inside a run. One says which name a connection is for."""

from ipaddress import IPv4Address, IPv4Network

# Set aside for benchmarks by RFC 2544, so no real host has one. `cell/connect_calls.c` knows it.
BLOCK = IPv4Network("198.18.0.0/15")


class StandIns:
    def __init__(self) -> None:
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def address_of(self, name: str) -> str | None:
        """None once they have run out. None is used again, since a program may still hold it."""
        if name not in self._addresses and len(self._addresses) < BLOCK.num_addresses - 2:
            address = str(IPv4Address(int(BLOCK.network_address) + len(self._addresses) + 1))
            self._addresses[name], self._names[address] = address, name
        return self._addresses.get(name)

    def name_at(self, host: str) -> str:
        """Any other host is itself."""
        return self._names.get(host, host)
