"""What the handlers of one run's calls share."""

from collections.abc import Callable
from typing import NamedTuple

from sandbox.linux.notify import Call, Listener
from sandbox.plan.model import Plan
from sandbox.trace.hands import Hands
from sandbox.trace.judge import Judge
from sandbox.trace.locator import Locator
from sandbox.trace.usage import Usage

Handler = Callable[[Call], None]


class Context(NamedTuple):
    """`handed` holds the descriptors that set-up passed out, by name. `init` is a process id."""

    plan: Plan
    listener: Listener
    locator: Locator
    judge: Judge
    hands: Hands
    usage: Usage
    handed: dict[str, int]
    init: int
    # Takes over a connection that was made to the listener at this address and port.
    adopt: Callable[[str, int, int], None]
    on_exec: Callable[[], None]

    @property
    def shares_host(self) -> bool:
        return self.plan.tier != "full"
