"""The one step between a packet and its plan: may this run, and with what?

Every launch passes here, so what only a policy needs is imported only when there is one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from sandbox.errors import Refused
from sandbox.grant.model import Grant
from sandbox.grant.primitives import SERVICE_PRIMITIVES
from sandbox.grant.settle import settle
from sandbox.record.model import Governance

if TYPE_CHECKING:
    from sandbox.gateway.metering.budget import Account
    from sandbox.gateway.services.model import Service
    from sandbox.policy.oversight import Oversight
    from sandbox.record.store import Store

# The kind of the store's entries that say which version of the policy is in force.
ACTIVATION = "policy-activation"


@dataclass(frozen=True)
class Ask:
    """A request to run.

    `grant` is resolved, and already narrowed to the parent's grant or to `ceiling`. `resolve`
    resolves a role's grant in the same way. With `dry`, nothing is written or created.
    `is_default` says that nobody wrote this packet, as with `learn`'s own ceiling, so what the
    policy does not allow is left out of it instead of refused.
    """

    grant: Grant
    packet_digest: str
    issuer: str | None
    command: tuple[str, ...]
    project: str
    cwd: str
    agent: str | None
    policy_file: str | None
    observe: bool
    uid: int
    resolve: Callable[[Grant], Grant]
    parent: Decision | None = None
    ceiling: Grant | None = None
    dry: bool = False
    is_default: bool = False


@dataclass(frozen=True)
class Decision:
    """`grant` is what the packet was given, and `enforced` what the kernel is to allow.

    They are one object unless something is observed. The child may not change the `protected`
    paths, nor read the `hidden` ones.
    """

    grant: Grant
    enforced: Grant
    governance: Governance
    services: Mapping[str, Service] = field(default_factory=dict)
    policy_digest: str | None = None
    reasons: tuple[str, ...] = ()
    account: Account | None = None
    protected: tuple[str, ...] = ()
    hidden: tuple[str, ...] = ()
    oversight: Oversight | None = None

    def admit(self, store: Store, run_id: str) -> None:
        """Uses up the approval and takes a place among the parallel runs. Raises Refused."""
        if self.oversight:
            self.oversight.admit(store, run_id)

    def trip(self, store: Store, reason: str) -> None:
        """Stops this agent's further runs until an operator resets its breaker."""
        if self.oversight:
            self.oversight.trip(store, reason)

    def release(self, store: Store, run_id: str) -> None:
        """Gives back what `admit` took. Harmless if it took nothing."""
        if self.oversight:
            self.oversight.release(run_id)


def decide(ask: Ask, store: Store | None) -> Decision:
    """Raises Refused. Call it outside a transaction: a refusal may file a request or a trip."""
    if ask.parent and (ask.agent or ask.policy_file or ask.observe):
        _refuse_choices(ask, ask.parent)
    if _has_policy(ask, store):
        from sandbox.policy.governed import decide_under_policy

        return decide_under_policy(ask, store)
    if ask.agent:
        raise Refused(f"--as {ask.agent}: no policy is active; give --policy FILE, or drop --as")
    grant = settle(ask.grant)
    for primitive in SERVICE_PRIMITIVES:
        if named := grant.instances(primitive):
            raise Refused(
                f"grant: {primitive}: unknown service {named[0]}; only a policy defines "
                "services, so give --policy FILE or activate one"
            )
    if not (ask.parent.governance.observed if ask.parent else ask.observe):
        return Decision(grant, grant, Governance(issuer=ask.issuer))
    from sandbox.policy import observing

    kinds = list(observing.KINDS)
    return Decision(
        grant,
        observing.widen(grant, kinds, ask),
        Governance(issuer=ask.issuer, observed=kinds),
        reasons=(observing.notice(kinds),),
    )


def screen(ask: Ask, store: Store | None) -> None:
    """Trips the breaker, and raises Refused, if the packet asks for something forbidden.

    `decide` does this too. It is for a packet that its parent or ceiling refuses before then.
    """
    if _has_policy(ask, store):
        from sandbox.policy.governed import screen_under_policy

        screen_under_policy(ask, store)


def _has_policy(ask: Ask, store: Store | None) -> bool:
    if ask.parent:
        return ask.parent.oversight is not None
    return bool(ask.policy_file or (store and store.latest(ACTIVATION)))


def _refuse_choices(ask: Ask, parent: Decision) -> None:
    inherited = parent.oversight.source.file if parent.oversight else None
    for flag, is_chosen in (
        ("--policy", ask.policy_file not in (None, inherited)),
        ("--as", ask.agent not in (None, parent.governance.agent)),
        ("--observe", ask.observe and not parent.governance.observed),
    ):
        if is_chosen:
            raise Refused(f"{flag}: a nested run takes this from its parent; leave it out")
